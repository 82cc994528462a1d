"""The statistics of a sweep: means over seeds, and differences paired by seed."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from erasing_app.reports.terminal import is_percentage

IMAGE_COUNT_KEY = "image_count"
"""The key in `RunResult.scores` that holds a count, not a metric."""


class RunResult(NamedTuple):
    """One finished run. The keys of `curves` are the labels of their x and y axes."""

    directory: Path
    scores: dict[str, float]
    curves: dict[tuple[str, str], dict[float, float]]
    step_count: int
    seconds: float
    hardware: str
    scores_are_fractions: bool = True


class SweepCellResults(NamedTuple):
    """One cell of the grid: its labels, the paper's mean and std of each metric, and its finished runs by seed."""

    labels: tuple[str, ...]
    paper: dict[str, tuple[float, float | None]]
    runs: dict[int, RunResult]

    def get_scores(self, metric: str) -> dict[int, float]:
        """Return the value of `metric` by seed, for the runs that have it."""
        return {seed: run.scores[metric] for seed, run in self.runs.items() if metric in run.scores}

    def format_image_counts(self) -> str:
        """Return the distinct numbers of images that the runs were scored on. Format 1 runs record none."""
        return "; ".join(f"{count:.0f}" for count in sorted(set(self.get_scores(IMAGE_COUNT_KEY).values())))


class MetricSummary(NamedTuple):
    """One metric of one cell. `difference` is from the first cell along the last axis, with its 95% interval."""

    seed_count: int
    mean: float | None
    std: float | None
    difference: float | None
    difference_low: float | None
    difference_high: float | None
    paper_mean: float | None
    paper_std: float | None


@dataclass(frozen=True)
class SweepResults:
    """The cells of a sweep, each with `seed_count` runs when complete. `deviations` lists changes from its file."""

    title: str
    axes: list[str]
    metrics: list[str]
    split: str
    cells: list[SweepCellResults]
    seed_count: int
    deviations: list[str]

    @property
    def runs(self) -> list[RunResult]:
        return [run for cell in self.cells for run in cell.runs.values()]

    @property
    def scores_are_fractions(self) -> bool:
        return all(run.scores_are_fractions for run in self.runs)

    def summarize_metric(self, cell: SweepCellResults, metric: str) -> MetricSummary:
        """Return the statistics of `metric` in `cell`. The difference uses the seeds that both cells have."""
        scores = cell.get_scores(metric)
        baseline = next(other for other in self.cells if other.labels[:-1] == cell.labels[:-1])
        baseline_scores = {} if baseline is cell else baseline.get_scores(metric)
        differences = [scores[seed] - baseline_scores[seed] for seed in scores.keys() & baseline_scores.keys()]
        difference, difference_std = _compute_mean_and_std(differences)
        low = high = None
        if difference is not None and difference_std is not None:
            half_width = float(stdtrit(len(differences) - 1, 0.975)) * difference_std / len(differences) ** 0.5
            low = difference - half_width
            high = difference + half_width
        mean, std = _compute_mean_and_std(list(scores.values()))
        paper_scale = 1 if self.scores_are_fractions else 100  # the sweep file's values were parsed as percentages
        paper_mean, paper_std = (value and value * paper_scale for value in cell.paper.get(metric, (None, None)))
        return MetricSummary(len(scores), mean, std, difference, low, high, paper_mean, paper_std)

    def format_metric(self, cell: SweepCellResults, metric: str) -> list[str]:
        """Return the displayed seed count, mean, difference and paper's value of `metric` in `cell`."""
        summary = self.summarize_metric(cell, metric)
        scale = self.get_metric_display_multiplier(metric)
        number_format = ".2f" if scale == 100 else ".4f"

        def format_mean(mean: float | None, std: float | None) -> str:
            return " ± ".join(f"{scale * value:{number_format}}" for value in (mean, std) if value is not None)

        def format_signed(value: float) -> str:
            return f"{scale * value:+z{number_format}}"

        difference = "" if summary.difference is None else format_signed(summary.difference)
        if summary.difference_low is not None and summary.difference_high is not None:
            difference += f" [{format_signed(summary.difference_low)}, {format_signed(summary.difference_high)}]"
        return [
            str(summary.seed_count),
            format_mean(summary.mean, summary.std) or "–",
            difference,
            format_mean(summary.paper_mean, summary.paper_std),
        ]

    def get_metric_display_multiplier(self, metric: str) -> int:
        """Return 100 if `metric` is displayed in percent, else 1."""
        return 100 if is_percentage(metric, self.scores_are_fractions) else 1

    def format_unit(self, metric: str) -> str:
        return ", %" if self.get_metric_display_multiplier(metric) == 100 else ""

    def format_heading(self, metric: str) -> str:
        return f"{self.split} {metric.replace('_', ' ')}{self.format_unit(metric)}"

    @property
    def notes(self) -> list[str]:
        """Sentences on deviations from the sweep's file, missing runs and metrics, and the hardware."""
        runs = self.runs
        expected_count = len(self.cells) * self.seed_count
        notes = []
        if self.deviations:
            notes.append(f"Shortened: {'; '.join(self.deviations)}.")
        if len(runs) != expected_count:
            notes.append(f"Incomplete: {expected_count - len(runs):,} of {expected_count:,} runs are not finished.")
        if not runs:
            return notes
        for metric in self.metrics:
            if not any(metric in run.scores for run in runs):
                available = ", ".join(name for name in runs[0].scores if not name.endswith(IMAGE_COUNT_KEY))
                notes.append(f"No run has the {self.split} metric {metric!r}. Available metrics: {available}.")
        return [*notes, f"Trained with precision {format_hardware(runs)}."]

    @property
    def method_description(self) -> str:
        return (
            f"Mean ± standard deviation over seeds. A difference is from the first {self.axes[-1]} shown, paired by "
            "seed, with Student's 95% interval."
        )


def format_hardware(runs: list[RunResult]) -> str:
    """Return the distinct combinations of precision and device among `runs`."""
    return "; ".join(dict.fromkeys(run.hardware for run in runs))


def _compute_mean_and_std(values: list[float]) -> tuple[float | None, float | None]:
    mean = float(np.mean(values)) if values else None
    std = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return mean, std
