"""Counter-based random numbers for compiled kernels: SplitMix64 of a counter and a key sampled from PyTorch."""

import numpy as np
import torch
from numba import njit


def sample_rng_key(generator: torch.Generator | None = None) -> int:
    """Sample the key of one transform call from `generator`, or from the global generator if it is `None`."""
    if generator is None or generator.device.type == "cpu":
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
    # Reading a value sampled on a GPU would synchronize. The seed and offset are available on the host.
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return hash((generator.initial_seed(), offset))


@njit(inline="always")
def generate_counter_based_random_bits(key: int, counter: int) -> np.uint64:
    """Return the 64 random bits at index `counter` of the sequence `key`."""
    state = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@njit(inline="always")
def sample_uniform(key: int, counter: int) -> float:
    """Return the uniform value in [0, 1) at index `counter` of the sequence `key`."""
    return float(generate_counter_based_random_bits(key, counter) >> np.uint64(11)) * 2.0**-53


def create_device_generator(device: torch.device, key: int) -> torch.Generator:
    """Return a generator on `device` seeded with `key`, for sampling tensors without a host-to-device copy."""
    return torch.Generator(device).manual_seed(key)
