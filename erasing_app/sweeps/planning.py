"""Assignment of a run directory to each cell and seed, reusing the runs of earlier sweeps."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import blake2b
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from erasing_app.datamodules import DataModule
from erasing_app.engine import ErasingAppCLI
from erasing_app.engine.run_data import CheckpointDataMetadata, prepare_data_spec_for_new_run
from erasing_app.errors import UserError, check_argument
from erasing_app.runs.directory import RunDirectory
from erasing_app.settings import yaml_loader
from erasing_app.settings.comparison import diff_settings, flatten_settings, is_runtime_only_key
from erasing_app.sweeps.grid import Cell

Settings = dict[str, Any]
_DATA_PATH_KEYS = ("root", "cutouts", "backgrounds")


class PlannedRun(NamedTuple):
    """One seed of one cell, with all flags of `fit` except --run_dir."""

    cell: Cell
    seed: int
    flags: list[str]
    run: RunDirectory

    def __str__(self) -> str:
        return f"{self.cell}, seed {self.seed}"


def parse_fit_arguments(flags: Sequence[str]) -> ErasingAppCLI:
    return ErasingAppCLI("sweep", None, flags, lambda parser: None)


@contextmanager
def prefix_errors_with_sweep_cell(cell: Cell) -> Iterator[None]:
    """Prefix the message of a `UserError` with the labels of `cell`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"In the cell {cell}: {error}") from None


def plan_runs(
    cells: Sequence[Cell], axes: Sequence[str], overrides: list[str], seed_count: int, output_directory: Path
) -> tuple[list[PlannedRun], list[str]]:
    """Return the runs, and the settings that `overrides` changes.

    The runs are ordered by seed, so that every cell has a result early.
    """
    flag_names = {flag.partition("=")[0] for flags in (overrides, *(cell.flags for cell in cells)) for flag in flags}
    for flag in ("--seed_everything", "--run_dir"):
        check_argument(flag not in flag_names, f"A sweep sets {flag} itself. Use --seeds and --out.")
    variants = _drop_duplicate_sweep_cells([_parse_sweep_cell_settings(cell, overrides) for cell in cells])
    for cell, original, overridden in variants:
        if overridden_axes := diff_settings(original, overridden).keys() & axes:
            raise UserError(
                f"--{overridden_axes.pop()} is an axis of the grid, so overriding it contradicts the label {cell}. "
                "Edit the grid."
            )
    run_index = _RunIndex(output_directory)
    planned_runs = []
    for seed in range(seed_count):
        for cell, _, overridden in variants:
            flags = [*cell.flags, *overrides, f"--seed_everything={seed}"]
            run = run_index.find_or_assign_run(cell, overridden | {"seed_everything": seed}, flags)
            planned_runs.append(PlannedRun(cell, seed, flags, run))
    changes = dict.fromkeys(
        f"--{key} {json.dumps(value)}"
        for _, original, overridden in variants
        for key, (_, value) in diff_settings(original, overridden).items()
        if not (key.startswith("trainer.max_") and value in (None, -1))
    )
    return planned_runs, list(changes)


class _SweepCellSettings(NamedTuple):
    """A cell with its settings, without and with the command line's overrides."""

    cell: Cell
    original: Settings
    overridden: Settings


def _parse_sweep_cell_settings(cell: Cell, overrides: list[str]) -> _SweepCellSettings:
    with prefix_errors_with_sweep_cell(cell):
        original = parse_fit_arguments(cell.flags).settings
        overridden = parse_fit_arguments(cell.flags + overrides).settings if overrides else original
    return _SweepCellSettings(cell, original, overridden)


