"""Read the labels of ImageNet's flat validation directory from the devkit, Kaggle or Caffe files."""

import io
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from erasing_app.errors import UserError, check_argument
from erasing_app.io.directories import get_stem, list_directory

_GROUND_TRUTH_FILE = "ILSVRC2012_validation_ground_truth.txt"
_LABEL_FILES = ("LOC_val_solution.csv", "imagenet_2012_validation_synset_labels.txt", "val.txt", _GROUND_TRUTH_FILE)
_CLASS_MAPPING_FILES = ("map_clsloc.txt", "meta.mat")
_WORDNET_ID = re.compile("n[0-9]{8}")
_NUMBER = re.compile(r"([0-9]{1,9})(\.0+)?")
_ILSVRC_CLASS_COUNT = 1000


def read_validation_labels(
    root: Path, val_directory: Path, image_names: Sequence[str], classes: Sequence[str]
) -> list[str]:
    """Return the class of each of the sorted `image_names` in `val_directory`."""
    name_prefixes = [image_name.partition("_")[0] for image_name in image_names]
    if set(name_prefixes) <= set(classes):  # named like training images: n01440764_10026.JPEG
        return name_prefixes
    files = _read_label_files(root, val_directory)
    last_error = UserError(
        f"{val_directory} has no class directories, and {root} has no labels for it. "
        "Put ILSVRC2012_devkit_t12.tar.gz (extracted or not) or LOC_val_solution.csv there."
    )
    for name in filter(files.__contains__, _LABEL_FILES):
        try:
            # The official numbers are not the order of the class directories: the devkit maps them to WordNet ids.
            class_by_number = (
                _read_devkit_classes(files)
                if name == _GROUND_TRUTH_FILE
                else _infer_class_numbers(files[name], name, classes)
            )
            return parse_imagenet_validation_labels(files[name], name, image_names, class_by_number)
        except UserError as error:
            last_error = error
    raise last_error


def parse_imagenet_validation_labels(
    data: bytes, name: str, image_names: Sequence[str], class_by_number: dict[int, str]
) -> list[str]:
    """Parse lines of `image class`, or of `class` for images numbered from 1. A class is a name or a number."""
    rows = _parse_label_file_rows(data, name)
    stems = [get_stem(image_name) for image_name in image_names]
    is_positional = all(len(row) < 2 for row in rows)
    label_by_stem = (
        _match_label_rows_by_position(rows, name, stems)
        if is_positional
        else _match_label_rows_to_images(rows, name, stems)
    )
    labels = []
    for image_name, stem in zip(image_names, stems, strict=True):
        label = label_by_stem.get(stem, "")
        if number := _NUMBER.fullmatch(label):
            label = class_by_number.get(int(number[1]), "")
        check_argument(label, f"{name} gives no known class for {image_name}. Download that file again.")
        labels.append(label)
    return labels


def _parse_label_file_rows(data: bytes, name: str) -> list[list[str]]:
    """Split each line into values. None contains a delimiter, and Kaggle's second column has spaces between values."""
    check_argument(b"\0" not in data, f"{name} is not UTF-8 text. Save it as UTF-8.")
    return [re.findall(r"[^\s,;|\"']+", line) for line in data.decode("utf-8-sig", "replace").strip().splitlines()]


def _match_label_rows_to_images(rows: Sequence[list[str]], name: str, stems: Sequence[str]) -> dict[str, str]:
    stem_by_key = {stem.casefold(): stem for stem in stems}
    label_by_stem: dict[str, str] = {}
    for row in rows:
        keys = [get_stem(value.replace("\\", "/")).casefold() for value in row]
        column = next((index for index, key in enumerate(keys) if key in stem_by_key), None)
        if column is None or len(row) < 2:
            continue
        stem = stem_by_key[keys[column]]
        label = next(filter(_WORDNET_ID.fullmatch, row), row[(column + 1) % len(row)])
        previous = label_by_stem.setdefault(stem, label)
        check_argument(previous == label, f"{name} gives {stem} two classes, {previous} and {label}. Remove one line.")
    return label_by_stem


