"""The report of a sweep: a terminal table, CSV files and an HTML page."""

import os
from pathlib import Path
from statistics import mean

from PIL import Image
from rich import box
from rich.console import Console
from rich.table import Table

from erasing_app.datasets.images import open_image
from erasing_app.io.files import write_csv
from erasing_app.reports.sweep.plots import save_plots
from erasing_app.reports.sweep.table import IMAGE_COUNT_KEY, SweepCellResults, SweepResults, format_hardware
from erasing_app.reports.templating import encode_data_url, render_html_template

SUMMARY_COLUMNS = ("seeds", "mean", "std", "difference", "low", "high", "paper", "paper_std")
"""The columns of table.csv for the fields of `MetricSummary`, in their order."""
REDIRECTED_OUTPUT_WIDTH = 200


def print_sweep_table(results: SweepResults) -> None:
    """Print a table for each metric, followed by the notes."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = REDIRECTED_OUTPUT_WIDTH
    console.print(results.title, style="bold")
    for header, rows in _format_tables(results):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for index, heading in enumerate(header):
            table.add_column(heading, justify="left" if index < len(results.axes) else "right", overflow="fold")
        for row in rows:
            table.add_row(*row)
        console.print(table)
    console.print(*results.notes, results.method_description, sep="\n", soft_wrap=True)


def write_sweep_report(results: SweepResults, directory: Path, image_name: str | None) -> Path:
    """Write table.csv, runs.csv, the plots and report.html into `directory`, and return the page's path.

    The page shows the file `image_name` of each cell's first run that has it.
    """
    _write_summary_csv(results, directory / "table.csv")
    _write_runs_csv(results, directory / "runs.csv")
    page_path = directory / "report.html"
    render_html_template(
        "sweep/report.html",
        page_path,
        {"encode_data_url": encode_data_url},
        results=results,
        tables=_format_tables(results),
        cell_images=_load_cell_images(results, image_name) if image_name else {},
        plots=[open_image(path) for path in save_plots(results, directory)],
    )
    return page_path


def _write_summary_csv(results: SweepResults, path: Path) -> None:
    rows = (
        (
            *cell.labels,
            metric,
            *(None if value is None else round(value, 6) for value in results.summarize_metric(cell, metric)),
            format_hardware(list(cell.runs.values())),
            "; ".join(results.deviations),
            cell.format_image_counts(),
        )
        for cell in results.cells
        for metric in results.metrics
    )
    write_csv(path, (*results.axes, "metric", *SUMMARY_COLUMNS, "trained_in", "shortened", IMAGE_COUNT_KEY), rows)


def _write_runs_csv(results: SweepResults, path: Path) -> None:
    rows = (
        (
            *cell.labels,
            seed,
            *map(run.scores.get, results.metrics),
            run.step_count,
            run.seconds,
            os.path.relpath(run.directory, path.parent),
            run.scores.get(IMAGE_COUNT_KEY),
        )
        for cell in results.cells
        for seed, run in cell.runs.items()
    )
    write_csv(path, (*results.axes, "seed", *results.metrics, "steps", "seconds", "run", IMAGE_COUNT_KEY), rows)


def _load_cell_images(results: SweepResults, image_name: str) -> dict[str, Image.Image]:
    images = {}
    for cell in results.cells:
        label = ", ".join(cell.labels)
        paths = (run.directory / image_name for run in cell.runs.values())
        if path := next(filter(Path.exists, paths), None):
            images[label] = open_image(path)
        elif cell.runs:
            print(f"The runs of {label} have no {image_name} to show.")
    return images


def _format_tables(results: SweepResults) -> list[tuple[list[str], list[list[str]]]]:
    """Return the header and the rows of each metric's table, without empty columns."""
    tables = []
    for metric in results.metrics:
        heading = results.format_heading(metric)
        header = [*results.axes, "seeds", heading, "difference", "paper", "steps", "seconds", "images"]
        rows = [
            [
                *cell.labels,
                *results.format_metric(cell, metric),
                *_format_mean_steps_and_seconds(cell),
                cell.format_image_counts(),
            ]
            for cell in results.cells
        ]
        indices = [
            index for index in range(len(header)) if index < len(results.axes) or any(row[index] for row in rows)
        ]
        tables.append(([header[index] for index in indices], [[row[index] for index in indices] for row in rows]))
    return tables


def _format_mean_steps_and_seconds(cell: SweepCellResults) -> list[str]:
    """Return the mean step count and the mean seconds of the runs of `cell`."""
    costs = [(run.step_count, run.seconds) for run in cell.runs.values()]
    return [f"{mean(column):,.0f}" for column in zip(*costs, strict=True)] or ["", ""]
