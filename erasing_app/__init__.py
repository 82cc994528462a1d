"""Train image models that are robust to occlusion.

Each name is imported when it is first used, so that `RandomErasing` needs no Lightning and `--help` no PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from erasing_app.callbacks.selection import HardSampleSelection
    from erasing_app.engine import Trained
    from erasing_app.occlusion.api import measure_occlusion
    from erasing_app.packages.package_loader import Packages
    from erasing_app.reports.occlusion import write_occlusion_report
    from erasing_app.transforms.erasing.pixel_erasing import PixelDropout, PixelNoise
    from erasing_app.transforms.erasing.random_erasing import RandomErasing
    from erasing_app.transforms.erasing.robust_erasing import RobustErasing
    from erasing_app.transforms.geometry.crop_flip import Flip, PadCrop
    from erasing_app.transforms.geometry.generation import Generation

_MODULE_BY_NAME = {
    "Flip": "transforms.geometry.crop_flip",
    "Generation": "transforms.geometry.generation",
    "HardSampleSelection": "callbacks.selection",
    "Packages": "packages.package_loader",
    "PadCrop": "transforms.geometry.crop_flip",
    "PixelDropout": "transforms.erasing.pixel_erasing",
    "PixelNoise": "transforms.erasing.pixel_erasing",
    "RandomErasing": "transforms.erasing.random_erasing",
    "RobustErasing": "transforms.erasing.robust_erasing",
    "Trained": "engine",
    "measure_occlusion": "occlusion.api",
    "write_occlusion_report": "reports.occlusion",
}
__all__ = [
    "Flip",
    "Generation",
    "HardSampleSelection",
    "Packages",
    "PadCrop",
    "PixelDropout",
    "PixelNoise",
    "RandomErasing",
    "RobustErasing",
    "Trained",
    "measure_occlusion",
    "write_occlusion_report",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
