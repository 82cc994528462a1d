"""Recognize the directories that commands write, so that they are never read as data."""

import os
import re
from pathlib import Path

from erasing_app.io.manifest import MANIFEST_NAME, Manifest, read_manifest

OCCLUSION_REPORT_NAMES = ("report.html", "occlusion.csv", "summary.csv", "differences.csv")
_SWEEP_SUBDIRECTORIES = {"runs", "logs", "slurm", "occlusion"}
_DOCUMENT_SUFFIXES = (".txt", ".md", ".csv", ".json", ".log", ".html", ".pdf", ".xlsx", ".zip", "thumbs.db", ".ini")
_ANNOTATION_DIRECTORY = re.compile(r"(?!.*pred).*(mask|label|annot|segmentation|truth|trimap).*|gt", re.IGNORECASE)


def is_output_directory(path: Path | str) -> bool:
    """Whether `path` is a run, sweep, report or prediction directory, or contains nothing but outputs.

    A directory that also contains a user's images is not one. Nor is a directory of predicted masks that has an
    annotation directory's name, such as `masks`, once the user has renamed it to that or corrected a mask in it.
    """
    try:
        return _contains_only_outputs(Path(path), ())
    except OSError:
        return False


def is_run_directory(directory: Path) -> bool:
    """Whether `fit` has started a run in `directory`. A user's copy of a run's config.yaml does not make one."""
    if any(os.path.lexists(directory / name) for name in ("last.ckpt", "best.ckpt", "summary.json", ".lock")):
        config = _read_first_file_bytes(directory / "config.yaml")
        if b"seed_everything:" in config and b"fast_dev_run:" in config and b"package_size:" in config:
            return True
    return "run" in read_manifest(directory).output_types


def is_unrecorded_sweep(directory: Path) -> bool:
    """Whether `directory` contains the report of a format 1 sweep, which has no manifest."""
    header_suffixes = {"table.csv": b",trained_in,shortened", "runs.csv": b",steps,seconds,run"}
    return not (directory / MANIFEST_NAME).exists() and all(
        _read_first_file_bytes(directory / name).partition(b"\r\n")[0].endswith(suffix)
        for name, suffix in header_suffixes.items()
    )


def _contains_only_outputs(directory: Path, ancestors: tuple[Path, ...]) -> bool:
    if is_run_directory(directory) or is_unrecorded_sweep(directory):
        return True
    manifest = read_manifest(directory)
    if _is_used_as_annotations(directory, manifest):
        return False
    output_names = {name.partition("/")[0] for name in manifest.digests}
    if "sweep" in manifest.output_types:
        output_names |= _SWEEP_SUBDIRECTORIES
    if _read_first_file_bytes(directory / "occlusion.csv").startswith(b"model,occluder,level,"):
        output_names.update(OCCLUSION_REPORT_NAMES)
    has_outputs = bool(manifest.output_types)
    subdirectories = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name in output_names:
                has_outputs = True
            elif entry.name.startswith("."):
                continue
            elif entry.is_dir():
                subdirectories.append(Path(entry))
            elif not (manifest.output_types and entry.name.lower().endswith(_DOCUMENT_SUFFIXES)):
                return False
    if (resolved := directory.resolve()) in ancestors:
        return False
    if {"runs", "logs"} <= {path.name for path in subdirectories} <= _SWEEP_SUBDIRECTORIES:
        subdirectories = [directory / "runs"]  # an unfinished format 1 sweep
    if not subdirectories:
        return has_outputs
    return all(_contains_only_outputs(path, (*ancestors, resolved)) for path in subdirectories)


def _is_used_as_annotations(directory: Path, manifest: Manifest) -> bool:
    """Whether the user has turned predictions into annotations."""
    if "predictions" not in manifest.output_types or not _ANNOTATION_DIRECTORY.fullmatch(
        name := directory.resolve().name
    ):
        return False
    paths = ((directory / relative_path, size) for relative_path, size in manifest.sizes.items())
    return name != manifest.directory_name or any(path.exists() and path.stat().st_size != size for path, size in paths)


def _read_first_file_bytes(path: Path) -> bytes:
    if not os.path.isfile(path):  # noqa: PTH113 (false, not an error, without permission)
        return b""
    with path.open("rb") as file:
        return file.read(2**16)
