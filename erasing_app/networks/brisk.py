"""A network for small color images that converges in few epochs, based on ideas of Jordan's airbench (2024)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, normalize

from erasing_app.errors import check_argument
from erasing_app.networks.layers.batch_norm import FusedBatchNormAct2d
from erasing_app.networks.layers.convolution import FastConv2d
from erasing_app.networks.layers.heads import FlipAveragedSequential

# The correlation, in natural images, of two adjacent pixels and of two channels of one pixel.
PIXEL_CORRELATION = 0.91
CHANNEL_CORRELATION = 0.95
# Added to each variance, so that components at the noise level are not amplified further.
NOISE_VARIANCE = 5e-4
# The unnormalized basis of the discrete cosine transform (DCT) of length 3.
DCT_BASIS = [[1, 1, 1], [1, 0, -1], [1, -2, 1]]
FILTER_COUNT = 16


class Whitening(nn.Module):
    """A fixed first layer that whitens 3x3 patches, so that high frequencies are learned as fast as low ones.

    It projects each patch on the DCT components with the highest variance, scaled to equal variance in natural images,
    and outputs the positive and the negative part of each.
    """

    filters: Tensor

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        spatial_basis = normalize(torch.tensor(DCT_BASIS, dtype=torch.float64))
        channel_basis = spatial_basis if in_channels == 3 else torch.eye(in_channels, dtype=torch.float64)
        patch_basis = torch.kron(channel_basis, torch.kron(spatial_basis, spatial_basis))
        positions = torch.cartesian_prod(*[torch.arange(3, dtype=torch.float64)] * 2)
        channel_covariance = torch.full_like(channel_basis, CHANNEL_CORRELATION).fill_diagonal_(1)
        covariance = torch.kron(channel_covariance, PIXEL_CORRELATION ** torch.cdist(positions, positions) ** 1.3)
        variances = (patch_basis @ covariance @ patch_basis.T).diagonal().float()
        top_indices = variances.argsort(descending=True, stable=True)[:FILTER_COUNT]
        filters = (patch_basis.float() * (variances[:, None] + NOISE_VARIANCE).rsqrt())[top_indices].view(
            -1, in_channels, 3, 3
        )
        self.register_buffer("filters", torch.cat([filters, -filters]))

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.filters, padding=1).relu_()


class MaxPoolClassifier(nn.Linear):
    """Global max pooling and a linear layer. The logits are scaled down to stabilize the first steps."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.amax((2, 3))) * 0.3


def _create_identity_conv(in_channels: int, out_channels: int) -> FastConv2d:
    """Return a convolution whose first `in_channels` filters start as the identity, which replaces a shortcut."""
    conv = FastConv2d(in_channels, out_channels)
    with torch.no_grad():
        nn.init.dirac_(conv.weight.mul_(0.4)[:in_channels])
    return conv


def _create_batch_norm(channel_count: int, pool: bool) -> FusedBatchNormAct2d:
    """Return a batch norm with a frozen scale, and a high momentum to track quickly changing weights."""
    norm = FusedBatchNormAct2d(channel_count, pool=pool)
    norm.momentum = 0.3
    norm.weight.requires_grad_(False)
    return norm


def build_brisk(
    in_channels: int,
    image_size: tuple[int, int],
    output_count: int,
    *,
    width: int = 64,
    depth: int = 1,
    mirror: bool = False,
) -> nn.Module:
    """Build a whitening layer and three stages, each of a convolution, 2x2 max pooling and `depth` convolutions.

    Args:
        width: The first stage's channel count; the others have 3 and 4 times as many. Multiples of 16 are fastest.
        depth: The number of convolutions after the pooling in each stage.
        mirror: In evaluation, average with the flipped image. This doubles the time and needs training with flips.
    """
    check_argument(width >= 1 and depth >= 0, f"brisk needs width >= 1 and depth >= 0, got {width=} and {depth=}.")
    check_argument(min(image_size) >= 8, f"brisk needs images of 8x8 or more, got {image_size}. Increase --data.size.")
    stem = Whitening(in_channels)
    layers: list[nn.Module] = [stem]
    for input_width, stage_width in pairwise((len(stem.filters), width, 3 * width, 4 * width)):
        layers += [_create_identity_conv(input_width, stage_width), _create_batch_norm(stage_width, pool=True)]
        for _ in range(depth):
            layers += [_create_identity_conv(stage_width, stage_width), _create_batch_norm(stage_width, pool=False)]
    return (FlipAveragedSequential if mirror else nn.Sequential)(*layers, MaxPoolClassifier(4 * width, output_count))
