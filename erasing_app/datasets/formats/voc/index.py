"""Index images with PASCAL VOC annotations: the official datasets or a custom directory."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from erasing_app.datasets.formats.voc.annotations import inspect_annotation
from erasing_app.datasets.indexing.class_names import match_class_names
from erasing_app.datasets.indexing.index import DatasetIndex, create_index_entry
from erasing_app.datasets.indexing.inspection import FileMetadata, inspect_files, inspect_image
from erasing_app.datasets.indexing.label_orientation import ImageAndLabelGeometry
from erasing_app.datasets.splits.directory_names import to_casefolded_key
from erasing_app.errors import UserError, check_argument

BOX_TOLERANCE = 2
"""The number of pixels by which a box may exceed the image bounds without a note in the summary."""
MAX_LISTED_BOXES = 5
# By EXIF orientation, where a point of the stored pixels is in the upright image, in fractions of the sides.
_UPRIGHT_TRANSFORMS: dict[int, Callable[[float, float], tuple[float, float]]] = {
    1: lambda x, y: (x, y),
    2: lambda x, y: (1 - x, y),
    3: lambda x, y: (1 - x, 1 - y),
    4: lambda x, y: (x, 1 - y),
    5: lambda x, y: (y, x),
    6: lambda x, y: (1 - y, x),
    7: lambda x, y: (1 - y, 1 - x),
    8: lambda x, y: (y, 1 - x),
}


class ObjectAnnotation(NamedTuple):
    """An annotated object. `box` is (left, top, right, bottom) as fractions of the upright image's size."""

    name: str
    box: tuple[float, ...]
    difficult: bool


def index_voc_dataset(
    root: Path,
    index: DatasetIndex,
    pairs: Mapping[str, tuple[str, str]],
    select_stored: Callable[[Mapping[str, ImageAndLabelGeometry]], Collection[str]],
) -> dict[str, list[ObjectAnnotation]]:
    """Add the usable images to `index`, with their annotation files as labels, and return the objects in each.

    Args:
        root: The dataset's directory.
        index: The index to fill.
        pairs: The split and annotation file of each image.
        select_stored: Returns the images whose boxes refer to the stored pixels, not to the upright image.
    """
    image_metadata = inspect_files(root, list(pairs), inspect_image)
    annotations = inspect_files(root, [xml_name for _, xml_name in pairs.values()], inspect_annotation)
    failures = {}

    def skip_pair(name: str, paired_name: str, reason: str) -> None:
        failures[name] = index.skipped[name] = reason
        index.skipped[paired_name] = f"paired with a skipped file: {name}"

    geometries = {}
    for name, (_, xml_name) in pairs.items():
        image = image_metadata[name]
        annotation = annotations[xml_name]
        if "problem" in image:
            skip_pair(name, xml_name, f"unreadable: {image['problem']}")
        elif "problem" in annotation:
            skip_pair(xml_name, name, f"unreadable: {annotation['problem']}")
        else:
            orientation = image["orientation"] if annotation["objects"] else 1
            geometries[name] = ImageAndLabelGeometry(orientation, image["size"], annotation["size"])
    stored_names = select_stored(geometries)
    objects: dict[str, list[ObjectAnnotation]] = {}
    clipped_boxes: list[str] = []
    for name in geometries:
        split, xml_name = pairs[name]
        try:
            objects[name], out_of_bounds = _convert_voc_object_annotations(
                image_metadata[name], annotations[xml_name], name in stored_names
            )
        except ValueError as error:
            skip_pair(xml_name, name, str(error))
            continue
        clipped_boxes += [f"  {xml_name}: {box}" for box in out_of_bounds]
        index.entries.append(create_index_entry(name, split, xml_name, image_metadata[name]))
    example = next((f" ({name}: {reason})" for name, reason in failures.items()), "")
    check_argument(any(objects.values()), f"No image under {root} has a usable box{example}. Check the XML files.")
    if clipped_boxes:
        index.notes += [
            f"{len(clipped_boxes):,} box(es) exceed the image bounds and are clipped:",
            *clipped_boxes[:MAX_LISTED_BOXES],
        ]
    return objects


