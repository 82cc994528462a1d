"""SIGTERM gives status 143 and SIGINT 130, in real processes, with no traceback and no partial file."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

from erasing_app.callbacks import checkpoint
from erasing_app.cli import main
from erasing_app.runs.checkpoint import read_checkpoint
from tests.helpers.processes import SERVER

TIMEOUT_SECONDS = 120
FIT_ARGS = ["fit", "-c", "mnist-fast", "-c", "without/generation", "-c", "without/selection", "--data.batch_size=20"]
FIT_ARGS += ["--trainer.max_steps=4", "--trainer.accelerator=cpu"]
FORMAT_1_RUN = Path(__file__).parents[1] / "fixtures/format-1"


def run_until_signal(arguments, target, signal_number, directory):
    """Run a command as the program of this process. Calling the function `target` sends the signal and blocks."""

    def send_signal(*_, **__):
        os.kill(os.getpid(), signal_number)
        time.sleep(2 * TIMEOUT_SECONDS)

    os.chdir(directory)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
    torch.set_num_threads(1)
    owner_path, _, name = target.rpartition(".")
    setattr(resolve_name(owner_path), name, send_signal)
    sys.argv = ["erasing-app", *map(str, arguments)]
    main()


@pytest.mark.parametrize(
    ("arguments", "target", "signal_number"),
    [
        (["test", "--ckpt_path", FORMAT_1_RUN], "erasing_app.tasks.Classification.test_step", signal.SIGTERM),
        (["validate", "--ckpt_path", FORMAT_1_RUN], "erasing_app.tasks.Classification.validation_step", signal.SIGINT),
        (["test", "--ckpt_path", FORMAT_1_RUN, "--out=scores.json"], "os.fsync", signal.SIGTERM),
        ([*FIT_ARGS, "--run_dir=run"], "erasing_app.tasks.Classification.test_step", signal.SIGTERM),
    ],
    ids=["test", "validate", "writing", "last-test-of-fit"],
)
def test_signal_exits_without_traceback_or_partial_file(arguments, target, signal_number, tiny_mnist_root, tmp_path):
    process = SERVER.Process(
        target=run_until_signal, args=([*arguments, "--data.root", tiny_mnist_root], target, signal_number, tmp_path)
    )
    process.start()
    process.join(TIMEOUT_SECONDS)
    process.kill()
    assert process.exitcode == 128 + signal_number
    assert "Traceback" not in (tmp_path / "stderr").read_text()
    assert not list(tmp_path.rglob("*.partial*"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_imports_ends_the_process(signal_number, tmp_path):
    (tmp_path / "lightning.py").write_text(
        f"import os, time\nos.kill(os.getpid(), {int(signal_number)})\ntime.sleep(600)"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "erasing_app", "predict"]
    result = subprocess.run(command, env=environment, capture_output=True, timeout=TIMEOUT_SECONDS, check=False)
    assert (result.returncode, result.stderr) == (128 + signal_number, b"")


def test_signal_aborts_long_validation_and_run_resumes_exactly(cli, tiny_mnist_root, tmp_path, monkeypatch):
    command = [*FIT_ARGS, "--data.root", tiny_mnist_root, "--data.val_size=40", "--trainer.max_steps=30", "--run_dir"]
    command[-1:-1] = ["--trainer.val_check_interval=15", "--trainer.check_val_every_n_epoch=null"]
    cli(*command, tmp_path / "expected")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "SHORT_VALIDATION_SECONDS", 0)
        patch.setattr(checkpoint.RunCheckpoint, "on_validation_batch_start", lambda *_: signal.raise_signal(15))
        assert "saved at step 14" in cli(*command, tmp_path / "resumed", status=143).err
    cli(*command, tmp_path / "resumed")
    for name in ("best.ckpt", "last.ckpt"):
        expected, resumed = (read_checkpoint(tmp_path / run / name)["state_dict"] for run in ("expected", "resumed"))
        torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
