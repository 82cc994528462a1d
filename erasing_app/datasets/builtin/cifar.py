"""Read CIFAR batches in the Python or binary format, from a directory or an archive."""

import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from erasing_app.datasets.builtin.safe_pickle import convert_to_array, load_pickled_dict
from erasing_app.errors import UserError, check_argument

BATCH_NAMES = {
    "cifar10": (tuple(f"data_batch_{index}" for index in range(1, 6)), ("test_batch",)),
    "cifar100": (("train",), ("test",)),
}
"""The training and test batch names of each dataset. Binary files have the extension `.bin`."""

_IMAGE_BYTES = 3 * 32 * 32
_MAX_BATCH_BYTES = 1 << 28


def read_cifar(source_path: Path, name: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the images (N,3,32,32) and labels of the training and test splits in a directory or an archive."""
    batch_names = [batch for split in BATCH_NAMES[name] for batch in split]
    batches = {}
    try:
        for file_name, data in _read_batch_files(source_path, batch_names):
            batches[file_name.removesuffix(".bin")] = parse_cifar_batch(data, source_path / file_name, name)
    except (OSError, EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile, RuntimeError) as error:
        raise UserError(f"{source_path} is truncated or damaged ({error}). Download it again.") from error
    missing_names = [batch for batch in batch_names if batch not in batches]
    check_argument(not missing_names, f"{source_path} lacks {', '.join(missing_names)}. Download {name} again.")
    return [
        (np.concatenate([batches[batch][0] for batch in split]), np.concatenate([batches[batch][1] for batch in split]))
        for split in BATCH_NAMES[name]
    ]


def parse_cifar_batch(data: bytes, path: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and labels in `data`, the content of the batch file `path` of the dataset `name`."""
    try:
        if path.suffix == ".bin":
            # CIFAR-100 puts a coarse label before the fine one.
            record_size = _IMAGE_BYTES + (2 if name == "cifar100" else 1)
            if len(data) % record_size:
                raise ValueError(f"its size is not a multiple of {record_size} bytes")
            records = np.frombuffer(data, np.uint8).reshape(-1, record_size)
            pixels = records[:, -_IMAGE_BYTES:]
            labels = records[:, -_IMAGE_BYTES - 1]
        else:
            batch = load_pickled_dict(data)
            pixels = convert_to_array(batch["data"])
            labels = convert_to_array(batch["fine_labels" if name == "cifar100" else "labels"])
        if (
            labels.ndim != 1
            or not len(labels)
            or pixels.dtype != np.uint8
            or pixels.shape != (len(labels), _IMAGE_BYTES)
        ):
            raise ValueError("expected one 32x32 RGB image for each label")
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise UserError(f"{path} is truncated or is not a {name} batch ({error}). Download it again.") from error
    return pixels.reshape(-1, 3, 32, 32), labels


def _read_batch_files(source_path: Path, batch_names: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file in `batch_names`. Archives are read in memory, never extracted."""

    def is_batch_file(member: str, size: int) -> bool:
        is_batch = PurePosixPath(member).name.removesuffix(".bin") in batch_names
        check_argument(
            not is_batch or size <= _MAX_BATCH_BYTES,
            f"{source_path / member} exceeds {_MAX_BATCH_BYTES:,} bytes. Download it again.",
        )
        return is_batch

    if source_path.is_dir():
        for path in sorted(source_path.iterdir()):
            if path.is_file() and is_batch_file(path.name, path.stat().st_size):
                yield path.name, path.read_bytes()
    elif source_path.suffix.lower() == ".zip":
        with zipfile.ZipFile(source_path) as zip_archive:
            for info in zip_archive.infolist():
                if not info.is_dir() and is_batch_file(info.filename, info.file_size):
                    yield PurePosixPath(info.filename).name, zip_archive.read(info)
    else:
        with tarfile.open(source_path) as archive:
            for member in archive:
                if (
                    member.isfile()
                    and is_batch_file(member.name, member.size)
                    and (file := archive.extractfile(member))
                ):
                    yield PurePosixPath(member.name).name, file.read()
