"""Training and evaluation with Lightning: from a command line to a trainer, and from a checkpoint to a model."""

from erasing_app.engine.lightning_cli import ErasingAppCLI
from erasing_app.engine.trained_run import Trained

__all__ = ["ErasingAppCLI", "Trained"]
