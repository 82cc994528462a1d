"""Index a directory of images with one subdirectory per class."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from erasing_app.datasets.indexing.class_names import MAX_LISTED_CLASSES, match_class_names
from erasing_app.datasets.indexing.index import DatasetIndex, create_index_entry
from erasing_app.datasets.indexing.inspection import inspect_files, inspect_image
from erasing_app.datasets.splits.directory_names import (
    Directory,
    SplitOverrides,
    find_split_directories,
    format_split_overrides_flag,
    is_generic_directory_name,
    is_unlabeled_directory_name,
    parse_split_name,
    to_casefolded_key,
)
from erasing_app.errors import UserError, check_argument
from erasing_app.io.directories import list_files

_UNLABELED = "unlabeled: in no class directory"
_DATASET_NAME = re.compile(r"(data|dataset|images)([\W_].*)?", re.IGNORECASE)


def index_class_directories(
    root: Path, overrides: SplitOverrides | None = None, run_classes: Sequence[str] = (), is_recorded: bool = False
) -> DatasetIndex:
    """Index the readable images under `root`, each with its class and the split that its directories give it.

    Args:
        root: The dataset's directory.
        overrides: The value of `--data.split_directories`.
        run_classes: The classes of a stored run, to which directory names are matched. Empty for a new run.
        is_recorded: Whether `root` is that run's own data.
    """
    listing = list_files(root)
    tree = find_split_directories(listing.images, overrides, is_recorded=is_recorded, class_names=run_classes)
    layout = _ClassLayout(root, tree, run_classes, overrides or {})
    targets = layout.targets
    if not targets or (layout.has_unlabeled_training_split and not run_classes):
        raise _create_unlabeled_error(root, listing.images, listing.get_other_files())
    index = DatasetIndex(skipped=listing.skipped, root=root)
    index.skipped |= {name: layout.reasons.get(name, _UNLABELED) for name in listing.images if name not in targets}
    for name, metadata in inspect_files(
        root, [name for name in listing.images if name in targets], inspect_image
    ).items():
        if "problem" in metadata:
            index.skipped[name] = f"unreadable: {metadata['problem']}"
        else:
            index.entries.append(create_index_entry(name, *targets[name], metadata))
    index.classes = tuple(sorted({label for _, label in targets.values()}))
    check_argument(
        len(index.classes) >= 2 or run_classes,
        f"{root} contains only one class of images, {index.classes[0]!r}. "
        "Give each of two or more classes a subdirectory, directly or under train/, val/ and test/.",
    )
    unreadable_classes = set(index.classes) - {entry.label for entry in index.entries}
    if unreadable_classes and not (run_classes and index.entries):
        name, label = next((name, label) for name, (_, label) in targets.items() if label in unreadable_classes)
        raise UserError(
            f"The class {label!r} has no readable image ({name} is {index.skipped[name]}). Replace the files."
        )
    return index


def _create_unlabeled_error(root: Path, images: Sequence[str], other_files: Sequence[str]) -> UserError:
    if not images:
        return UserError(f"{root} contains no class of images: there are no images in it. Check --data.root.")
    csv_names = [name for name in other_files if name.lower().endswith(".csv")]
    csv_directory = csv_names[0].rpartition("/")[0] if csv_names else ""
    example = next((name for name in images if name.startswith(csv_directory)), images[0])
    cause = f" Labels in a CSV file such as {csv_names[0]} are not supported yet." if csv_names else ""
    return UserError(
        f"{root} contains no class of images: images such as {example} are in no class directory.{cause} "
        "Put the images of each class in a subdirectory, as in cat/1.jpg or train/cat/1.jpg."
    )


class _ClassLayout:
    """Finds the class directories in a tree whose splits are known.

    Attributes:
        targets: The split and class of each labeled image.
        reasons: Why an image has no target, if not because it is outside the class directories.
    """

    def __init__(self, root: Path, tree: Directory, run_classes: Sequence[str], overrides: SplitOverrides) -> None:
        self.targets: dict[str, tuple[str, str]] = {}
        self.reasons: dict[str, str] = {}
        self.has_unlabeled_training_split = False
        self._root = root
        self._class_names = set(run_classes)
        self._is_new_run = not run_classes
        self._declared_keys = {
            to_casefolded_key(name.strip("/")) for name, split in overrides.items() if split == "none"
        }
        top = self._descend_single_child_directories(tree)
        classes_above = self._find_classes_above_splits(top)
        split_directories = [
            directory
            for child in top.children.values()
            if child.name not in classes_above
            for directory in _list_split_directories(child)
        ]
        others = {
            name: child
            for name, child in top.children.items()
            if name in classes_above or not _list_split_directories(child)
        }
        training_directories = [directory for directory in split_directories if directory.split == "train"]
        if training_directories and not classes_above:
            is_scored_in_full = not self._is_new_run and len(training_directories) == len(split_directories)
            for child in others.values():
                if is_scored_in_full and self._contains_classes(child):
                    self._register_class_directories(child)
                else:
                    self._skip_outside_splits(child)
        elif others:
            parent = replace(top, children=others)
            if self._is_new_run:
                self._check_class_depth_is_unambiguous(parent, split_directories)
            self._register_class_directories(parent)
        for directory in sorted(split_directories, key=lambda directory: directory.split != "train"):
            self._register_class_directories(directory)

    def _collect_normalized_class_names(self) -> set[str]:
        return self._declared_keys | set(map(to_casefolded_key, self._class_names))

    def _contains_classes(self, directory: Directory) -> bool:
        return not self._collect_normalized_class_names().isdisjoint(map(to_casefolded_key, directory.children))

    def _descend_single_child_directories(self, directory: Directory) -> Directory:
        """Descend through directories with one subdirectory, such as those that unpacking an archive creates."""
        class_keys = self._collect_normalized_class_names()
        while len(directory.children) == 1:
            (child,) = directory.children.values()
            is_class = to_casefolded_key(child.name) in class_keys and not self._contains_classes(child)
            if child.is_split or is_class or not child.children:
                break
            directory = child
        return directory

    def _list_class_directories(self, parent: Directory) -> list[Directory]:
        children = [
            child for child in self._descend_single_child_directories(parent).children.values() if not child.is_split
        ]
        class_keys = self._collect_normalized_class_names()

        def is_placeholder(name: str) -> bool:
            if to_casefolded_key(name) in class_keys:
                return False
            if len(children) > 1 or not parent.is_split:
                return name.lower() in ("unlabeled", "unlabelled")
            # Loaders that need a class directory make people write test/unknown/ or test/test/.
            split_name = parse_split_name(name)
            return (
                is_unlabeled_directory_name(name)
                or is_generic_directory_name(name)
                or bool(split_name and split_name.is_definite)
            )

        return [child for child in children if not is_placeholder(child.name)]

    def _find_classes_above_splits(self, top: Directory) -> Collection[str]:
        """Return the names of the class directories that contain split directories, as in cat/train/1.jpg."""
        parents = [child for child in top.children.values() if not child.is_split and _list_split_directories(child)]
        class_keys = self._collect_normalized_class_names()
        if any(to_casefolded_key(parent.name) in class_keys for parent in parents):
            return {parent.name for parent in parents}
        if not any(
            self._list_class_directories(split) for parent in parents for split in _list_split_directories(parent)
        ):
            has_other_images = any(parent.file_names for parent in parents)
            return {parent.name for parent in parents} if len(parents) > 1 or has_other_images else ()
        training_parents = [
            parent for parent in parents if any(split.split == "train" for split in _list_split_directories(parent))
        ]
        if len(training_parents) > 1 and self._is_new_run:
            raise self._create_dataset_or_class_error(parents[0])
        return ()

    def _check_class_depth_is_unambiguous(self, parent: Directory, split_directories: Sequence[Directory]) -> None:
        """Raise `UserError` for A/{cat,dog} and B/{cat,dog}, where either level may be the classes."""
        directories = self._list_class_directories(parent)
        if len(directories) < 2 or any(directory.file_names for directory in directories):
            return
        # The user, or a split directory such as test/A, may have identified one of them as a class.
        class_keys = self._declared_keys | {
            to_casefolded_key(child.name)
            for split in split_directories
            for child in self._list_class_directories(split)
        }
        for directory in directories:
            if not class_keys.isdisjoint(map(to_casefolded_key, (directory.name, directory.path.rstrip("/")))):
                return
        if len({frozenset(map(to_casefolded_key, directory.children)) for directory in directories}) > 1:
            return
        first = directories[0]
        inner_names = [
            name for name, child in first.children.items() if not (child.is_split or is_generic_directory_name(name))
        ]
        if len(inner_names) < 2:
            return
        outer_names = [directory.name for directory in directories]
        raise UserError(
            f"Cannot tell whether the classes are {_format_names(outer_names)} or their subdirectories "
            f"{_format_names(inner_names)}.\n"
            f"  If {first.path} is a training split with its own classes: "
            f"{format_split_overrides_flag(dict.fromkeys(outer_names, 'train'))}\n"
            f"  If a class: {format_split_overrides_flag({first.name: 'none'})}"
        )

    def _create_dataset_or_class_error(self, directory: Directory) -> UserError:
        return UserError(
            f"Cannot tell whether {directory.path} is a class or a dataset with its own class directories.\n"
            f"  If a dataset: --data.root {self._root / directory.path}\n"
            f"  If a class: {format_split_overrides_flag({directory.name: 'none'})}"
        )

    def _register_class_directories(self, parent: Directory) -> None:
        directories = self._list_class_directories(parent)
        if not directories and parent.split == "train":
            self.has_unlabeled_training_split = True
        matches = match_class_names([directory.name for directory in directories], self._class_names)
        spellings = {unicodedata.normalize("NFC", name) for name in matches}
        class_keys = self._collect_normalized_class_names()
        for directory in directories:
            may_be_dataset = len(directory.children) > 1 and _DATASET_NAME.fullmatch(directory.name)
            if may_be_dataset and self._is_new_run and to_casefolded_key(directory.name) not in class_keys:
                raise self._create_dataset_or_class_error(directory)
            is_unknown = not self._is_new_run and to_casefolded_key(directory.name) not in class_keys
            if is_unknown and self._contains_classes(directory):
                self._register_class_directories(directory)
                continue
            label = matches[directory.name]
            if label in spellings:
                # Siblings that differ in case are different classes, as A/ and a/ are in a dataset of letters.
                label = unicodedata.normalize("NFC", directory.name)
            for descendant in directory.list_descendants():
                self.targets.update(dict.fromkeys(descendant.file_names, (descendant.split or "train", label)))
            if self._is_new_run:
                self._class_names.add(label)

    def _skip_outside_splits(self, directory: Directory) -> None:
        reason = "outside the split directories"
        if directory.children and not is_unlabeled_directory_name(directory.name):
            reason += f" ({format_split_overrides_flag({directory.name: 'test'})} makes it one)"
        for descendant in directory.list_descendants():
            self.reasons.update(dict.fromkeys(descendant.file_names, reason))


def _format_names(names: Sequence[str]) -> str:
    suffix = ", ..." if len(names) > MAX_LISTED_CLASSES else ""
    return ", ".join(names[:MAX_LISTED_CLASSES]) + suffix


def _list_split_directories(directory: Directory) -> list[Directory]:
    """Return the split directories at or below `directory` that may contain class directories."""
    children = list(directory.children.values())
    if not directory.is_split or len(children) == 1:
        nested = [split for child in children for split in _list_split_directories(child)]
    else:
        nested = [split for child in children if child.is_split for split in _list_split_directories(child)]
    has_other_content = len(children) > 1 and not all(child.is_split for child in children)
    return [directory, *nested] if directory.is_split and (has_other_content or not nested) else nested