def unify_class_names(
    index: DatasetIndex,
    objects: Mapping[str, list[ObjectAnnotation]],
    run_classes: Sequence[str],
    case_sensitive: bool | None,
) -> dict[str, list[ObjectAnnotation]]:
    """Return `objects` with one spelling of each class, which is the run's if there is one, and set `index.classes`."""
    counts = Counter((annotation.name, entry.split) for entry in index.entries for annotation in objects[entry.name])
    known_names = run_classes or _select_class_name_spellings(counts, case_sensitive)
    matches = match_class_names({name for name, _ in counts}, () if case_sensitive else known_names)
    index.classes = tuple(sorted(set(matches.values())))
    return {
        image: [annotation._replace(name=matches[annotation.name]) for annotation in annotations]
        for image, annotations in objects.items()
    }


def _select_class_name_spellings(counts: Counter[tuple[str, str]], case_sensitive: bool | None) -> list[str]:
    """Return the most frequent spelling of each class, from the training split if it occurs there."""
    spellings = defaultdict(list)
    for name, split in sorted(counts, key=lambda key: (key[1] != "train", -counts[key], key)):
        spellings[to_casefolded_key(name), split].append(name)
    selected: dict[str, str] = {}
    for (key, _), names in spellings.items():
        if len(names) > 1 and case_sensitive is None:
            raise UserError(
                f"The class names {names[0]!r} and {names[1]!r} differ only in letter case. Set "
                "--data.case_sensitive_classes false if they are one class, or true if they are different classes."
            )
        selected.setdefault(key, names[0])
    return list(selected.values())


def check_splits_have_annotated_objects(root: Path, index: DatasetIndex) -> None:
    """Raise `UserError` if a split has no object to train on or to score."""
    notes = ["The table counts the objects that are not difficult."]
    if untrained := [name for name in index.classes if not index.counts[name, "train"]]:
        notes.append(f"These classes have no object to train on, so their AP will be 0: {', '.join(untrained[:10])}.")
    index.notes = [*notes, *index.notes]
    if empty_splits := {entry.split for entry in index.entries} - {split for _, split in index.counts}:
        split = min(empty_splits)
        remedy = "Add images, or set --data.val_size 0." if split == "val" else "Add images with objects."
        raise UserError(f"The {split} images under {root} show no object that is not difficult. {remedy}")


def _convert_voc_object_annotations(
    image: FileMetadata, annotation: FileMetadata, is_stored: bool
) -> tuple[list[ObjectAnnotation], list[str]]:
    """Return the objects and a description of each out-of-bounds box. Raise `ValueError` if `annotation` is invalid."""
    upright_size = image["size"]
    stored_size = upright_size[::-1] if image["orientation"] >= 5 else upright_size
    height, width = stored_size if is_stored else upright_size
    if annotation["size"] not in (None, upright_size, stored_size):
        stated_size = f"{annotation['size'][1]}x{annotation['size'][0]}"
        raise ValueError(f"its size is wrong: {stated_size}, and the image is {width}x{height}")
    to_upright = _UPRIGHT_TRANSFORMS[image["orientation"] if is_stored else 1]
    objects = []
    out_of_bounds = []
    for name, corners, difficult in annotation["objects"]:
        xmin, ymin, xmax, ymax = corners
        description = f"{name[:40]!r} from ({xmin:g}, {ymin:g}) to ({xmax:g}, {ymax:g}) in {width}x{height}"
        if xmax < xmin or ymax < ymin:
            raise ValueError(f"a box is empty, as its corners are swapped: {description}")
        if xmin > width or ymin > height or min(xmax, ymax) < 0:
            raise ValueError(f"a box is outside its image: {description}")
        if max(corners) <= 1 and min(corners) < 1:
            raise ValueError(f"a box is empty, or its coordinates are fractions instead of pixels: {description}")
        if min(xmin, ymin) < -BOX_TOLERANCE or xmax > width + BOX_TOLERANCE or ymax > height + BOX_TOLERANCE:
            out_of_bounds.append(description)
        # Pixels are counted from 1, and both ends belong to the box. Tools that count from 0 write 0 for the first.
        top_left = to_upright(max(xmin - 1, 0) / width, max(ymin - 1, 0) / height)
        bottom_right = to_upright(min(max(xmax, 1) / width, 1), min(max(ymax, 1) / height, 1))
        xs, ys = zip(top_left, bottom_right, strict=True)
        objects.append(ObjectAnnotation(name, (min(xs), min(ys), max(xs), max(ys)), difficult))
    return objects, out_of_bounds
