import json
import os
import random
import signal
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from erasing_app.runs.directory import RunDirectory
from tests.helpers import fault_injection
from tests.helpers.dataset_writers import write_idx
from tests.helpers.processes import create_srun_environment, launch_processes
from tests.helpers.runs import ALL_FEATURES_ARGS, assert_same_run, load_weights

KILL_COUNT = int(os.environ.get("ERASING_APP_KILLS", "3"))
DETERMINISTIC_ARGS = [
    *ALL_FEATURES_ARGS,
    "-c",
    "without/erasing",
    "-c",
    "without/generation",
    "--model.arch_options.dropout=0",
]
DETERMINISTIC_ARGS += ["--trainer.precision=32-true", "--trainer.max_steps=16"]
ROUNDING_TOLERANCE = {"atol": 1e-4, "rtol": 0}
"""Several processes sum in another order, and training amplifies the difference."""


@pytest.fixture(scope="module")
def data_flags(tmp_path_factory):
    """The data flags, for a test set whose size is divisible by neither 2 nor 3."""
    return "--data.root", write_idx(tmp_path_factory.mktemp("data"), test=53)


@pytest.fixture(scope="module")
def single_process_run(data_flags, tmp_path_factory):
    run = RunDirectory(tmp_path_factory.mktemp("single_process_run"))
    assert launch_processes("fit", *DETERMINISTIC_ARGS, *data_flags, "--run_dir", run.path) == [0]
    return run


@pytest.mark.parametrize("world_size", [1, 2])
def test_fit_resumes_exactly_after_kills(data_flags, tmp_path, world_size):
    rng = random.Random(world_size)
    step_count = 20 * KILL_COUNT
    fit = partial(
        launch_processes,
        "fit",
        *ALL_FEATURES_ARGS,
        *data_flags,
        f"--trainer.max_steps={step_count}",
        world_size=world_size,
    )
    assert fit("--run_dir", tmp_path / "uninterrupted") == [0] * world_size
    for kill_index, step in enumerate(sorted(rng.sample(range(1, step_count - 15), KILL_COUNT))):
        kill_during_step = partial(
            fault_injection.send_signal_after_step,
            step,
            rng.randrange(world_size),
            rng.uniform(0, 0.01),
            signal.SIGKILL,
        )
        inject_fault = partial(fault_injection.kill_during_save, 0) if kill_index % 3 == 1 else kill_during_step
        assert sorted(fit("--run_dir", tmp_path / "killed", prepare=inject_fault)) == [-signal.SIGKILL, 1][:world_size]
    assert fit("--run_dir", tmp_path / "killed") == [0] * world_size
    assert RunDirectory(tmp_path / "killed").read_summary()["resumed_from_step"] > 0
    assert_same_run(tmp_path / "killed", tmp_path / "uninterrupted")


def test_fit_on_two_nodes_stops_on_signal_and_matches_single_process(data_flags, single_process_run, tmp_path):
    fit = partial(
        launch_processes, "fit", *DETERMINISTIC_ARGS, *data_flags, "--run_dir", tmp_path, world_size=2, node_count=2
    )
    assert fit(prepare=partial(fault_injection.send_signal_after_step, 2, 1, 0, signal.SIGTERM)) == [143, 143]
    assert fit(launcher=create_srun_environment) == [0, 0]
    torch.testing.assert_close(
        load_weights(RunDirectory(tmp_path).last_checkpoint_path),
        load_weights(single_process_run.last_checkpoint_path),
        **ROUNDING_TOLERANCE,
    )


def test_fit_resumes_with_other_world_size(data_flags, single_process_run, tmp_path):
    fit = partial(launch_processes, "fit", *DETERMINISTIC_ARGS, *data_flags, "--run_dir", tmp_path)
    assert fit(prepare=partial(fault_injection.kill_during_save, 3)) == [-signal.SIGKILL]
    assert fit(world_size=3) == [0, 0, 0]
    assert RunDirectory(tmp_path).read_summary()["resumed_from_step"] % 5, "it must resume inside a package"
    torch.testing.assert_close(
        load_weights(RunDirectory(tmp_path).last_checkpoint_path),
        load_weights(single_process_run.last_checkpoint_path),
        **ROUNDING_TOLERANCE,
    )


@pytest.mark.parametrize("world_size", [2, 3])
def test_test_command_scores_are_independent_of_world_size(single_process_run, tmp_path, world_size):
    arguments = [
        "test",
        "--ckpt_path",
        single_process_run.path,
        "--trainer.accelerator=cpu",
        "--out",
        tmp_path / "scores.json",
    ]
    assert launch_processes(*arguments, world_size=world_size) == [0] * world_size
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores.pop("checkpoint") == str(single_process_run.checkpoint_path)
    assert scores == pytest.approx(single_process_run.read_summary()["test"])
    assert scores["image_count"] == 53


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ddp_launch(request, data_flags, tmp_path_factory):
    """The result of a `fit` that starts its own processes, its working directory, accelerator and device count."""
    accelerator = request.param
    device_count = min(2, torch.cuda.device_count()) if accelerator == "cuda" else 2
    flags = [f"--trainer.devices={device_count}", f"--trainer.accelerator={accelerator}", "--trainer.strategy=ddp"]
    command = [sys.executable, "-m", "erasing_app", "fit", *DETERMINISTIC_ARGS, *data_flags, *flags]
    directory = tmp_path_factory.mktemp("ddp")
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)
    return SimpleNamespace(result=result, directory=directory, accelerator=accelerator, device_count=device_count)


def test_ddp_launch_exits_with_one_summary(ddp_launch):
    assert ddp_launch.result.returncode == 0, ddp_launch.result.stderr
    assert ddp_launch.result.stdout.count("Next:") == 1


def test_ddp_launch_writes_only_nccl_notices_to_stderr(ddp_launch):
    lines = [line for line in ddp_launch.result.stderr.splitlines() if not line.startswith("NCCL version")]
    assert not lines, ddp_launch.result.stderr


def test_ddp_launch_matches_single_process_weights(ddp_launch, single_process_run):
    (run,) = map(RunDirectory, (ddp_launch.directory / "runs").glob("[!.]*"))
    assert run.read_summary()["hardware"]["devices"] == ddp_launch.device_count
    tolerance = {"atol": 0.02, "rtol": 0} if ddp_launch.accelerator == "cuda" else ROUNDING_TOLERANCE
    torch.testing.assert_close(
        load_weights(run.last_checkpoint_path), load_weights(single_process_run.last_checkpoint_path), **tolerance
    )
