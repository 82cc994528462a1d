"""Train a model, then test it. If --run_dir holds an unfinished run, resume it."""

import shlex
from contextlib import nullcontext
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from erasing_app.engine import ErasingAppCLI
from erasing_app.engine.error_translation import translate_system_errors
from erasing_app.engine.evaluation import print_batch_limit_warnings
from erasing_app.engine.fit import TrainingSession
from erasing_app.engine.output_guard import add_overwrite_flag, create_output_guard
from erasing_app.errors import UserError
from erasing_app.io.output_directories import is_run_directory
from erasing_app.io.output_guard import create_run_directory
from erasing_app.reports.terminal import print_scores
from erasing_app.runs.directory import RunDirectory
from erasing_app.settings.command_line import CONFIG_FLAGS, get_flag_values, split_options
from erasing_app.settings.comparison import diff_settings
from erasing_app.settings.yaml_loader import read_settings

MAX_LISTED_CLASSES = 5
MAX_LISTED_CHANGES = 5


def main(arguments: list[str]) -> None:
    cli = ErasingAppCLI("fit", __doc__, arguments, _add_command_flags)
    run = RunDirectory((cli.config.run_dir or _choose_run_directory(arguments)).expanduser())
    settings = cli.settings
    create_output_guard(cli.config.overwrite, arguments, settings).check_run_directory(run.path)
    if _check_existing_run(run, settings):
        return
    session = TrainingSession(cli, run, settings)
    is_main_process = session.trainer.is_global_zero
    run_arguments = [] if cli.config.run_dir else ["--run_dir", str(run.path)]
    if is_main_process:
        create_run_directory(run.path)
    with (
        run.acquire_write_lock() if is_main_process else nullcontext(),
        translate_system_errors(shlex.join(["erasing-app", "fit", *arguments, *run_arguments])),
    ):
        if is_main_process:
            if _check_existing_run(run, settings):  # another process may have finished it while the data was read
                return
            action = "Resuming" if run.last_checkpoint_path.exists() else "Training in"
            print(f"{session.format_summary()}\n{action} {run.path}", flush=True)
        session.train()
        summary = session.finalize_run()
    if is_main_process:
        _print_results(run, summary, session)


def _add_command_flags(parser: LightningArgumentParser) -> None:
    parser.add_argument("--run_dir", type=Path | None, help="The run directory. Default: a new one under runs/.")
    add_overwrite_flag(parser)


def _choose_run_directory(arguments: list[str]) -> Path:
    config_names = get_flag_values(split_options(arguments), *CONFIG_FLAGS)
    prefix = Path(config_names[0]).stem if config_names else "run"
    name = f"{prefix}-{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (Path("runs", name if index == 1 else f"{name}-{index}") for index in count(1))
    return next(directory for directory in candidates if not directory.exists())


def _check_existing_run(run: RunDirectory, settings: dict[str, Any]) -> bool:
    """Return whether `run` is finished. Raise `UserError` if it was started with other `settings`."""
    if not (is_run_directory(run.path) and (run.checkpoint_path.exists() or run.is_finished)):
        return False
    if changes := diff_settings(read_settings(run.config_path), settings):
        lines = [
            f"  {key}: {_format_value(stored)} stored, {_format_value(requested)} requested"
            for key, (stored, requested) in list(changes.items())[:MAX_LISTED_CHANGES]
        ]
        resume_command = f"erasing-app fit -c {_quote_path(run.config_path)} --run_dir {_quote_path(run.path)}"
        remedy = f"Use another --run_dir, or resume with: {resume_command}"
        raise UserError("\n".join([f"{run.path} holds a run with other settings:", *lines, remedy]))
    if run.is_finished:
        print(f"{run.path} is already finished. Use another --run_dir to train again.")
    return run.is_finished


def _print_results(run: RunDirectory, summary: dict[str, Any], session: TrainingSession) -> None:
    scores: dict[str, Any] = {split: summary[split] for split in ("val", "test") if split in summary}
    print_scores(scores, run.checkpoint_path, summary.get("scores_are_fractions", True))
    print_batch_limit_warnings(session.trainer, *scores)
    class_errors = sorted(summary.get("error_by_class", {}).items(), key=lambda item: -item[1])[:MAX_LISTED_CLASSES]
    if descriptions := [f"{name} {error:.1%}" for name, error in class_errors if error]:
        print(f"Highest test error: {', '.join(descriptions)}")
    throughput = summary["images_per_second"]
    decimal_places = 1 if throughput < 10 else 0
    print(
        f"{summary['steps']:,} steps in {summary['seconds']:,.1f} s, {throughput:,.{decimal_places}f} images/s. "
        f"The checkpoints, metrics and plots are in {run.path}"
    )
    if session.supports_occlusion:
        print(f"Next: erasing-app occlusion {_quote_path(run.path)} --out {_quote_path(run.path / 'occlusion')}")


def _format_value(value: object) -> str:
    return "null" if value is None else str(value)[:80]


def _quote_path(path: Path) -> str:
    return shlex.quote(str(path))
