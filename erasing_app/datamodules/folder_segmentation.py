"""A user's directory of images and masks."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from erasing_app.datamodules.directory import DirectoryDataModule
from erasing_app.datasets.base import BatchDataset
from erasing_app.datasets.filename_array import FilenameArray
from erasing_app.datasets.formats.mask_directories import get_mask_geometry, index_mask_directories
from erasing_app.datasets.formats.masks.encoding import MaskEncoding
from erasing_app.datasets.formats.masks.format_1 import Format1Encoding
from erasing_app.datasets.formats.masks.inference import MaskOptions, infer_mask_encoding
from erasing_app.datasets.formats.masks.palettes import PaletteMode
from erasing_app.datasets.formats.masks.restoration import (
    FORMAT_1_KEY,
    derive_format_1_encoding,
    restore_format_1_encoding,
    restore_mask_encoding,
)
from erasing_app.datasets.image_files import MaskFiles
from erasing_app.datasets.indexing.index import DatasetIndex, IndexEntry
from erasing_app.datasets.indexing.inspection import FileMetadata
from erasing_app.datasets.indexing.label_orientation import LabelOrientation, find_labels_needing_exif_transpose
from erasing_app.errors import check_argument

_ENCODING_KEY = "mask_encoding"


class _MaskIndex(NamedTuple):
    dataset_index: DatasetIndex
    encoding: MaskEncoding | Format1Encoding
    blended_mask_names: set[str]
    stored_image_names: set[str]


class FolderSegmentation(DirectoryDataModule):
    """Images and segmentation masks, paired by name.

    Args:
        masks: The name of the mask directory. Needed only if there are several, or if it is not recognized.
        classes: The names of the classes, in the order of their values. Two names make every value but 0 the second.
        ignore: The mask value that counts in neither the loss nor the scores: an integer, a color such as `#e0e0c0`,
            `transparent` or `none`. The default is 255 among class indices.
        palette: Whether the `index` or the `color` identifies a class in palette masks. Needed only if both fit.
        label_orientation: Whether masks refer to the `stored` or the `upright` pixels of images with an EXIF
            orientation. Needed only if the mask sizes do not show it.
    """

    def __init__(
        self,
        masks: str | None = None,
        classes: list[str] | None = None,
        ignore: int | str | None = None,
        palette: PaletteMode | None = None,
        label_orientation: LabelOrientation | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_argument(self.crop in (None, "stretch"), "Segmentation uses the full image. Omit --data.crop.")
        self.crop = "stretch"
        self.crop_sampler = replace(self.crop_sampler, stretched=True)
        self.masks = masks
        self.mask_options = MaskOptions(classes, ignore, palette)
        self.label_orientation = label_orientation

    def index_files(self) -> DatasetIndex:
        return self._masks.dataset_index

    def create_dataset(self, split: str, entries: list[IndexEntry]) -> BatchDataset:
        masks = MaskFiles(
            FilenameArray.from_names(entry.label for entry in entries),
            self._masks.encoding,
            np.array([entry.label in self._masks.blended_mask_names for entry in entries]),
            np.array([entry.name in self._masks.stored_image_names for entry in entries]),
        )
        return self.create_image_dataset(
            split, self.directory, FilenameArray.from_names(entry.name for entry in entries), masks
        )

    @cached_property
    def _masks(self) -> _MaskIndex:
        is_run_data = self.is_recorded_root or self.is_resuming
        dataset_index, masks = index_mask_directories(self.directory, self.masks, self.split_directories, is_run_data)
        encoding = self._resolve_encoding(masks, is_run_data)
        is_format_1 = isinstance(encoding, Format1Encoding)
        geometries = {
            entry.name: get_mask_geometry(entry, masks[entry.label], is_format_1) for entry in dataset_index.entries
        }
        stored_names = find_labels_needing_exif_transpose(
            geometries, self.label_orientation, self.conventions, is_run_data=is_run_data
        )
        dataset_index.classes = encoding.classes
        dataset_index.notes.append(encoding.note if isinstance(encoding, Format1Encoding) else encoding.describe())
        blended_names = set() if isinstance(encoding, Format1Encoding) else encoding.check_masks(masks)
        return _MaskIndex(dataset_index, encoding, blended_names, stored_names)

    def _resolve_encoding(self, masks: Mapping[str, FileMetadata], is_run_data: bool) -> MaskEncoding | Format1Encoding:
        """Decide and record the encoding in a new run, and restore it in a stored one."""
        recorded = self.conventions.get(_ENCODING_KEY, {})
        if self.run_spec is None:
            encoding = infer_mask_encoding(masks, self.mask_options)
            self.conventions[_ENCODING_KEY] = encoding.to_json()
            return encoding
        if recorded and FORMAT_1_KEY not in recorded:
            return restore_mask_encoding(recorded, self.mask_options)
        if not is_run_data:
            return derive_format_1_encoding(masks, self.run_spec.classes, self.mask_options)
        format_1_encoding = restore_format_1_encoding(
            self.directory, list(masks), self.run_spec.classes, self.mask_options, recorded
        )
        self.conventions[_ENCODING_KEY] = {FORMAT_1_KEY: [list(pair) for pair in format_1_encoding.indices.items()]}
        return format_1_encoding
