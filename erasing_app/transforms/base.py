"""Base classes of the geometric transforms, which move pixels, and the erasing transforms, which occlude them."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import torch
from PIL import Image
from torch import Tensor, nn

from erasing_app.errors import UserError
from erasing_app.structures.spec import Spec
from erasing_app.transforms.batching import apply_to_images, check_images, replicate_generator

MAX_FLOAT32_INTEGER = 2**24


class RandomTransform(nn.Module, ABC):
    """Base class of transforms that sample independent parameters for each image of a batch."""

    preserves_values: ClassVar[bool] = False
    """Whether pixels are only rearranged, so that a mask may be transformed as an image."""

    @abstractmethod
    def transform_batch(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return the transformed `images` (N,C,H,W), with parameters sampled from `generator`."""

    @abstractmethod
    def transform_sample(self, sample: Any, generator: torch.Generator | None) -> Any:
        """Transform a nested sample or a `tv_tensors` object, and return the same structure and types."""

    def forward(self, *inputs: Any, generator: torch.Generator | None = None) -> Any:
        """Transform images or a sample, with the conventions of torchvision's v2 transforms.

        Args:
            inputs: A batch (N,C,H,W), an image (C,H,W) or a PIL image; or any nesting of tuples, lists and dicts of
                those, `tv_tensors` and other values. Image tensors are uint8, or floats in 0..1.
            generator: The source of randomness, by default PyTorch's global one. It may also be the last of `inputs`.

        Returns:
            The same structure, with the same types.
        """
        if torch.compiler.is_compiling():  # Dynamo cannot trace the Numba kernels or NumPy's generators
            return torch.compiler.disable(self.forward)(*inputs, generator=generator)
        if len(inputs) > 1 and isinstance(inputs[-1], torch.Generator):
            generator = inputs[-1]
            inputs = inputs[:-1]
        sample = inputs[0] if len(inputs) == 1 else inputs
        if type(sample) is Tensor or isinstance(sample, Image.Image):
            return apply_to_images(self.transform_batch, sample, generator)
        return self.transform_sample(sample, generator)


class GeometricTransform(RandomTransform):
    """Base class of transforms that move pixels, and therefore also masks, boxes and keypoints."""

    @abstractmethod
    def transform_images_and_masks(
        self, images: Tensor, masks: Tensor | None, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor | None]:
        """Move validated images (N,C,H,W) and masks (N,H,W) with the same parameters."""

    @abstractmethod
    def transform_index_masks(self, indices: Tensor, generator: torch.Generator | None) -> Tensor:
        """Move integer masks (N,H,W) without their images, as `transform_images_and_masks` would."""

    @abstractmethod
    def transform_coordinates(self, coordinates: Any, generator: torch.Generator | None) -> Any:
        """Move the `tv_tensors.BoundingBoxes` or `KeyPoints` of one image with that image."""

    def move(
        self, images: Tensor, masks: Tensor | None, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Move images and their masks with the same parameters. The inputs are not modified.

        Args:
            images: A batch (N,C,H,W) or one image (C,H,W).
            masks: (N,H,W) or (N,K,H,W) for a batch; (H,W) or (K,H,W) for one image; or `None`.
            generator: The source of randomness, by default PyTorch's global one.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.move)(images, masks, generator)
        if type(images) is not Tensor or not (masks is None or type(masks) is Tensor):
            from erasing_app.transforms.torchvision_adapter import mark_as_mask  # torchvision takes a second to import

            return self.transform_sample((images, mark_as_mask(masks)), generator)
        check_images(images)
        if images.ndim == 3:
            moved, moved_masks = self.move(images[None], None if masks is None else masks[None], generator)
            return moved[0], None if moved_masks is None else moved_masks[0]
        if masks is None:
            return self.transform_images_and_masks(images, masks, generator)
        shape = (len(images), *images.shape[2:])
        if masks.ndim < 3 or (len(masks), *masks.shape[-2:]) != shape:
            raise UserError(f"Expected masks of shape {shape} to match the images, got {tuple(masks.shape)}.")
        if masks.shape[1:-2].numel() == 1:
            moved, moved_masks = self.transform_images_and_masks(images, masks.reshape(shape), generator)
            return moved, None if moved_masks is None else moved_masks.reshape(masks.shape)
        generators = replicate_generator(generator)
        return self.transform_batch(images, next(generators)), self.transform_masks(masks, next(generators))

    def move_boxes(self, images: Tensor, boxes: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Move `images` (N,C,H,W) and their padded box tensor `boxes` (N,M,6) with the same parameters."""
        raise UserError(f"{type(self).__name__} cannot transform the boxes of a batch. Disable it, or use Flip.")

    def transform_masks(self, masks: Tensor, generator: torch.Generator | None) -> Tensor:
        """Move masks (N,...,H,W) of any dtype by nearest-neighbor sampling. Out-of-bounds pixels are 0."""
        count, height, width = len(masks), *masks.shape[-2:]
        # Moving the pixel indices once serves every channel. On a GPU they are resampled as float32.
        device = masks.device if height * width <= MAX_FLOAT32_INTEGER else torch.device("cpu")
        indices = torch.arange(1, height * width + 1, device=device).view(1, height, width).expand(count, -1, -1)
        source_indices = (
            self.transform_index_masks(indices, generator).to(masks.device).reshape(count, 1, height * width)
        )
        padded = nn.functional.pad(masks.reshape(count, masks.shape[1:-2].numel(), height * width), (1, 0))
        return padded.take_along_dim(source_indices, 2).reshape(masks.shape)

    def bind_sample_indices_and_epochs(self, indices: Tensor, epochs: Tensor) -> "GeometricTransform":
        """Return the transform for the dataset samples `indices`, which are in the epochs `epochs`."""
        return self

    def transform_batch(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        return self.transform_images_and_masks(images, None, generator)[0]

    def transform_sample(self, sample: Any, generator: torch.Generator | None) -> Any:
        from erasing_app.transforms.torchvision_adapter import transform_sample_geometry

        return transform_sample_geometry(self, sample, generator)


class ErasingTransform(RandomTransform):
    """Base class of transforms that occlude pixels. Labels, masks and boxes are not modified."""

    @property
    def needs_boxes(self) -> bool:
        """Whether `transform_image_with_boxes` reads its `boxes`."""
        return False

    def transform_sample(self, sample: Any, generator: torch.Generator | None) -> Any:
        from erasing_app.transforms.torchvision_adapter import erase_sample

        return erase_sample(self, sample, generator)

    def transform_image_with_boxes(self, image: Tensor, boxes: Tensor, generator: torch.Generator | None) -> Tensor:
        """Transform one `image` (1,C,H,W) whose objects are `boxes` (M,4): left, top, right and bottom."""
        return self.transform_batch(image, generator)

    def bind_dataset_spec(self, spec: Spec) -> Self:
        """Return this transform with its dataset-dependent fill colors resolved from `spec`."""
        return self

    def get_training_occluders(self) -> set[tuple[str, str]]:
        """Return the (shape, fill) occluders that a model sees when it is trained with this transform."""
        return set()
