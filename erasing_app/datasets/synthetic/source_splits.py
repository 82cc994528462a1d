"""Splitting of the cutout or background files from which images are composited, so that no file is in two splits."""

import hashlib
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from erasing_app.datasets.fingerprint import compute_file_digests
from erasing_app.datasets.near_duplicates.matching import compute_signature, group_near_duplicates
from erasing_app.runtime import seeds

HELD_OUT_FRACTION = 0.15
"""The fraction of the file groups in the test split, and also in the validation split."""

FileKeys = list[str]
"""The digests of a file and of its decoded pixels. Files with either in common are copies."""


def compute_file_keys(directory: Path, paths: Sequence[Path], images: Tensor) -> list[FileKeys]:
    """Return the keys of `paths` under `directory`, whose decoded pixels are `images`."""
    root = directory if directory.is_dir() else directory.parent
    digests = compute_file_digests(root, [path.relative_to(root).as_posix() for path in paths])
    return [
        [digest, hashlib.sha256(image.numpy().tobytes()).hexdigest()[:32]]
        for digest, image in zip(digests, images, strict=True)
    ]


def remove_pixel_identical_files(indices: Sequence[int], keys: Sequence[FileKeys]) -> list[int]:
    """Return `indices` without the files whose pixels equal those of an earlier one."""
    index_by_pixels: dict[str, int] = {}
    for index in indices:
        index_by_pixels.setdefault(keys[index][1], index)
    return list(index_by_pixels.values())


def group_similar_cutouts(indices: Sequence[int], cutouts: Tensor) -> list[list[int]]:
    """Partition `indices` of the RGBA images `cutouts` into groups of near-duplicates, ordered by first member."""
    signatures = []
    for index in indices:
        cutout = to_pil_image(cutouts[index])
        background = Image.new("RGBA", cutout.size, "gray")
        signatures.append(compute_signature(Image.alpha_composite(background, cutout)))
    groups: dict[int, list[int]] = {}
    for index, group_index in zip(indices, group_near_duplicates(signatures).tolist(), strict=True):
        groups.setdefault(group_index, []).append(index)
    return list(groups.values())


def assign_file_groups_to_splits(groups: Sequence[list[int]], held_out_splits: Sequence[str]) -> dict[str, list[int]]:
    """Assign each group of file indices to one of `held_out_splits` or to "train".

    If there are too few groups, held-out splits share the training files.
    """
    order = torch.randperm(len(groups), generator=seeds.create_generator(0, "dealing"))
    remaining = [groups[position] for position in order.tolist()]
    count = max(1, round(HELD_OUT_FRACTION * len(remaining)))
    indices_by_split = {}
    for split in held_out_splits:
        indices_by_split[split] = list(chain.from_iterable(remaining[:count]))
        remaining = remaining[count:] or remaining
    return indices_by_split | {"train": list(chain.from_iterable(remaining))}


def restore_file_splits(
    indices: Sequence[int], keys: Sequence[FileKeys], recorded: dict[str, list[FileKeys]]
) -> dict[str, list[int]]:
    """Return the files of each `recorded` split. A held-out split with none present gets all unseen files."""
    index_by_key = {key: index for index in reversed(indices) for key in keys[index]}
    indices_by_split = {}
    for split, recorded_keys in recorded.items():
        matches = [index_by_key.get(pixels, index_by_key.get(digest)) for digest, pixels in recorded_keys]
        indices_by_split[split] = [index for index in matches if index is not None]
    trained_keys = {key for file_keys in recorded["train"] for key in file_keys}
    unseen = [index for index in indices if trained_keys.isdisjoint(keys[index])]
    return {
        split: split_indices if split_indices or split == "train" else unseen
        for split, split_indices in indices_by_split.items()
    }
