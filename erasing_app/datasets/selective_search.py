"""Selective search (Uijlings et al. 2013) with OpenCV, cached for each image."""

from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from erasing_app.errors import UserError
from erasing_app.io.cache import describe_cache_write_error, get_cache_path, is_cache_entry_intact, write_cache_entry
from erasing_app.structures.boxes import PROPOSAL_LABEL

MAX_PROPOSALS = 2000
MAX_IMAGE_SIDE = 500
"""A larger image is downsampled to this longer side before the search."""
MIN_PROPOSAL_SIDE = 10
"""In pixels of the downsampled image."""


def create_selective_search() -> Any:
    """Return OpenCV's selective search object. Raise `UserError` if its contrib modules are not installed."""
    try:
        from cv2 import ximgproc

        return ximgproc.segmentation.createSelectiveSearchSegmentation()
    except (ImportError, AttributeError):
        raise UserError(
            "Fast R-CNN needs OpenCV's selective search. Run: "
            "pip install --force-reinstall --no-deps opencv-contrib-python-headless\n"
            "Or use -c voc-fast, which does not need it."
        ) from None


def compute_region_proposals(image: Image.Image) -> Tensor:
    """Return the ranked proposals (P,4) for an RGB `image`, in fractions of its width and height."""
    if max(image.size) > MAX_IMAGE_SIDE:
        image = ImageOps.contain(image, (MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    pixels = np.asarray(image)
    cache_path = get_cache_path("proposals", pixels.shape, blake2b(pixels.tobytes()).hexdigest()).with_suffix(".npy")
    if not is_cache_entry_intact(cache_path):
        proposals = _run_selective_search(pixels)
        try:
            write_cache_entry(cache_path, lambda temporary_path: np.save(temporary_path, proposals))
        except OSError as error:
            raise UserError(describe_cache_write_error(error)) from error
    return torch.from_numpy(np.load(cache_path).astype(np.float32)) / torch.tensor(pixels.shape[1::-1] * 2)


def convert_proposals_to_boxes(proposals: Tensor) -> Tensor:
    """Return `proposals` (P,4) as box rows (P,6) with `PROPOSAL_LABEL`."""
    return torch.cat([proposals, proposals.new_tensor([PROPOSAL_LABEL, 0]).expand(len(proposals), 2)], 1)


def _run_selective_search(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    search = create_selective_search()
    search.setBaseImage(np.ascontiguousarray(pixels[..., ::-1]))
    search.switchToSelectiveSearchFast()
    boxes = np.reshape(search.process(), (-1, 4))  # left, top, width, height
    boxes = np.unique(np.vstack([boxes[boxes[:, 2:].min(1) >= MIN_PROPOSAL_SIDE], (0, 0, width, height)]), axis=0)
    # The paper ranks a box by its level in the hierarchy times a random number. OpenCV's generator cannot be seeded.
    boxes = boxes[np.argsort(-boxes[:, 2] * boxes[:, 3], kind="stable")]
    boxes = boxes[np.argsort(np.arange(len(boxes)) * np.random.default_rng(0).random(len(boxes)))[:MAX_PROPOSALS]]
    boxes[:, 2:] += boxes[:, :2]
    return boxes.astype(np.int16)
