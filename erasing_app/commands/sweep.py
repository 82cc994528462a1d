"""Run a grid of settings over seeds, and report its table. The same command resumes it.

Any flag of `fit` that is not listed here, such as --data.root or --trainer.max_epochs, applies to every cell.
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from erasing_app.engine.output_guard import add_overwrite_flag
from erasing_app.errors import RunAbortedError, UserError, check_argument, create_unknown_name_error
from erasing_app.io.files import create_writable_directory
from erasing_app.io.manifest import record_outputs
from erasing_app.reports.sweep import print_sweep_table, write_sweep_report
from erasing_app.reports.sweep.table import SweepCellResults, SweepResults
from erasing_app.runtime.signals import GracefulSignalHandler, handle_signals
from erasing_app.settings import presets
from erasing_app.sweeps.grid import MAX_RUNS, Grid
from erasing_app.sweeps.local_executor import CommandJob, assign_devices, run_jobs_locally
from erasing_app.sweeps.outputs import check_sweep_directory, create_sweep_directory
from erasing_app.sweeps.planning import PlannedRun, plan_runs
from erasing_app.sweeps.preflight import check_planned_run, estimate_training_seconds
from erasing_app.sweeps.results import collect_results, find_pending_jobs
from erasing_app.sweeps.slurm_executor import create_slurm_executor, run_on_slurm
from erasing_app.transforms.occluders.occluder import Occluder

PRIMARY_METRICS = ("error", "iou", "rank1", "map")


def main(arguments: list[str]) -> None:
    flags, overrides = _parse_arguments(arguments)
    grid = _load_sweep_grid(flags.name)
    default_name = "-".join(Path(flags.name).with_suffix("").parts[-2:]).lstrip("/-")
    output_directory = (flags.out or Path("runs", default_name)).expanduser()
    cells = grid.filter_sweep_cells(flags.only)
    seed_count = grid.seed_count if flags.seeds is None else flags.seeds
    check_argument(
        1 <= seed_count * len(cells) <= MAX_RUNS,
        f"--seeds must be 1 or more and give at most {MAX_RUNS:,} runs, got {seed_count} for {len(cells):,} cell(s).",
    )
    gpus = assign_devices(flags.accelerator, flags.devices)
    executor = None if flags.slurm is None else create_slurm_executor(flags.slurm, output_directory / "slurm")
    if flags.accelerator != "auto":
        overrides.append(f"--trainer.accelerator={flags.accelerator}")
    planned_runs, deviations = plan_runs(cells, grid.axes, overrides, seed_count, output_directory)
    cell_count = len(planned_runs) // seed_count
    if seed_count < grid.seed_count:
        deviations.append(f"{seed_count} of {grid.seed_count} seeds")
    if cell_count < len(grid.cells):
        deviations.append(f"{cell_count} of {len(grid.cells)} cells")
    check_argument(
        not flags.read or any(planned_run.run.is_finished for planned_run in planned_runs),
        f"{output_directory} has no finished run with these settings. Pass --read with the sweep's original flags.",
    )
    check_sweep_directory(output_directory, planned_runs, Path(flags.name).expanduser(), flags.overwrite)

    jobs = [] if flags.read else find_pending_jobs(grid, planned_runs, output_directory)
    unfinished_runs = [] if flags.read else _find_unfinished_runs(planned_runs)
    for planned_run in _select_one_run_per_cell(unfinished_runs):
        check_planned_run(planned_run, grid)
    print(f"{cell_count:,} cell(s) with {seed_count} seed(s): {len(unfinished_runs):,} run(s) to train.", flush=True)
    if flags.check:
        print("Their settings and data have passed the check.")
    if flags.estimate:
        _print_sweep_time_estimate(unfinished_runs, len(gpus))
    if flags.check or flags.estimate:
        return
    create_sweep_directory(output_directory)
    create_writable_directory(output_directory / "logs")
    failures = []
    if jobs:
        completions = run_on_slurm(jobs, executor) if executor else run_jobs_locally(jobs, gpus, _print_job_start)
        failures = _wait_for_jobs(completions, len(jobs))

    cell_results = collect_results(grid, planned_runs, output_directory)
    metrics = grid.metrics or _select_default_metrics(cell_results)
    results = SweepResults(grid.title, grid.axes, metrics, grid.split, cell_results, seed_count, deviations)
    with record_outputs(output_directory):
        page_path = write_sweep_report(results, output_directory, grid.image_name)
    print_sweep_table(results)
    print(f"The report is {page_path}")
    if failures:
        message = f"{len(failures):,} run(s) failed. Run the same command to retry them."
        raise RunAbortedError("\n".join([message, *failures]))


def _parse_arguments(arguments: list[str]) -> tuple[Namespace, list[str]]:
    """Return the sweep's flags, and the remaining arguments, which are passed to `fit`."""
    parser = ArgumentParser("erasing-app sweep", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("name", metavar="SWEEP", help="A sweep that `erasing-app presets` lists, or the path of a YAML file.")
    add("--out", type=Path, help="The directory for the runs and the report. Default: runs/SWEEP.")
    add("--seeds", type=int, help="The number of seeds. Default: the sweep file's.")
    add("--only", nargs="+", default=[], metavar="LABEL", help="Keep the cells with these labels, such as ResNet-20.")
    add("--check", action="store_true", help="Validate every cell's settings and data, and exit.")
    add("--estimate", action="store_true", help="As --check, and estimate the training time from a few steps.")
    add("--read", action="store_true", help="Report the finished runs without training.")
    add("--slurm", nargs="*", metavar="KEY=VALUE", help="Run as a SLURM array, with these submitit parameters.")
    add("--trainer.accelerator", dest="accelerator", default="auto", help="cpu or gpu. Default: gpu if available.")
    add(
        "--trainer.devices",
        dest="devices",
        type=_parse_devices,
        help="The number of concurrent runs, or GPU indices such as [0,2]. Default: one run per GPU.",
    )
    add_overwrite_flag(parser)
    check_argument(
        arguments and (not arguments[0].startswith("-") or {"-h", "--help"} & set(arguments)),
        "Name the sweep first, as in: erasing-app sweep erasing/table5. `erasing-app presets` lists them.",
    )
    return parser.parse_known_args(arguments)


def _parse_devices(text: str) -> int | list[int] | None:
    if text in ("auto", "-1"):
        return None
    try:
        return int(text) if text.isdecimal() else [int(index) for index in text.strip("[]").split(",") if index.strip()]
    except ValueError:
        raise ArgumentTypeError(f"expected a count or a list of indices such as [0,2], got {text!r}") from None


def _load_sweep_grid(name: str) -> Grid:
    """Load the built-in sweep `name`, or the sweep file at that path."""
    builtin_paths = presets.list_sweeps()
    path = Path(name).expanduser()
    if name in builtin_paths:
        grid = Grid.from_file(builtin_paths[name], presets.read_preset_description(builtin_paths[name]))
    elif path.is_file():
        grid = Grid.from_file(path, path.stem)
    elif path.suffix in (".yaml", ".yml"):
        raise UserError(f"There is no file {name}. Check the path.")
    else:
        raise create_unknown_name_error("sweep", name, builtin_paths)
    if grid.occlusion:
        Occluder.parse_name(grid.occlusion[0])
    return grid


def _find_unfinished_runs(planned_runs: list[PlannedRun]) -> list[PlannedRun]:
    """Return one planned run for each distinct run directory that is not finished."""
    return list({planned.run: planned for planned in planned_runs if not planned.run.is_finished}.values())


def _select_one_run_per_cell(planned_runs: list[PlannedRun]) -> list[PlannedRun]:
    return list({planned_run.cell.labels: planned_run for planned_run in planned_runs}.values())


def _select_default_metrics(cells: list[SweepCellResults]) -> list[str]:
    """Return the `PRIMARY_METRICS` that the first finished run has, or else all of its metrics."""
    scores = next((run.scores for cell in cells for run in cell.runs.values()), {})
    names = [name for name in scores if name not in ("image_count", "excluded_image_count")]
    return [name for name in PRIMARY_METRICS if name in names] or names


def _print_sweep_time_estimate(planned_runs: list[PlannedRun], device_count: int) -> None:
    seconds_by_cell = {}
    for planned_run in _select_one_run_per_cell(planned_runs):
        seconds = estimate_training_seconds(planned_run)
        seconds_by_cell[planned_run.cell.labels] = seconds
        print(f"{timedelta(seconds=round(seconds))} per run: {planned_run.cell}", flush=True)
    total_seconds = sum(seconds_by_cell[planned_run.cell.labels] for planned_run in planned_runs)
    suffix = f", divided among {device_count} devices" if device_count > 1 else ""
    print(f"About {timedelta(seconds=round(total_seconds))} of training, without evaluation{suffix}.")


def _print_job_start(job: CommandJob) -> None:
    print(f"Started {job.name}; see {job.log_path}", flush=True)


def _wait_for_jobs(completions: Iterator[tuple[CommandJob, bool]], job_count: int) -> list[str]:
    """Print each job's status as it completes, and return a line for each job that failed."""
    failures = []
    received_signals = []

    def abort_on_first_signal(signal_number: int) -> None:
        received_signals.append(signal_number)
        if len(received_signals) == 1:  # a second signal must not interrupt the wait for the checkpoints
            raise RunAbortedError("Stopped, with the runs saved. Run the same command to resume.", 128 + signal_number)

    with handle_signals(GracefulSignalHandler(abort_on_first_signal)), closing(completions):  # type: ignore[type-var]
        for completed_count, (job, succeeded) in enumerate(completions, 1):
            print(f"{completed_count}/{job_count} {'Finished' if succeeded else 'Failed'} {job.name}", flush=True)
            if not succeeded:
                failures.append(f"  {job.name}: {_read_last_logged_error(job.log_path)} ({job.log_path})")
    return failures


def _read_last_logged_error(log_path: Path) -> str:
    """Return the last error message in a job's log, or else its last line."""
    lines = log_path.read_text("utf-8", "replace").splitlines() if log_path.exists() else []
    error_lines = [line for line in lines if line.startswith("erasing-app: ")] or lines or ["no output"]
    return error_lines[-1].removeprefix("erasing-app: ")[:200]
