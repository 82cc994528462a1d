"""Support for the samples of torchvision's v2 transforms: images nested with their targets and other values."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_unflatten
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from erasing_app.errors import UserError, check_argument
from erasing_app.transforms.batching import BatchFunction, apply_to_images, replicate_generator

if TYPE_CHECKING:
    from erasing_app.transforms.base import ErasingTransform, GeometricTransform, RandomTransform

Generators = Iterator[torch.Generator | None]
COORDINATE_TYPES = (tv_tensors.BoundingBoxes, tv_tensors.KeyPoints)
COORDINATE_KEYS = ("box", "boxes", "bbox", "bboxes", "keypoints")
MASK_MODES = ("1", "P", "I", "I;16")
"""Modes in which a PIL image that accompanies another image is a mask."""


class FlattenedSample:
    """A flattened sample, with the indices of the leaves that are images, masks and coordinates."""

    def __init__(self, sample: Any, transform: "RandomTransform") -> None:
        items, self.structure = tree_flatten_with_path(sample)
        self.keys = [getattr(path[-1], "key", None) if path else None for path, _ in items]
        self.leaves = [leaf for _, leaf in items]
        self.image_indices = self._find_leaf_indices_by_type(Image.Image, tv_tensors.Image, tv_tensors.Video)
        self.mask_indices = self._find_leaf_indices_by_type(tv_tensors.Mask)
        self.coordinate_indices = self._find_leaf_indices_by_type(*COORDINATE_TYPES)
        pil_mask_indices = [
            index for index in self._find_leaf_indices_by_type(Image.Image) if self.leaves[index].mode in MASK_MODES
        ]
        if len(pil_mask_indices) < len(self.image_indices) or self._find_plain_images():
            self.mask_indices += pil_mask_indices
            self.image_indices = [index for index in self.image_indices if index not in pil_mask_indices]
        if not self.image_indices:
            self.image_indices = self._find_plain_images()
            is_first = (
                isinstance(sample, tuple | list)
                and self.image_indices
                and sample[0] is self.leaves[self.image_indices[0]]
            )
            check_argument(
                len(self.image_indices) <= 1 or is_first,
                f"Expected one plain image tensor, found {len(self.image_indices)}. "
                "Wrap the image in tv_tensors.Image.",
            )
            del self.image_indices[1:]
        if len(self.image_indices) > 1 and not transform.preserves_values:
            self._reject_masks_among_images()

    def _find_leaf_indices_by_type(self, *types: type) -> list[int]:
        return [index for index, leaf in enumerate(self.leaves) if isinstance(leaf, types)]

    def _find_plain_images(self) -> list[int]:
        return [index for index, leaf in enumerate(self.leaves) if _is_plain_tensor(leaf) and leaf.ndim >= 3]

    def _reject_masks_among_images(self) -> None:
        images = [self.leaves[index] for index in self.image_indices]
        channel_counts = [functional.get_num_channels(image) for image in images]
        for image, channel_count in zip(images, channel_counts, strict=True):
            check_argument(
                channel_count > 1 or (max(channel_counts) == 1 and isinstance(image, Tensor)),
                "The sample has several images, and one with a single channel may be a mask. "
                "Wrap a mask in tv_tensors.Mask, or pass tv_tensors.Image objects with equal channel counts.",
            )

    def get_batch_shape(self) -> tuple[int, ...]:
        """Return `(N,)` if the images are batches, else `()`."""
        shapes = {_get_batch_shape(self.leaves[index]) for index in self.image_indices}
        check_argument(len(shapes) <= 1, f"The images of a sample must have one batch size, got {sorted(shapes)}.")
        return next(iter(shapes), ())

    def check_sizes(self, indices: list[int]) -> tuple[int, ...]:
        """Return the (height, width) that the leaves at `indices` must share."""
        sizes = {tuple(functional.get_size(self.leaves[index])) for index in indices}
        check_argument(
            len(sizes) == 1,
            f"Images, masks and canvas_size must have one (height, width), got {sorted(sizes)}. Resize them together.",
        )
        return sizes.pop()

    def require_images(self) -> None:
        leaf_types = ", ".join(sorted({type(leaf).__name__ for leaf in self.leaves})) or "nothing"
        check_argument(
            self.image_indices,
            f"Expected a PIL image, or a tensor (C,H,W) or (N,C,H,W), in the sample; found {leaf_types}.",
        )

    def transform_images(self, function: BatchFunction, generators: Generators) -> None:
        for index in self.image_indices:
            self.leaves[index] = _apply_to_image_leaf(function, self.leaves[index], generators)

    def unflatten(self) -> Any:
        return tree_unflatten(self.leaves, self.structure)


def erase_sample(transform: "ErasingTransform", inputs: Any, generator: torch.Generator | None) -> Any:
    """Erase the same region in every image and video frame of `inputs`. Other leaves are returned as they are."""
    sample = FlattenedSample(inputs, transform)
    sample.require_images()
    is_batch = bool(sample.get_batch_shape())
    sample.check_sizes(sample.image_indices)
    box_indices = [
        index for index in sample.coordinate_indices if isinstance(sample.leaves[index], tv_tensors.BoundingBoxes)
    ]
    boxes = torch.empty(0, 4)
    if box_indices and transform.needs_boxes:
        check_argument(not is_batch, "Boxes belong to one image (C,H,W), not to a batch.")
        sample.check_sizes(sample.image_indices + box_indices)
        boxes = torch.cat([convert_boxes_to_xyxy(sample.leaves[index]) for index in box_indices])

    def erase_images(images: Tensor, generator: torch.Generator | None) -> Tensor:
        if box_indices and not is_batch:
            return transform.transform_image_with_boxes(images, boxes, generator)
        return transform.transform_batch(images, generator)

    is_single_call = len(sample.image_indices) == 1 and not isinstance(
        sample.leaves[sample.image_indices[0]], tv_tensors.Video
    )
    sample.transform_images(erase_images, repeat(generator) if is_single_call else replicate_generator(generator))
    return sample.unflatten()


def transform_sample_geometry(transform: "GeometricTransform", inputs: Any, generator: torch.Generator | None) -> Any:
    """Move the images, videos, masks, boxes and keypoints of `inputs` with the same parameters."""
    sample = FlattenedSample(inputs, transform)
    if not sample.mask_indices and not sample.coordinate_indices:
        sample.require_images()
    batch_shape = sample.get_batch_shape()
    moved_indices = sample.image_indices + sample.mask_indices + sample.coordinate_indices
    size = sample.check_sizes(moved_indices)
    check_argument(
        not (batch_shape and sample.coordinate_indices), "Boxes and keypoints belong to one image, not to a batch."
    )
    for index, (key, leaf) in enumerate(zip(sample.keys, sample.leaves, strict=True)):
        if index not in moved_indices:
            _reject_unwrapped_spatial_target(key, leaf, size, bool(batch_shape))
    generators = replicate_generator(generator)
    sample.transform_images(transform.transform_batch, generators)
    for index in sample.mask_indices:
        sample.leaves[index] = _transform_mask_leaf(transform, sample.leaves[index], batch_shape, next(generators))
    for index in sample.coordinate_indices:
        sample.leaves[index] = transform.transform_coordinates(sample.leaves[index], next(generators))
    return sample.unflatten()


def mark_as_mask(mask: Any) -> Any:
    """Wrap `mask` in `tv_tensors.Mask`, unless it is `None` or has a `tv_tensors` type other than `Image`."""
    return mask if mask is None or isinstance(mask, (tv_tensors.Mask, *COORDINATE_TYPES)) else tv_tensors.Mask(mask)


def convert_boxes_to_xyxy(boxes: tv_tensors.BoundingBoxes) -> Tensor:
    """Return `boxes` as a float64 CPU tensor (M,4) of left, top, right and bottom."""
    check_argument(boxes.shape[-1] == 4, "Rotated boxes are not supported. Use the format XYXY, XYWH or CXCYWH.")
    plain = boxes.as_subclass(Tensor).cpu().double()
    return functional.convert_bounding_box_format(plain, boxes.format, tv_tensors.BoundingBoxFormat.XYXY)


def _is_plain_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and not isinstance(leaf, tv_tensors.TVTensor)


def _get_batch_shape(image: Any) -> tuple[int, ...]:
    if isinstance(image, Image.Image):
        return ()
    return tuple(image.shape[: -4 if isinstance(image, tv_tensors.Video) else -3])


def _apply_to_image_leaf(function: BatchFunction, image: Any, generators: Generators) -> Any:
    if not isinstance(image, tv_tensors.TVTensor):
        return apply_to_images(function, image, next(generators))
    pixels = image.as_subclass(Tensor)
    if isinstance(image, tv_tensors.Video):
        frames = [apply_to_images(function, frame, next(generators)) for frame in pixels.unbind(-4)]
        return tv_tensors.wrap(torch.stack(frames, -4), like=image)
    return tv_tensors.wrap(apply_to_images(function, pixels, next(generators)), like=image)


def _transform_mask_leaf(
    transform: "GeometricTransform", mask: Any, batch_shape: tuple[int, ...], generator: torch.Generator
) -> Any:
    if isinstance(mask, Image.Image):
        values = np.array(mask)
        indices = _transform_mask_leaf(transform, tv_tensors.Mask(values.astype(np.int32)), batch_shape, generator)
        moved = mask.copy()  # keeps the mode and the palette
        moved.frombytes(Image.fromarray(indices.numpy().astype(values.dtype)).tobytes())
        return moved
    values = mask.as_subclass(Tensor)
    if not batch_shape:
        return tv_tensors.wrap(transform.transform_masks(values[None], generator)[0], like=mask)
    check_argument(
        values.ndim >= 3 and values.shape[:1] == batch_shape,
        f"Expected one mask for each of {batch_shape[0]} images, got masks of shape {tuple(values.shape)}.",
    )
    return tv_tensors.wrap(transform.transform_masks(values, generator), like=mask)


def _reject_unwrapped_spatial_target(key: Any, leaf: Any, size: tuple[int, ...], is_batch: bool) -> None:
    """Raise `UserError` if `leaf`, which is passed through, would no longer be aligned with the image."""
    if isinstance(leaf, Tensor | np.ndarray):
        shape = tuple(leaf.shape)
        if size in (shape[-2:], shape[-3:-1]):
            raise UserError(
                f"An array of shape {shape} has the image's size but would not be moved with it. "
                "Wrap it in tv_tensors.Mask or tv_tensors.Image, or call move(images, masks)."
            )
        if key in COORDINATE_KEYS or (not is_batch and len(shape) == 2 and shape[1] == 4):
            raise UserError(
                f"An array of shape {shape} holds coordinates that would not be moved with the image. "
                "Wrap it in tv_tensors.BoundingBoxes or tv_tensors.KeyPoints."
            )
    elif isinstance(leaf, Mapping) or is_dataclass(leaf):
        fields = dict(leaf) if isinstance(leaf, Mapping) else getattr(leaf, "__dict__", {})
        check_argument(
            not any(isinstance(value, tv_tensors.TVTensor) for value in tree_leaves(fields)),
            f"The targets inside a {type(leaf).__name__} cannot be moved. Use a dict, a list or a tuple.",
        )
