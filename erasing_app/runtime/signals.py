"""SIGINT and SIGTERM end a command with status 128 + the signal number, whatever it is doing."""

import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType
from typing import NoReturn

import psutil

from erasing_app.io.files import partial_paths

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
CHILD_TIMEOUT_SECONDS = 1.0
_SHOW_CURSOR = b"\x1b[?25h"

_exit_lock = threading.RLock()


class GracefulSignalHandler:
    """A signal handler whose owner ends the command itself, after saving its state.

    Args:
        callback: Called with the signal number, in the main thread.
    """

    def __init__(self, callback: Callable[[int], object]) -> None:
        self.callback = callback

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        self.callback(signal_number)


@contextmanager
def handle_signals(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Install `handler` for SIGINT and SIGTERM in this context. Only the main thread can."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signal_number: signal.signal(signal_number, handler) for signal_number in STOP_SIGNALS if is_main_thread
    }
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


def raise_system_exit(signal_number: int, frame: FrameType | None) -> NoReturn:
    """Handle a signal for a command that runs inside another program."""
    raise SystemExit(128 + signal_number)


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """From now on, end this process at once on a signal, unless a `GracefulSignalHandler` is installed.

    An exception is not sufficient: it aborts the import of an extension, is lost in a destructor and waits for thread
    pools. Nor is a handler alone: Lightning replaces it, and it does not run while the main thread is in native
    code. So a thread also reads the signal numbers from the interpreter's wakeup descriptor.
    """
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, _exit_process)
    _start_signal_watchdog()
    try:
        yield
    except Exception:
        with _exit_lock:  # If the watchdog has ended the child processes, that is the cause: let it finish.
            raise
    finally:
        with _exit_lock, suppress(OSError):
            sys.stdout.flush()


@cache
def _start_signal_watchdog() -> socket.socket:
    """Start the thread once. The cache keeps the returned wakeup socket open."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    if os.name == "posix":
        os.register_at_fork(after_in_child=_reset_after_fork)
    threading.Thread(target=_watch_signals, args=(reader,), name="signal-watchdog", daemon=True).start()
    return writer


def _watch_signals(reader: socket.socket) -> None:
    while received := reader.recv(1):
        signal_number = received[0]
        if signal_number in STOP_SIGNALS and not isinstance(signal.getsignal(signal_number), GracefulSignalHandler):
            _exit_process(signal_number, None)


def _reset_after_fork() -> None:
    signal.set_wakeup_fd(-1)
    partial_paths.clear()


def _exit_process(signal_number: int, frame: FrameType | None) -> NoReturn:
    with _exit_lock:
        try:
            if os.isatty(2):
                os.write(2, _SHOW_CURSOR + b"\n")  # a progress bar hides it
            _stop_child_processes(signal_number)
        finally:
            for path in partial_paths.copy():
                shutil.rmtree(path, ignore_errors=True)
                with suppress(OSError):
                    path.unlink()
            os._exit(128 + signal_number)


def _stop_child_processes(signal_number: int) -> None:
    """Pass the signal on to the other ranks, and kill the data workers, which ignore it."""
    children = psutil.Process().children()
    for child in children:
        with suppress(psutil.Error):
            child.send_signal(signal_number)
    for child in psutil.wait_procs(children, CHILD_TIMEOUT_SECONDS)[1]:
        with suppress(psutil.Error):
            child.kill()
