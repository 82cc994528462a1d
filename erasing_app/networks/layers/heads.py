"""Modules that compute a classifier's logits."""

from torch import Tensor, nn


class AveragePoolClassifier(nn.Linear):
    """Global average pooling and a linear layer."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mean((2, 3)))


class FlipAveragedSequential(nn.Sequential):
    """A sequence of layers that, in evaluation mode, averages the logits of an image and of its horizontal flip."""

    def forward(self, x: Tensor) -> Tensor:
        logits = super().forward(x)
        return logits if self.training else (logits + super().forward(x.flip(3))) / 2
