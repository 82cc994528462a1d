"""Named random streams: each random value of a run is a function of its seed, a stream name and a position."""

from hashlib import blake2b

import torch


def derive_seed(seed: int, stream: str, *position: int) -> int:
    """Return a 63-bit seed for `position` in `stream`, independent of those of other positions and streams."""
    digest = blake2b(repr((seed, stream, position)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def create_generator(seed: int, stream: str, *position: int) -> torch.Generator:
    """Return a CPU generator for `position` in `stream`."""
    return torch.Generator().manual_seed(derive_seed(seed, stream, *position))
