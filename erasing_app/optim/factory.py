"""The configuration of the optimizer and its learning rate schedule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, optim

from erasing_app.errors import check_argument
from erasing_app.optim.muon import Muon

OptimizerName = Literal["sgd", "adam", "adamw", "muon"]
ScheduleName = Literal["steps", "linear", "cosine", "exponential", "inverse", "constant"]


@dataclass(frozen=True)
class OptimizerConfig:
    """The settings that `Task` documents. Times are fractions of the run, so a schedule scales with its length."""

    optimizer: OptimizerName
    lr: float
    aux_lr: float
    momentum: float
    nesterov: bool
    weight_decay: float
    schedule: ScheduleName
    milestones: Sequence[float]
    warmup: float
    hold: float

    def __post_init__(self) -> None:
        for name in ("lr", "aux_lr", "weight_decay"):
            value = getattr(self, name)
            check_argument(0 <= value < math.inf, f"--model.{name} must be a finite number >= 0, got {value}.")
        for name in ("momentum", "warmup", "hold"):
            value = getattr(self, name)
            check_argument(0 <= value < 1, f"--model.{name} must be in [0, 1), got {value}.")
        check_argument(
            all(0 < milestone < 1 for milestone in self.milestones),
            f"--model.milestones must be fractions in (0, 1), such as [0.5, 0.75], got {list(self.milestones)}.",
        )
        check_argument(self.momentum or not self.nesterov, "--model.nesterov needs --model.momentum > 0, got 0.")
        check_argument(
            self.hold or self.schedule != "inverse", "--model.schedule inverse needs --model.hold > 0, got 0."
        )

    def build_optimizer(
        self, parameters: list[Tensor], has_whitening: bool = False, clips_gradients: bool = False
    ) -> optim.Optimizer:
        """Return the optimizer for `parameters`. `has_whitening` states whether the network whitens its input."""
        # A fused optimizer unscales gradients inside its step, so Lightning cannot clip them in mixed precision.
        fused = None if clips_gradients else True
        if self.optimizer == "muon":
            return Muon(parameters, self.lr, self.aux_lr, self.momentum, self.weight_decay, has_whitening)
        if self.optimizer in ("adam", "adamw"):
            optimizer_class = optim.Adam if self.optimizer == "adam" else optim.AdamW
            return optimizer_class(parameters, self.lr, weight_decay=self.weight_decay, fused=fused)
        return optim.SGD(
            parameters, self.lr, self.momentum, weight_decay=self.weight_decay, nesterov=self.nesterov, fused=fused
        )

    def compute_lr_factor(self, step: int, step_count: int) -> float:
        """Return the learning rate multiplier for the zero-based `step` of `step_count` steps."""
        progress = step / step_count
        warmup_factor = min(1.0, (step + 1) / (self.warmup * step_count)) if self.warmup else 1.0
        decay_start = max(self.warmup, self.hold)
        decay_progress = max(0.0, progress - decay_start) / (1 - decay_start)
        match self.schedule:
            case "steps":
                return warmup_factor * 0.1 ** sum(progress >= milestone for milestone in self.milestones)
            case "linear":
                return warmup_factor * (1 - decay_progress)
            case "cosine":
                return warmup_factor * (1 + math.cos(math.pi * decay_progress)) / 2
            case "exponential":
                return warmup_factor * 0.001**decay_progress
            case "inverse":
                return warmup_factor * self.hold / max(progress, self.hold)
        return warmup_factor
