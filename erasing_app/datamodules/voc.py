"""The data module for object detection in the PASCAL VOC format."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from erasing_app.datamodules.directory import DirectoryDataModule
from erasing_app.datasets.detection import DetectionDataset
from erasing_app.datasets.filename_array import FilenameArray
from erasing_app.datasets.formats.voc.index import (
    ObjectAnnotation,
    check_splits_have_annotated_objects,
    index_voc_dataset,
    unify_class_names,
)
from erasing_app.datasets.formats.voc.pairing import pair_annotations
from erasing_app.datasets.indexing.class_names import check_known_classes
from erasing_app.datasets.indexing.index import DatasetIndex, IndexEntry
from erasing_app.datasets.indexing.label_orientation import LabelOrientation, find_labels_needing_exif_transpose
from erasing_app.datasets.selective_search import create_selective_search
from erasing_app.errors import check_argument
from erasing_app.structures.spec import Spec


class VOC(DirectoryDataModule):
    """PASCAL VOC 2007 and 2012, or custom images with one XML file each.

    Args:
        shorter: The length to which the shorter side of each image is scaled, if the result fits in `size`.
        size: The input size, as one side or [height, width]. Images are letterboxed to it.
        years: The official datasets whose trainval split is used for training: [2007] or [2007, 2012].
        proposals: Add selective search proposals to the training samples, as Fast R-CNN requires.
        smallest_crop: The minimum area of a random training crop, as a fraction of the image.
        package_size: The number of samples that are loaded, and scored for selection, at a time.
        label_orientation: Whether boxes refer to the `stored` pixels or to the `upright` image, if an image has an EXIF
            orientation. Needed only if the files do not show it.
        case_sensitive_classes: Whether `Cat` and `cat` are different classes. Needed only if one split has both.
    """

    def __init__(
        self,
        shorter: int = 600,
        size: int | list[int] = 1000,
        years: tuple[int, ...] = (2007,),
        proposals: bool = False,
        smallest_crop: float = 1.0,
        package_size: int = 16,
        label_orientation: LabelOrientation | None = None,
        case_sensitive_classes: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(size=size, smallest_crop=smallest_crop, package_size=package_size, **kwargs)
        check_argument(
            shorter >= 32 and min(self.size or ()) >= 32,
            f"--data.shorter and --data.size must be >= 32, got {shorter} and {size}.",
        )
        check_argument(
            years and set(years) <= {2007, 2012}, f"--data.years must be [2007] or [2007, 2012], got {list(years)}."
        )
        check_argument(self.crop is None, "Detection uses the full image. Omit --data.crop.")
        check_argument(
            self.generation is None, "Generation cannot move boxes. Use --data.smallest_crop and --data.flip."
        )
        check_argument(not self.padding, "--data.padding cannot move boxes. Use --data.smallest_crop.")
        self.shorter = shorter
        self.years = years
        self.proposals = proposals
        self.label_orientation = label_orientation
        self.case_sensitive_classes = case_sensitive_classes
        self.crop = "stretch"
        self.crop_sampler = replace(self.crop_sampler, stretched=True)
        if proposals:
            create_selective_search()

    @cached_property
    def _annotations(self) -> tuple[DatasetIndex, dict[str, list[ObjectAnnotation]]]:
        is_recorded = self.is_recorded_root or self.is_resuming
        run_classes = self.run_spec.classes if self.run_spec else ()
        index = DatasetIndex()
        pairs = pair_annotations(
            self.directory,
            index,
            self.years,
            self.split_directories,
            is_new_run=not run_classes,
            is_recorded=is_recorded,
        )
        select_stored = partial(
            find_labels_needing_exif_transpose,
            requested=self.label_orientation,
            conventions=self.conventions,
            is_run_data=is_recorded,
        )
        objects = index_voc_dataset(self.directory, index, pairs, select_stored)
        return index, unify_class_names(index, objects, run_classes, self.case_sensitive_classes)

    def index_files(self) -> DatasetIndex:
        return self._annotations[0]

    def count_targets(self, entries: Sequence[IndexEntry]) -> Counter[tuple[str, str]]:
        objects = self._annotations[1]
        return Counter(
            (annotation.name, entry.split)
            for entry in entries
            for annotation in objects[entry.name]
            if not annotation.difficult
        )

    def check_splits(self, index: DatasetIndex) -> None:
        check_splits_have_annotated_objects(self.directory, index)

    @cached_property
    def spec(self) -> Spec:
        if self.run_spec:
            return self.run_spec
        max_object_count = max(map(len, self._annotations[1].values()))
        return replace(super().spec, shorter=self.shorter, max_object_count=max_object_count)

    def create_dataset(self, split: str, entries: list[IndexEntry]) -> DetectionDataset:
        file_by_class = {
            annotation.name: entry.label for entry in entries for annotation in self._annotations[1][entry.name]
        }
        check_known_classes(file_by_class, self.classes)
        labels = {name: label for label, name in enumerate(self.classes)}
        is_training = split == "train"
        objects = [
            [(*box, labels[name], float(difficult)) for name, box, difficult in self._annotations[1][entry.name]]
            for entry in entries
        ]
        crop_sampler = self.crop_sampler if is_training and self.crop_sampler.min_area_fraction < 1 else None
        names = FilenameArray.from_names(entry.name for entry in entries)
        return DetectionDataset(self.directory, names, objects, self.spec, crop_sampler, self.proposals and is_training)
