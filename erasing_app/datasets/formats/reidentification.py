"""Index the layout of Market-1501, DukeMTMC-reID and CUHK03-NP: three directories, identity and camera in names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from erasing_app.datasets.indexing.inspection import inspect_files, inspect_image
from erasing_app.errors import check_argument
from erasing_app.io.directories import has_image_extension, list_directory, list_files, walk_files
from erasing_app.structures.batch import JUNK_IDENTITY

ReIDDatasetName = Literal["market1501", "duke", "cuhk03-labeled", "cuhk03-detected"]
SPLIT_DIRECTORIES = ("bounding_box_train", "query", "bounding_box_test")
_MAX_SEARCH_DEPTH = 4
_IMAGE_NAME = re.compile(r"(-1|\d{1,9})_c(\d{1,9})(?!\d)", re.IGNORECASE)


class ReIDRecord(NamedTuple):
    """An image's path relative to the dataset directory, with its identity and camera."""

    name: str
    identity: int
    camera: int


class ReIDIndex(NamedTuple):
    """A dataset's records without junk images, and the reason for each skipped file."""

    directory: Path
    train: list[ReIDRecord]
    queries: list[ReIDRecord]
    gallery: list[ReIDRecord]
    skipped: dict[str, str]


def index_reid_dataset(root: Path, name: ReIDDatasetName | None, needs_training: bool = True) -> ReIDIndex:
    """Index the dataset `name` under `root`, or the only one. Its training split is required if `needs_training`."""
    required = SPLIT_DIRECTORIES if needs_training else SPLIT_DIRECTORIES[1:]
    directory = _select_dataset_directory(root, name, required)
    images, skipped = list_files(directory)
    files = [
        image for split_directory in SPLIT_DIRECTORIES for image in images if image.startswith(f"{split_directory}/")
    ]
    skipped |= dict.fromkeys(sorted(set(images) - set(files)), f"outside {', '.join(SPLIT_DIRECTORIES)}")
    records_by_split: dict[str, list[ReIDRecord]] = {split_directory: [] for split_directory in SPLIT_DIRECTORIES}
    for file, metadata in inspect_files(directory, files, inspect_image).items():
        if not (match := _IMAGE_NAME.match(file.rpartition("/")[2])):
            skipped[file] = "not named PERSON_cCAMERA…, as in 0002_c1_000451.jpg"
        elif "problem" in metadata:
            skipped[file] = f"unreadable: {metadata['problem']}"
        elif int(match[1]) == JUNK_IDENTITY:
            skipped[file] = "marked as junk: person -1"
        else:
            records_by_split[file.partition("/")[0]].append(ReIDRecord(file, int(match[1]), int(match[2])))
    for split_directory in required:
        check_argument(
            records_by_split[split_directory],
            f"{directory / split_directory} has no readable image named like 0002_c1_000451.jpg (identity, camera).",
        )
    train, queries, gallery = records_by_split.values()
    check_argument(
        count_matched_queries(queries, gallery),
        f"No query in {directory} has a match from another camera in bounding_box_test. Check the file names.",
    )
    return ReIDIndex(directory, train, queries, gallery, skipped)


def count_matched_queries(queries: Sequence[ReIDRecord], gallery: Sequence[ReIDRecord]) -> int:
    """Count the queries whose identity occurs in `gallery` with a different camera."""
    cameras = defaultdict(set)
    for record in gallery:
        cameras[record.identity].add(record.camera)
    return sum(bool(cameras[query.identity] - {query.camera}) for query in queries)


def _select_dataset_directory(root: Path, name: ReIDDatasetName | None, required: Sequence[str]) -> Path:
    name_by_directory = {
        directory: _identify_dataset(directory) for directory in _find_dataset_directories(root, 0, required)
    }
    check_argument(
        name_by_directory, f"No directory under {root} contains all of {', '.join(required)}. Check --data.root."
    )
    matches = [directory for directory, dataset_name in name_by_directory.items() if name in (None, dataset_name)]
    matches = matches or [directory for directory, dataset_name in name_by_directory.items() if dataset_name is None]
    description = ", ".join(
        f"{directory} ({dataset_name or 'unknown dataset'})" for directory, dataset_name in name_by_directory.items()
    )
    check_argument(matches, f"There is no {name} under {root}, only {description}. Check --data.root and --data.name.")
    check_argument(
        len(matches) == 1, f"There are several datasets: {description}. Choose one with --data.name or --data.root."
    )
    return matches[0]


def _find_dataset_directories(directory: Path, depth: int, required: Sequence[str]) -> Iterator[Path]:
    subdirectory_names = list_directory(directory)[0]
    if set(required) <= set(subdirectory_names):
        yield directory
    elif depth < _MAX_SEARCH_DEPTH:
        for name in subdirectory_names:
            yield from _find_dataset_directories(directory / name, depth + 1, required)


def _identify_dataset(directory: Path) -> str | None:
    if (variant := directory.resolve().name.lower()) in ("labeled", "detected"):
        return f"cuhk03-{variant}"
    first_name = next(filter(has_image_extension, walk_files(directory / "query")), "")
    if re.match(r"\d+_c\ds\d", first_name):
        return "market1501"
    return "duke" if re.match(r"\d+_c\d_f\d", first_name) else None
