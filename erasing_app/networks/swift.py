"""A small network, designed for the lowest error within a given training time."""

import torch
from torch import Tensor, nn

from erasing_app.errors import check_argument
from erasing_app.networks.layers.batch_norm import FusedBatchNormAct2d
from erasing_app.networks.layers.convolution import FastConv2d
from erasing_app.networks.layers.heads import AveragePoolClassifier, FlipAveragedSequential


class ResidualConv(nn.Module):
    """A residual block with one shape-preserving convolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = FastConv2d(width, width)
        self.norm = FusedBatchNormAct2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x), x)


class BorderCrop(nn.Module):
    """Remove `border_width` pixels from each side of the images."""

    def __init__(self, border_width: int) -> None:
        super().__init__()
        self.crop_slice = slice(border_width, -border_width)

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.crop_slice, self.crop_slice].contiguous(memory_format=torch.channels_last)


def build_swift(
    in_channels: int,
    image_size: tuple[int, int],
    output_count: int,
    *,
    width: int = 32,
    depth: int = 1,
    stages: int = 2,
    fine: bool = False,
    flat: bool = False,
    trim: int = 0,
    mirror: bool = False,
) -> nn.Module:
    """Build a stem and `stages` stages, each of which halves the resolution.

    Args:
        width: The stem's channel count; the stages have 2, 3, ... times as many. Multiples of 16 are fastest.
        depth: The number of residual convolutions after the stem and in each stage.
        stages: The number of stages; 3 suits images of 64 pixels or more.
        fine: Use stride 1 and max pooling in the stem instead of stride 2. This resolves texture better but is slower.
        flat: Flatten the last feature map instead of averaging it. This suits centered objects.
        trim: The number of pixels to crop from each side, which saves time if the border is empty.
        mirror: In evaluation, average with the flipped image. This doubles the time and needs training with flips.
    """
    check_argument(
        width >= 1 and min(depth, stages, trim) >= 0,
        f"swift needs width >= 1 and depth, stages and trim >= 0, got {width=}, {depth=}, {stages=} and {trim=}.",
    )
    total_stride = 2 ** (stages + 1)
    min_side = total_stride + 2 * trim
    check_argument(
        min(image_size) >= min_side,
        f"swift with {stages} stages needs images of {min_side}x{min_side} or more, got {image_size}. "
        "Increase --data.size.",
    )
    stem = FastConv2d(in_channels, width) if fine else FastConv2d(in_channels, width, 4, 2)
    layers: list[nn.Module] = [
        stem,
        FusedBatchNormAct2d(width, pool=fine),
        *(ResidualConv(width) for _ in range(depth)),
    ]
    for stage in range(1, stages + 1):
        stage_width = (stage + 1) * width
        layers += [
            FastConv2d(stage * width, stage_width),
            FusedBatchNormAct2d(stage_width, pool=True),
            *(ResidualConv(stage_width) for _ in range(depth)),
        ]
    final_width = (stages + 1) * width
    if flat:
        row_count, column_count = ((side - 2 * trim) // total_stride for side in image_size)
        layers += [nn.Flatten(), nn.Linear(final_width * row_count * column_count, output_count)]
    else:
        layers.append(AveragePoolClassifier(final_width, output_count))
    if trim:
        layers.insert(0, BorderCrop(trim))
    return (FlipAveragedSequential if mirror else nn.Sequential)(*layers)
