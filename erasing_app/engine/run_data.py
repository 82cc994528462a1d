"""What a checkpoint stores about its run's data."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from erasing_app.datamodules import DataModule
from erasing_app.datasets.fingerprint import create_recorded_images
from erasing_app.datasets.record import INHERITED, DataRecord
from erasing_app.errors import UserError
from erasing_app.runs.checkpoint import METADATA_KEY, read_checkpoint
from erasing_app.runs.directory import find_checkpoint
from erasing_app.runs.warm_start import is_run_path
from erasing_app.structures.spec import Spec


class CheckpointDataMetadata:
    """The data settings, `Spec` and `DataRecord` in the `metadata` of the checkpoint at `checkpoint_path`."""

    def __init__(self, metadata: Mapping[str, Any], checkpoint_path: Path) -> None:
        self._encoded_record = metadata.get("data_record")
        self._checkpoint_path = checkpoint_path
        try:
            self.spec = Spec(**metadata["spec"])
            data = metadata["settings"]["data"]
            self.class_name = str(data["class_path"]).rpartition(".")[2]
            self.settings: dict[str, Any] = dict(data.get("init_args", {}))
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"The settings in {checkpoint_path} are damaged.") from error
        self.root = Path(str(self.settings["root"])) if self.settings.get("root") else None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a run directory or a checkpoint."""
        checkpoint_path = find_checkpoint(path)
        return cls(read_checkpoint(checkpoint_path)[METADATA_KEY], checkpoint_path)

    @cached_property
    def record(self) -> DataRecord:
        if self._encoded_record is not None:
            return DataRecord.decode(self._encoded_record, self._checkpoint_path)
        record = DataRecord.read_manifest(self._checkpoint_path.with_name("splits.csv"))
        if record.images and self.root and self.root.is_dir():
            # Format 1 stored no signatures, so they are computed from the files that are still there.
            current_images = create_recorded_images(
                self.root, [image.name for image in record.images], "", use_signatures=True
            )
            record.images = [
                image._replace(signature=file.signature)
                for image, file in zip(record.images, current_images, strict=True)
            ]
        return record

    def restore_datamodule_state(self, datamodule: DataModule, resuming: bool = False) -> None:
        """Make `datamodule` use the run's spec, splits and conventions. Call it before any data is read."""
        datamodule.run_spec = self.spec
        datamodule.run_record = self.record
        datamodule.conventions = dict(self.record.conventions)
        datamodule.is_resuming = resuming
        datamodule.is_recorded_root = bool(
            self.root and datamodule.root and self.root.resolve() == datamodule.root.resolve()
        )

    def configure_warm_start_datamodule(self, datamodule: DataModule) -> None:
        """Prepare `datamodule` for a new run that starts from this run's weights."""
        images = self.record.training_images
        datamodule.earlier_training_images = [image._replace(split=INHERITED) for image in images]
        if not images and self.class_name == type(datamodule).__name__:
            datamodule.earlier_val_size = self.settings.get("val_size") or 0
            if not datamodule.matches_record(self.record):
                datamodule.earlier_val_size = None
        self.copy_normalization_to_datamodule(datamodule)

    def copy_normalization_to_datamodule(self, datamodule: DataModule) -> None:
        """Give `datamodule` this run's mean and std, unless its settings specify them."""
        spec = datamodule.spec
        if spec.channels == self.spec.channels:
            mean = tuple(datamodule.mean or self.spec.mean)
            std = tuple(datamodule.std or self.spec.std)
            datamodule.spec = replace(spec, mean=mean, std=std)


def prepare_data_spec_for_new_run(datamodule: DataModule, weights: object) -> Spec:
    """Return the spec of a new run. If `weights` is the path of an earlier run, `datamodule` inherits from it."""
    if isinstance(weights, Path) and weights.exists() and is_run_path(weights):
        CheckpointDataMetadata.read(weights).configure_warm_start_datamodule(datamodule)
    return datamodule.spec


def create_data_metadata(datamodule: DataModule) -> dict[str, Any]:
    """Return the checkpoint metadata that `CheckpointDataMetadata` reads."""
    return {"spec": asdict(datamodule.spec), "data_record": datamodule.data_record.encode()}
