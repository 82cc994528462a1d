"""The output guard for a sweep's directory. `fit` guards each run directory separately."""

from collections.abc import Sequence
from pathlib import Path

from erasing_app.engine.output_guard import list_configured_paths
from erasing_app.io.manifest import record_file_in_manifest, record_outputs
from erasing_app.io.output_directories import is_unrecorded_sweep
from erasing_app.io.output_guard import OutputGuard, create_output_directory
from erasing_app.sweeps.planning import PlannedRun, parse_fit_arguments


def check_sweep_directory(
    directory: Path, planned_runs: Sequence[PlannedRun], grid_path: Path, overwrite: bool
) -> None:
    """Raise `UserError` if the report in `directory` would replace a user's file or be read as data."""
    guard = OutputGuard([grid_path] if grid_path.is_file() else [], overwrite)
    for planned_run in {planned_run.cell.labels: planned_run for planned_run in planned_runs}.values():
        guard.add_inputs(list_configured_paths(planned_run.flags, parse_fit_arguments(planned_run.flags).settings))
    guard.check_directory(directory / "logs", [])
    if not is_unrecorded_sweep(directory):
        guard.check_directory(directory, _list_report_names(directory))


def create_sweep_directory(directory: Path) -> None:
    """Create a checked directory. The report of a format 1 sweep is entered in the manifest."""
    if is_unrecorded_sweep(directory):
        with record_outputs(directory):
            for name in _list_report_names(directory):
                if (path := directory / name).is_file():
                    record_file_in_manifest(path, path)
    create_output_directory(directory, "sweep")


def _list_report_names(directory: Path) -> list[str]:
    """Return the report's file names. The plot count is known only after training, so all existing plots count."""
    plots = [path.name for prefix in ("curves", "metric") for path in directory.glob(f"{prefix}-[0-9]*.png")]
    return ["table.csv", "runs.csv", "report.html", "metric-1.png", *plots]
