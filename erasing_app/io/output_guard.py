"""The check that every command applies to its output paths before it does any work."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from erasing_app.errors import UserError, check_argument
from erasing_app.io.directories import has_image_extension
from erasing_app.io.files import create_writable_directory, is_stream
from erasing_app.io.manifest import MANIFEST_NAME, compute_digest, mark_as_output_directory, read_manifest
from erasing_app.io.output_directories import is_output_directory, is_run_directory

RUN_FILE_NAMES = (
    *("config.yaml", "last.ckpt", "best.ckpt", "summary.json", "metrics.csv", "splits.csv", "classes.csv"),
    *("curves.png", "confusion.png", "mistakes.png", "masks.png", "boxes.png", "ranks.png"),
)

FileId = tuple[int, int]


class OutputGuard:
    """Raises `UserError` for an output that would replace a user's file or be read as data. It writes nothing.

    Files are compared by device and inode, so links, relative paths and letter case make no difference.

    Args:
        input_paths: The files that the command reads, and its data directories, all of whose files are inputs.
        overwrite: Allow replacing files that are neither inputs nor part of a run.
        overwrite_option: How the caller sets `overwrite`, for error messages.
    """

    def __init__(
        self, input_paths: Iterable[Path] = (), overwrite: bool = False, overwrite_option: str = "--overwrite"
    ) -> None:
        self.overwrite = overwrite
        self.overwrite_option = overwrite_option
        self._input_ids: set[FileId] = set()
        self._data_roots: dict[FileId, Path] = {}
        self._read_manifest = cache(read_manifest)
        self._is_run_directory = cache(is_run_directory)
        self.add_inputs(input_paths)

    def add_inputs(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if (file_id := _get_file_id(path)) is None:
                continue
            if not path.is_dir():
                self._input_ids.add(file_id)
            elif not self._is_run_directory(path):
                self._data_roots[file_id] = path

    def check_file(self, path: Path, flag: str = "--out") -> None:
        """Check a single output file, which may be a stream such as /dev/stdout."""
        if is_stream(path):
            return
        _check_writable(path.parent)
        self._check_replaceable(path, flag)
        if _is_dataset_file_name(path.name) and (root := self._find_data_root(path.parent)):
            if has_image_extension(path.name) and _get_file_id(path.parent) == _get_file_id(root):
                # An image beside the subdirectories of the root belongs to no class and no split.
                check_argument(not any(self._list_user_images(path.parent)), _describe_data_conflict(path, root, flag))
            else:
                self._check_outside_data(path.parent, flag)

    def check_directory(self, directory: Path, names: Iterable[Path | str], flag: str = "--out") -> None:
        """Check an output directory and the files to be written in it, given by their relative `names`."""
        paths = [directory / name for name in names]
        for parent in {directory, *(path.parent for path in paths)}:
            _check_writable(parent)
        for path in paths:
            self._check_replaceable(path, flag)
        if any(has_image_extension(path.name) for path in paths):
            self._check_outside_data(directory, flag)

    def check_image_directory(self, directory: Path, names: Sequence[Path], flag: str) -> None:
        """Check a directory for masks or drawings. They must not be mixed with a user's images or annotations."""
        self.check_directory(directory, names, flag)
        for parent in dict.fromkeys((directory / name).parent for name in names):
            for file in self._list_user_images(parent):
                conflict = f"{flag} {directory} would mix predictions with {file}"
                check_argument(not self._is_input(file), f"{conflict}, which is an input. Choose another directory.")
                check_argument(self.overwrite, f"{conflict}. Choose another directory, or add {self.overwrite_option}.")

    def check_run_directory(self, directory: Path, flag: str = "--run_dir") -> None:
        """Check a directory in which to start a run. An existing run passes: `fit` compares its settings."""
        # Listed first: another process of the same job may start the run meanwhile.
        existing_names = [name for name in RUN_FILE_NAMES if os.path.lexists(directory / name)]
        if not is_run_directory(directory):
            self.check_directory(directory, existing_names, flag)
            self._check_outside_data(directory, flag)

    def is_unmodified_output(self, path: Path) -> bool:
        """Whether a command wrote `path` with its current content."""
        digests = self.get_recorded_digests(path)
        return bool(digests) and path.is_file() and os.access(path, os.R_OK) and compute_digest(path) in digests

    def get_recorded_digests(self, path: Path) -> set[str]:
        """The digests that the manifests of its parent directories have for `path`."""
        located = path.parent.resolve() / path.name
        digests: set[str] = set()
        for parent in located.parents:
            if recorded := self._read_manifest(parent).digests:
                digests |= recorded.get(located.relative_to(parent).as_posix(), set())
        return digests

    def _check_replaceable(self, path: Path, flag: str) -> None:
        check_argument(not os.path.isdir(path), f"Cannot write {path}: it is a directory. Name a file with {flag}.")  # noqa: PTH112
        remedy = f"Choose another path with {flag}"
        check_argument(path.name != MANIFEST_NAME, f"{path} is reserved for the list of outputs. {remedy}.")
        for alias in (path, Path(os.path.realpath(path))):
            is_run_file = alias.name.casefold() in (*RUN_FILE_NAMES, ".lock") and self._is_run_directory(alias.parent)
            check_argument(
                not is_run_file, f"{path} is a file of the run {alias.parent}, and is never replaced. {remedy}."
            )
        if not os.path.lexists(path):
            return
        check_argument(path.suffix.lower() != ".ckpt", f"{path} is a checkpoint, and is never replaced. {remedy}.")
        is_input = f"{path} is an input or part of the dataset, and is never replaced. {remedy}."
        check_argument(_get_file_id(path) not in self._input_ids, is_input)
        if self.is_unmodified_output(path):
            return
        check_argument(not self._is_input(path), is_input)
        check_argument(path.is_file() or path.is_symlink(), f"{path} is not a regular file. {remedy}.")
        is_recorded = self.get_recorded_digests(path)
        cause = "was modified after erasing-app wrote it" if is_recorded else "is not a recorded output of erasing-app"
        check_argument(
            self.overwrite, f"{path} exists and {cause}. {remedy}, or add {self.overwrite_option} to replace it."
        )

    def _check_outside_data(self, directory: Path, flag: str) -> None:
        if root := self._find_data_root(directory):
            # Outputs count too: outside an output directory, they are predictions that became annotations.
            has_data = any(_is_dataset_file_name(path.name) for path in _walk_files(directory, set()))
            check_argument(
                not has_data or is_output_directory(directory), _describe_data_conflict(directory, root, flag)
            )

    def _is_input(self, path: Path) -> bool:
        file_id = _get_file_id(path)
        if file_id in self._input_ids or self._find_data_root(path.parent):
            return True
        # A data root may reach the file through a link. Only `overwrite` makes that worth a scan of the roots.
        return self.overwrite and file_id is not None and file_id in self._data_file_ids

    def _find_data_root(self, directory: Path) -> Path | None:
        for alias in (Path(os.path.abspath(directory)), Path(os.path.realpath(directory))):  # noqa: PTH100
            for ancestor in (alias, *alias.parents):
                if (file_id := _get_file_id(ancestor)) and file_id in self._data_roots:
                    return self._data_roots[file_id]
        return None

    @cached_property
    def _data_file_ids(self) -> set[FileId | None]:
        return {_get_file_id(path) for root in self._data_roots.values() for path in _walk_files(root, set())}

    def _list_user_images(self, directory: Path) -> Iterator[Path]:
        """The images and XML annotations directly in `directory` that no command wrote."""
        for path in _walk_files(directory, set(), recursive=False):
            if _is_image_or_xml(path.name) and not self.get_recorded_digests(path):
                yield path


