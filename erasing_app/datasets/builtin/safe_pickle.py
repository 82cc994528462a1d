"""Load a pickle of plain values and integer arrays without running code from it."""

import io
import pickle
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_NUMPY_MODULES = (
    "numpy",
    "numpy.core.multiarray",
    "numpy._core.multiarray",
    "numpy.core.numeric",
    "numpy._core.numeric",
)
_NUMPY_NAMES = ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")
_ALLOWED_GLOBALS = {
    *((module, name) for module in _NUMPY_MODULES for name in _NUMPY_NAMES),
    ("__builtin__", "bytes"),
    ("_codecs", "encode"),
}
_MAX_TUPLE_COUNT = 60_000
"""Enough for one NumPy scalar per CIFAR-100 training label."""


@dataclass
class _UnexecutedPickleCall:
    """A call that a pickle requests. NumPy's own constructors accept raw pointers, so they are never called."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"the global {f'{module}.{name}'[:80]!r} is not allowed")
        if name == "encode":  # Protocol 2 stores bytes as Latin-1 text.
            return lambda text, encoding: text
        return lambda *arguments: _UnexecutedPickleCall(name, arguments)


def load_pickled_dict(data: bytes) -> dict[str, Any]:
    """Return the dictionary in the pickle `data`, with `str` keys. Pass its array values to `convert_to_array`.

    Raises:
        ValueError: If the pickle is damaged, is not a dictionary, or names a global outside the allowlist.
    """
    try:
        _check_pickle_size_limits(data)
        content = _RestrictedUnpickler(io.BytesIO(data), encoding="latin-1").load()
        return {key if isinstance(key, str) else key.decode("latin-1"): value for key, value in content.items()}
    except Exception as error:  # The unpickler raises many exception types for damaged input.
        raise ValueError(str(error)) from error


def convert_to_array(value: Any) -> np.ndarray:
    """Convert a value from `load_pickled_dict` to an integer array."""
    match value:
        case _UnexecutedPickleCall("_reconstruct", _, (1, shape, dtype, is_fortran_order, buffer)):
            return _create_array(buffer, dtype, shape, "F" if is_fortran_order else "C")
        case _UnexecutedPickleCall("_frombuffer", (buffer, dtype, shape, order)):
            return _create_array(buffer, dtype, shape, order)
        case list():
            return np.array([_convert_to_integer(element) for element in value], np.int64)
    raise ValueError(f"expected an array, got {type(value).__name__}")


def _convert_to_integer(value: Any) -> int:
    match value:
        case int():
            return value
        case _UnexecutedPickleCall("scalar", (dtype, buffer)):
            return int(_create_array(buffer, dtype, (), "C"))
    raise ValueError(f"expected an integer, got {type(value).__name__}")


def _create_array(buffer: Any, dtype: Any, shape: Any, order: Any) -> np.ndarray:
    match dtype:
        case _UnexecutedPickleCall("dtype", (str(code), *_), (_, str(byte_order), *_)) if re.fullmatch(
            "[<>|=][iu][1248]", byte_order + code
        ):
            content = buffer.encode("latin-1") if isinstance(buffer, str) else buffer
            return np.frombuffer(content, byte_order + code).reshape(shape, order=order)
    raise ValueError("expected an array with an integer dtype")


def _check_pickle_size_limits(data: bytes) -> None:
    """Reject sizes that would exhaust the memory or the C stack. `genops` itself rejects lengths beyond `data`."""
    tuple_count = 0
    for opcode, argument, _ in pickletools.genops(data):
        # The unpickler allocates its memo up to the largest index, and hashes nested tuples recursively.
        if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and isinstance(argument, int) and argument > len(data):
            raise ValueError(f"the {opcode.name} argument {argument:,} exceeds the file size")
        if opcode.name.startswith("TUPLE"):
            tuple_count += 1
    if tuple_count > _MAX_TUPLE_COUNT:
        raise ValueError(f"expected at most {_MAX_TUPLE_COUNT:,} tuples, got {tuple_count:,}")
