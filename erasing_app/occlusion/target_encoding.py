"""How the labels or masks of a user's dataset map to the class indices of the user's models."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from erasing_app.errors import UserError, check_argument
from erasing_app.structures.batch import IGNORE_INDEX

ROUNDING_TOLERANCE = 0.001
"""Below 1/255, so that index 1 divided by 255 is not taken for 0."""


def read_target(target: Any, size: tuple[int, ...]) -> Tensor:
    """Return `target` as a scalar label or a mask (H,W), without singleton or one-hot axes. `size` is (H,W)."""
    try:
        values = torch.as_tensor(np.array(target) if isinstance(target, Image.Image) else target).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"Each target must be a class index or a mask, got {type(target).__name__}.") from error
    values = values.as_subclass(Tensor).float()
    if values.ndim <= 1:
        return _decode_one_hot_axis(values.reshape(-1))
    if values.ndim == 3 and values.shape[1:] != size and values.shape[:2] == size:
        values = values.permute(2, 0, 1)
    check_argument(
        values.ndim <= 3 and values.shape[-2:] == size,
        f"Each target must be a class index, or a mask of the image's size {size}; got shape {tuple(values.shape)}.",
    )
    planes = values.reshape(-1, *size)
    is_gray_as_rgb = len(planes) == 3 and bool((planes == planes[0]).all())
    return planes[0] if is_gray_as_rgb else _decode_one_hot_axis(planes)


def _decode_one_hot_axis(values: Tensor) -> Tensor:
    if len(values) == 1:
        return values[0]
    check_argument(
        ((values == 0) | (values == 1)).all() and (values.sum(0) == 1).all(),
        f"A target of shape {tuple(values.shape)} must be one-hot along its class axis. "
        "Multi-label targets, soft targets and color masks are not supported: pass class indices.",
    )
    return values.argmax(0).float()


class TargetEncoding:
    """The map from target values to class indices, inferred once for a dataset.

    Args:
        class_count: The number of classes that the models predict.
        masks: Batches of the masks that will be scored. Empty for labels.
        label_indices: The models' index for each class of the dataset, if they differ.
    """

    def __init__(self, class_count: int, masks: Iterable[Tensor], label_indices: Sequence[int] | None) -> None:
        self.class_count = class_count
        self.label_indices = None if label_indices is None else torch.tensor(label_indices)
        self.scale = 1.0
        values = torch.empty(0)
        for batch in masks:
            values = torch.cat([values, batch.unique()]).unique()
            check_argument(
                len(values) <= IGNORE_INDEX + 1, "The masks have over 256 values. Resize them with nearest neighbors."
            )
        if len(values) == 0:
            return
        check_argument(
            class_count <= IGNORE_INDEX,
            f"Masks may have at most {IGNORE_INDEX} classes, but the model has {class_count}.",
        )
        if not _is_integral(values):
            self.scale = 255  # ToTensor divides masks by 255, as it does images
        if set((values * self.scale).round().tolist()) - {0} == {IGNORE_INDEX}:
            check_argument(
                class_count == 2,
                f"The masks hold only 0 and 255, but the model has {class_count} classes. Pass class indices.",
            )
            self.scale /= 255

    def convert_to_class_indices(self, targets: Tensor) -> Tensor:
        """Convert labels (N,) or masks (N,H,W) to int64 class indices."""
        values = targets * self.scale
        is_mask = targets.ndim == 3
        remedy = " Resize masks with nearest neighbors, or threshold them." if is_mask else ""
        check_argument(_is_integral(values), f"Targets must be class indices, but some are fractions.{remedy}")
        indices = values.round().long()
        label_count = self.class_count if self.label_indices is None else len(self.label_indices)
        is_known = (indices >= 0) & (indices < label_count)
        if is_mask:
            is_known |= indices == IGNORE_INDEX
        if not is_known.all():
            unknown_values = indices[~is_known].unique()[:5].tolist()
            raise UserError(f"The model has {self.class_count} classes, but targets include {unknown_values}.{remedy}")
        return indices if self.label_indices is None else self.label_indices[indices]


def _is_integral(values: Tensor) -> bool:
    return bool((values - values.round()).abs().max() < ROUNDING_TOLERANCE)
