"""The tables of an occlusion report: CSV files in fractions, and a terminal table in percent."""

from collections.abc import Iterator
from itertools import combinations, product
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from erasing_app.io.files import write_csv
from erasing_app.occlusion.bootstrap import IntervalEstimate
from erasing_app.occlusion.results import OcclusionResult
from erasing_app.reports.occlusion.summary import (
    create_summary_rows,
    format_model_label,
    format_percent,
    group_occluders_for_summary,
)

CsvRow = tuple[object, ...]
INTERVAL_COLUMNS = ("value", "low", "high")
CURVE_COLUMNS = ("model", "occluder", "level", "metric", *INTERVAL_COLUMNS, "image_count")
SUMMARY_COLUMNS = (
    "model",
    "occluder",
    "metric",
    *INTERVAL_COLUMNS,
    "met",
    "seeds",
    "images",
    "image_count",
    "checkpoint",
)
DIFFERENCE_COLUMNS = ("model", "minus", "occluder", "metric", *INTERVAL_COLUMNS, "image_count")


def write_occlusion_csv_tables(result: OcclusionResult, directory: Path) -> None:
    """Write occlusion.csv, summary.csv and differences.csv, with rows for every metric of the scorer."""
    results = [result, *result.get_secondary_metric_results()]
    for name, columns, generate_rows in (
        ("occlusion.csv", CURVE_COLUMNS, _generate_curve_rows),
        ("summary.csv", SUMMARY_COLUMNS, _generate_summary_rows),
        ("differences.csv", DIFFERENCE_COLUMNS, _generate_difference_rows),
    ):
        write_csv(directory / name, columns, (row for metric_result in results for row in generate_rows(metric_result)))


def _generate_curve_rows(result: OcclusionResult) -> Iterator[CsvRow]:
    for model, occluder, level in product(result.models, result.occluders, (0.0, *result.levels)):
        estimate = _round_estimate(result.score(model, occluder, level))
        yield model, occluder, level, result.scorer.metric, *estimate, result.image_count


def _generate_summary_rows(result: OcclusionResult) -> Iterator[CsvRow]:
    metric = result.scorer.metric
    for model, (key, occluders) in product(result.models, group_occluders_for_summary(result).items()):
        details = (
            key in result.seen_occluders[model],
            result.seed_counts[model],
            result.image_count,
            result.image_count,
            "; ".join(result.checkpoints[model]),
        )
        yield model, key, metric, *_round_estimate(result.score(model, occluders)), *details
        yield model, key, f"added_{metric}", *_round_estimate(result.added(model, occluders)), *details


def _generate_difference_rows(result: OcclusionResult) -> Iterator[CsvRow]:
    for baseline, model in combinations(result.models, 2):
        differences = {"clean": result.compute_difference(model, baseline, levels=0)}
        for key, occluders in group_occluders_for_summary(result).items():
            differences[key] = result.compute_difference(model, baseline, occluders)
        for key, difference in differences.items():
            yield model, baseline, key, result.scorer.metric, *_round_estimate(difference), result.image_count


def _round_estimate(estimate: IntervalEstimate) -> list[float]:
    return [round(value, 6) + 0.0 for value in estimate]  # adding 0.0 converts -0.0 to 0.0


def create_terminal_table(result: OcclusionResult) -> Table:
    """Return the summary table. With more than two models it omits intervals and differences, which would not fit."""
    has_intervals = len(result.models) <= 2
    has_difference = len(result.models) == 2
    headings = [format_model_label(result, model) for model in result.models]
    notes = []
    if has_intervals:
        notes.append("95% intervals in brackets")
    if result.unseen_occluders != result.occluders:
        notes.append("* seen in training")
    if has_difference:
        headings.append("difference")
        notes.append(f"difference: {result.models[1]} minus {result.models[0]}")
    caption = Text("; ".join(notes), "table.caption")
    table = Table(
        f"{result.scorer.title}, %", box=box.SIMPLE_HEAD, caption=caption, pad_edge=False, collapse_padding=True
    )
    table.columns[0].no_wrap = True
    for heading in headings:
        table.add_column(Text(heading), justify="right", overflow="fold")
    for row in create_summary_rows(result):
        cells = [
            _format_cell(score, has_intervals, prefix="*" if is_seen else "")
            for score, is_seen in zip(row.scores, row.is_seen, strict=True)
        ]
        if has_difference:
            cells.append(_format_cell(row.differences[0], has_intervals, signed=True))
        table.add_row(row.title, *cells, style=None if row.title in result.occluders else "bold")
    return table


def _format_cell(estimate: IntervalEstimate, has_interval: bool, prefix: str = "", signed: bool = False) -> Text:
    interval = f" [{format_percent(estimate.low)}, {format_percent(estimate.high)}]" if has_interval else ""
    return Text.assemble(prefix + format_percent(estimate.value, signed), (interval, "dim"))
