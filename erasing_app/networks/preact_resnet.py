"""Pre-activation ResNet (He et al. 2016) and Wide ResNet (Zagoruyko and Komodakis 2016)."""

from torch import Tensor, nn

from erasing_app.networks.layers.batch_norm import FusedBatchNormAct2d
from erasing_app.networks.layers.convolution import FastConv2d
from erasing_app.networks.layers.heads import AveragePoolClassifier
from erasing_app.networks.resnet import build_stages


class PreActBlock(nn.Module):
    """A residual block of two convolutions, each preceded by batch norm and ReLU."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.norm = FusedBatchNormAct2d(in_channels)
        self.body = nn.Sequential(
            FastConv2d(in_channels, out_channels, 3, stride),
            FusedBatchNormAct2d(out_channels),
            FastConv2d(out_channels, out_channels),
        )
        self.projection = (
            None if (in_channels, stride) == (out_channels, 1) else FastConv2d(in_channels, out_channels, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        activated = self.norm(x)
        return self.body(activated) + (x if self.projection is None else self.projection(activated))


def build_preact_resnet(
    in_channels: int, stem_width: int, widths: list[int], blocks_per_stage: int, output_count: int
) -> nn.Module:
    body = build_stages(PreActBlock, stem_width, widths, blocks_per_stage)
    return nn.Sequential(
        FastConv2d(in_channels, stem_width),
        *body,
        FusedBatchNormAct2d(widths[-1]),
        AveragePoolClassifier(widths[-1], output_count),
    )


def build_preact_resnet_18(in_channels: int, image_size: tuple[int, int], output_count: int) -> nn.Module:
    return build_preact_resnet(in_channels, 64, [64, 128, 256, 512], 2, output_count)


def build_wide_resnet(
    depth: int, width_factor: int, in_channels: int, image_size: tuple[int, int], output_count: int
) -> nn.Module:
    return build_preact_resnet(
        in_channels, 16, [width * width_factor for width in (16, 32, 64)], (depth - 4) // 6, output_count
    )
