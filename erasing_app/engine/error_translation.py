"""Translating system failures, as opposed to bugs, into short messages."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from erasing_app.errors import RunAbortedError
from erasing_app.runtime.distributed import get_rank_and_world_size

OUT_OF_MEMORY_MESSAGE = (
    "Out of memory. Raise --trainer.accumulate_grad_batches, which keeps the effective batch size, "
    "or lower --data.batch_size or --data.package_size."
)


@contextmanager
def translate_system_errors(resume_command: str) -> Iterator[None]:
    """Convert a system failure into a `RunAbortedError` with its cause and, if applicable, `resume_command`."""
    try:
        yield
    except RunAbortedError as error:
        if error.exit_code > 128:
            # All ranks stop together, and only rank 0 reports it.
            rank, _ = get_rank_and_world_size()
            message = f"{error} Resume with:\n  {resume_command}" if rank == 0 else ""
            raise RunAbortedError(message, error.exit_code) from None
        raise
    except (MemoryError, OSError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise RunAbortedError(OUT_OF_MEMORY_MESSAGE) from error
        if not (cause := _describe_system_error(error)):
            raise
        raise RunAbortedError(f"{cause} The last checkpoint is kept. Resume with:\n  {resume_command}") from error


def _describe_system_error(error: Exception) -> str | None:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full ({error.strerror}); free some space."
    if str(error).startswith("DataLoader worker (pid"):
        return "A data worker died, often for lack of memory; if so, lower --data.num_workers."
    if isinstance(error, torch.distributed.DistError) or "gloo/transport" in str(error):
        return "Another process of this run died, or cannot be reached."
    return None
