"""ResNet (He et al. 2016) and ResNeXt (Xie et al. 2017) for small images, as in Table 1 of Random Erasing."""

from collections.abc import Callable

from torch import Tensor, nn

from erasing_app.networks.layers.batch_norm import FusedBatchNormAct2d
from erasing_app.networks.layers.convolution import FastConv2d
from erasing_app.networks.layers.heads import AveragePoolClassifier

MIN_BOTTLENECK_DEPTH = 44


class ResidualBlock(nn.Module):
    """Compute `relu(batch_norm(body(x)) + x)`, with a projection of `x` if the shapes differ."""

    def __init__(self, body: list[nn.Module], in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        self.norm = FusedBatchNormAct2d(out_channels)
        self.shortcut = nn.Sequential()
        if (in_channels, stride) != (out_channels, 1):
            self.shortcut.extend(
                [FastConv2d(in_channels, out_channels, 1, stride), FusedBatchNormAct2d(out_channels, relu=False)]
            )

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.body(x), self.shortcut(x))


def create_basic_block(in_channels: int, out_channels: int, stride: int) -> ResidualBlock:
    return ResidualBlock(
        [
            FastConv2d(in_channels, out_channels, 3, stride),
            FusedBatchNormAct2d(out_channels),
            FastConv2d(out_channels, out_channels),
        ],
        in_channels,
        out_channels,
        stride,
    )


def create_bottleneck_block(
    in_channels: int, out_channels: int, stride: int, inner_channels: int | None = None, groups: int = 1
) -> ResidualBlock:
    inner_channels = inner_channels or out_channels // 4
    body = [
        FastConv2d(in_channels, inner_channels, 1),
        FusedBatchNormAct2d(inner_channels),
        FastConv2d(inner_channels, inner_channels, 3, stride, groups),
        FusedBatchNormAct2d(inner_channels),
    ]
    return ResidualBlock([*body, FastConv2d(inner_channels, out_channels, 1)], in_channels, out_channels, stride)


def build_stages(
    create_block: Callable[[int, int, int], nn.Module], in_channels: int, widths: list[int], blocks_per_stage: int
) -> list[nn.Module]:
    """Build `blocks_per_stage` blocks for each of `widths`. Every stage but the first starts with stride 2."""
    layers = []
    for stage, width in enumerate(widths):
        for index in range(blocks_per_stage):
            layers.append(create_block(in_channels, width, 2 if stage > 0 and index == 0 else 1))
            in_channels = width
    return layers


def build_resnet(depth: int, in_channels: int, image_size: tuple[int, int], output_count: int) -> nn.Module:
    create_block, width = (create_bottleneck_block, 64) if depth >= MIN_BOTTLENECK_DEPTH else (create_basic_block, 16)
    body = build_stages(create_block, 16, [width, 2 * width, 4 * width], (depth - 2) // 6)
    return nn.Sequential(
        FastConv2d(in_channels, 16), FusedBatchNormAct2d(16), *body, AveragePoolClassifier(4 * width, output_count)
    )


def build_resnext(
    depth: int, groups: int, width: int, in_channels: int, image_size: tuple[int, int], output_count: int
) -> nn.Module:
    def create_block(in_channels: int, out_channels: int, stride: int) -> ResidualBlock:
        return create_bottleneck_block(in_channels, out_channels, stride, groups * width * out_channels // 256, groups)

    body = build_stages(create_block, 64, [256, 512, 1024], (depth - 2) // 9)
    return nn.Sequential(
        FastConv2d(in_channels, 64), FusedBatchNormAct2d(64), *body, AveragePoolClassifier(1024, output_count)
    )
