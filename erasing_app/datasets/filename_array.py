"""A compact sequence of file names."""

import os
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np


class FilenameArray:
    """NUL-terminated names in one array. Unlike a list, it stays shared after a fork: reads change no refcount."""

    def __init__(self, encoded_names: np.ndarray) -> None:
        self.encoded_names = encoded_names
        self.end_offsets = np.flatnonzero(encoded_names == 0)

    @classmethod
    def from_names(cls, names: Iterable[str]) -> Self:
        return cls(np.frombuffer(os.fsencode("".join(f"{name}\0" for name in names)), np.uint8))

    def __len__(self) -> int:
        return len(self.end_offsets)

    def __getitem__(self, index: int) -> str:
        start = self.end_offsets[index - 1] + 1 if index else 0
        return os.fsdecode(self.encoded_names[start : self.end_offsets[index]].tobytes())

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))