def _drop_duplicate_sweep_cells(variants: list[_SweepCellSettings]) -> list[_SweepCellSettings]:
    """Of cells that the overrides make identical, keep those whose labels still describe their settings."""
    groups = defaultdict(list)
    for variant in variants:
        groups[_hash_settings(variant.overridden)].append(variant)
    dropped = []
    for group in groups.values():
        varying_keys = {key for variant in group for key in diff_settings(group[0].original, variant.original)}
        kept = [
            variant for variant in group if varying_keys.isdisjoint(diff_settings(variant.original, variant.overridden))
        ]
        check_argument(
            kept,
            f"The overrides make the cells {group[0].cell} and {group[-1].cell} the same. "
            "Select cells with --only, or edit the grid.",
        )
        dropped += [variant for variant in group if variant not in kept]
    return [variant for variant in variants if variant not in dropped]


class _RunIndex:
    """The runs in `output_directory`, and the finished runs of the sweeps in its sibling directories."""

    def __init__(self, output_directory: Path) -> None:
        self._runs_directory = output_directory / "runs"
        self._runs_by_key: defaultdict[str, list[tuple[Settings, RunDirectory]]] = defaultdict(list)
        self._datamodules: dict[str, DataModule] = {}
        config_paths = sorted(output_directory.resolve().parent.glob("*/runs/*/config.yaml"))
        for run in sorted((RunDirectory(path.parent) for path in config_paths), key=lambda run: not run.is_finished):
            is_local = run.path.parent == self._runs_directory.resolve()
            with suppress(UserError, OSError):
                if is_local or run.is_finished:
                    settings = yaml_loader.read_settings(run.config_path)
                    indexed_run = RunDirectory(self._runs_directory / run.path.name) if is_local else run
                    self._runs_by_key[_create_run_index_key(settings)].append((settings, indexed_run))

    def find_or_assign_run(self, cell: Cell, settings: Settings, flags: Sequence[str]) -> RunDirectory:
        """Return an existing run with the same `settings` and data, or else a new directory named after `cell`."""
        entries = self._runs_by_key[_create_run_index_key(settings)]
        candidates = [run for run_settings, run in entries if not diff_settings(run_settings, settings)]
        for run in candidates:
            if self._has_same_data(run, settings, flags):
                return run
        slug = re.sub(r"[^a-z0-9.]+", "-", str(cell).lower())[:60].strip("-.") or "cell"
        digest = _hash_settings(settings | {"seed_everything": 0})
        seed = settings["seed_everything"]
        suffixes = ("" if version == 1 else f"-data{version}" for version in count(1))
        runs = (RunDirectory(self._runs_directory / f"{slug}-{digest}{suffix}-{seed}") for suffix in suffixes)
        run = next(run for run in runs if run not in candidates)
        entries.append((settings, run))
        return run

    def _has_same_data(self, run: RunDirectory, settings: Settings, flags: Sequence[str]) -> bool:
        """Return whether `run` was trained on the current content of its data. Missing data matches every run."""
        data_settings = flatten_settings(settings["data"])
        paths = [Path(data_settings[name]) for name in _DATA_PATH_KEYS if data_settings.get(name)]
        if not run.checkpoint_path.exists() or not any(path.exists() for path in paths):
            return True
        record = CheckpointDataMetadata.read(run.path).record
        if not (record.fingerprint or record.images):
            return run.path.parent == self._runs_directory
        key = repr([data_settings, flatten_settings(settings).get("model.weights")])
        if key not in self._datamodules:
            cli = parse_fit_arguments(flags)
            cli.instantiate_components(
                partial(prepare_data_spec_for_new_run, weights=cli.config.get("model.init_args.weights"))
            )
            self._datamodules[key] = cli.datamodule
        return self._datamodules[key].matches_record(record)


def _create_run_index_key(settings: Mapping[str, Any]) -> str:
    """Return the settings that index a run. `diff_settings` ignores data.root, but two roots may be two datasets."""
    flat_settings = flatten_settings(settings)
    return repr([flat_settings.get(key) for key in ("seed_everything", "data.root", "model.arch")])


def _hash_settings(settings: Settings) -> str:
    items = sorted(item for item in flatten_settings(settings).items() if not is_runtime_only_key(item[0]))
    return blake2b(repr((items, _create_run_index_key(settings))).encode(), digest_size=4).hexdigest()
