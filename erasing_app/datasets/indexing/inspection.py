"""Cached inspection of a user's files, so that unreadable ones are known before training."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from erasing_app.datasets.images import (
    EXIF_TRANSPOSITIONS,
    ORIGINAL_SIZE_KEY,
    TRANSPOSITION_KEY,
    ImageDecodeError,
    inspect_intensity,
    open_image,
)
from erasing_app.datasets.near_duplicates.signatures import MIN_DECODED_SIDE, compute_signature
from erasing_app.io.cache import (
    compute_file_fingerprint,
    describe_cache_write_error,
    get_cache_path,
    is_cache_entry_intact,
    lock_cache_entry,
    write_cache_entry,
)
from erasing_app.runtime.process_pool import map_in_processes

FileMetadata = dict[str, Any]

INSPECTION_VERSION = 4
"""Part of the cache key. Increment it when any function that is passed to `inspect_files` changes its results."""

_READ_SIZE = 1 << 16
_JPEG_MAGIC = b"\xff\xd8"
_ORIENTATIONS = {transposition: orientation for orientation, transposition in EXIF_TRANSPOSITIONS.items()}
_logger = logging.getLogger(__name__)


def inspect_files(
    root: Path, names: Sequence[str], inspect_file: Callable[[Path], FileMetadata]
) -> dict[str, FileMetadata]:
    """Return `inspect_file(root / name)` for each name, or {"problem": cause} if the file cannot be read.

    Results are cached: only new, changed and failed files are opened again.
    """

    def inspect_or_report(name: str) -> FileMetadata:
        try:
            return inspect_file(root / name)
        except ImageDecodeError as error:
            return {"problem": error.cause}
        except OSError as error:
            return {"problem": error.strerror or str(error)}

    directory = root.resolve()
    path = get_cache_path(inspect_file.__name__, INSPECTION_VERSION, directory).with_suffix(".json")
    fingerprints = {name: compute_file_fingerprint([f"{directory}/{name}"]) for name in names}
    with lock_cache_entry(path):
        entries = json.loads(path.read_bytes()) if is_cache_entry_intact(path) else {}
        results = {
            name: entries[name][1]
            for name in fingerprints
            if name in entries and entries[name][0] == fingerprints[name]
        }
        pending = [name for name in fingerprints if name not in results]
        results.update(zip(pending, map_in_processes(inspect_or_report, pending, "Inspecting images"), strict=True))
        # A failure may be transient (a network file system, too many open files), so it is never cached.
        if added := {name: (fingerprints[name], results[name]) for name in pending if "problem" not in results[name]}:
            retained = {
                name: entry
                for name, entry in entries.items()
                if name in fingerprints or os.path.lexists(f"{directory}/{name}")
            }
            try:
                write_cache_entry(path, lambda temporary_path: temporary_path.write_text(json.dumps(retained | added)))
            except OSError as error:
                _logger.warning(
                    "%s Until then, every command inspects the files again.", describe_cache_write_error(error)
                )
    return {name: results[name] for name in names}


def inspect_image(path: Path) -> FileMetadata:
    """Inspect an image file.

    Returns:
        Its upright "size", its EXIF "orientation" (1 to 8), the "digest" of the file, its
        perceptual "signature", and the result of `inspect_intensity`.
    """
    image = open_image(path, shorter=MIN_DECODED_SIDE)
    with path.open("rb", buffering=0) as file:
        chunk = file.read(_READ_SIZE)
        is_jpeg = chunk.startswith(_JPEG_MAGIC)
        digest = hashlib.sha256(chunk)
        while chunk := file.read(_READ_SIZE):
            digest.update(chunk)
    height, width = image.info[ORIGINAL_SIZE_KEY]
    orientation = _ORIENTATIONS.get(image.info[TRANSPOSITION_KEY], 1)
    return {
        "size": [height, width],
        "orientation": orientation,
        "digest": digest.hexdigest()[:32],
        "signature": compute_signature(image, (width, height), orientation, is_jpeg),
        **inspect_intensity(image),
    }
