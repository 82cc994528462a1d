"""Opening a stored run, which may come from an untrusted source."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from erasing_app.datamodules import DataModule
from erasing_app.datamodules.directory import DirectoryDataModule
from erasing_app.datasets.record import RecordedImage
from erasing_app.engine.run_data import CheckpointDataMetadata
from erasing_app.errors import UserError, check_argument
from erasing_app.runs.checkpoint import METADATA_KEY, read_checkpoint
from erasing_app.runs.directory import find_checkpoint
from erasing_app.runs.migration import migrate_class_paths
from erasing_app.settings.class_allowlist import validate_class_paths
from erasing_app.settings.parser import Parser, translate_parser_errors
from erasing_app.settings.yaml_loader import validate_settings_tree
from erasing_app.structures.spec import Spec
from erasing_app.tasks import Task
from erasing_app.transforms.base import ErasingTransform


class Trained:
    """A run directory or a checkpoint. Opening it executes no code from the checkpoint.

    Args:
        path: A checkpoint file, or a run directory, of which the best checkpoint is used, or else the last.
        trusted: The full paths of external classes that the run may instantiate.
    """

    def __init__(self, path: Path | str, trusted: Collection[str] = ()) -> None:
        self.path = Path(path).expanduser()
        self.checkpoint_path = find_checkpoint(self.path)
        checkpoint = read_checkpoint(self.checkpoint_path)
        metadata = checkpoint[METADATA_KEY]
        validate_settings_tree(metadata.get("settings"), str(self.checkpoint_path))
        try:
            self.config: dict[str, Any] = migrate_class_paths(dict(metadata["settings"]))
            self.seed = int(self.config["seed_everything"])
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"The settings in {self.checkpoint_path} are damaged.") from error
        self.run_data = CheckpointDataMetadata(metadata, self.checkpoint_path)
        validate_class_paths(self.config.get("model"), Task, trusted, self.checkpoint_path)
        validate_class_paths(self.config.get("data"), DataModule, trusted, self.checkpoint_path)
        self.weights = checkpoint["state_dict"]

    @property
    def spec(self) -> Spec:
        """The classes and the preprocessing of the run's data."""
        return self.run_data.spec

    @property
    def name(self) -> str:
        """The name of the run directory, followed by that of the file if `path` is a checkpoint."""
        directory_name = self.checkpoint_path.absolute().parent.name
        return directory_name if self.path.is_dir() else f"{directory_name}/{self.checkpoint_path.name}"

    @property
    def required_spec_fields(self) -> tuple[str, ...]:
        """The fields of `Spec` in which other data must match the run's data."""
        task_class = resolve_name(self.config["model"]["class_path"])
        is_open_set = issubclass(task_class, Task) and task_class.open_set
        return ("channels", "size", "shorter") if is_open_set else ("classes", "channels", "size", "shorter")

    @cached_property
    def task(self) -> Task:
        """The model, with its weights, in evaluation mode. It takes uint8 images (N,C,H,W)."""
        model = self.config["model"]
        task = _instantiate_class(Task, model | {"init_args": model.get("init_args", {}) | {"spec": self.spec}})
        self.load_weights_into(task)
        return task.eval()

    @cached_property
    def erasing_transform(self) -> ErasingTransform | None:
        """The erasing transform that the run was trained with, if any."""
        settings = self.config["data"].get("init_args", {}).get("erasing")
        return _instantiate_class(ErasingTransform, settings) if settings else None

    def data(self, root: Path | str | None = None) -> DataModule:
        """Return the run's data module. Pass `root` if the data has moved, or to score other data."""
        datamodule = self.create_datamodule(root)
        self.bind_datamodule(datamodule)
        return datamodule

    def create_datamodule(self, root: Path | str | None = None) -> DataModule:
        """Instantiate the run's data settings, without its record and without reading any data."""
        data = self.config["data"]
        overrides = {"root": str(Path(root).expanduser().absolute())} if root else {}
        return _instantiate_class(DataModule, data | {"init_args": data.get("init_args", {}) | overrides})

    @cached_property
    def training_images(self) -> list[RecordedImage]:
        """The image files that the weights were trained on."""
        record = self.run_data.record
        if not record.images and issubclass(resolve_name(self.config["data"]["class_path"]), DirectoryDataModule):
            record = self.data().data_record
        return record.training_images

    def bind_datamodule(self, datamodule: DataModule) -> Spec:
        """Give `datamodule` the run's record, check that its data matches the model, and return the run's spec."""
        self.run_data.restore_datamodule_state(datamodule)
        for name in self.required_spec_fields:
            expected = getattr(self.spec, name)
            actual = getattr(datamodule.spec, name)
            check_argument(
                actual == expected,
                f"{self.path} was trained on {name} {_format_value(expected)}, "
                f"but this data has {_format_value(actual)}. Check --data.root.",
            )
        return self.spec

    def load_weights_into(self, task: Task) -> None:
        try:
            task.load_state_dict(self.weights)
        except (RuntimeError, TypeError) as error:
            raise UserError(
                f"The weights in {self.checkpoint_path} do not fit this network. Remove the --model flags."
            ) from error


def _format_value(value: object) -> str:
    return str(list(value) if isinstance(value, tuple) else value)[:150]


def _instantiate_class(base: type, settings: dict[str, Any]) -> Any:
    parser = Parser()
    parser.add_argument("--component", type=base)
    with translate_parser_errors(), torch.random.fork_rng(devices=[]):
        return parser.instantiate(parser.parse_object({"component": settings})).component
