"""Rendering of images in a thread pool."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

CHUNK_SIZE = 300


def render_chunks_in_parallel(render: Callable[[slice, np.random.Generator], None], count: int, seed: int) -> None:
    """Call `render` with each slice of `range(count)` and its own generator. The thread count does not affect it."""

    def render_chunk(start: int) -> None:
        render(slice(start, start + CHUNK_SIZE), np.random.default_rng([seed, start]))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(render_chunk, range(0, count, CHUNK_SIZE)))
