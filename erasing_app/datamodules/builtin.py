"""Data modules of the built-in datasets: MNIST, Fashion-MNIST, CIFAR-10 and CIFAR-100."""

from typing import ClassVar

from erasing_app.datamodules.base import DataModule
from erasing_app.datamodules.splits import Splits
from erasing_app.datasets.builtin.reader import load_builtin_dataset
from erasing_app.packages.samples import Arrays


class _BuiltinDataModule(DataModule):
    dataset_name: ClassVar[str]

    def load(self) -> Splits:
        train, test, classes = load_builtin_dataset(self.dataset_name, self.root)
        return Splits(Arrays.from_batch(train, "labels"), None, Arrays.from_batch(test, "labels"), classes)


class MNIST(_BuiltinDataModule):
    """Handwritten digits, 28x28, grayscale."""

    dataset_name = "mnist"


class FashionMNIST(_BuiltinDataModule):
    """Ten classes of clothing, 28x28, grayscale."""

    dataset_name = "fashion-mnist"


class CIFAR10(_BuiltinDataModule):
    """Ten classes of animals and vehicles, 32x32, RGB."""

    dataset_name = "cifar10"


class CIFAR100(_BuiltinDataModule):
    """100 object classes, 32x32, RGB."""

    dataset_name = "cifar100"
