"""A disk cache of decoded images. One file per image keeps invalidation local and needs no lock."""

import os
import shutil
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from erasing_app.io.cache import compute_file_fingerprint, get_cache_path

_HEADER = struct.Struct("<3I")
MIN_FREE_BYTES = 2 << 30


class DecodedImageCache:
    """A cache of uint8 arrays (H,W,C). `key` identifies the decoding, and `sources` lists each entry's files."""

    def __init__(self, key: tuple[object, ...], sources: Iterable[Sequence[str]]) -> None:
        self.directory = get_cache_path(*key)
        current_fingerprints = set(map(compute_file_fingerprint, sources))
        # Without a writable cache, `get_or_decode_image` decodes on every call.
        with suppress(OSError):
            self.directory.mkdir(exist_ok=True)
            for entry in self.directory.iterdir():
                if entry.name not in current_fingerprints:
                    entry.unlink(missing_ok=True)

    def get_or_decode_image(self, source_paths: Sequence[str], decode_image: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the cached array for `source_paths`, or else the result of `decode_image()`.

        The result is stored if more than `MIN_FREE_BYTES` of disk space is free.
        """
        path = self.directory / compute_file_fingerprint(source_paths)
        with suppress(OSError, ValueError, struct.error):
            data = np.fromfile(path, np.uint8)
            return data[_HEADER.size :].reshape(_HEADER.unpack_from(data.data))
        pixels = decode_image()
        # No fsync: an entry truncated by a crash fails the reshape above and is decoded again.
        partial_path = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        with suppress(OSError):
            if not path.exists() and Path(source_paths[0]).stat().st_size < pixels.nbytes:
                # A small file decodes as fast as its pixels are written, so it is cached on the second read.
                path.touch()
            elif shutil.disk_usage(self.directory).free > MIN_FREE_BYTES:
                with partial_path.open("wb") as file:
                    file.writelines([_HEADER.pack(*pixels.shape), np.ascontiguousarray(pixels).data])
                partial_path.replace(path)
        return pixels
