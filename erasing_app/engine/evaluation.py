"""Evaluation of a stored run, which implements the commands `validate` and `test`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Literal

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from erasing_app.datamodules import DataModule
from erasing_app.datasets.indexing.summary import format_skipped_files
from erasing_app.engine.output_guard import add_overwrite_flag, create_output_guard
from erasing_app.engine.run_arguments import parse_run_arguments
from erasing_app.errors import UserError
from erasing_app.io.files import is_standard_output, prepare_output_file, write_json
from erasing_app.io.manifest import record_outputs
from erasing_app.reports.terminal import print_scores
from erasing_app.runtime.distributed import all_gather_objects


def evaluate_run(command: Literal["validate", "test"], description: str | None, arguments: list[str]) -> None:
    """Score the run that `arguments` name, print the scores, and write them to --out if it is given."""
    cli, trained = parse_run_arguments(command, description, arguments, _add_output_flags)
    output_path = cli.config.out and cli.config.out.expanduser()
    if output_path:
        create_output_guard(cli.config.overwrite, arguments, cli.settings, [trained]).check_file(output_path)
    cli.instantiate_components(trained.bind_datamodule)
    trained.load_weights_into(cli.model)
    split = "test" if command == "test" else "val"
    data = cli.datamodule
    samples = data.get_scored_split(split)
    if not samples:
        raise UserError(f"{trained.path} has no validation data. Train with --data.val_size 0.1, or use `test`.")
    trainer = cli.create_trainer(enable_checkpointing=False, enable_progress_bar=False)
    data.check_split_sizes_cover_devices(trainer.world_size, split)
    data.test_curve = False
    evaluate = trainer.test if command == "test" else trainer.validate
    evaluate(cli.model, datamodule=data, verbose=False)
    counts = count_scored_images(trainer, data, split)
    if trainer.is_global_zero:
        scores = cli.model.get_scores(split)
        log_scores(trainer, {f"{split}/{name}": score for name, score in scores.items()})
        with redirect_stdout(sys.stderr if output_path and is_standard_output(output_path) else sys.stdout):
            if notes := data.format_scored_files():
                print(notes)
            reason = "a training image, or a near-duplicate of one"
            for line in format_skipped_files(dict.fromkeys(data.excluded_names.get(split, ()), reason)):
                print(line)
            print_scores({split: scores | counts}, trained.checkpoint_path, cli.model.scores_are_fractions)
            print_batch_limit_warnings(trainer, split)
        if output_path:
            with record_outputs(output_path.parent):
                content = {**scores, **counts, "checkpoint": str(trained.checkpoint_path)}
                write_json(prepare_output_file(output_path), content)


def count_scored_images(trainer: Trainer, data: DataModule, split: str) -> dict[str, int]:
    """Count the images of `split` that `trainer` scores over all processes, and those excluded as training images."""
    samples = data.get_scored_split(split)
    assert samples is not None
    loader = data.create_evaluation_loader(samples, trainer.strategy.root_device)
    limit = getattr(trainer, f"limit_{split}_batches")
    batch_count = limit if isinstance(limit, int) else int(limit * len(loader))
    local_count = min(len(loader.indices), batch_count * loader.batch_size)
    return {
        "image_count": sum(all_gather_objects(local_count)),
        "excluded_image_count": len(data.excluded_names.get(split, ())),
    }


def print_batch_limit_warnings(trainer: Trainer, *splits: str) -> None:
    """Print a warning for each of `splits` that `trainer` evaluates only in part."""
    for flag in (f"limit_{split}_batches" for split in splits):
        if isinstance(limit := getattr(trainer, flag), int) or limit < 1:
            print(f"--trainer.{flag} {limit} scores only the first batches, which may contain few of the classes.")


def log_scores(trainer: Trainer, scores: dict[str, float], step: int | None = None) -> None:
    """Log `scores` after the trainer's loop has finalized the loggers, and finalize them again."""
    for logger in trainer.loggers:
        logger.log_metrics(scores, step)
        logger.finalize("success")


def _add_output_flags(parser: LightningArgumentParser) -> None:
    parser.add_argument("--out", type=Path | None, help="A JSON file for the scores.")
    add_overwrite_flag(parser)
