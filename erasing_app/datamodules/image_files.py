"""The base class of data modules that decode image files on demand."""

import math
import os
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from erasing_app import networks
from erasing_app.datamodules.base import DataModule
from erasing_app.datasets.base import BatchDataset
from erasing_app.datasets.filename_array import FilenameArray
from erasing_app.datasets.image_files import ImageFileDataset, MaskFiles
from erasing_app.datasets.indexing.inspection import FileMetadata
from erasing_app.datasets.intensity import SAMPLE_TYPES, choose_dataset_intensity_ranges, format_intensity_ranges
from erasing_app.errors import UserError, check_argument
from erasing_app.structures.batch import TargetType
from erasing_app.structures.spec import IntensityRange, Spec
from erasing_app.transforms.geometry.resized_crop import ResizedCropSampler

MAX_WORKERS = 16

MAX_CROPPED_ASPECT_RATIO = 1.7
"""A central crop of a more elongated image, such as a 16:9 frame, omits about half of it or more."""

MIN_ELONGATED_FRACTION = 0.1
"""If this fraction of a dataset exceeds `MAX_CROPPED_ASPECT_RATIO`, its images are used whole."""


def parse_intensity_range(setting: list[float] | str) -> tuple[IntensityRange, ...]:
    """Convert the value of `intensity_range` to `Spec.intensity_ranges`."""
    if isinstance(setting, str):
        return ()
    low, high = setting
    return tuple((sample_type, float(low), float(high)) for sample_type in SAMPLE_TYPES)


