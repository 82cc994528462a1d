"""Numba compilation that uses the disk cache where one is writable."""

from collections.abc import Callable
from typing import Any

from numba import njit


def jit_compile_with_cache(
    *signature: Any, compiler: Callable[..., Any] = njit, **options: Any
) -> Callable[[Any], Any]:
    """Return the decorator `compiler(*signature, cache=True, **options)`, usable on a read-only file system too.

    If no cache directory is writable, the function is compiled again in each process.
    """

    def compile_function(function: Any) -> Any:
        try:
            return compiler(*signature, cache=True, **options)(function)
        except RuntimeError:  # Numba's "no locator available"; any other error recurs below
            return compiler(*signature, **options)(function)

    return compile_function
