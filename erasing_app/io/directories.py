"""List directories, and separate images from system files and other content."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from erasing_app.errors import UserError, check_argument
from erasing_app.io.files import get_cache_directory
from erasing_app.io.output_directories import is_output_directory

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".heic", ".heif", ".hif", ".avif", ".ppm", ".pgm", ".pbm", ".pnm"),
)
_SYSTEM_FILE_NAMES = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
}
NOT_AN_IMAGE = "not an image"
IGNORED = "ignored"
"""The start of the reason for a hidden or system file, or a directory that this program wrote."""
_TEXT_EXTENSIONS = (".xml", ".txt", ".json", ".csv", ".yaml", ".yml", ".md")
_BACKUP_EXTENSIONS = ("~", ".bak", ".orig", ".part", ".crdownload")
# These have a TIFF header, but Pillow decodes only their thumbnail.
_RAW_EXTENSIONS = (".dng", ".cr2", ".nef", ".nrw", ".arw", ".sr2", ".pef", ".srw", ".3fr", ".erf", ".iiq")
_IMAGE_HEADER = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0{4}|P[1-6]\s+[#\d]"
    rb"|....ftyp(avi[fs]|hei[cxms]|hev[cx]|m[is]f1)",
    re.DOTALL,
)


class FileListing(NamedTuple):
    """The files under a root, by relative path, in a fixed order.

    Attributes:
        images: The image files.
        skipped: The reason for every other file. A directory that is skipped in full is one entry that ends with "/".
    """

    images: list[str]
    skipped: dict[str, str]

    def get_other_files(self) -> list[str]:
        """Return the visible files that are not images, such as annotations."""
        return [name for name, reason in self.skipped.items() if reason == NOT_AN_IMAGE]


def is_system_file(name: str) -> bool:
    """Return whether `name` is hidden or was created by a file manager, an archiver or an editor."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def has_image_extension(name: str) -> bool:
    return name.lower().endswith(IMAGE_EXTENSIONS)


def list_directory(directory: Path | str) -> tuple[list[str], list[str]]:
    """Return the sorted subdirectory names and file names in `directory`, without system files."""
    directory_names, file_names = _scan_directory(directory)
    return [name for name in directory_names if not is_system_file(name)], [
        name for name in file_names if not is_system_file(name)
    ]


def _scan_directory(directory: Path | str) -> tuple[list[str], list[str]]:
    directory_names: list[str] = []
    file_names: list[str] = []
    try:
        with os.scandir(directory) as iterator:
            for entry in iterator:
                (directory_names if entry.is_dir() else file_names).append(entry.name)
    except OSError as error:
        raise UserError(f"Cannot read the directory {directory}: {error.strerror}. Check its permissions.") from error
    return sorted(directory_names), sorted(file_names)


def walk_files(directory: Path, _ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the relative path of every file under `directory`. Symbolic links are followed, except in cycles."""
    if (real_path := directory.resolve()) in _ancestors:
        return
    directory_names, file_names = list_directory(directory)
    yield from file_names
    for name in directory_names:
        yield from (f"{name}/{file}" for file in walk_files(directory / name, (*_ancestors, real_path)))


def get_stem(name: str) -> str:
    """Return the last component of the path `name` without its extension, if it has one."""
    file_name = name.rpartition("/")[2]
    return file_name.rpartition(".")[0] or file_name


def list_ancestor_directories(name: str) -> list[str]:
    """Return the directories that contain the path `name`, outermost first: "", "a/" and "a/b/" for "a/b/c"."""
    return ["", *(name[: match.end()] for match in re.finditer("/", name))]


def list_files(root: Path) -> FileListing:
    """List every file under `root`. A file without an image extension is an image if its content is one."""
    listing = FileListing([], {})
    cache_directory = get_cache_directory().resolve()

    def visit_directory(directory: Path, prefix: str, ancestors: tuple[Path, ...]) -> None:
        directory_names, file_names = _scan_directory(directory)
        for name in file_names:
            if reason := _get_file_skip_reason(directory, name):
                listing.skipped[prefix + name] = reason
            else:
                listing.images.append(prefix + name)
        for name in directory_names:
            real_path = (directory / name).resolve()
            if is_system_file(name):
                listing.skipped[f"{prefix}{name}/"] = f"{IGNORED}: a hidden or system directory"
            elif real_path in ancestors:
                listing.skipped[f"{prefix}{name}/"] = f"{IGNORED}: a link to a directory that contains it"
            elif real_path == cache_directory or is_output_directory(real_path):
                listing.skipped[f"{prefix}{name}/"] = f"{IGNORED}: an output or cache directory of erasing-app"
            else:
                visit_directory(directory / name, f"{prefix}{name}/", (*ancestors, real_path))

    visit_directory(root, "", (root.resolve(),))
    return listing


def _get_file_skip_reason(directory: Path, name: str) -> str | None:
    if is_system_file(name):
        return f"{IGNORED}: a hidden or system file"
    if has_image_extension(name):
        return None
    lowercase_name = name.lower()
    if lowercase_name.endswith(_BACKUP_EXTENSIONS):
        return "a backup or an incomplete download"
    if lowercase_name.endswith(_RAW_EXTENSIONS):
        return "an unsupported camera raw file"
    path = directory / name
    if lowercase_name.endswith(_TEXT_EXTENSIONS) or not path.is_file():
        return NOT_AN_IMAGE
    try:
        with path.open("rb") as file:
            return None if _IMAGE_HEADER.match(file.read(16)) else NOT_AN_IMAGE
    except OSError as error:
        return f"unreadable: {error.strerror}"


def list_images(path: Path) -> tuple[list[Path], dict[Path, str]]:
    """Return the images under the directory `path` and the reason for each skipped file. A file is its own image."""
    check_argument(path.exists(), f"{path} does not exist. Name an image or a directory of images.")
    if not path.is_dir():
        return [path], {}
    images, skipped = list_files(path)
    check_argument(
        images, f"There are no images in {path}. Name a directory with JPEG, PNG, WebP, TIFF, BMP or HEIC files."
    )
    return [path / name for name in images], {path / name: reason for name, reason in skipped.items()}


def find_image_files(path: Path) -> list[Path]:
    """Return the images under the directory `path` in a fixed order, or `[path]` if it is a file."""
    return list_images(path)[0]
