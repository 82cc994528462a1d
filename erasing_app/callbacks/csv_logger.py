"""The logger that writes `metrics.csv`."""

import time
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from erasing_app.runs.directory import RunDirectory

WRITE_INTERVAL_SECONDS = 10


class ResumableCSVLogger(Logger):
    """Write one row for each step with logged values. A resumed run keeps the rows up to its checkpoint."""

    def __init__(self, run: RunDirectory) -> None:
        super().__init__()
        self.run = run
        self.rows: dict[int, dict[str, float]] = {}
        self._last_write_time = time.monotonic()

    def restore_metric_rows(self, step: int) -> None:
        """Load the stored rows up to and including `step`."""
        self.rows = {int(row["step"]): row for row in self.run.read_metrics() if row["step"] <= step}

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = self.rows.setdefault(step or 0, {"step": step or 0})
        row.update({name: float(f"{value:.7g}") for name, value in metrics.items()})
        if time.monotonic() - self._last_write_time > WRITE_INTERVAL_SECONDS:
            self.write_metrics_csv()

    @rank_zero_only
    def write_metrics_csv(self) -> None:
        """Replace `metrics.csv` with the current rows."""
        self.run.write_metrics(self.rows[step] for step in sorted(self.rows))
        self._last_write_time = time.monotonic()

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing: `config.yaml` stores the hyperparameters."""

    @property
    def name(self) -> str:
        return "curves"

    @property
    def version(self) -> str:
        return ""
