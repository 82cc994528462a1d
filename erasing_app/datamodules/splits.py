"""The splits of a dataset, the validation hold-out and label noise."""

from typing import NamedTuple

import torch
from torch import Tensor

from erasing_app.datasets.base import BatchDataset
from erasing_app.errors import check_argument
from erasing_app.packages.samples import Arrays
from erasing_app.runtime import seeds


class Splits(NamedTuple):
    """A dataset's splits and class names. Only `val` may be used for model selection."""

    train: BatchDataset
    val: BatchDataset | None
    test: BatchDataset
    classes: tuple[str, ...]


def create_validation_mask(image_count: int, val_size: float) -> Tensor:
    """Return which of `image_count` images are held out, for any seed. `val_size` is a count or a fraction."""
    held_out_count = int(val_size) if val_size >= 1 else max(1, round(val_size * image_count))
    check_argument(
        held_out_count < image_count,
        f"--data.val_size {val_size} leaves none of the {image_count:,} training images. Lower it.",
    )
    is_held_out = torch.zeros(image_count, dtype=torch.bool)
    is_held_out[torch.randperm(image_count, generator=seeds.create_generator(0, "validation"))[:held_out_count]] = True
    return is_held_out


def hold_out_validation_split(splits: Splits, is_held_out: Tensor) -> Splits:
    """Return `splits` with the training samples where `is_held_out` is true moved to `val`."""

    def load_samples(is_selected: Tensor) -> Arrays:
        return Arrays.from_batch(splits.train.get_batch(is_selected.nonzero()[:, 0]), splits.train.target_type)

    return splits._replace(val=load_samples(is_held_out), train=load_samples(~is_held_out))


def add_label_noise(splits: Splits, fraction: float) -> Splits:
    """Return `splits` with `fraction` of the training labels replaced by other classes, the same for any seed."""
    check_argument(isinstance(splits.train, Arrays), "--data.label_noise works only on data that is held in memory.")
    check_argument(
        splits.train.target_type == "labels",
        f"--data.label_noise changes labels, and this data has {splits.train.target_type}. Set it to 0.",
    )
    image_count = len(splits.train)
    class_count = len(splits.classes)
    images, labels = splits.train.get_batch(torch.arange(image_count))
    generator = seeds.create_generator(0, "label noise")
    noisy_indices = torch.randperm(image_count, generator=generator)[: round(fraction * image_count)]
    label_offsets = torch.randint(1, class_count, noisy_indices.shape, generator=generator)
    labels[noisy_indices] = (labels[noisy_indices] + label_offsets) % class_count
    return splits._replace(train=Arrays(images, labels, "labels"))
