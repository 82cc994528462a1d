"""A small U-Net (Ronneberger et al. 2015), with padding and batch norm."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from erasing_app.errors import check_argument
from erasing_app.networks.layers.batch_norm import FusedBatchNormAct2d
from erasing_app.networks.layers.convolution import FastConv2d


class UNet(nn.Module):
    """Output logits (N,output_count,H,W) for any image size. Each level after the first halves the resolution."""

    def __init__(self, in_channels: int, output_count: int, widths: list[int]) -> None:
        super().__init__()
        width_pairs = list(pairwise(widths))
        self.top = _create_conv_block(in_channels, widths[0])
        self.down = nn.ModuleList(
            nn.Sequential(nn.MaxPool2d(2), _create_conv_block(upper_width, lower_width))
            for upper_width, lower_width in width_pairs
        )
        self.up = nn.ModuleList(
            _create_conv_block(upper_width + lower_width, upper_width)
            for upper_width, lower_width in reversed(width_pairs)
        )
        self.head = nn.Conv2d(widths[0], output_count, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_logits(self.extract_features(x), x.shape[2:])

    def extract_features(self, x: Tensor) -> Tensor:
        x = self.top(x)
        skips = []
        for down_block in self.down:
            skips.append(x)
            x = down_block(x)
        for up_block in self.up:
            skip = skips.pop()
            x = up_block(torch.cat([skip, interpolate(x, skip.shape[-2:])], 1))
        return x

    def compute_logits(self, features: Tensor, size: Sequence[int]) -> Tensor:
        """Return logits of the input's `size`, which `features` already have. A batch may be split here."""
        return self.head(features)


def build_unet(
    in_channels: int, image_size: tuple[int, int], output_count: int, *, width: int = 16, levels: int = 3
) -> nn.Module:
    """Build a U-Net with `levels` levels. The first has `width` channels, and each further one twice as many."""
    check_argument(width >= 1 and levels >= 1, f"unet needs width >= 1 and levels >= 1, got {width=} and {levels=}.")
    min_side = 2**levels
    check_argument(
        min(image_size) >= min_side,
        f"unet with {levels} levels needs images of {min_side}x{min_side} or more, got {image_size}. "
        "Increase --data.size.",
    )
    return UNet(in_channels, output_count, [width * 2**level for level in range(levels)])


def _create_conv_block(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        FastConv2d(in_channels, out_channels),
        FusedBatchNormAct2d(out_channels),
        FastConv2d(out_channels, out_channels),
        FusedBatchNormAct2d(out_channels),
    )
