"""Run a Numba kernel on PyTorch's thread pool.

Numba's `prange` takes seconds to compile and may start a second pool, which competes with PyTorch's for the cores.
Here, a serial function is passed to the OpenMP runtime that PyTorch has loaded, and each thread selects its shard with
`get_thread_range`.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import binding
from numba import cfunc, njit, types
from torch import Tensor

from erasing_app.kernels.support import HAS_OPENMP, OPENMP_RUNTIME
from erasing_app.runtime.jit import jit_compile_with_cache

# The Numba type and the `struct` format code of each argument type.
ARGUMENT_TYPES = {
    torch.float32: (types.CPointer(types.float32), "P"),
    torch.bfloat16: (types.CPointer(types.uint16), "P"),
    int: (types.int64, "q"),
    bool: (types.int64, "q"),
    float: (types.float64, "d"),
}


def declare_external_function(name: str, return_type: Any) -> Any:
    if HAS_OPENMP:
        binding.add_symbol(name, ctypes.cast(getattr(OPENMP_RUNTIME, name), ctypes.c_void_p).value)
    return types.ExternalFunction(name, return_type())


get_thread_index = declare_external_function("omp_get_thread_num", types.int32)
get_thread_count = declare_external_function("omp_get_num_threads", types.int32)
synchronize_threads = declare_external_function("GOMP_barrier", types.void)


@njit(inline="always")
def get_thread_range(count: int) -> tuple[int, int]:
    """Return the start and stop of the calling thread's shard of `range(count)`."""
    index = get_thread_index()
    thread_count = get_thread_count()
    return count * index // thread_count, count * (index + 1) // thread_count


class OpenMPKernel:
    """A `function` that every thread runs. `arguments[0]` holds the call's arguments, with tensors as pointers."""

    def __init__(self, function: Callable[[Any], None]) -> None:
        self.function = function
        self.compiled_functions: dict[tuple[Any, ...], tuple[Any, struct.Struct]] = {}

    def __call__(self, *arguments: Tensor | float) -> None:
        key = tuple(argument.dtype if isinstance(argument, Tensor) else type(argument) for argument in arguments)
        if key not in self.compiled_functions:
            numba_types, format_codes = zip(*(ARGUMENT_TYPES[argument_type] for argument_type in key), strict=True)
            compiler = jit_compile_with_cache(
                types.void(types.CPointer(types.Tuple(numba_types))), compiler=cfunc, error_model="numpy"
            )
            self.compiled_functions[key] = compiler(self.function), struct.Struct("".join(format_codes))
        function, layout = self.compiled_functions[key]
        packed_arguments = layout.pack(
            *(argument.data_ptr() if isinstance(argument, Tensor) else argument for argument in arguments)
        )
        OPENMP_RUNTIME.GOMP_parallel(ctypes.c_void_p(function.address), packed_arguments, torch.get_num_threads(), 0)
