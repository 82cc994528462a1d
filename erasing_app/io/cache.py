"""A disk cache for results that are derived from dataset files, invalidated when those files change."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import blake2b
from pathlib import Path

from filelock import FileLock, Timeout

from erasing_app.errors import UserError
from erasing_app.io.files import get_cache_directory, write_file_atomically

_LOCK_NOTICE_SECONDS = 5
_logger = logging.getLogger(__name__)


def compute_file_fingerprint(paths: Iterable[Path | str]) -> str:
    """Return a digest that changes when one of `paths` is written, replaced, renamed or removed."""
    digest = blake2b(digest_size=12)
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116 (three times faster than Path)
            # The change time also advances when a tool restores the modification time.
            state = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        except OSError:
            state = None
        digest.update(os.fsencode(path) + repr(state).encode())
    return digest.hexdigest()


def get_cache_path(*key: object) -> Path:
    """Return the unique cache path for `key`. Its parent directory is missing if it cannot be created."""
    directory = get_cache_directory() / "decoded"
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return directory / blake2b(ascii(key).encode(), digest_size=12).hexdigest()


def get_or_create_cache_file(
    key: tuple[object, ...], version: str, extension: str, write_file: Callable[[Path], object]
) -> Path:
    """Return the cache file for `key`. If it is missing, damaged or of another `version`, call `write_file` first."""
    prefix = get_cache_path(*key)
    path = prefix.with_name(f"{prefix.name}-{version}{extension}")
    with lock_cache_entry(prefix):
        if not is_cache_entry_intact(path):
            try:
                prefix.parent.mkdir(parents=True, exist_ok=True)
                for outdated_path in prefix.parent.glob(f"*{prefix.name}-*"):
                    outdated_path.unlink(missing_ok=True)
                write_cache_entry(path, write_file)
            except OSError as error:
                raise UserError(describe_cache_write_error(error)) from error
    return path


@contextmanager
def lock_cache_entry(path: Path) -> Iterator[None]:
    """Keep other processes from computing the same entry. Entries are written atomically, so the lock is optional."""
    lock = FileLock(path.with_suffix(".lock"))
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            try:
                stack.enter_context(lock.acquire(timeout=_LOCK_NOTICE_SECONDS))
            except Timeout:
                _logger.warning("Waiting for another process that holds %s (ERASING_APP_CACHE).", lock.lock_file)
                stack.enter_context(lock)
        yield


def write_cache_entry(path: Path, write_file: Callable[[Path], object]) -> None:
    """Write an entry atomically, and record its size and modification time for `is_cache_entry_intact`."""
    with write_file_atomically(path) as partial_path:
        write_file(partial_path)
    with write_file_atomically(path.with_suffix(".state")) as partial_path:
        partial_path.write_bytes(_get_file_state(path))


def is_cache_entry_intact(path: Path) -> bool:
    """Return whether the entry is readable and unmodified since `write_cache_entry`, without reading its content."""
    try:
        return path.with_suffix(".state").read_bytes() == _get_file_state(path) and os.access(path, os.R_OK)
    except OSError:
        return False


def describe_cache_write_error(error: OSError) -> str:
    """Return the message for a failed write to the cache."""
    return (
        f"Cannot write to the cache in {get_cache_directory()}: {error.strerror or error}. "
        "Set ERASING_APP_CACHE to a writable directory with free space."
    )


def _get_file_state(path: Path) -> bytes:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}".encode()
