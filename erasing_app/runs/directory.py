"""The run directory: the paths of its files, and reading and writing them."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from erasing_app.errors import UserError, check_argument
from erasing_app.io.files import create_writable_directory, write_csv, write_file_atomically, write_json
from erasing_app.runs.checkpoint import FORMAT_VERSION


@dataclass(frozen=True)
class RunDirectory:
    """A run directory. None of its files contains its path, so it can be moved and copied."""

    path: Path

    @property
    def config_path(self) -> Path:
        return self.path / "config.yaml"

    @property
    def last_checkpoint_path(self) -> Path:
        return self.path / "last.ckpt"

    @property
    def best_checkpoint_path(self) -> Path:
        return self.path / "best.ckpt"

    @property
    def checkpoint_path(self) -> Path:
        """The best checkpoint if there is one, or else the last."""
        return self.best_checkpoint_path if self.best_checkpoint_path.exists() else self.last_checkpoint_path

    @property
    def is_finished(self) -> bool:
        return self._summary_path.exists()

    @property
    def _summary_path(self) -> Path:
        return self.path / "summary.json"

    @property
    def _metrics_path(self) -> Path:
        return self.path / "metrics.csv"

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """Lock the directory for this process. The operating system releases the lock however the process ends."""
        try:
            lock = FileLock(create_writable_directory(self.path) / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another process is training in {self.path}. Wait, or use another --run_dir.") from None
        with lock:
            for partial_path in self.path.glob(".*.partial.*"):
                partial_path.unlink()
            yield

    def write_config(self, text: str) -> None:
        with write_file_atomically(self.config_path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Write summary.json, which marks the run as finished. Call it last."""
        write_json(self._summary_path, {"format": FORMAT_VERSION, **summary})

    def read_summary(self) -> dict[str, Any]:
        return json.loads(self._summary_path.read_bytes())

    def write_metrics(self, rows: Iterable[Mapping[str, float]]) -> None:
        rows = list(rows)
        header = list(dict.fromkeys(["step", *(name for row in rows for name in row)]))
        write_csv(self._metrics_path, header, ([row.get(name, "") for name in header] for row in rows))

    def read_metrics(self) -> list[dict[str, float]]:
        if not self._metrics_path.exists():
            return []
        try:
            with self._metrics_path.open(newline="", encoding="utf-8-sig") as file:
                rows = [{name: float(text) for name, text in row.items() if text} for row in csv.DictReader(file)]
            return [row | {"step": int(row["step"])} for row in rows]
        except (ValueError, KeyError, TypeError, OverflowError, csv.Error) as error:
            raise UserError(
                f"{self._metrics_path} was modified and cannot be parsed. Move it away to resume."
            ) from error


def find_checkpoint(path: Path) -> Path:
    """Return the checkpoint of the run directory `path`, or `path` itself if it is a file."""
    check_argument(path.exists(), f"There is no run directory or checkpoint at {path}. `erasing-app fit` creates one.")
    checkpoint = RunDirectory(path).checkpoint_path if path.is_dir() else path
    check_argument(checkpoint.is_file(), f"{path} holds no checkpoint. Pass a directory that `erasing-app fit` wrote.")
    return checkpoint
