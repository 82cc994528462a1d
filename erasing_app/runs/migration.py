"""Migration of the settings that runs of format 1 stored."""

from typing import Any

_MOVED_CLASSES = {
    "erasing_app.augment.erasing.RandomErasing": "erasing_app.transforms.erasing.random_erasing.RandomErasing",
    "erasing_app.augment.generation.Generation": "erasing_app.transforms.geometry.generation.Generation",
    "erasing_app.augment.pixels.PixelDropout": "erasing_app.transforms.erasing.pixel_erasing.PixelDropout",
    "erasing_app.augment.pixels.PixelNoise": "erasing_app.transforms.erasing.pixel_erasing.PixelNoise",
    "erasing_app.augment.robust.RobustErasing": "erasing_app.transforms.erasing.robust_erasing.RobustErasing",
    "erasing_app.datamodules.folder.FolderSegmentation": "erasing_app.datamodules.FolderSegmentation",
    "erasing_app.datamodules.people.People": "erasing_app.datamodules.People",
    **{
        f"erasing_app.datamodules.standard.{name}": f"erasing_app.datamodules.{name}"
        for name in ("MNIST", "FashionMNIST", "CIFAR10", "CIFAR100")
    },
}


def migrate_class_path(class_path: str) -> str:
    """Return the current path of the class at `class_path`."""
    return _MOVED_CLASSES.get(class_path, class_path)


def migrate_class_paths(settings: Any) -> Any:
    """Return `settings` with the current path of each class that has moved. A run stores a path as it was typed."""
    if not isinstance(settings, dict):
        return settings
    return {
        key: migrate_class_path(value) if key == "class_path" and isinstance(value, str) else migrate_class_paths(value)
        for key, value in settings.items()
    }
