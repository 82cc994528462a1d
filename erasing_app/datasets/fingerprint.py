"""Digests that tell whether two runs used the same data."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from torch import Tensor

from erasing_app.datasets.indexing.inspection import FileMetadata, inspect_files, inspect_image
from erasing_app.datasets.record import RecordedImage


def compute_fingerprint(parts: Iterable[str | Tensor]) -> str:
    """Return a digest of a sequence of strings and CPU tensors."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(os.fsencode(f"{part}\0") if isinstance(part, str) else part.contiguous().numpy().data)
    return digest.hexdigest()[:32]


def compute_file_digests(root: Path, names: Sequence[str]) -> list[str]:
    """Return the digest of each file, or "" if it cannot be read. Results are cached until a file changes."""
    results = inspect_files(root, names, _hash_file)
    return [results[name].get("digest", "") for name in names]


def create_recorded_images(root: Path, names: Sequence[str], split: str, use_signatures: bool) -> list[RecordedImage]:
    """Return a record entry for each image file. Files are decoded only if `use_signatures`."""
    results = inspect_files(root, names, inspect_image if use_signatures else _hash_file)
    return [
        RecordedImage(name, split, results[name].get("digest", ""), results[name].get("signature", ""))
        for name in names
    ]


def _hash_file(path: Path) -> FileMetadata:
    if not path.is_file() or not os.access(path, os.R_OK):
        return {"problem": "it is not a readable file"}
    with path.open("rb") as file:
        return {"digest": hashlib.file_digest(file, "sha256").hexdigest()[:32]}
