"""Atomic file writes, and the creation of output directories."""

import csv
import json
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from erasing_app.errors import UserError, check_argument
from erasing_app.io.manifest import record_file_in_manifest

partial_paths: set[Path] = set()
"""The temporary files and directories being written. A process that exits on a signal removes them first."""


def get_cache_directory() -> Path:
    """Return `ERASING_APP_CACHE`, or the user's cache directory if it is unset."""
    return Path(os.environ.get("ERASING_APP_CACHE") or user_cache_path("erasing-app"))


def is_stream(path: Path) -> bool:
    """Whether `path` is a character device, a pipe or a file descriptor, such as /dev/null or /dev/stdout."""
    is_descriptor = re.fullmatch(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+", path.as_posix())
    return bool(is_descriptor) or path.is_char_device() or path.is_fifo()


def is_standard_output(path: Path) -> bool:
    return path.as_posix() in ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the directory and extension of `path`, and rename it to `path` on success.

    If `path` is a stream, the file is copied to it.
    """
    is_stream_path = is_stream(path)
    directory = Path(tempfile.gettempdir()) if is_stream_path else path.parent
    partial_path = directory / f".{path.stem[:48]}.{os.getpid()}-{threading.get_native_id()}.partial{path.suffix}"
    partial_paths.add(partial_path)
    try:
        if is_stream_path:
            partial_path.touch(0o600, exist_ok=False)
        yield partial_path
        if is_stream_path:
            _copy_to_stream(partial_path, path)
        else:
            with partial_path.open("rb+") as file:
                os.fsync(file.fileno())
            record_file_in_manifest(path, partial_path)
            partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
        partial_paths.discard(partial_path)


def _copy_to_stream(source_path: Path, stream_path: Path) -> None:
    sys.stdout.flush()
    # Opened by name, a redirected standard output would get a second file offset.
    stream = os.fdopen(os.dup(1), "wb") if is_standard_output(stream_path) else stream_path.open("ab")
    with stream, source_path.open("rb") as source:
        shutil.copyfileobj(source, stream)


def create_writable_directory(directory: Path) -> Path:
    """Create `directory` and return it. Raise `UserError` if it cannot be created or is not writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create the directory {directory}: {error.strerror}. Choose another path.") from error
    check_argument(os.access(directory, os.W_OK), f"Cannot write in {directory}. Choose another path.")
    return directory


def prepare_output_file(path: Path) -> Path:
    """Create the parent directory of `path` and return `path`. Raise `UserError` if it cannot be written."""
    check_argument(not path.is_dir(), f"Cannot write {path}: it is a directory. Name a file.")
    if not is_stream(path):
        create_writable_directory(path.parent)
    return path


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file atomically. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    with (
        write_file_atomically(path) as partial_path,
        partial_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(map(escape_formula, row) for row in rows)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with write_file_atomically(path) as partial_path:
        partial_path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
