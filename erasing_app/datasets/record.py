"""The data record: what `fit` decided about a dataset, stored in every checkpoint and read by every later command."""

import csv
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from erasing_app.datasets.near_duplicates.matching import find_near_duplicates
from erasing_app.errors import UserError

MAX_RECORD_BYTES = 2**31
INHERITED = "inherited"
"""The split of images that trained an earlier run, from whose weights this run started."""
EXCLUDED = "excluded"
"""The split of readable images that are in none of train, val and test."""


class RecordedImage(NamedTuple):
    """An image's path under the root, its split, the digest of its file, and its perceptual signature or ""."""

    name: str
    split: str
    digest: str
    signature: str


@dataclass
class DataRecord:
    """The splits and conventions of a run's data. Its classes and preprocessing are in the `Spec` stored beside it.

    Attributes:
        images: The image files. Empty for datasets with official splits that are not read from image files.
        conventions: Decisions about the annotations, such as the mask encoding, as JSON values.
        fingerprint: A digest of the images and targets. `None` for downloaded datasets and for runs of format 1.
    """

    images: list[RecordedImage] = field(default_factory=list)
    conventions: dict[str, Any] = field(default_factory=dict)
    fingerprint: str | None = None

    @property
    def training_images(self) -> list[RecordedImage]:
        """The images that the run's weights were trained on, in this run or in one that it started from."""
        return [image for image in self.images if image.split in ("train", INHERITED)]

    def encode(self) -> Tensor:
        """Serialize to a uint8 tensor, which `torch.load(weights_only=True)` accepts."""
        compressed = zlib.compress(json.dumps(vars(self)).encode(), level=1)
        return torch.frombuffer(bytearray(compressed), dtype=torch.uint8)

    @classmethod
    def decode(cls, encoded: Tensor, source: Path) -> Self:
        """Deserialize the result of `encode`, which was read from the checkpoint `source`."""
        try:
            fields = json.loads(zlib.decompressobj().decompress(encoded.numpy().tobytes(), MAX_RECORD_BYTES))
            images = [RecordedImage(*map(str, row)) for row in fields["images"]]
            return cls(images, dict(fields["conventions"]), fields["fingerprint"])
        except (AttributeError, KeyError, TypeError, ValueError, zlib.error) as error:
            raise UserError(f"The data record in {source} is damaged. Copy the checkpoint again.") from error

    @classmethod
    def read_manifest(cls, path: Path) -> Self:
        """Migrate a run of format 1, whose only record is its `splits.csv`."""
        if not path.is_file():
            return cls()
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            rows = [row for row in csv.DictReader(file) if row.get("digest")]
        return cls(
            [
                RecordedImage(_unescape_csv_cell(row["path"]), row["split"], _unescape_csv_cell(row["digest"]), "")
                for row in rows
            ]
        )


def find_duplicate_reference_indices(
    images: Sequence[RecordedImage], references: Sequence[RecordedImage]
) -> np.ndarray:
    """Return for each image the index of an identical or near-duplicate reference, or -1."""
    index_by_digest = {reference.digest: index for index, reference in enumerate(references)}
    matches = np.array([index_by_digest.get(image.digest, -1) for image in images], dtype=np.int64)
    queries = [index for index, image in enumerate(images) if image.signature and matches[index] < 0]
    candidates = [index for index, reference in enumerate(references) if reference.signature]
    if queries and candidates:
        nearest = find_near_duplicates(
            [images[index].signature for index in queries],
            [references[index].signature for index in candidates],
            names=[images[index].name for index in queries],
            reference_names=[references[index].name for index in candidates],
        )
        matches[queries] = np.where(nearest < 0, -1, np.array(candidates)[nearest])
    return matches


def match_recorded_images(images: Sequence[RecordedImage], recorded: Sequence[RecordedImage]) -> dict[int, int]:
    """Map indices of `images` one-to-one to indices of `recorded`, although files were renamed or saved again."""
    matches: dict[int, int] = {}

    def list_unmatched() -> tuple[list[int], list[int]]:
        used = set(matches.values())
        return (
            [index for index in range(len(images)) if index not in matches],
            [index for index in range(len(recorded)) if index not in used],
        )

    for get_key in _MATCH_KEYS:
        unmatched, available = list_unmatched()
        available_by_key = defaultdict(list)
        for index in reversed(available):
            available_by_key[get_key(recorded[index])].append(index)
        for index in unmatched:
            key = get_key(images[index])
            if key and available_by_key[key]:
                matches[index] = available_by_key[key].pop()

    unmatched, available = list_unmatched()
    copies = find_duplicate_reference_indices(
        [images[index] for index in unmatched], [recorded[index] for index in available]
    )
    available_by_stem = {_get_stem(recorded[index]): index for index in available}
    used = set()
    for index, copy in zip(unmatched, copies.tolist(), strict=True):
        if copy < 0:
            continue
        # Near-duplicates of each other all match one reference. They share a split, so the name tells them apart.
        match = available_by_stem.get(_get_stem(images[index]), available[copy])
        if recorded[match].split != recorded[available[copy]].split:
            match = available[copy]
        if match not in used:
            matches[index] = match
            used.add(match)
    return matches


_MATCH_KEYS: tuple[Callable[[RecordedImage], Hashable], ...] = (
    lambda image: (image.name, image.digest),
    lambda image: image.digest,
    lambda image: image.signature and (image.name, image.signature),
)


def _get_stem(image: RecordedImage) -> str:
    return image.name.rpartition(".")[0]


def _unescape_csv_cell(cell: str) -> str:
    """Remove the apostrophe that `write_csv` puts before text that a spreadsheet would evaluate."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@", "'\t", "'\r")) else cell