def _match_label_rows_by_position(rows: Sequence[list[str]], name: str, stems: Sequence[str]) -> dict[str, str]:
    check_argument(
        all(rows), f"{name} has one class on each line, but an empty line. Remove it, or download that file again."
    )
    has_header = len(rows) > 1 and _is_imagenet_label(rows[1][0]) and not _is_imagenet_label(rows[0][0])
    rows = rows[1:] if has_header else rows
    label_by_stem = {}
    for position, stem in enumerate(stems):
        number = re.search(r"_val_([0-9]{1,9})$", stem)
        if not number and len(rows) != len(stems):
            continue
        index = int(number[1]) - 1 if number else position
        if 0 <= index < len(rows):
            label_by_stem[stem] = rows[index][0]
    return label_by_stem


def _is_imagenet_label(value: str) -> bool:
    return bool(_NUMBER.fullmatch(value) or _WORDNET_ID.fullmatch(value))


def _infer_class_numbers(data: bytes, name: str, classes: Sequence[str]) -> dict[int, str]:
    """Return the class that each number in a list stands for: one of ImageNet-1k, unless only `classes` fit."""
    rows = [row for row in _parse_label_file_rows(data, name) if row and not any(map(_WORDNET_ID.fullmatch, row))]
    numbers = [int(match[1]) for row in rows if (match := _NUMBER.fullmatch(row[-1]))]
    if not numbers or not all(map(_WORDNET_ID.fullmatch, classes)):
        return dict(enumerate(classes))
    max_number = max(numbers)
    is_subset = len(classes) < _ILSVRC_CLASS_COUNT
    check_argument(
        max_number != _ILSVRC_CLASS_COUNT and max_number < max(len(classes), _ILSVRC_CLASS_COUNT),
        f"{name} has the class index {max_number}, but Caffe's indices are 0 to 999. Use LOC_val_solution.csv instead.",
    )
    check_argument(
        not (is_subset and max_number == len(classes) and min(numbers) == 1),
        f"The class indices in {name} are 1 to {max_number}. Number the classes from 0, or give their WordNet ids.",
    )
    if max_number > _ILSVRC_CLASS_COUNT or max_number < len(classes) <= _ILSVRC_CLASS_COUNT:
        return dict(enumerate(classes))
    from timm.data import ImageNetInfo

    return dict(enumerate(ImageNetInfo("imagenet-1k").label_names()))


def _read_devkit_classes(files: dict[str, bytes]) -> dict[int, str]:
    check_argument(
        files.keys() & set(_CLASS_MAPPING_FILES),
        f"The numbers in {_GROUND_TRUTH_FILE} need the devkit's meta.mat. Put it in the same directory.",
    )
    if "map_clsloc.txt" in files:
        rows = re.findall(rb"(n[0-9]{8}) ([0-9]{1,9})", files["map_clsloc.txt"])
        return {int(number): name.decode() for name, number in rows}
    from scipy.io import loadmat

    try:
        synsets = loadmat(io.BytesIO(files["meta.mat"]), simplify_cells=True)["synsets"]
        return {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
    except Exception as error:  # SciPy raises many exception types for a damaged file.
        raise UserError(f"meta.mat is not the devkit's class list ({error}). Download the devkit again.") from error


def _read_label_files(root: Path, val_directory: Path) -> dict[str, bytes]:
    """Return the label files in `val_directory`, its parents up to `root`, and any devkit in those, by name."""
    directories = [val_directory, *(directory for directory in val_directory.parents if directory.is_relative_to(root))]
    files = {}
    for directory in directories:
        subdirectory_names, names = list_directory(directory)
        directories += [directory / name for name in subdirectory_names if "devkit" in name.lower() or name == "data"]
        for name in names:
            if name in _LABEL_FILES + _CLASS_MAPPING_FILES:
                files[name] = (directory / name).read_bytes()
            elif "devkit" in name and name.endswith((".tar.gz", ".tgz", ".tar")):
                files |= _read_devkit_archive(directory / name)
    return files


def _read_devkit_archive(path: Path) -> dict[str, bytes]:
    try:
        with tarfile.open(path) as archive:
            return {
                name: file.read(1 << 26)
                for member in archive
                if (name := PurePosixPath(member.name).name) in (_GROUND_TRUTH_FILE, *_CLASS_MAPPING_FILES)
                and (file := archive.extractfile(member))
            }
    except Exception as error:  # tarfile and its decompressors raise many exception types.
        raise UserError(f"{path} is truncated or damaged ({error}). Download it again.") from error
