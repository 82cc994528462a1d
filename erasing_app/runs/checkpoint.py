"""Reading and writing checkpoint files."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from erasing_app.errors import UserError, check_argument
from erasing_app.io.files import write_file_atomically

FORMAT_VERSION = 2
METADATA_KEY = "erasing_app"
"""The key under which a checkpoint holds its format version, its run's settings and the description of its data."""

_MAX_COMPRESSION_RATIO = 10


def write_checkpoint(path: Path, checkpoint: Mapping[str, Any]) -> None:
    with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # After a full disk, PyTorch fails an assertion as it closes the archive.
            raise error.__context__ or error from None


def _verify_checkpoint_archive(path: Path) -> None:
    """Verify the checksums and the uncompressed size of the archive at `path`. PyTorch checks neither."""
    with zipfile.ZipFile(path) as archive:
        uncompressed_size = sum(entry.file_size for entry in archive.infolist())
        if uncompressed_size > _MAX_COMPRESSION_RATIO * path.stat().st_size or archive.testzip():
            raise zipfile.BadZipFile


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the erasing-app checkpoint at `path`. No code in the file is executed."""
    prefix = f"{path} is not an erasing-app checkpoint"
    check_argument(
        zipfile.is_zipfile(path), f"{prefix}, or it is truncated. Pass a run directory, or a .ckpt file in one."
    )
    try:
        _verify_checkpoint_archive(path)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{prefix}: it contains objects that could run code, so it was not opened.") from error
    except Exception as error:  # a damaged archive or pickle can raise nearly anything
        raise UserError(f"{prefix}, or it is damaged ({type(error).__name__}). Copy it again.") from error
    metadata = checkpoint.get(METADATA_KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(metadata, dict) or not isinstance(metadata.get("format"), int) or "state_dict" not in checkpoint:
        raise UserError(f"{prefix}: `erasing-app fit` did not write it.")
    check_argument(
        metadata["format"] <= FORMAT_VERSION,
        f"{path} has format {metadata['format']}, from a later version. Upgrade to open it.",
    )
    return checkpoint
