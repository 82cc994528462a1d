"""Box tensors, which are batched like any other target.

A row holds left, top, right and bottom in pixels from the image's top left corner, a label, and an attribute: the
`difficult` flag of an annotated object, or the confidence of a detection. The box tensors of a batch are padded to one
length with rows labeled `PADDING_LABEL`.
"""

import numpy as np
import torch
from torch import Tensor

LABEL_COLUMN = 4
ATTRIBUTE_COLUMN = 5
COLUMN_COUNT = 6
PADDING_LABEL = -1
PROPOSAL_LABEL = -2
DEFAULT_SCORE_THRESHOLD = 0.5
"""The minimum confidence at which a detection is rendered and counts toward recall."""


def select_ground_truth_boxes[Boxes: (Tensor, np.ndarray)](boxes: Boxes) -> Boxes:
    """Return the rows of `boxes` (M,6) that are neither padding nor proposals."""
    return boxes[boxes[:, LABEL_COLUMN] >= 0]


def select_non_difficult_boxes[Boxes: (Tensor, np.ndarray)](boxes: Boxes) -> Boxes:
    """Return the annotated objects that are used in training and scoring: those not flagged as difficult."""
    return boxes[(boxes[:, LABEL_COLUMN] >= 0) & (boxes[:, ATTRIBUTE_COLUMN] == 0)]


def pad_boxes(boxes: Tensor, row_count: int) -> Tensor:
    """Return `boxes` (M,6) as float32, with padding rows appended up to `row_count`."""
    padded = boxes.new_zeros(row_count, COLUMN_COUNT, dtype=torch.float32)
    padded[:, LABEL_COLUMN] = PADDING_LABEL
    padded[: len(boxes)] = boxes
    return padded


def scale_and_translate_boxes(
    boxes: Tensor, x_offset: float = 0, y_offset: float = 0, x_scale: float = 1, y_scale: float = 1
) -> Tensor:
    """Scale the first four columns of `boxes` about the origin, then translate them. Other columns are unchanged."""
    corners = boxes[:, :4] * boxes.new_tensor([x_scale, y_scale] * 2) + boxes.new_tensor([x_offset, y_offset] * 2)
    return torch.cat([corners, boxes[:, 4:]], 1)
