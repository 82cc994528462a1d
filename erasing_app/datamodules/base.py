"""The base class of data modules, which creates training and evaluation loaders from splits."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from erasing_app.datamodules.recorded import RecordedDataModule
from erasing_app.datamodules.splits import Splits, add_label_noise, create_validation_mask, hold_out_validation_split
from erasing_app.datasets.base import BatchDataset
from erasing_app.errors import check_argument
from erasing_app.packages.evaluation_loader import EvaluationLoader
from erasing_app.packages.identity_sampler import IdentitySampler
from erasing_app.packages.package_loader import Packages
from erasing_app.packages.samples import Arrays
from erasing_app.runtime.devices import get_inference_batch_size
from erasing_app.structures.spec import Spec
from erasing_app.transforms.base import ErasingTransform, GeometricTransform
from erasing_app.transforms.geometry.crop_flip import AlternatingFlip, Flip, PadCrop
from erasing_app.transforms.geometry.generation import Generation

CPU = torch.device("cpu")
MAX_PACKAGE_SIZE = 2**20
MAX_PADDING = 1024
STATISTICS_IMAGE_COUNT = 4096
"""The approximate number of training images on which `mean` and `std` are measured."""


class DataModule(RecordedDataModule):
    """Images for training and testing. A subclass only has to implement `load`.

    Args:
        root: The data directory. It is only read. If unset, small public datasets are downloaded.
        batch_size: The number of samples in one optimizer step, over all devices and accumulated batches.
        val_size: The number or fraction of training images to hold out for validation. They do not depend on the
            run's seed.
        padding: Pad by this many black pixels, then crop at random.
        flip: Flip half of the images horizontally at random or, with `alternate`, each image in every other epoch.
            Disable it for text, and where left and right matter.
        generation: The random elastic distortion, affine transform and brightness change, or null.
        erasing: The transform that erases parts of the training images, or null.
        package_size: The number of samples that are generated, and scored by selection, at a time.
        num_workers: The number of processes that prefetch packages. If unset, it is chosen for the data and the
            hardware. No result depends on it.
        mean: Each channel's mean in 0..1, for the network's first layer. If unset, it is measured.
        std: Each channel's standard deviation in 0..1. If unset, it is measured.
        label_noise: The fraction of training labels to replace with incorrect ones, for experiments.
        test_curve: Also log the test score during training. It is never used for model selection.
    """

    def __init__(
        self,
        root: Path | None = None,
        batch_size: int = 128,
        val_size: int | float = 0,
        padding: int = 0,
        flip: bool | Literal["alternate"] = False,
        generation: Generation | None = None,
        erasing: ErasingTransform | None = None,
        package_size: int = 1000,
        num_workers: int | None = None,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        label_noise: float = 0.0,
        test_curve: bool = False,
    ) -> None:
        super().__init__()
        check_argument(batch_size >= 1, f"--data.batch_size must be 1 or more; got {batch_size}.")
        check_argument(
            1 <= package_size <= MAX_PACKAGE_SIZE,
            f"--data.package_size must lie in 1..{MAX_PACKAGE_SIZE}; got {package_size}.",
        )
        check_argument(
            0 <= val_size < 1 or (val_size >= 1 and val_size % 1 == 0),
            f"--data.val_size must be a fraction in [0, 1) or an integer >= 1, got {val_size}.",
        )
        check_argument(0 <= padding <= MAX_PADDING, f"--data.padding must lie in 0..{MAX_PADDING}; got {padding}.")
        check_argument((num_workers or 0) >= 0, f"--data.num_workers must be 0 or more; got {num_workers}.")
        check_argument(0 <= label_noise <= 1, f"--data.label_noise must lie in 0..1; got {label_noise}.")
        check_argument(all(0 <= value <= 1 for value in mean or ()), f"--data.mean must lie in 0..1; got {mean}.")
        check_argument(
            all(0 < value <= 1 for value in std or ()), f"--data.std must be above 0 and at most 1; got {std}."
        )
        self.root = root
        self.batch_size = batch_size
        self.val_size = val_size
        self.padding = padding
        self.flip = flip
        self.generation = generation
        self.erasing = erasing
        self.package_size = package_size
        self.num_workers = num_workers
        self.mean = mean
        self.std = std
        self.label_noise = label_noise
        self.test_curve = test_curve
        self.seed = 0
        self._restored_position = 0
        self._train_loader: Packages | None = None

    def __str__(self) -> str:
        # Lightning's version builds every loader, also when jsonargparse only formats an error message.
        return f"{type(self).__name__}(root={self.root})"

    @cached_property
    def splits(self) -> Splits:
        """The result of `load`, with `val_size` and `label_noise` applied."""
        splits = self._loaded_splits
        check_argument(
            len(splits.train) and len(splits.test),
            f"The data must have training images and test images, got {len(splits.train):,} and {len(splits.test):,}.",
        )
        if self.val_size and splits.val is None:
            splits = hold_out_validation_split(splits, self.get_validation_mask(len(splits.train)))
        return add_label_noise(splits, self.label_noise) if self.label_noise else splits

    def get_validation_mask(self, image_count: int) -> Tensor:
        """Return which of `image_count` training images are held out for validation."""
        mask = create_validation_mask(image_count, self.val_size)
        if (earlier_size := self.earlier_val_size) is not None:
            check_argument(
                earlier_size and mask.sum() <= create_validation_mask(image_count, earlier_size).sum(),
                f"--data.val_size {self.val_size} holds out images that trained the run in --model.weights. "
                f"Set --data.val_size {earlier_size}.",
            )
        return mask

    def load_split(self, split: str) -> BatchDataset | None:
        if split == "val" and self.val_size and self.run_record:
            check_argument(
                self.matches_record(self.run_record),
                "The run's validation images are taken from its training data, and this data differs from it. "
                "Check --data.root.",
            )
        return {"train": self.splits.train, "val": self.splits.val, "test": self.splits.test}[split]

    @cached_property
    def spec(self) -> Spec:
        """The classes, input shape and channel statistics of the training data."""
        train = self.splits.train
        images = train.get_batch(torch.arange(0, len(train), max(1, len(train) // STATISTICS_IMAGE_COUNT))).images
        _, channel_count, height, width = images.shape
        measured_std, measured_mean = torch.std_mean(images.double() / 255, (0, 2, 3), correction=0)
        mean = tuple(self.mean or (round(value, 4) for value in measured_mean.tolist()))
        std = tuple(self.std or (round(value, 4) for value in measured_std.tolist()))
        check_argument(
            len(mean) == len(std) == channel_count,
            f"--data.mean and --data.std need {channel_count} value(s) each, got {len(mean)} and {len(std)}.",
        )
        intensity_ranges = self.run_spec.intensity_ranges if self.run_spec else ()
        return Spec(self.splits.classes, channel_count, (height, width), mean, std, intensity_ranges=intensity_ranges)

    def format_summary(self) -> str:
        """Return the description of the data that is printed before training."""
        train, _, _, classes = self.splits
        val = self.get_scored_split("val")
        test = self.get_scored_split("test") or ()
        height, width = self.spec.size
        val_text = f", {len(val):,} validation" if val else ""
        class_text = "" if train.target_type == "values" else f", {len(classes)} classes"
        return f"{len(train):,} training{val_text} and {len(test):,} test images, {width}x{height}{class_text}"

    def create_geometric_transforms(self) -> dict[str, GeometricTransform]:
        """Return the transforms that follow `generation`, by the name of their random stream."""
        transforms: dict[str, GeometricTransform] = {}
        if self.padding:
            transforms["crop"] = PadCrop(self.padding)
        if self.flip:
            transforms["flip"] = AlternatingFlip() if self.flip == "alternate" else Flip()
        return transforms

    def create_identity_sampler(self) -> IdentitySampler | None:
        """Return the sampler that groups training samples by label, or `None` for a uniform order."""
        return None

    def get_worker_count(self, samples: BatchDataset) -> int:
        """Return the number of worker processes that read `samples`."""
        if samples.device.type != "cpu":
            return 0
        if self.num_workers is not None:
            return self.num_workers
        # With few cores, a worker would only compete with the training threads.
        has_spare_cores = torch.get_num_threads() > 4 and os.name == "posix"
        return 1 if has_spare_cores and self.generation is not None else 0

    def create_package_loader(self, device: torch.device = CPU, accumulate: int = 1) -> Packages:
        """Return a new training loader. An in-memory dataset is transferred to `device` if that is a GPU."""
        dataset = self.splits.train.to(device) if device.type == "cuda" else self.splits.train
        return Packages(
            dataset,
            batch_size=self.batch_size,
            size=self.package_size,
            generation=self.generation,
            erasing=self.erasing and self.erasing.bind_dataset_spec(self.spec),
            geometry=self.create_geometric_transforms(),
            seed=self.seed,
            num_workers=self.get_worker_count(dataset),
            accumulate=accumulate,
            device=device if device.type == "cuda" else CPU,
            groups=self.create_identity_sampler(),
        )

    def create_evaluation_loader(self, samples: BatchDataset, device: torch.device = CPU) -> EvaluationLoader:
        """Return a loader for one pass over `samples`, with the inference batch size of `device`."""
        worker_count = 0 if isinstance(samples, Arrays) else self.get_worker_count(samples)
        return EvaluationLoader(samples, get_inference_batch_size(*self.spec.size, device), worker_count)

    def check_split_sizes_cover_devices(self, device_count: int, *splits: str) -> None:
        """Raise `UserError` if one of `splits` has fewer images than the `device_count` processes that evaluate it."""
        min_image_count = min(len(dataset) for split in splits if (dataset := self.get_scored_split(split)))
        check_argument(
            device_count <= min_image_count,
            f"A split of {min_image_count} image(s) cannot be shared by {device_count} devices. Use fewer devices.",
        )

    def train_dataloader(self) -> Packages:
        # With reload_dataloaders_every_n_epochs this is called for each epoch, and the stream must continue.
        if self._train_loader is None:
            accumulate = self.trainer.accumulate_grad_batches if self.trainer else 1
            self._train_loader = self.create_package_loader(self._device, accumulate)
            self._train_loader.position = self._restored_position
        return self._train_loader

    def val_dataloader(self) -> dict[str, EvaluationLoader]:
        """Return the loaders of the splits that are scored during training, by split name."""
        splits = ("val", "test") if self.test_curve else ("val",)
        return {
            split: self.create_evaluation_loader(dataset, self._device)
            for split in splits
            if (dataset := self.get_scored_split(split))
        }

    def test_dataloader(self) -> dict[str, EvaluationLoader]:
        dataset = self.get_scored_split("test")
        assert dataset is not None
        return {"test": self.create_evaluation_loader(dataset, self._device)}

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position. Lightning loses a loader's state if the schedule requests its length first."""
        return {"position": self._train_loader.position if self._train_loader else 0}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored_position = state_dict["position"]

    def teardown(self, stage: str) -> None:
        if self._train_loader:
            self._train_loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else CPU
