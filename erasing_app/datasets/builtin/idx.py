"""Read the IDX files of MNIST and Fashion-MNIST."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from erasing_app.errors import UserError, check_argument

_MAX_DATA_BYTES = 1 << 30


def read_idx(path: Path, dimension_count: int) -> np.ndarray:
    """Return the uint8 array with `dimension_count` dimensions in an IDX file. Gzip is detected by content."""
    remedy = "Download the file again."
    try:
        with path.open("rb") as raw_file:
            file = gzip.GzipFile(fileobj=raw_file) if raw_file.peek(2)[:2] == b"\x1f\x8b" else raw_file
            header = file.read(4 + 4 * dimension_count)
            check_argument(
                len(header) == 4 + 4 * dimension_count and header[:4] == bytes([0, 0, 8, dimension_count]),
                f"{path} is not an IDX file of {'labels' if dimension_count == 1 else 'images'}. {remedy}",
            )
            shape = struct.unpack(f">{dimension_count}I", header[4:])
            expected_size = math.prod(shape)
            check_argument(
                0 < expected_size <= _MAX_DATA_BYTES, f"{path} has the invalid shape {shape} in its header. {remedy}"
            )
            # Read in chunks, so that an incorrect header causes no large allocation.
            data = bytearray()
            while len(data) <= expected_size and (chunk := file.read(1 << 22)):
                data += chunk
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} is truncated or damaged ({error}). {remedy}") from error
    check_argument(
        len(data) >= expected_size, f"{path} is truncated: it has {len(data):,} of {expected_size:,} bytes. {remedy}"
    )
    check_argument(
        len(data) == expected_size, f"{path} has more than the {expected_size:,} bytes in its header. {remedy}"
    )
    return np.frombuffer(data, np.uint8).reshape(shape)
