"""Lightning data modules."""

from erasing_app.datamodules.base import DataModule
from erasing_app.datamodules.builtin import CIFAR10, CIFAR100, MNIST, FashionMNIST
from erasing_app.datamodules.folder import Folder
from erasing_app.datamodules.folder_segmentation import FolderSegmentation
from erasing_app.datamodules.hands import Hands
from erasing_app.datamodules.imagenet import ImageNet
from erasing_app.datamodules.reidentification import People
from erasing_app.datamodules.splits import Splits
from erasing_app.datamodules.voc import VOC

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "MNIST",
    "VOC",
    "DataModule",
    "FashionMNIST",
    "Folder",
    "FolderSegmentation",
    "Hands",
    "ImageNet",
    "People",
    "Splits",
]
