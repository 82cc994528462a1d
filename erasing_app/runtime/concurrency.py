"""Parallel maps over files. Decoding and hashing release the GIL, so threads use every core."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from rich.console import Console
from rich.progress import track

MAX_PARALLELISM = 16
"""The maximum number of threads or processes of one parallel map."""


def track_progress[Item](items: Sequence[Item], title: str | None) -> Iterable[Item]:
    """Return `items`, with a progress bar if `title` is given and stderr is a terminal."""
    console = Console(stderr=True)
    return track(items, title, console=console, transient=True) if title and console.is_terminal else items


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], title: str | None, prefetch_count: int = 64
) -> Iterator[Result]:
    """Yield `map(function, items)` from as many threads as PyTorch may use, with a progress bar named `title`."""
    thread_count = min(MAX_PARALLELISM, torch.get_num_threads())
    background_thread_count = thread_count if thread_count > 1 else 0
    return map_with_prefetch(function, track_progress(items, title), background_thread_count, prefetch_count)


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int, prefetch_count: int
) -> Iterator[Result]:
    """Yield `map(function, items)`, computed at most `prefetch_count` items ahead by `thread_count` threads.

    If `thread_count` is 0, each result is computed on demand in the calling thread.
    """
    if thread_count == 0:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def get_worker_start_method(worker_count: int) -> str | None:
    """Return a DataLoader's `multiprocessing_context`. Without fork, each worker imports PyTorch and copies data."""
    return "fork" if worker_count and sys.platform == "linux" else None
