"""A small classifier for shapes under poor lighting, with a fixed local contrast normalization as its first layer."""

import torch
from torch import Tensor, nn

from erasing_app.errors import check_argument
from erasing_app.networks.layers.batch_norm import FusedBatchNormAct2d
from erasing_app.networks.layers.convolution import FastConv2d
from erasing_app.networks.layers.heads import AveragePoolClassifier
from erasing_app.networks.swift import ResidualConv

RELATIVE_SIGMA = 1 / 16
"""The standard deviation of the Gaussian neighborhood, as a fraction of the image side."""
CONTRAST_EPSILON = 0.1
"""Added to the local contrast, so that noise in flat regions is not amplified further."""


class LocalContrastNormalization(nn.Module):
    """Subtract the local mean from each pixel, and divide by the local mean absolute deviation."""

    rows: Tensor
    columns: Tensor

    def __init__(self, image_size: tuple[int, int]) -> None:
        super().__init__()
        self.register_buffer("rows", _create_blur_matrix(image_size[0]), persistent=False)
        self.register_buffer("columns", _create_blur_matrix(image_size[1]), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous()  # contiguous planes vectorize, but three interleaved channels do not
        detail = x - self._blur_planes(x)
        contrast = self._blur_planes(detail.abs().mean(1, keepdim=True))
        return (detail / (contrast + CONTRAST_EPSILON)).contiguous(memory_format=torch.channels_last)

    def _blur_planes(self, planes: Tensor) -> Tensor:
        return self.rows.T @ (planes @ self.columns)


def build_glance(in_channels: int, image_size: tuple[int, int], output_count: int, *, width: int = 16) -> nn.Module:
    """Build local contrast normalization, a stride-2 stem of `width` channels, and three stride-2 stages."""
    check_argument(width >= 1, f"glance needs width >= 1, got {width}.")
    check_argument(
        min(image_size) >= 16, f"glance needs images of 16x16 or more, got {image_size}. Increase --data.size."
    )
    layers: list[nn.Module] = [
        LocalContrastNormalization(image_size),
        FastConv2d(in_channels, width, 4, 2),
        FusedBatchNormAct2d(width),
    ]
    layers += [FastConv2d(width, 2 * width, stride=2), FusedBatchNormAct2d(2 * width), ResidualConv(2 * width)]
    for stage in (2, 3):
        stage_width = (stage + 1) * width
        layers += [
            FastConv2d(stage * width, stage_width),
            FusedBatchNormAct2d(stage_width, pool=True),
            ResidualConv(stage_width),
        ]
    return nn.Sequential(*layers, AveragePoolClassifier(4 * width, output_count))


def _create_blur_matrix(length: int) -> Tensor:
    """Return the matrix that applies a Gaussian blur to a row of `length` pixels, multiplied from the right."""
    positions = torch.arange(length)
    return (-0.5 * ((positions[:, None] - positions) / (RELATIVE_SIGMA * length)).square()).softmax(0)
