"""Rendered hands or user-provided cutouts, composited onto backgrounds."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale

from erasing_app.datamodules.base import DataModule
from erasing_app.datamodules.splits import Splits
from erasing_app.datasets.fingerprint import compute_file_digests, compute_fingerprint
from erasing_app.datasets.indexing.class_names import check_known_classes, match_class_names
from erasing_app.datasets.indexing.index import SPLITS
from erasing_app.datasets.splits.directory_names import parse_split_name
from erasing_app.datasets.synthetic.backgrounds import render_backgrounds
from erasing_app.datasets.synthetic.composite_dataset import CompositeDataset
from erasing_app.datasets.synthetic.cutouts import Cutouts, list_cutouts, read_backgrounds, read_cutouts
from erasing_app.datasets.synthetic.hands import render_hands
from erasing_app.datasets.synthetic.hands.gestures import CLASSES
from erasing_app.datasets.synthetic.source_splits import (
    FileKeys,
    assign_file_groups_to_splits,
    compute_file_keys,
    group_similar_cutouts,
    remove_pixel_identical_files,
    restore_file_splits,
)
from erasing_app.errors import check_argument
from erasing_app.io.directories import find_image_files, list_files
from erasing_app.packages.samples import Arrays
from erasing_app.runtime import seeds

BACKGROUND_SCALE = 1.25
"""The size of a background relative to an image, which allows random crops."""
MAX_RENDERED_BACKGROUNDS = 10_000
"""The maximum number of backgrounds that are rendered for one split."""
BACKGROUND_CROP_COUNT = 2000
"""The approximate total number of crops that are taken from user-provided backgrounds."""


class Hands(DataModule):
    """Rendered hands with 0 to 5 raised digits, or user-provided cutouts of small objects. `root` is not read.

    With generation, a training sample gets a new background on each access; without, its background is fixed. The
    validation and test splits have separate objects and backgrounds, which do not depend on the run's seed.

    Args:
        cutouts: Directory of objects that replace the hands. It has one subdirectory per class, with RGBA images or
            with pairs of NAME.jpg and NAME_mask.png.
        backgrounds: Directory of images that replace the rendered backgrounds.
        masks: Use the object's mask as the target instead of its class.
        size: Image height and width. `predict` resizes images to it without cropping.
        grey: Use one channel instead of three.
        per_class: Number of base training images per class. Cutouts are repeated to reach it.
        test_per_class: Number of test images per class.
        val_size: Number of additional validation images, or their fraction of the training image count.
        camera: Add shadows, uneven illumination and the artifacts of a low-quality camera.
        tilt: Typical roll angle of a rendered hand, in degrees.
        fill: Range of the fraction of the image side that a rendered hand spans.
        stretched: Fraction of rendered hands that are distorted like a non-square image that `predict` has resized.
        reuse_files: If a class has too few cutouts for all splits, or there are too few backgrounds, composite
            held-out images from the training files. Their score then does not measure generalization to new files.
    """

    def __init__(
        self,
        cutouts: Path | None = None,
        backgrounds: Path | None = None,
        masks: bool = False,
        size: int = 40,
        grey: bool = True,
        per_class: int = 1600,
        test_per_class: int = 1000,
        val_size: int | float = 0.125,
        camera: bool = False,
        tilt: float = 12.0,
        fill: tuple[float, float] = (0.7, 0.9),
        stretched: float = 0.0,
        reuse_files: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(val_size=val_size, **kwargs)
        check_argument(16 <= size <= 512, f"--data.size must be in [16, 512], got {size}.")
        check_argument(per_class >= 1, f"--data.per_class must be >= 1, got {per_class}.")
        check_argument(test_per_class >= 1, f"--data.test_per_class must be >= 1, got {test_per_class}.")
        check_argument(0 <= tilt <= 180, f"--data.tilt must be in [0, 180] degrees, got {tilt}.")
        check_argument(
            0 < fill[0] <= fill[1] <= 1, f"--data.fill must be [min, max] with 0 < min <= max <= 1, got {list(fill)}."
        )
        check_argument(0 <= stretched <= 1, f"--data.stretched must be a fraction in [0, 1], got {stretched}.")
        self.cutouts = cutouts
        self.backgrounds = backgrounds
        self.masks = masks
        self.size = size
        self.grey = grey
        self.per_class = per_class
        self.test_per_class = test_per_class
        self.camera = camera
        self.tilt = tilt
        self.fill = fill
        self.stretched = stretched
        self.reuse_files = reuse_files
        self._notes: list[str] = []

    def load(self) -> Splits:
        objects = self._read_cutouts_by_split(self.cutouts) if self.cutouts else self._render_cutouts_by_split()
        side = math.ceil(BACKGROUND_SCALE * self.size)
        backgrounds = (
            self._read_backgrounds_by_split(self.backgrounds, side)
            if self.backgrounds
            else _render_split_backgrounds(objects, side)
        )
        composites = {split: self._create_composite_dataset(objects[split], backgrounds[split]) for split in objects}
        generated_train = composites.pop("train") if self.generation else None
        materialized = {
            split: Arrays.from_batch(
                dataset.materialize_samples(seeds.create_generator(0, f"pasting {split}")), dataset.target_type
            )
            for split, dataset in composites.items()
        }
        classes = ("background", "object" if self.cutouts else "hand") if self.masks else objects["train"].classes
        return Splits(generated_train or materialized["train"], materialized.get("val"), materialized["test"], classes)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the user's files. Everything else is generated from the settings."""
        parts = []
        for path in filter(None, (self.cutouts, self.backgrounds)):
            root, names = (path, list_files(path).images) if path.is_dir() else (path.parent, [path.name])
            parts += [*names, *compute_file_digests(root, names), "/"]
        return compute_fingerprint(parts)

    def format_summary(self) -> str:
        summary = super().format_summary()
        root_notes = [f"{self.root} is not read. Specify files with --data.cutouts or --data.backgrounds."]
        return "\n".join([summary, *self._notes, *(root_notes if self.root else ())])

    def _get_counts_per_class(self, class_count: int) -> dict[str, int]:
        """Return the number of images per class in each non-empty split."""
        val_count = math.ceil(self.val_size / class_count if self.val_size >= 1 else self.val_size * self.per_class)
        counts = zip(SPLITS, (self.per_class, val_count, self.test_per_class), strict=True)
        return {split: count for split, count in counts if count}

    def _render_cutouts_by_split(self) -> dict[str, Cutouts]:
        return {
            split: render_hands(
                count, self.size, _derive_split_seed(split, "hands"), self.tilt, self.fill, self.stretched
            )
            for split, count in self._get_counts_per_class(len(CLASSES)).items()
        }

    def _read_cutouts_by_split(self, directory: Path) -> dict[str, Cutouts]:
        images, labels, directory_names = read_cutouts(directory, self.size)
        classes = names = directory_names
        paths = list(list_cutouts(directory))
        indices_by_class = [(labels == label).nonzero()[:, 0].tolist() for label in range(len(names))]
        if self.run_spec and not self.masks:
            classes = self.run_spec.classes
            names = tuple(match_class_names(names, classes).values())
            check_known_classes(dict.fromkeys(names, str(directory)), classes)
            labels = torch.tensor([classes.index(name) for name in names])[labels]
        elif not self.run_spec:
            check_argument(
                self.masks or len(names) > 1, f"{directory} contains only one class. Create one subdirectory per class."
            )
            splits = {parsed.split for parsed in map(parse_split_name, names) if parsed and parsed.is_definite}
            check_argument(
                len(splits) < 2,
                f"The subdirectories of --data.cutouts {directory} are splits, not classes. "
                "Specify the training directory.",
            )
        keys = compute_file_keys(directory, paths, images)
        indices_by_description = {
            f"cutout(s) of {name}": indices for name, indices in zip(directory_names, indices_by_class, strict=True)
        }
        class_splits = self._split_source_files("cutouts", indices_by_description, keys, images)
        self._notes.insert(0, f"The images are composited from {len(labels):,} cutouts.")
        objects = {}
        for split, count in self._get_counts_per_class(len(classes)).items():
            selected = _interleave_groups(
                [indices_by_split[split] for indices_by_split in class_splits if len(indices_by_split[split])], count
            )
            objects[split] = Cutouts(images[selected], labels[selected], classes)
        return objects

    def _read_backgrounds_by_split(self, directory: Path, side: int) -> dict[str, Tensor]:
        paths = find_image_files(directory)
        crops = read_backgrounds(directory, side, math.ceil(BACKGROUND_CROP_COUNT / len(paths)))
        keys = compute_file_keys(directory, paths, crops[:, 0])
        (indices_by_split,) = self._split_source_files("backgrounds", {"background(s)": list(range(len(paths)))}, keys)
        return {split: crops[indices].flatten(0, 1) for split, indices in indices_by_split.items()}

    def _split_source_files(
        self,
        option: str,
        indices_by_description: dict[str, list[int]],
        keys: Sequence[FileKeys],
        cutouts: Tensor | None = None,
    ) -> list[dict[str, Tensor]]:
        """Split each class of the files of --data.`option`, as in the run's record if there is one.

        If their images `cutouts` are given, a new run keeps near-duplicates in one split.
        """
        splits = list(self._get_counts_per_class(1))
        if recorded := self.conventions.get(f"{option}_splits") if self.run_spec else None:
            class_splits = [restore_file_splits(indices, keys, recorded) for indices in indices_by_description.values()]
            train_count = sum(len(indices_by_split["train"]) for indices_by_split in class_splits)
            is_complete = train_count == len(recorded["train"])
            check_argument(is_complete or not self.is_resuming, f"Training files are missing from --data.{option}.")
            check_argument(
                any(indices_by_split["test"] for indices_by_split in class_splits),
                f"The run was trained on every file in --data.{option}.",
            )
            # Files that are only scored have no training split, so the test files are used for it.
            class_splits = [
                {split: indices_by_split.get(split) or indices_by_split["test"] for split in splits}
                for indices_by_split in class_splits
            ]
        else:
            class_splits = [
                self._split_source_files_of_class(indices, keys, description, cutouts)
                for description, indices in indices_by_description.items()
            ]
            if not self.run_spec:
                self.conventions[f"{option}_splits"] = {
                    split: [keys[index] for indices_by_split in class_splits for index in indices_by_split[split]]
                    for split in splits
                }
        return [
            {split: torch.tensor(indices_by_split[split], dtype=torch.long) for split in splits}
            for indices_by_split in class_splits
        ]

    def _split_source_files_of_class(
        self, indices: list[int], keys: Sequence[FileKeys], description: str, cutouts: Tensor | None
    ) -> dict[str, list[int]]:
        held_out_splits = ("test", "val") if self.val_size else ("test",)
        if self.run_spec:
            # A run of format 1 has no record, and was split with its copies.
            return assign_file_groups_to_splits([[index] for index in indices], held_out_splits)
        distinct = remove_pixel_identical_files(indices, keys)
        if copy_count := len(indices) - len(distinct):
            self._notes.append(f"{copy_count:,} {description} are duplicates and are not used.")
        if len(distinct) <= len(held_out_splits):
            remedy = "Add files, set --data.val_size 0," if len(distinct) > 1 else "Add files,"
            check_argument(
                self.reuse_files,
                f"There are only {len(distinct)} distinct {description}, too few to hold any out for "
                f"{held_out_splits[len(distinct) - 1]}. {remedy} or set --data.reuse_files true to score on new "
                "compositions of the training files.",
            )
            self._notes.append(f"--data.reuse_files: held-out images use the {description} that training uses.")
        groups = [[index] for index in distinct]
        if cutouts is not None and len(distinct) > len(held_out_splits):
            similar_groups = group_similar_cutouts(distinct, cutouts)
            if len(similar_groups) > len(held_out_splits):
                groups = similar_groups
            else:
                self._notes.append(
                    f"Warning: the {len(distinct):,} {description} form only {len(similar_groups)} group(s) of "
                    "near-duplicates, so the splits share groups and held-out scores are optimistic."
                )
        return assign_file_groups_to_splits(groups, held_out_splits)

    def _create_composite_dataset(self, objects: Cutouts, backgrounds: Tensor) -> CompositeDataset:
        images = objects.images
        if self.grey:
            images = torch.cat([rgb_to_grayscale(images[:, :3]), images[:, 3:]], 1)
            backgrounds = rgb_to_grayscale(backgrounds)
        return CompositeDataset(images, objects.labels, backgrounds, self.masks, self.camera)


def _render_split_backgrounds(objects: dict[str, Cutouts], side: int) -> dict[str, Tensor]:
    return {
        split: render_backgrounds(
            min(MAX_RENDERED_BACKGROUNDS, len(cutouts.labels)), side, _derive_split_seed(split, "scenes")
        )
        for split, cutouts in objects.items()
    }


def _derive_split_seed(split: str, stream_name: str) -> int:
    return seeds.derive_seed(0, f"{split} {stream_name}")


def _interleave_groups(groups: list[Tensor], count: int) -> Tensor:
    """Interleave `groups`, repeating each to the length of the longest or to `count`, whichever is greater."""
    positions = torch.arange(max(count, *map(len, groups)))
    return torch.stack([group[positions % len(group)] for group in groups], 1).flatten()
