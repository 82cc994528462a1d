"""The index of a user's directory: each image with its split and label, and each skipped file with the reason."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from erasing_app.datasets.record import RecordedImage

SPLITS = ("train", "val", "test")


class IndexEntry(NamedTuple):
    """A readable image: its relative path, split, class or annotation file, and the result of `inspect_image`."""

    name: str
    split: str
    label: str
    digest: str
    size: tuple[int, int]
    metadata: dict[str, Any]

    @property
    def content_key(self) -> str:
        """Equal for images with identical pixels. Distinct images may share it: it uses a reduced 8-bit decode."""
        return f"{self.metadata['signature']} {self.metadata.get('intensity_range')}"

    def to_recorded_image(self, with_signature: bool = True) -> RecordedImage:
        return RecordedImage(self.name, self.split, self.digest, self.metadata["signature"] if with_signature else "")


def create_index_entry(name: str, split: str, label: str, metadata: dict[str, Any]) -> IndexEntry:
    """Create an index entry from the result of `inspect_image`."""
    return IndexEntry(name, split, label, metadata["digest"], tuple(metadata["size"]), metadata)


@dataclass
class DatasetIndex:
    """The usable images of a dataset directory, and the reason for each skipped file."""

    entries: list[IndexEntry] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    classes: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The image or object count of each (class, split). Empty for segmentation."""
    excluded: list[IndexEntry] = field(default_factory=list)
    """The readable images that `exclude` moved to `skipped`."""
    changes: list[str] = field(default_factory=list)
    """How the directory differs from the data record of a stored run."""
    root: Path | None = None
    """The directory that entry names are relative to. If `None`, images are compared by file digest only."""

    def exclude(self, reasons: Mapping[str, str]) -> None:
        """Move the images whose names are keys of `reasons` from `entries` to `skipped`."""
        self.excluded += [entry for entry in self.entries if entry.name in reasons]
        self.entries = [entry for entry in self.entries if entry.name not in reasons]
        self.skipped.update(reasons)

    def get_entries(self, split: str) -> list[IndexEntry]:
        return [entry for entry in self.entries if entry.split == split]
