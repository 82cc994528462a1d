"""Moving boxes and keypoints with a warp, which is defined from output pixels to input pixels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from erasing_app.errors import check_argument
from erasing_app.transforms.geometry.resampling import WarpParameters
from erasing_app.transforms.torchvision_adapter import convert_boxes_to_xyxy

POINTS_PER_EDGE = 33
MAX_ITERATIONS = 200
TOLERANCE_PIXELS = 0.01
MAX_ERROR_PIXELS = 1.0


def warp_coordinates(coordinates: Any, parameters: WarpParameters) -> Any:
    """Move `KeyPoints`, or replace `BoundingBoxes` by the boxes that enclose their warped outlines.

    `parameters` describes one image, and is on the CPU.
    """
    if isinstance(coordinates, tv_tensors.KeyPoints):
        points = coordinates.as_subclass(Tensor).cpu().double().reshape(-1, 2)
        return _wrap_as_tv_tensor(_warp_points(points, parameters).view(coordinates.shape), coordinates)
    corners = convert_boxes_to_xyxy(coordinates)
    steps = torch.linspace(0, 1, POINTS_PER_EDGE, dtype=torch.float64)
    edges = torch.cartesian_prod(steps, steps.new_tensor([0, 1]))
    outlines = torch.lerp(corners[:, None, :2], corners[:, None, 2:], torch.cat([edges, edges.flip(1)]))
    # Box coordinates are measured from the corner of the first pixel, and warps from its center.
    moved = _warp_points(outlines.reshape(-1, 2) - 0.5, parameters).view(outlines.shape) + 0.5
    enclosing = torch.cat([moved.amin(1), moved.amax(1)], 1)
    boxes = functional.convert_bounding_box_format(enclosing, tv_tensors.BoundingBoxFormat.XYXY, coordinates.format)
    return functional.clamp_bounding_boxes(_wrap_as_tv_tensor(boxes, coordinates))


def _warp_points(points: Tensor, parameters: WarpParameters) -> Tensor:
    """Return the output positions (M,2) that read the input at `points` (M,2). Both are (x, y)."""
    matrix = parameters.matrices[0].double()
    inverse = matrix[:, :2].inverse().T
    affine = (points.flip(1) - matrix[:, 2]) @ inverse
    if parameters.fields is None or len(points) == 0:
        return affine.flip(1)
    field = parameters.fields.double()
    size = torch.tensor(field.shape[2:])
    positions = affine
    for _ in range(MAX_ITERATIONS):  # damped fixed-point iteration
        grid = ((2 * positions + 1) / size - 1).flip(1).nan_to_num()
        displacements = grid_sample(field, grid[None, None], padding_mode="border", align_corners=False)[0, :, 0].T
        residuals = affine - displacements @ inverse - positions
        positions = positions + residuals / 2
        error = residuals.nan_to_num().abs().max()
        if error < TOLERANCE_PIXELS:
            break
    check_argument(error < MAX_ERROR_PIXELS, "The distortion is too strong to move boxes or keypoints. Reduce alpha.")
    return positions.flip(1)


def _wrap_as_tv_tensor(values: Tensor, like: Any) -> Any:
    values = values if like.is_floating_point() else values.round()
    return tv_tensors.wrap(values.to(like.device, like.dtype), like=like)
