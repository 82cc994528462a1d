"""Finding the class that a setting names, and the settings of that class."""

from collections.abc import Iterator
from functools import cache
from pkgutil import resolve_name

from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from erasing_app.runs.migration import migrate_class_path
from erasing_app.settings.parser import Parser
from erasing_app.transforms.base import ErasingTransform, GeometricTransform

_BASE_CLASSES = (
    LightningModule,
    LightningDataModule,
    ErasingTransform,
    GeometricTransform,
    Callback,
    Logger,
    Profiler,
    Strategy,
    Optimizer,
    LRScheduler,
)


def list_class_settings(class_name: str) -> tuple[str, ...]:
    """Return the parameter names of the class with the path or bare name `class_name`; none if it is not found."""
    cls = _find_class(migrate_class_path(class_name))
    return _list_parameters(cls) if cls else ()


@cache
def _list_parameters(cls: type) -> tuple[str, ...]:
    return tuple(Parser().add_class_arguments(cls, fail_untyped=False, skip={"spec"}))


def _find_class(class_name: str) -> type | None:
    if "." not in class_name:
        subclasses = (subclass for base in _BASE_CLASSES for subclass in _iterate_subclasses(base))
        return next((subclass for subclass in subclasses if subclass.__name__ == class_name), None)
    try:
        cls = resolve_name(class_name)
    except (ImportError, AttributeError, ValueError):
        return None
    return cls if isinstance(cls, type) else None


def _iterate_subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _iterate_subclasses(subclass)
