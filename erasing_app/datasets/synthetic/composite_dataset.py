"""A dataset that composites warped cutouts onto random backgrounds."""

from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from erasing_app.datasets.synthetic.camera import apply_camera_effects
from erasing_app.datasets.synthetic.compositing import composite_objects
from erasing_app.structures.batch import Batch, GeometryFunction, TargetType
from erasing_app.transforms.rng import sample_rng_key

CHUNK_SIZE = 1000


class CompositeDataset:
    """Cutouts that get a new random background on each access. Compositing always runs on the CPU.

    Args:
        cutouts: uint8 (N,C+1,H,W), with alpha as the last channel.
        labels: Class index of each cutout.
        backgrounds: uint8 images with C channels, at least as large as the cutouts.
        masks: Use the object's binary mask as the target instead of its label.
        camera: Add shadows, uneven illumination and camera artifacts.
    """

    device = torch.device("cpu")

    def __init__(
        self, cutouts: Tensor, labels: Tensor, backgrounds: Tensor, masks: bool = False, camera: bool = False
    ) -> None:
        # Without edge padding, a warp could move the end of a forearm into the image.
        self.padding = max(cutouts.shape[-2:]) // 10
        self.images = torch.cat(
            [pad(_premultiply_alpha(chunk), [self.padding] * 4, "replicate") for chunk in cutouts.split(CHUNK_SIZE)]
        )
        self.labels = labels
        self.backgrounds = backgrounds
        self.camera = camera
        self.target_type: TargetType = "masks" if masks else "labels"

    def __len__(self) -> int:
        return len(self.images)

    def get_batch(
        self, indices: Tensor, transform: GeometryFunction | None = None, generator: torch.Generator | None = None
    ) -> Batch:
        indices = indices.cpu()
        objects = self.images[:, :-1].index_select(0, indices)
        alphas: Tensor | None = self.images[:, -1].index_select(0, indices).float().div_(255)
        if transform is not None:
            objects, alphas = transform(objects, alphas)
        assert alphas is not None
        rows, columns = (slice(self.padding, length - self.padding) for length in objects.shape[-2:])
        objects = objects[..., rows, columns]
        alphas = alphas[..., rows, columns]
        # Computing dataset statistics must not advance the global RNG, which initializes the weights.
        rng = np.random.default_rng(sample_rng_key(generator) % 2**63 if generator else 0)
        images = composite_objects(objects, alphas, self.backgrounds, rng, relight=self.camera)
        targets = (alphas >= 0.5).to(torch.uint8) if self.target_type == "masks" else self.labels[indices]
        return Batch(apply_camera_effects(images, rng) if self.camera else images, targets)

    def to(self, device: torch.device) -> Self:
        return self

    def materialize_samples(self, generator: torch.Generator) -> Batch:
        """Composite each cutout once, and return all samples as one batch."""
        images, targets = zip(
            *(self.get_batch(chunk, None, generator) for chunk in torch.arange(len(self)).split(CHUNK_SIZE)),
            strict=True,
        )
        return Batch(torch.cat(images), torch.cat(targets))


def _premultiply_alpha(cutouts: Tensor) -> Tensor:
    """Multiply the colors by alpha, so that interpolation does not mix in the colors of transparent pixels."""
    alphas = cutouts[:, -1:]
    return torch.cat([cutouts[:, :-1].float().mul_(alphas / 255).round_().to(torch.uint8), alphas], 1)
