"""Parsing of a sweep file: the axes of a grid of settings, and the paper's values for its cells."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from erasing_app.errors import UserError, check_argument, create_unknown_name_error
from erasing_app.settings import yaml_loader

KEYS = ("title", "base", "seeds", "split", "metrics", "grid", "paper", "curve", "picture", "occlusion")
MAX_RUNS = 10_000
_PAPER_VALUE = re.compile(r"(\d*\.?\d+)(?:±(\d*\.?\d+))?")
_AMBIGUOUS_NUMBER = re.compile(r"0\w+|\d+([:_]\d+)+(\.\d*)?")


class Cell(NamedTuple):
    """One value of each axis, the resulting flags of `fit`, and the paper's mean and std of each metric."""

    labels: tuple[str, ...]
    flags: list[str]
    paper: dict[str, tuple[float, float | None]]

    def __str__(self) -> str:
        return ", ".join(self.labels)


@dataclass(frozen=True)
class Grid:
    """The contents of a sweep file, which docs/sweeps.md describes."""

    title: str
    axes: list[str]
    cells: list[Cell]
    seed_count: int
    split: str
    metrics: list[str]
    curve: str | None
    image_name: str | None
    occlusion: tuple[str, float] | None

    @classmethod
    def from_file(cls, path: Path, title: str) -> Self:
        """Parse the sweep file at `path`. `title` is used if the file has none."""
        settings = yaml_loader.read_settings(path)
        _restore_raw_sweep_axis_values(settings, path)
        try:
            return cls._from_settings({"title": title} | settings)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None

    @classmethod
    def _from_settings(cls, settings: dict[str, Any]) -> Self:
        if unknown_keys := settings.keys() - KEYS:
            raise create_unknown_name_error("key", unknown_keys.pop(), KEYS)
        grid = settings.get("grid")
        seed_count = settings.get("seeds", 3)
        split = settings.get("split", "test")
        check_argument(
            isinstance(grid, dict) and grid, "grid must be a mapping of axes, such as grid: {--model.lr: [0.1, 0.01]}"
        )
        check_argument(type(seed_count) is int and seed_count >= 1, f"seeds must be an integer >= 1, got {seed_count}.")
        check_argument(split in ("test", "val"), f"split must be test or val, got {split}.")
        metrics = settings.get("metrics") or []
        metrics = list(map(str, metrics)) if isinstance(metrics, list) else [str(metrics)]
        axes = {name.lstrip("-"): _parse_sweep_axis(name, values) for name, values in settings["grid"].items()}
        check_argument(
            prod(map(len, axes.values())) * seed_count <= MAX_RUNS,
            f"The grid has more than {MAX_RUNS:,} runs. Reduce seeds or the number of axis values.",
        )
        base_flags = _parse_flags("base", settings.get("base"))
        cells = []
        for labels in product(*axes.values()):
            flags = [flag for axis, label in zip(axes.values(), labels, strict=True) for flag in axis[label]]
            paper_values = _parse_published_metrics(settings.get("paper"), [*axes.values()], labels, metrics)
            cells.append(Cell(labels, base_flags + flags, paper_values))
        curve = str(settings["curve"]) if settings.get("curve") else None
        image_name = str(settings["picture"]) if settings.get("picture") else None
        check_argument(
            image_name is None or re.fullmatch(r"\w+\.png", image_name),
            f"picture must be the name of a PNG file in a run directory, such as masks.png; got {image_name!r}.",
        )
        occlusion = _parse_occlusion(settings["occlusion"]) if settings.get("occlusion") else None
        return cls(str(settings["title"]), list(axes), cells, seed_count, split, metrics, curve, image_name, occlusion)

    def filter_sweep_cells(self, labels: Sequence[str]) -> list[Cell]:
        """Return the cells that match one of `labels` on every axis that `labels` refers to, ignoring letter case."""
        known = {label.casefold(): label for cell in self.cells for label in cell.labels}
        selected = {label.casefold() for label in labels}
        if unknown_labels := selected - known.keys():
            raise create_unknown_name_error("label for --only", unknown_labels.pop(), known.values())
        axes = {axis for cell in self.cells for axis, label in enumerate(cell.labels) if label.casefold() in selected}
        return [cell for cell in self.cells if all(cell.labels[axis].casefold() in selected for axis in axes)]


