"""Execution of a sweep's jobs on the local machine, with one process for each job."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

from erasing_app.errors import check_argument


class CommandJob(NamedTuple):
    """Command lines to run in sequence, and the path of their log."""

    name: str
    commands: list[list[str]]
    log_path: Path

    def __call__(self) -> None:
        """Run the commands in this process, and permanently redirect its stdout and stderr to the log."""
        with self.log_path.open("ab") as log:
            for file_descriptor in (1, 2):
                os.dup2(log.fileno(), file_descriptor)
        for command in self.commands:
            sys.argv = ["erasing-app", *command]
            import_module("erasing_app.cli").main()


def assign_devices(accelerator: str, devices: int | list[int] | None) -> list[str | None]:
    """Return the GPU of each concurrent process, or `None` for a CPU. `devices=None` means all GPUs, or one CPU."""
    gpu_count = torch.cuda.device_count() if accelerator in ("auto", "gpu", "cuda") else 0
    indices = list(range(devices or gpu_count or 1)) if isinstance(devices, int | None) else devices
    max_count = gpu_count or max(os.cpu_count() or 1, 4)
    check_argument(
        indices and all(0 <= index < max_count for index in indices),
        f"--trainer.devices must be among {max_count} device(s), got {devices}.",
    )
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")
    return [visible_gpus[index] if gpu_count else None for index in indices]


def run_jobs_locally(
    jobs: Sequence[CommandJob], gpus: list[str | None], on_start: Callable[[CommandJob], None]
) -> Iterator[tuple[CommandJob, bool]]:
    """Yield each job when it exits, with whether it succeeded. `on_start` is called when a job starts."""
    # Forking from a server that has preloaded the slow imports saves seven seconds per run.
    context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
    context.set_forkserver_preload(["erasing_app.commands.fit", "matplotlib.figure", "torch._dynamo"])
    if os.name == "posix":
        _start_fork_server()
    pending_jobs = list(jobs)
    idle_gpus = list(gpus)
    thread_count = max(1, torch.get_num_threads() // len(gpus))
    running: dict[Any, tuple[Any, CommandJob, str | None]] = {}
    try:
        while pending_jobs or running:
            while pending_jobs and idle_gpus:
                job = pending_jobs.pop(0)
                gpu = idle_gpus.pop(0)
                process = context.Process(target=_run_job, args=(job, gpu, thread_count, dict(os.environ)))
                process.start()
                running[process.sentinel] = process, job, gpu
                on_start(job)
            for sentinel in wait(list(running)):
                process, job, gpu = running.pop(sentinel)
                process.join()
                idle_gpus.append(gpu)
                yield job, process.exitcode == 0
    finally:
        for process, _, _ in running.values():
            process.terminate()
        for process, _, _ in running.values():
            process.join()


def _start_fork_server() -> None:
    """Start the server with SIGINT blocked: Ctrl-C would otherwise interrupt its imports with a traceback."""
    resource_tracker.ensure_running()  # it changes the signal mask
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _run_job(job: CommandJob, gpu: str | None, thread_count: int, environment: dict[str, str]) -> None:
    os.environ.update(environment | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}))
    if os.name == "posix":
        os.setpgid(0, 0)  # only the sweep receives Ctrl-C, and it signals each job once
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    torch.set_num_threads(thread_count)
    threading.Thread(target=_terminate_with_parent, daemon=True).start()
    job()


def _terminate_with_parent() -> None:
    """Raise SIGTERM when the sweep's process exits, so that the run saves a checkpoint and releases its lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        signal.raise_signal(signal.SIGTERM)
