"""Plots of training curves and of the cumulative matching characteristic (CMC)."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from erasing_app.visualization.drawing import COLORS
from erasing_app.visualization.figures import create_figure

SPLITS = ("train", "val", "test")


def plot_training_curves(rows: Sequence[Mapping[str, float]], score_name: str, path: Path) -> None:
    """Plot the loss and `score_name` of each split against the step."""
    with create_figure(path, 9, 3.4) as figure:
        for axes, name in zip(figure.subplots(1, 2), ("loss", score_name), strict=True):
            for split, color in zip(SPLITS, COLORS, strict=False):
                key = f"{split}/{name}"
                if points := [(row["step"], row[key]) for row in rows if key in row]:
                    marker = "o" if len(points) < 30 else ""
                    axes.plot(*zip(*points, strict=True), color=color, label=split, marker=marker, markersize=4)
            axes.set(xlabel="step", title=name)
            if axes.dataLim.y0 >= 0:
                axes.set_ylim(bottom=0)
            axes.locator_params("x", integer=True)
            axes.grid(alpha=0.25)
            if axes.lines:
                axes.legend(frameon=False)


def plot_cmc_curve(first_match_ranks: np.ndarray, path: Path) -> None:
    """Plot the percentage of queries whose first match is within each rank."""
    with create_figure(path, 4.5, 3.4) as figure:
        axes = figure.subplots()
        ranks = np.arange(1, 21)
        axes.plot(ranks, 100 * (first_match_ranks <= ranks[:, None]).mean(1), color=COLORS[0], marker="o", markersize=4)
        axes.set(xlabel="rank", title="CMC: queries matched within rank, %", xticks=[1, 5, 10, 15, 20])
        axes.grid(alpha=0.25)
