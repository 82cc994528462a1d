"""Batch norm fused with the operators before and after it."""

import torch.nn.functional as F
from torch import Tensor, nn

from erasing_app.kernels import apply_max_pool, try_batch_norm


class FusedBatchNormAct2d(nn.BatchNorm2d):
    """2x2 max pooling if `pool`, batch norm, addition of `shortcut` if given, and ReLU if `relu`.

    A fused kernel computes channels-last CPU batches whose channel count is a multiple of 16, and training steps in a
    CUDA graph. All other calls use PyTorch's operators.
    """

    hardswish = False
    """Whether hardswish replaces ReLU. Only converted layers set it, and they have no shortcut."""

    def __init__(self, channel_count: int, relu: bool = True, pool: bool = False) -> None:
        super().__init__(channel_count)
        self.relu = relu
        self.pool = pool

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if self.pool:
            x = apply_max_pool(x)
        y = try_batch_norm(x, shortcut, self, self.relu, self.hardswish)
        if y is not None:
            return y
        x = super().forward(x)
        if shortcut is not None:
            x = x + shortcut
        if self.hardswish:
            return F.hardswish(x)
        return F.relu(x, inplace=True) if self.relu else x

    def extra_repr(self) -> str:
        return f"{self.num_features}, relu={self.relu}, pool={self.pool}"
