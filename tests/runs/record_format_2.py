"""The data and the command line of tests/fixtures/format-2, and the script that recorded it.

Never record the fixture again: later versions must open the files that format 2 wrote.
"""

import json
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import yaml
from PIL import Image

from erasing_app.callbacks.step_seeding import StepSeeding
from erasing_app.cli import main
from erasing_app.runs.checkpoint import METADATA_KEY
from erasing_app.runs.directory import RunDirectory

STOP_STEP = 8
"""After the best validation, inside a package and inside a logging interval, so that every stored state matters."""

FIT_ARGS = [
    *("-c", "folder", "-c", "with/selection", "--model.arch=maxout", "--model.pretrained=false", "--model.freeze=0"),
    *("--model.arch_options", '{"kernels1": 4, "kernels2": 8, "hidden": 16}', "--model.body_lr=1"),
    *("--data.size=28", "--data.val_size=20", "--data.batch_size=4", "--data.package_size=24", "--data.num_workers=0"),
    *("--trainer.max_steps=12", "--trainer.val_check_interval=3", "--trainer.log_every_n_steps=3"),
    *("--trainer.accelerator=cpu", "--trainer.precision=32-true", "--seed_everything=1"),
]


def write_images(root):
    """Write two classes of 30 images. The labels are random, so the last validation score need not be the best."""
    random_state = np.random.RandomState(0)  # unlike `Generator`, its stream is the same in every NumPy version
    for class_name in ("cat", "dog"):
        (root / class_name).mkdir(parents=True)
        for index in range(30):
            pixels = random_state.randint(0, 256, (7, 7, 3)).astype(np.uint8).repeat(4, 0).repeat(4, 1)
            Image.fromarray(pixels).save(root / class_name / f"{index}.png")
    return root


def read_results(run):
    """Return the results of the finished `run` that do not depend on timing."""
    summary = run.read_summary()
    metrics = [{key: row[key] for key in row if key not in ("seconds", "memory_mb")} for row in run.read_metrics()]
    return {"best_step": summary["best_step"], "test": summary["test"], "metrics": metrics}


def record_fixture(output_directory, work_directory):
    root = write_images(work_directory / "images")
    finished_run = RunDirectory(work_directory / "finished")
    run = RunDirectory(work_directory / "stopped")
    main(["fit", *FIT_ARGS, f"--data.root={root}", f"--run_dir={finished_run.path}"])
    on_train_batch_start = StepSeeding.on_train_batch_start

    def stop_at_step(callback, trainer, *arguments):
        on_train_batch_start(callback, trainer, *arguments)
        if trainer.global_step + 1 == STOP_STEP:
            signal.raise_signal(signal.SIGTERM)

    with patch.object(StepSeeding, "on_train_batch_start", stop_at_step), suppress(SystemExit):
        main(["fit", *FIT_ARGS, f"--data.root={root}", f"--run_dir={run.path}"])
    main(["test", f"--ckpt_path={run.path}", f"--out={work_directory / 'scores.json'}"])

    output_directory.mkdir()
    for name in ("metrics.csv", "splits.csv"):
        shutil.copy(run.path / name, output_directory)
    for name in ("last.ckpt", "best.ckpt"):
        checkpoint = torch.load(run.path / name)
        settings = checkpoint[METADATA_KEY]["settings"]
        settings["data"]["init_args"]["root"] = None
        torch.save(checkpoint, output_directory / name)
    (output_directory / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    scores = json.loads((work_directory / "scores.json").read_text())
    del scores["checkpoint"]
    for name, content in {"scores.json": scores, "uninterrupted.json": read_results(finished_run)}.items():
        (output_directory / name).write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        record_fixture(Path(sys.argv[1]), Path(directory))
