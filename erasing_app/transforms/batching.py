"""Applying a function of (N,C,H,W) batches to single images, PIL images and several inputs at once."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from erasing_app.errors import UserError, check_argument
from erasing_app.transforms.rng import sample_rng_key

BatchFunction = Callable[[Tensor, torch.Generator | None], Tensor]


def check_images(images: object) -> None:
    """Raise `UserError` unless `images` is a uint8 or float tensor of shape (C,H,W) or (N,C,H,W)."""
    if not isinstance(images, Tensor):
        raise UserError(f"Expected images to be a tensor or a PIL image, got {type(images).__name__}. Convert them.")
    if images.ndim not in (3, 4) or not (images.dtype == torch.uint8 or images.is_floating_point()):
        raise UserError(
            "Expected images of shape (C,H,W) or (N,C,H,W) and dtype uint8 or float, "
            f"got {tuple(images.shape)} and {images.dtype}."
        )


def apply_to_images(function: BatchFunction, images: Any, generator: torch.Generator | None) -> Any:
    """Apply `function` to a batch (N,C,H,W), an image (C,H,W) or a PIL image, and return the same form."""
    if type(images) is not Tensor and isinstance(images, Image.Image):
        check_argument(images.mode in ("L", "RGB"), f"Expected image mode L or RGB, got {images.mode}. Convert it.")
        pixels = torch.from_numpy(np.atleast_3d(np.array(images))).permute(2, 0, 1)
        return Image.fromarray(function(pixels[None], generator)[0].permute(1, 2, 0).squeeze(2).numpy())
    check_images(images)
    return function(images[None], generator)[0] if images.ndim == 3 else function(images, generator)


def replicate_generator(generator: torch.Generator | None) -> Iterator[torch.Generator]:
    """Return an infinite iterator of copies of `generator` in its current state, and advance it by one key.

    Calls that each receive a copy sample the same parameters.
    """
    snapshot = (generator or torch.default_generator).clone_state()
    sample_rng_key(generator)
    return map(torch.Generator.clone_state, repeat(snapshot))
