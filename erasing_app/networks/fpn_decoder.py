"""A lightweight feature pyramid decoder for segmentation with any encoder (after Lin et al. 2017)."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import interpolate

from erasing_app.networks.layers.batch_norm import FusedBatchNormAct2d
from erasing_app.networks.layers.convolution import FastConv2d


class FPNSegmentationModel(nn.Module):
    """Add each feature map, down to stride 4, to the upsampled coarser ones, and output logits at the input size."""

    def __init__(
        self, encoder: nn.Module, feature_channels: Sequence[int], strides: Sequence[int], width: int, output_count: int
    ) -> None:
        super().__init__()
        self.encoder = encoder
        used_channels = [
            channel_count for channel_count, stride in zip(feature_channels, strides, strict=True) if stride >= 4
        ]
        self.sides = nn.ModuleList(
            _create_conv_block(channel_count, width, 1) for channel_count in reversed(used_channels)
        )
        self.blends = nn.ModuleList(_create_conv_block(width, width, 3) for _ in used_channels[1:])
        self.head = nn.Conv2d(width, output_count, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_logits(self.extract_features(images), images.shape[2:])

    def extract_features(self, images: Tensor) -> Tensor:
        features, *finer_features = (
            lateral_layer(feature_map)
            for lateral_layer, feature_map in zip(self.sides, self.encoder(images)[::-1], strict=False)
        )
        for smoothing_layer, lateral_features in zip(self.blends, finer_features, strict=True):
            features = smoothing_layer(
                lateral_features + interpolate(features, lateral_features.shape[2:], mode="bilinear")
            )
        return features

    def compute_logits(self, features: Tensor, size: Sequence[int]) -> Tensor:
        """Return logits of the input's `size`. Samples are independent here, so a batch may be split."""
        return interpolate(self.head(features).float(), size, mode="bilinear")


def _create_conv_block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
    return nn.Sequential(FastConv2d(in_channels, out_channels, kernel_size), FusedBatchNormAct2d(out_channels))
