"""The manifest: a hidden file that lists the outputs written under its directory, with a digest of each.

It is stored with the outputs and has relative names, so it stays valid when the directory is moved or copied. Entries
are appended before the output is renamed into place, so a killed process leaves no output that is not listed.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

MANIFEST_NAME = ".erasing-app-outputs"

_recording_directory: ContextVar[Path | None] = ContextVar("recording_directory", default=None)


@dataclass
class Manifest:
    """The parsed manifest of one directory.

    Attributes:
        digests: The digest of every version written, by the file's relative POSIX path.
        sizes: The size in bytes of the last version written, by the same path.
        output_types: What commands wrote to the directory as a whole: "run", "sweep", "report" or "predictions".
        directory_name: The directory's name at that time.
    """

    digests: dict[str, set[str]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    output_types: set[str] = field(default_factory=set)
    directory_name: str | None = None


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest of `directory`. A missing file is an empty manifest, and truncated lines are skipped."""
    manifest = Manifest()
    with suppress(OSError), (directory / MANIFEST_NAME).open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                if "kind" in entry:
                    manifest.output_types.add(entry["kind"])
                    manifest.directory_name = entry["directory_name"]
                else:
                    manifest.digests.setdefault(entry["path"], set()).add(entry["sha256"])
                    manifest.sizes[str(entry["path"])] = entry["size"]
    return manifest


def compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def mark_as_output_directory(directory: Path, output_type: str) -> None:
    """Record that a command writes outputs of `output_type` to `directory`."""
    if output_type not in read_manifest(directory).output_types:
        _append_manifest_entry(directory, {"kind": output_type, "directory_name": directory.resolve().name})


@contextmanager
def record_outputs(directory: Path) -> Iterator[None]:
    """List in the manifest of `directory` every file that `write_file_atomically` writes under it in this context."""
    token = _recording_directory.set(directory)
    try:
        yield
    finally:
        _recording_directory.reset(token)


def record_file_in_manifest(path: Path, content_path: Path) -> None:
    """Inside `record_outputs`, record that `path` is about to get the content of `content_path`."""
    directory = _recording_directory.get()
    if directory is not None and path.is_relative_to(directory):
        name = path.relative_to(directory).as_posix()
        size = content_path.stat().st_size
        _append_manifest_entry(directory, {"path": name, "size": size, "sha256": compute_digest(content_path)})


def _append_manifest_entry(directory: Path, entry: dict[str, object]) -> None:
    # One unbuffered append is not interleaved with those of other processes. The leading newline ends a truncated line.
    with (directory / MANIFEST_NAME).open("ab", buffering=0) as file:
        file.write(f"\n{json.dumps(entry)}".encode())
