"""Adapters that give a user's dataset and models the interface of the occlusion evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from erasing_app.datasets.preprocessing import convert_to_tensor
from erasing_app.errors import check_argument
from erasing_app.occlusion.image_encoding import ImageEncoding
from erasing_app.occlusion.target_encoding import read_target

MAX_CHANNEL_COUNT = 4


class DatasetAdapter:
    """A user's dataset, read in batches."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        image = self._get_item(0)[0]
        self.is_pil = isinstance(image, Image.Image)
        pixels = _convert_image(image)
        is_channels_last = pixels.ndim == 3 and pixels.shape[2] <= MAX_CHANNEL_COUNT < pixels.shape[0]
        check_argument(
            pixels.ndim == 3 and not is_channels_last, f"Expected images as (C,H,W), got {tuple(pixels.shape)}."
        )
        self.shape = (pixels.shape[0], pixels.shape[1], pixels.shape[2])
        self.dtype = pixels.dtype

    def read_samples(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images and the targets at `indices`, without converting their values."""
        images = []
        targets = []
        for index in indices.tolist():
            image, target, *_ = self._get_item(index)
            pixels = _convert_image(image)
            check_argument(
                (pixels.shape, pixels.dtype) == (self.shape, self.dtype),
                f"All images must have shape {self.shape} and dtype {self.dtype}, but dataset[{index}] has "
                f"{tuple(pixels.shape)} and {pixels.dtype}. Add a Resize transform, and convert them to one mode.",
            )
            images.append(pixels)
            targets.append(read_target(target, self.shape[1:]))
        check_argument(len({target.ndim for target in targets}) == 1, "The dataset mixes labels and masks.")
        return torch.stack(images), torch.stack(targets)

    def _get_item(self, index: int) -> Sequence[Any]:
        item = self.dataset[index]
        check_argument(
            isinstance(item, tuple | list) and len(item) >= 2,
            f"dataset[{index}] must be (image, label) or (image, mask), got {type(item).__name__}.",
        )
        return item


class ModelAdapter(nn.Module):
    """A user's model, which takes uint8 images and returns scores with a class axis. A single score is a logit."""

    def __init__(self, model: nn.Module, encoding: ImageEncoding, sample_images: Tensor) -> None:
        super().__init__()
        self.model = model
        self.encoding = encoding
        self.sample_images = sample_images
        self.class_count: int | None = None
        self.is_probability: bool | None = None

    def forward(self, images: Tensor) -> Tensor:
        scores = self._compute_scores(images)
        class_count = max(scores.shape[1], 2)
        check_argument(
            self.class_count in (None, class_count),
            f"All models must have the same classes, but one has {self.class_count} and another {class_count}.",
        )
        if scores.shape[1] > 1:
            return scores
        if self.is_probability is None:
            self.is_probability = _is_probability(scores) and self._is_output_in_unit_range(images.device)
        if not self.is_probability:
            return scores
        check_argument(
            _is_probability(scores),
            "The model's single output is neither clearly a logit nor a probability. Apply a sigmoid in the model.",
        )
        return scores.float() - 0.5

    def _is_output_in_unit_range(self, device: torch.device) -> bool:
        """Return whether the output is in 0..1 for black, white and noise images and for `sample_images`."""
        noise = torch.empty_like(self.sample_images[:1]).random_(generator=torch.Generator().manual_seed(0))
        probes = [torch.zeros_like(noise), torch.full_like(noise, 255), noise, *self.sample_images.split(1)]
        return all(_is_probability(self._compute_scores(probe.to(device))) for probe in probes)

    def _compute_scores(self, images: Tensor) -> Tensor:
        outputs = self.model(self.encoding.to_model_input(images))
        if isinstance(outputs, Mapping):  # the keys of torchvision's segmenters and of Hugging Face's models
            outputs = outputs.get("out", outputs.get("logits", outputs))
        check_argument(
            isinstance(outputs, Tensor), f"The model must return a tensor of scores, got {type(outputs).__name__}."
        )
        check_argument(outputs.is_floating_point(), f"The model must return float scores, got {outputs.dtype}.")
        check_argument(not outputs.isnan().any(), "The model returned NaN. Check its weights, and mean and std.")
        if len(images) == 1 and outputs.shape[:1] != (1,):  # squeeze() removes the batch axis too
            outputs = outputs[None]
        return outputs[:, None] if outputs.ndim in (1, 3) and outputs.shape[1:] in ((), images.shape[2:]) else outputs


def _is_probability(scores: Tensor) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)


def _convert_image(image: Any) -> Tensor:
    if isinstance(image, Image.Image):
        check_argument(image.mode not in ("P", "PA"), "Palette images hold indices, not colors. Convert them to RGB.")
        return convert_to_tensor(image)
    check_argument(
        isinstance(image, Tensor | np.ndarray), f"Expected a tensor or a PIL image, got {type(image).__name__}."
    )
    return torch.as_tensor(image).detach().cpu().as_subclass(Tensor)
