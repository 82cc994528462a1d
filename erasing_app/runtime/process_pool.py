"""A parallel map for Python-bound work on many small files, which threads cannot speed up."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Any

import torch
from torch.utils.data import DataLoader

from erasing_app.errors import UserError
from erasing_app.runtime.concurrency import MAX_PARALLELISM, get_worker_start_method, map_in_threads, track_progress

MIN_PROCESS_ITEM_COUNT = 2000
"""Fewer items than this are processed in threads, which start faster."""
_BATCH_SIZE = 128


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], title: str | None
) -> Iterator[Result]:
    """Yield `map(function, items)` from as many forked processes as PyTorch may use threads. Results are pickled."""
    worker_count = min(MAX_PARALLELISM, torch.get_num_threads())
    can_fork = get_worker_start_method(worker_count) == "fork" and not multiprocessing.current_process().daemon
    if len(items) < MIN_PROCESS_ITEM_COUNT or worker_count < 2 or not can_fork:
        yield from map_in_threads(function, items, title)
        return

    def process_batch(batch: Any) -> list[Result] | UserError:
        try:
            return list(map(function, batch))
        except UserError as error:  # A DataLoader would put the worker's traceback into the message.
            return error

    # A DataLoader stops its workers on a signal or when the parent exits. `generator` preserves the global RNG state.
    batches: Any = list(batched(items, _BATCH_SIZE))
    loader = DataLoader(
        batches,
        batch_size=None,
        collate_fn=process_batch,
        num_workers=worker_count,
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
    # The workers are forked before the progress bar starts its thread.
    for results, _ in zip(iter(loader), track_progress(batches, title), strict=True):
        if isinstance(results, UserError):
            raise results
        yield from results
