"""Write a trained model's predictions for image files. It needs none of the training data."""

import sys
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from erasing_app.engine.output_guard import add_overwrite_flag, create_output_guard
from erasing_app.engine.run_arguments import parse_run_arguments
from erasing_app.errors import RunAbortedError, UserError, check_argument
from erasing_app.io.files import is_standard_output
from erasing_app.packages.prediction_loader import PredictionLoader
from erasing_app.prediction.base import PredictionOptions
from erasing_app.prediction.callback import PredictionCallback
from erasing_app.runtime.devices import get_inference_batch_size
from erasing_app.runtime.distributed import all_gather_objects
from erasing_app.settings.comparison import diff_settings


def main(arguments: list[str]) -> None:
    cli, run = parse_run_arguments("predict", __doc__, arguments, _add_flags)
    config = cli.config
    task = run.task
    check_argument(config.images, "--images is required: the image files or directories to read.")
    _check_model_settings(run.config["model"], cli.settings["model"])
    options = PredictionOptions(
        images=[Path(path).expanduser() for path in config.images],
        out=config.out and config.out.expanduser(),
        top_k=config.top_k,
        min_confidence=config.min_confidence,
        gallery=config.gallery and [Path(path).expanduser() for path in config.gallery],
        draw=config.draw and config.draw.expanduser(),
        guard=create_output_guard(config.overwrite, arguments, cli.settings, [run]),
    )
    writer = task.create_prediction_writer(options)
    callback = PredictionCallback(writer)
    trainer = cli.create_trainer(callbacks=[callback], enable_checkpointing=False, enable_progress_bar=False)
    batch_size = get_inference_batch_size(*task.spec.size, trainer.strategy.root_device)
    loader = PredictionLoader(writer.image_paths, task.spec, batch_size)
    writer.create_directories()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Couldn't infer the batch indices")  # Each batch has its own `indices`.
        trainer.predict(task, loader, return_predictions=False)
    predictions = _merge_across_ranks(callback.predictions)
    decode_errors = _merge_across_ranks(loader.decode_errors)
    if not trainer.is_global_zero:
        return
    messages = [writer.write_results(predictions), *writer.describe_skipped_files()]
    stream = sys.stderr if options.out and is_standard_output(options.out) else sys.stdout
    print("\n".join(messages), file=stream, flush=True)
    if decode_errors:
        lines = [f"  {writer.image_paths[index]}: {cause}" for index, cause in sorted(decode_errors.items())]
        raise RunAbortedError("\n".join([f"{len(lines):,} image(s) could not be read, and were skipped:", *lines]))


def _check_model_settings(stored_settings: dict[str, Any], requested_settings: dict[str, Any]) -> None:
    differences = diff_settings({"model": stored_settings}, {"model": requested_settings})
    changed_keys = [key for key, (stored_value, _) in differences.items() if stored_value is not None]
    if changed_keys:
        raise UserError(f"`predict` uses the model as it was trained. Drop --{changed_keys[0]}.")


def _merge_across_ranks(local_values: dict[int, Any]) -> dict[int, Any]:
    return {index: value for values in all_gather_objects(local_values) for index, value in values.items()}


def _add_flags(parser: LightningArgumentParser) -> None:
    parser.add_argument("--images", nargs="+", help="Image files, and directories to search recursively.")
    parser.add_argument(
        "--out",
        type=Path | None,
        help="The output path. By default labels.csv, boxes.csv, matches.csv, or the directory predicted-masks.",
    )
    parser.add_argument(
        "--top_k", type=int | None, help="The number of labels (default 1) or matches (default 10) for each image."
    )
    parser.add_argument(
        "--min_confidence", type=float | None, help="The minimum confidence of the boxes to write (default 0.5)."
    )
    parser.add_argument("--gallery", nargs="+", help="For re-identification, the image files or directories to search.")
    parser.add_argument("--draw", type=Path | None, help="A directory in which to draw each image's boxes or matches.")
    add_overwrite_flag(parser)
