"""The pending jobs of a sweep, and the results of its finished runs."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from erasing_app.occlusion.protocol import DEFAULT_LEVELS
from erasing_app.reports.sweep.table import RunResult, SweepCellResults
from erasing_app.sweeps.grid import Grid
from erasing_app.sweeps.local_executor import CommandJob
from erasing_app.sweeps.planning import PlannedRun


def find_pending_jobs(grid: Grid, planned_runs: Sequence[PlannedRun], output_directory: Path) -> list[CommandJob]:
    """Return a single-device job for each distinct run that still needs training or an occlusion evaluation."""
    jobs = []
    for planned_run in {planned_run.run: planned_run for planned_run in planned_runs}.values():
        run_path = planned_run.run.path
        commands = []
        if not planned_run.run.is_finished:
            commands.append(["fit", *planned_run.flags, "--trainer.devices=1", "--run_dir", str(run_path)])
        if grid.occlusion and not (csv_path := _get_occlusion_csv_path(grid, planned_run, output_directory)).exists():
            occluder, level = grid.occlusion
            flags = ["--occluders", occluder, "--levels", *map(str, (*DEFAULT_LEVELS, level)), "--split", grid.split]
            flags += ["--limit=all", "--trainer.devices=1", f"--out={csv_path.parent}"]
            commands.append(["occlusion", str(run_path), *flags])
        if commands:
            jobs.append(CommandJob(str(planned_run), commands, output_directory / "logs" / f"{run_path.name}.log"))
    return jobs


def collect_results(grid: Grid, planned_runs: Sequence[PlannedRun], output_directory: Path) -> list[SweepCellResults]:
    """Return the results of each cell, for the seeds that are finished."""
    cells: dict[tuple[str, ...], SweepCellResults] = {}
    for planned_run in planned_runs:
        labels = planned_run.cell.labels
        cell = cells.setdefault(labels, SweepCellResults(labels, planned_run.cell.paper, {}))
        is_evaluated = not grid.occlusion or _get_occlusion_csv_path(grid, planned_run, output_directory).exists()
        if planned_run.run.is_finished and is_evaluated:
            cell.runs[planned_run.seed] = _read_run_result(grid, planned_run, output_directory)
    return list(cells.values())


def _read_run_result(grid: Grid, planned_run: PlannedRun, output_directory: Path) -> RunResult:
    run = planned_run.run
    summary: dict[str, Any] = run.read_summary()
    scores = dict(summary.get(grid.split, {}))
    curves = defaultdict[tuple[str, str], dict[float, float]](dict)
    if grid.curve:
        for point in run.read_metrics():
            if (key := f"{grid.split}/{grid.curve}") in point:
                curves["step", f"{grid.split} {grid.curve}"][point["step"]] = point[key]
    if grid.occlusion:
        with _get_occlusion_csv_path(grid, planned_run, output_directory).open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                level = float(row["level"])
                curves[f"fraction occluded by {row['occluder']}", row["metric"]][level] = float(row["value"])
                if level == grid.occlusion[1]:
                    scores[f"occluded_{row['metric']}"] = float(row["value"])
    hardware = f"{summary['precision']} on {summary['hardware']['name']}"
    are_fractions = summary.get("scores_are_fractions", True)
    return RunResult(run.path, scores, dict(curves), summary["steps"], summary["seconds"], hardware, are_fractions)


def _get_occlusion_csv_path(grid: Grid, planned_run: PlannedRun, output_directory: Path) -> Path:
    assert grid.occlusion
    occluder, level = grid.occlusion
    return (
        output_directory
        / "occlusion"
        / f"{occluder}-{level}-{grid.split}"
        / planned_run.run.path.name
        / "occlusion.csv"
    )
