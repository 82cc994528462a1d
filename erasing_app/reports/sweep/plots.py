"""The plots of a sweep, as PNG files."""

from pathlib import Path
from statistics import mean

from erasing_app.reports.sweep.table import SweepResults
from erasing_app.visualization.drawing import COLORS
from erasing_app.visualization.figures import create_figure
from erasing_app.visualization.fonts import format_label

LINE_STYLES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))


def save_plots(results: SweepResults, directory: Path) -> list[Path]:
    """Save a plot of each curve, then of each metric, and return their paths."""
    paths = []
    curve_keys = dict.fromkeys(key for run in results.runs for key in run.curves)
    for index, curve_key in enumerate(curve_keys, 1):
        paths.append(directory / f"curves-{index}.png")
        _plot_curves(results, curve_key, paths[-1])
    metrics = [metric for metric in results.metrics if any(metric in run.scores for run in results.runs)]
    for index, metric in enumerate(metrics, 1):
        paths.append(directory / f"metric-{index}.png")
        _plot_metric(results, metric, paths[-1])
    return paths


def _plot_metric(results: SweepResults, metric: str, path: Path) -> None:
    """Plot a row for each cell, with the value of each seed, their mean and the paper's value."""
    scale = results.get_metric_display_multiplier(metric)
    cells = results.cells
    summaries = [results.summarize_metric(cell, metric) for cell in cells]
    seed_points = [(scale * value, y) for y, cell in enumerate(cells) for value in cell.get_scores(metric).values()]
    with create_figure(path, 6.4, 1.1 + 0.24 * len(cells)) as figure:
        axes = figure.subplots()
        axes.plot(*zip(*seed_points, strict=True), "|", color=COLORS[0], label="each seed")
        for label, values, marker, color, face_color in (
            ("mean", [summary.mean for summary in summaries], "o", COLORS[0], COLORS[0]),
            ("paper", [summary.paper_mean for summary in summaries], "D", COLORS[1], "none"),
        ):
            if points := [(scale * value, y) for y, value in enumerate(values) if value is not None]:
                axes.plot(*zip(*points, strict=True), marker, ms=5, color=color, mfc=face_color, label=label)
        axes.set_yticks(range(len(cells)), [format_label(", ".join(cell.labels), 50) for cell in cells])
        axes.set(xlabel=results.format_heading(metric), ylim=(len(cells) - 0.5, -0.5))
        axes.grid(alpha=0.25)
        figure.legend(loc="outside upper right", ncols=3, frameon=False)


def _plot_curves(results: SweepResults, curve_key: tuple[str, str], path: Path) -> None:
    """Plot the mean over seeds, with a panel for each group of cells that differ only along the last axis."""
    x_label, metric = curve_key
    scale = results.get_metric_display_multiplier(metric)
    groups = list(dict.fromkeys(cell.labels[:-1] for cell in results.cells))
    with create_figure(path, 5.6, 3.4 * len(groups)) as figure:
        for axes, group in zip(figure.subplots(len(groups), squeeze=False)[:, 0], groups, strict=True):
            for index, cell in enumerate(cell for cell in results.cells if cell.labels[:-1] == group):
                if curves := [run.curves[curve_key] for run in cell.runs.values() if curve_key in run.curves]:
                    x_values = sorted(set.intersection(*map(set, curves)))
                    y_values = [scale * mean(curve[x] for curve in curves) for x in x_values]
                    style = {"color": COLORS[index % len(COLORS)], "ls": LINE_STYLES[index % len(LINE_STYLES)]}
                    axes.plot(x_values, y_values, marker="o", ms=2.5, label=format_label(cell.labels[-1], 50), **style)
            y_label = metric + results.format_unit(metric)
            axes.set(xlabel=x_label, ylabel=y_label, title=format_label(", ".join(group), 60))
            axes.xaxis.set_major_formatter("{x:,g}")
            axes.locator_params("x", nbins=6)
            axes.grid(alpha=0.25)
            if axes.lines:
                axes.legend(frameon=False)