def create_output_directory(directory: Path, output_type: str) -> None:
    """Create a checked directory and, unless it has a user's files, mark it so that it is never read as data."""
    create_writable_directory(directory)
    if next(_walk_files(directory, set()), None) is None or is_output_directory(directory):
        mark_as_output_directory(directory, output_type)


def create_run_directory(directory: Path) -> None:
    """Create a checked run directory, removing the files that `overwrite` has allowed a new run to replace."""
    if not is_run_directory(create_writable_directory(directory)):
        for name in RUN_FILE_NAMES:
            if not name.endswith(".ckpt"):
                (directory / name).unlink(missing_ok=True)
        mark_as_output_directory(directory, "run")


def _describe_data_conflict(path: Path, root: Path, flag: str) -> str:
    return (
        f"{path} is part of the data in {root}, where outputs would be read as images or annotations. "
        f"Choose a new directory with {flag}, or a path outside the data."
    )


def _is_image_or_xml(name: str) -> bool:
    return has_image_extension(name) or name.lower().endswith(".xml")


def _is_dataset_file_name(name: str) -> bool:
    """Whether a data module may read a file of this name: an image, an annotation, a split list or a label table."""
    lower_name = name.lower()
    is_label_table = lower_name.endswith(".csv") and lower_name.startswith(("_", "loc_"))
    return _is_image_or_xml(name) or lower_name.endswith(".txt") or is_label_table


def _get_file_id(path: Path) -> FileId | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _walk_files(directory: Path, visited: set[FileId | None], recursive: bool = True) -> Iterator[Path]:
    """The files that are not hidden, following links and skipping the output directories below `directory`."""
    if (directory_id := _get_file_id(directory)) in visited:
        return
    visited.add(directory_id)
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                yield Path(entry)
            elif recursive and not is_output_directory(entry.path):
                yield from _walk_files(Path(entry), visited)


def _check_writable(directory: Path) -> None:
    existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise UserError(f"Cannot create the directory {directory}: {existing} is not a directory. Choose another path.")
    check_argument(os.access(existing, os.W_OK), f"Cannot write in {existing}. Choose another path.")
