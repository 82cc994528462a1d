"""A network with its pretrained weights, with the interface of a stored run."""

from collections.abc import Collection
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from erasing_app import networks
from erasing_app.datamodules.imagenet import ImageNetValidation
from erasing_app.datasets.record import DataRecord
from erasing_app.engine.run_data import CheckpointDataMetadata
from erasing_app.engine.trained_run import Trained
from erasing_app.tasks import Classification, Task


class PretrainedModel(Trained):
    """One of timm's ImageNet classifiers by name. It is evaluated on those of its classes that `--data.root` has."""

    def __init__(self, name: str) -> None:
        self.path = Path(name)
        self.checkpoint_path = self.path
        self.seed = 0
        spec = ImageNetValidation(arch=name).spec
        self.config: dict[str, Any] = {
            "seed_everything": self.seed,
            "model": {"class_path": "erasing_app.tasks.Classification", "init_args": {"arch": name}},
            "data": {"class_path": "erasing_app.datamodules.imagenet.ImageNetValidation", "init_args": {"arch": name}},
        }
        metadata = {"settings": self.config, "spec": asdict(spec), "data_record": DataRecord().encode()}
        self.run_data = CheckpointDataMetadata(metadata, self.checkpoint_path)

    @property
    def name(self) -> str:
        return str(self.path)

    @cached_property
    def task(self) -> Task:
        task = Classification(spec=self.spec, arch=self.name, pretrained=True)
        task.load_initial_weights()
        return task.eval()

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        return self.task.state_dict()


def open_run_or_pretrained_model(name: str, trusted: Collection[str] = ()) -> Trained:
    """Open the run or checkpoint at `name`, or else timm's pretrained network of that name."""
    is_model_name = "/" not in name and not Path(name).expanduser().exists()
    return PretrainedModel(name) if is_model_name and networks.is_timm_model(name) else Trained(name, trusted)
