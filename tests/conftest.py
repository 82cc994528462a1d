import os
import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from erasing_app.callbacks.step_seeding import StepSeeding
from erasing_app.cli import main
from tests.helpers.dataset_writers import write_idx

pytest_plugins = ["tests.helpers.image_runs"]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run the real command line in this process, and check its exit status."""

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            code = 0
        except SystemExit as exit:
            code = exit.code or 0
        result = Result(code, *capsys.readouterr())
        assert code == status, result
        return result

    return run


@pytest.fixture(scope="session")
def tiny_mnist_root(tmp_path_factory):
    """A directory with 200 training and 50 test images in MNIST's format."""
    return write_idx(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real_data_root():
    """The directory that ERASING_APP_REAL_DATA names; data/README.md says what it holds."""
    if not (directory := os.environ.get("ERASING_APP_REAL_DATA")):
        pytest.skip("ERASING_APP_REAL_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ERASING_APP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def run_at_step(monkeypatch):
    """A function `(step, action)` that calls `action` once at the start of `step`. Steps count from 1."""
    events = {}
    on_batch_start = StepSeeding.on_train_batch_start

    def run_event(self, trainer, *arguments):
        on_batch_start(self, trainer, *arguments)
        events.pop(trainer.global_step + 1, lambda: None)()

    monkeypatch.setattr(StepSeeding, "on_train_batch_start", run_event)
    return events.__setitem__


@pytest.fixture
def forbid_cuda_sync():
    """A context in which anything that makes the host wait for a GPU raises."""

    @contextmanager
    def context():
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return context


def pytest_addoption(parser):
    parser.addoption("--append-reports", type=Path, help="append each test's result and output to this file at once")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if (path := item.config.getoption("--append-reports")) and (report.when == "call" or report.failed):
        with path.open("a", encoding="utf-8") as file:
            file.write(
                f"== {report.outcome} {report.nodeid}\n{report.longreprtext}\n{report.capstdout}{report.capstderr}"
            )
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
