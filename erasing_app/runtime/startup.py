"""Reducing the time that importing PyTorch and Lightning takes, and that unloading them at exit takes."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any

_SCIPY_SIGNAL = "scipy.signal"


class _LazyScipySignal(ModuleType):
    """A proxy that imports `scipy.signal` on first use. torchmetrics imports it only to check that it has `hamming`."""

    hamming = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__path__":
            raise AttributeError(name)
        self.uninstall()
        return getattr(import_module(_SCIPY_SIGNAL), name)

    def uninstall(self) -> None:
        if sys.modules.get(_SCIPY_SIGNAL) is self:
            del sys.modules[_SCIPY_SIGNAL]


def import_command_module(module_name: str) -> ModuleType:
    """Import `module_name` with garbage collection paused, since imports create mostly long-lived objects."""
    if "torch" in sys.modules:
        return import_module(module_name)
    proxy = _LazyScipySignal(_SCIPY_SIGNAL)
    sys.modules.setdefault(_SCIPY_SIGNAL, proxy)
    gc.disable()
    try:
        return import_module(module_name)
    finally:
        # This moves all objects to the oldest generation. If they stayed frozen, Triton would list them as leaks.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
        proxy.uninstall()


@contextmanager
def skip_interpreter_teardown() -> Iterator[None]:
    """End the process with the block's exit status once the `atexit` handlers that it registers have run.

    Freeing the modules of PyTorch and Lightning takes about 3 s. Open files are flushed instead.
    """
    exit_status = 1

    def exit_process() -> None:
        for candidate in gc.get_objects():
            if type(candidate) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with suppress(OSError, ValueError):  # a broken pipe, or a closed file
                    candidate.flush()
        os._exit(exit_status)

    atexit.register(exit_process)  # Handlers run in reverse order of registration.
    try:
        yield
        exit_status = 0
    except SystemExit as error:
        exit_status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
