"""Data modules for training on ImageNet and for evaluating pretrained networks on its classes."""

from functools import cached_property
from typing import Any, NoReturn

import torch

from erasing_app import networks
from erasing_app.datamodules.image_files import ImageFileDataModule
from erasing_app.datamodules.splits import Splits
from erasing_app.datasets.base import BatchDataset
from erasing_app.datasets.formats.imagenet.index import ImageNetIndex, index_imagenet, index_imagenet_validation_split
from erasing_app.datasets.image_files import ImageFileDataset
from erasing_app.errors import UserError, check_argument
from erasing_app.networks.timm_models import get_pretrained_classes


class _ImageNetDataModule(ImageFileDataModule):
    def create_dataset(self, split: str, index: ImageNetIndex) -> ImageFileDataset:
        return self.create_image_dataset(split, index.directory, index.names, torch.from_numpy(index.labels))


class ImageNet(_ImageNetDataModule):
    """ImageNet or a dataset in its layout. The official validation split is the test split.

    Args:
        smallest_crop: The minimum area of a random training crop, as a fraction of the image.
    """

    def __init__(self, smallest_crop: float = 0.08, **kwargs: Any) -> None:
        super().__init__(smallest_crop=smallest_crop, **kwargs)

    @cached_property
    def _index(self) -> tuple[ImageNetIndex, ImageNetIndex, tuple[str, ...]]:
        return index_imagenet(self.directory)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.run_spec.classes if self.run_spec else self._index[2]

    def load_split(self, split: str) -> BatchDataset | None:
        if split == "test" and self.run_spec and not self.is_resuming:
            return self.create_dataset("test", index_imagenet_validation_split(self.directory, self.classes))
        return super().load_split(split)

    def load(self) -> Splits:
        train, test, classes = self._index
        check_argument(classes == self.classes, f"{self.directory} has other classes than the run. Check --data.root.")
        val = None
        if self.val_size:
            held_out = self.get_validation_mask(len(train.names)).numpy()
            val = self.create_dataset("val", train.select_images(held_out))
            train = train.select_images(~held_out)
        return Splits(self.create_dataset("train", train), val, self.create_dataset("test", test), classes)


class ImageNetValidation(_ImageNetDataModule):
    """Labeled images of the classes of the pretrained weights in --model.arch. For evaluation only."""

    @cached_property
    def classes(self) -> tuple[str, ...]:
        check_argument(
            networks.is_timm_model(self.arch or ""), "--model.arch must name a timm network for this data module."
        )
        return get_pretrained_classes(str(self.arch))

    def load(self) -> Splits:
        test = self.create_dataset("test", index_imagenet_validation_split(self.directory, self.classes))
        return Splits(test, None, test, self.classes)

    def create_package_loader(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UserError("These images are a test set. To train, use -c imagenet or -c folder.")