def _restore_raw_sweep_axis_values(settings: dict[str, Any], path: Path) -> None:
    """Keep an axis value such as 007, 1_0 or 12:00:00 as typed: its flag's type decides whether it is a number."""
    axes = settings.get("grid")
    typed_axes = yaml.load(path.read_bytes(), yaml.BaseLoader).get("grid")
    if not (isinstance(axes, dict) and isinstance(typed_axes, dict)):
        return
    for name, typed_values in typed_axes.items():
        if isinstance(typed_values, list) and isinstance(axes.get(name), list):
            for index, text in enumerate(typed_values):
                if isinstance(text, str) and _AMBIGUOUS_NUMBER.fullmatch(text):
                    axes[name][index] = text


def _parse_sweep_axis(name: str, values: Any) -> dict[str, list[str]]:
    """Return the flags of each label. `values` is a list if `name` is a setting, else a mapping of labels to flags."""
    if values and isinstance(values, list) and (name.startswith("--") or "." in name):
        labels = [value if isinstance(value, str) else json.dumps(value) for value in values]
        check_argument(len(set(labels)) == len(labels), f"The axis {name!r} has a duplicate value: {labels}.")
        return {label: [f"--{name.lstrip('-')}={label}"] for label in labels}
    check_argument(
        values and isinstance(values, dict),
        f"The axis {name!r} must be a setting with a list, as --model.lr: [0.1, 0.01], or labels with their flags.",
    )
    return {label: _parse_flags(label, flags) for label, flags in values.items()}


def _parse_flags(name: str, text: Any) -> list[str]:
    check_argument(isinstance(text, str | None), f"{name} must be flags of `fit` in one line, such as -c cifar10.")
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise UserError(f"Cannot parse the flags of {name}: {error}.") from None


def _parse_published_metrics(
    paper: Any, axes: list[dict[str, list[str]]], labels: Sequence[str], metrics: list[str]
) -> dict[str, tuple[float, float | None]]:
    """Return the mean and std of each metric for the cell `labels`. `paper` nests one mapping or list for each axis."""
    for axis, label in zip(axes, labels, strict=True):
        if isinstance(paper, list):
            check_argument(len(paper) == len(axis), f"A list in paper needs an entry for each of: {', '.join(axis)}.")
            paper = dict(zip(axis, paper, strict=True))
        check_argument(isinstance(paper, dict | None), "paper needs one level of labels or lists for each axis.")
        paper = paper or {}
        if unknown_labels := paper.keys() - axis.keys():
            raise create_unknown_name_error("label in paper", unknown_labels.pop(), axis)
        paper = paper.get(label)
    if paper is None:
        return {}
    matches = [_PAPER_VALUE.fullmatch(part.replace(" ", "")) for part in str(paper).split("/")]
    check_argument(
        all(matches) and len(matches) == len(metrics),
        f"A value in paper must be in percent, as 7.21 or 7.21±0.17, with a / between the metrics {metrics}; "
        f"got {paper!r}.",
    )
    return {
        metric: (float(match[1]) / 100, float(match[2]) / 100 if match[2] else None)
        for metric, match in zip(metrics, filter(None, matches), strict=True)
    }


def _parse_occlusion(settings: Any) -> tuple[str, float]:
    check_argument(
        isinstance(settings, dict)
        and settings.keys() == {"occluder", "level"}
        and isinstance(settings["level"], int | float)
        and 0 < settings["level"] <= 1,
        "occlusion must have an occluder and a level in (0, 1], as {occluder: rectangle-noise, level: 0.5}; "
        f"got {settings}.",
    )
    return str(settings["occluder"]), float(settings["level"])
