"""Atomic downloads with checksum verification."""

import hashlib
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from erasing_app.errors import UserError
from erasing_app.io.files import write_file_atomically


def download_file(urls: Sequence[str], md5: str, path: Path) -> None:
    """Download to `path` from the first of `urls` whose content has the checksum `md5`."""
    failures = []
    for url in urls:
        try:
            with write_file_atomically(path) as partial_path:
                if _download_url(url, partial_path, path.name) != md5:
                    raise OSError("wrong checksum")
            return
        except (OSError, HTTPException) as error:
            failures.append(f"  {url}: {getattr(error, 'reason', error)}")
    remedy = "Check the connection, or download the dataset manually and set --data.root to its directory."
    raise UserError("\n".join([f"Cannot download {path.name}:", *failures, remedy]))


def _download_url(url: str, path: Path, title: str) -> str:
    """Write the content of `url` to `path` with a progress bar, and return its MD5 checksum."""
    digest = hashlib.md5(usedforsecurity=False)
    progress = Progress(title, BarColumn(), DownloadColumn(), TimeRemainingColumn(), console=Console(stderr=True))
    with urlopen(url, timeout=20) as response, path.open("wb") as file, progress:
        task = progress.add_task(title, total=response.length)
        while chunk := response.read(1 << 16):
            file.write(chunk)
            digest.update(chunk)
            progress.advance(task, len(chunk))
    return digest.hexdigest()
