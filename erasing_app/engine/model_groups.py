"""The models that one occlusion report compares: validated for compatibility, grouped by settings, and named."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from os.path import commonpath
from pathlib import Path

from torch import Tensor, nn

from erasing_app.datamodules import DataModule
from erasing_app.datasets.base import BatchDataset
from erasing_app.engine.trained_run import Trained
from erasing_app.errors import UserError, check_argument
from erasing_app.occlusion.inputs import ModelGroup
from erasing_app.settings.comparison import diff_settings
from erasing_app.structures.spec import Spec
from erasing_app.tasks import Task


class SharedEvaluationData:
    """The first run's `split` under `root`, without the images that any of `runs` was trained on."""

    def __init__(self, runs: Sequence[Trained], root: Path | None, split: str) -> None:
        _validate_runs_are_comparable(runs, split)
        self._first_run = runs[0]
        self._root = root
        self._split = split
        self._compared_images = [image for run in runs[1:] for image in run.training_images]
        self._samples_by_preprocessing: dict[Spec, BatchDataset] = {}
        datamodule = self._first_run.data(root)
        self.samples = self._load_samples(datamodule, self._first_run.spec)
        self.excluded_count = len(datamodule.excluded_names.get(split, ()))
        self.notes = datamodule.format_scored_files()

    def get_samples(self, spec: Spec) -> BatchDataset:
        """Return the same images, preprocessed according to `spec`."""
        if (samples := self._samples_by_preprocessing.get(_get_uint8_preprocessing_spec(spec))) is not None:
            return samples
        datamodule = self._first_run.create_datamodule(self._root)
        self._first_run.run_data.restore_datamodule_state(datamodule)
        datamodule.run_spec = replace(spec, classes=self._first_run.spec.classes)
        return self._load_samples(datamodule, spec)

    def _load_samples(self, datamodule: DataModule, spec: Spec) -> BatchDataset:
        datamodule.compared_training_images = self._compared_images
        samples = datamodule.get_scored_split(self._split)
        if not samples:
            remedy = "Train with --data.val_size 0.1, or remove --split."
            raise UserError(f"{self._first_run.path} has no validation data. {remedy}")
        self._samples_by_preprocessing[_get_uint8_preprocessing_spec(spec)] = samples
        return samples


def _get_uint8_preprocessing_spec(spec: Spec) -> Spec:
    """Return `spec` without the fields that do not affect the uint8 input."""
    return replace(spec, classes=(), mean=(), std=())


def group_runs_by_config(runs: Sequence[Trained], data: SharedEvaluationData, pool: bool) -> dict[str, ModelGroup]:
    """Return the models by name, in the order of `runs`. With `pool`, runs that differ only in seed are one model."""
    groups: list[list[Trained]] = []
    for run in {run.checkpoint_path.resolve(): run for run in runs}.values():
        matching_groups = (group for group in groups if all(_differs_only_in_seed(run, other) for other in group))
        if pool and (matching_group := next(matching_groups, None)):
            matching_group.append(run)
        else:
            groups.append([run])
    name_counts = Counter(map(_get_group_name, groups))
    models = {}
    for group in groups:
        name = _get_group_name(group)
        unique_name = name if name_counts[name] == 1 else str(group[0].path)
        models[unique_name] = _create_model_group(group, data.get_samples(group[0].spec))
    return models


class _OcclusionPredictor(nn.Module):
    """Runs a task's network as `test` does, so that the score without occlusion is identical."""

    def __init__(self, task: Task, samples: BatchDataset) -> None:
        super().__init__()
        self.task = task
        self.predict_batch = task.create_occlusion_setup(samples).predict_batch

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.predict_batch(*inputs)


def _validate_runs_are_comparable(runs: Sequence[Trained], split: str) -> None:
    # Without a list of files, only equal sizes ensure that no run trained on another's validation images.
    compare_val_size = split == "val" and len(runs) > 1 and not all(run.training_images for run in runs)
    expected = _get_run_compatibility_fields(runs[0], compare_val_size)
    for run in runs[1:]:
        for name, actual in _get_run_compatibility_fields(run, compare_val_size).items():
            check_argument(
                actual == expected[name],
                f"{runs[0].path} and {run.path} cannot be compared: they differ in {name}, "
                f"{str(expected[name])[:100]} versus {str(actual)[:100]}. Make a report for each.",
            )


def _get_run_compatibility_fields(run: Trained, include_val_size: bool) -> dict[str, object]:
    spec = run.spec
    properties: dict[str, object] = {
        "task": run.task.target_type,
        "classes": spec.classes if "classes" in run.required_spec_fields else None,
        "input": (spec.channels, *spec.size, *filter(None, [spec.shorter])),
    }
    if include_val_size:
        properties["val_size"] = run.run_data.settings.get("val_size")
    return properties


def _create_model_group(runs: Sequence[Trained], samples: BatchDataset) -> ModelGroup:
    erasing = runs[0].erasing_transform
    seen_occluders = frozenset(map("-".join, erasing.get_training_occluders() if erasing else ()))
    networks = [_OcclusionPredictor(run.task, samples) for run in runs]
    return ModelGroup(networks, seen_occluders, [str(run.checkpoint_path) for run in runs], samples.get_batch)


def _differs_only_in_seed(run: Trained, other: Trained) -> bool:
    same_data = run.run_data.record.fingerprint == other.run_data.record.fingerprint
    return same_data and run.spec == other.spec and set(diff_settings(run.config, other.config)) == {"seed_everything"}


def _get_group_name(group: Sequence[Trained]) -> str:
    """Return the runs' name without the seed: `plain` for plain-1 and plain-2, and for plain/seed1 and plain/seed2."""
    names = [run.name for run in group]
    if len(names) == 1:
        return names[0]
    stems = {re.sub(r"(?:(?:^|[\W_])(?:seed|s))?[\W_]*\d+(?=$|/)", "", name, count=1) for name in names}
    if len(stems) > 1:
        return " + ".join(names)
    common_directory = Path(commonpath([run.checkpoint_path.absolute() for run in group]))
    return stems.pop().lstrip("/") or common_directory.name or names[0]