class ImageFileDataModule(DataModule):
    """Images of any size, decoded from their files on demand.

    Args:
        size: The input size, as one side or [height, width]. Defaults to the network's input size.
        crop: For evaluation, resize to cover size / crop and take the center crop; `stretch` resizes the full image.
            Defaults to `stretch` if a tenth of the images are elongated (16:9 or more), else to the network's value.
        smallest_crop: The minimum area of a random training crop, as a fraction of the image.
        cache_gb: The maximum decoded size in GB of a split that is cached on disk. 0 disables the cache.
        package_size: The number of samples that are loaded, and scored for selection, at a time.
        arch: The network that provides the default size, crop, mean and std. The CLI links it to --model.arch.
        intensity_range: The [low, high] sample values of 16-bit, 32-bit and floating-point images that become black
            and white, or `per_image` to scale each by its own values. By default, the range of the dataset.
    """

    def __init__(
        self,
        size: int | list[int] | None = None,
        crop: float | Literal["stretch"] | None = None,
        smallest_crop: float = 0.5,
        cache_gb: float = 10.0,
        package_size: int = 64,
        arch: str | None = None,
        intensity_range: list[float] | Literal["per_image"] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(package_size=package_size, **kwargs)
        sides = [size, size] if isinstance(size, int) else size
        is_valid_size = sides is None or (len(sides) == 2 and all(8 <= side <= 4096 for side in sides))
        check_argument(is_valid_size, f"--data.size must be one side or [height, width], each in 8..4096, got {size}.")
        is_valid_crop = crop is None or isinstance(crop, str) or 0.1 <= crop <= 1
        check_argument(is_valid_crop, f"--data.crop must be a fraction in 0.1..1 or stretch, got {crop}.")
        check_argument(cache_gb >= 0, f"--data.cache_gb must be >= 0, got {cache_gb}.")
        has_three_channels = all(len(values) == 3 for values in (self.mean, self.std) if values)
        check_argument(
            has_three_channels, f"--data.mean and --data.std need 3 values each, got {self.mean} and {self.std}."
        )
        if isinstance(intensity_range, list):
            is_valid = len(intensity_range) == 2 and -math.inf < intensity_range[0] < intensity_range[1] < math.inf
            check_argument(
                is_valid, f"--data.intensity_range must be [low, high] with low < high, got {intensity_range}."
            )
        self.intensity_range = intensity_range
        self.size = (sides[0], sides[1]) if sides else None
        self.crop = crop
        self.cache_gb = cache_gb
        self.arch = arch
        self.crop_sampler = ResizedCropSampler(smallest_crop, stretched=crop == "stretch")

    @property
    @abstractmethod
    def classes(self) -> tuple[str, ...]:
        """The class names, by index."""

    @property
    def directory(self) -> Path:
        if self.root is None:
            raise UserError("--data.root is required. Set it to the image directory.")
        check_argument(
            self.root.is_dir(), f"--data.root {self.root} is not a directory. Set it to the image directory."
        )
        return self.root

    def get_image_metadata(self) -> list[FileMetadata]:
        """Return the `inspect_image` result of each image, or nothing if files are not opened in advance."""
        return []

    @cached_property
    def spec(self) -> Spec:
        if self.run_spec:
            return self.run_spec
        classes = self.classes
        input_config = networks.get_input_config(self.arch)
        size = self.size or input_config.size
        mean = tuple(self.mean or input_config.mean)
        spec = Spec(
            classes,
            3,
            size,
            mean,
            tuple(self.std or input_config.std),
            intensity_ranges=self._choose_intensity_ranges(),
        )
        if self.crop is not None:
            return replace(spec, crop=None if isinstance(self.crop, str) else self.crop)
        if self._compute_elongated_image_fraction(size) >= MIN_ELONGATED_FRACTION:
            return spec
        border_color = tuple(round(255 * value) for value in mean) if input_config.crop_mode == "border" else ()
        return replace(spec, crop=input_config.crop, crop_mode=input_config.crop_mode, border_color=border_color)

    def _choose_intensity_ranges(self) -> tuple[IntensityRange, ...]:
        if self.intensity_range:
            return parse_intensity_range(self.intensity_range)
        image_metadata = self.get_image_metadata()
        image_ranges = [metadata["intensity_range"] for metadata in image_metadata if "intensity_range" in metadata]
        return choose_dataset_intensity_ranges(image_ranges, has_8_bit_images=len(image_ranges) < len(image_metadata))

    def _compute_elongated_image_fraction(self, input_size: tuple[int, int]) -> float:
        """Compare each image with the input's shape, for the central crop, and with a square, for training crops."""
        sizes = [metadata["size"] for metadata in self.get_image_metadata()]
        input_ratio = input_size[1] / input_size[0]
        limit = math.log(MAX_CROPPED_ASPECT_RATIO)
        elongated_count = sum(
            any(abs(math.log(width / height / ratio)) > limit for ratio in (1, input_ratio)) for height, width in sizes
        )
        return elongated_count / max(1, len(sizes))

    def format_summary(self) -> str:
        lines = []
        if self.crop is None and self.spec.crop is None:
            lines.append(
                "Images are resized whole, because a central crop would omit much of the elongated ones. "
                "--data.crop 0.875 crops them."
            )
        if self.spec.intensity_ranges:
            ranges = format_intensity_ranges(self.spec.intensity_ranges)
            lines.append(f"High-bit-depth images are scaled from {ranges}. --data.intensity_range sets the range.")
        return "\n".join([*lines, super().format_summary()])

    def create_image_dataset(
        self,
        split: str,
        directory: Path,
        names: FilenameArray,
        targets: Tensor | MaskFiles,
        target_type: TargetType = "labels",
    ) -> ImageFileDataset:
        crop_sampler = replace(self.crop_sampler, stretched=self.spec.crop is None) if split == "train" else None
        return ImageFileDataset(directory, names, targets, self.spec, crop_sampler, self.cache_gb, split, target_type)

    def get_worker_count(self, samples: BatchDataset) -> int:
        if self.num_workers is not None:
            return self.num_workers
        # On a CPU, the training threads also decode. On a GPU, the cores are free for workers.
        if self._device.type != "cuda" or os.name != "posix" or not self.trainer:
            return 0
        core_count = len(os.sched_getaffinity(0)) // self.trainer.num_devices
        return max(0, min(MAX_WORKERS, core_count - 1, len(samples) // self.batch_size))
