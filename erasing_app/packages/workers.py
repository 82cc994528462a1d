"""The worker processes that prefetch packages."""

import multiprocessing
import signal
import sys
import traceback
from collections.abc import Generator

import torch
from torch.utils.data import DataLoader, Dataset

from erasing_app.runtime.concurrency import get_worker_start_method
from erasing_app.structures.batch import Batch


def prefetch_packages(
    dataset: Dataset[Batch], start_index: int, worker_count: int, pin_memory: bool
) -> Generator[Batch, None, None]:
    """Yield the packages of `dataset` from `start_index` on, without end. Each worker prefetches at most two.

    The workers have exited once the generator is closed or has raised.
    """
    package_indices = range(start_index, sys.maxsize)
    if worker_count == 0:
        yield from map(dataset.__getitem__, package_indices)
        return
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=package_indices,
        num_workers=worker_count,
        multiprocessing_context=get_worker_start_method(worker_count),
        pin_memory=pin_memory,
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),  # The default is the global generator, which dropout uses.
    )
    other_processes = set(multiprocessing.active_children())
    iterator = iter(loader)
    workers = set(multiprocessing.active_children()) - other_processes
    try:
        yield from iterator
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # Its frames hold references to the iterator.
        raise
    finally:
        # The iterator's finalizer stops the workers. It sends SIGTERM to a blocked one, which ignores that signal.
        del iterator
        for worker in workers.intersection(multiprocessing.active_children()):
            worker.kill()
            worker.join()


def _ignore_stop_signals(worker_id: int) -> None:
    """Ignore SIGINT and SIGTERM. They are sent to a job's every process, but training must first save a checkpoint."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
