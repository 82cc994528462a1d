"""The convolution that precedes a batch norm."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from erasing_app.kernels import try_convolution


class FastConv2d(nn.Conv2d):
    """A convolution without bias, padded to preserve the size at stride 1, and initialized as in He et al. (2015).

    On a CPU, layers with few weights use custom kernels if the channel counts are multiples of 16.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, groups: int = 1
    ) -> None:
        padding = (kernel_size - 1) // 2
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False)

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight, mode="fan_out")

    def forward(self, x: Tensor) -> Tensor:
        y = try_convolution(x, self.weight, self.stride[0], self.groups)
        if y is not None:
            # A converted layer, or one with a batch norm folded into it, may have a bias.
            return y if self.bias is None else y.add_(self.bias[:, None, None])
        if x.is_cpu and torch.is_autocast_enabled("cpu") and x.shape[-1] == 1:
            # At width 1, a horizontal stride does not affect the output, but makes oneDNN's bfloat16 gradient wrong.
            return F.conv2d(x, self.weight, self.bias, (self.stride[0], 1), self.padding, groups=self.groups)
        return super().forward(x)
