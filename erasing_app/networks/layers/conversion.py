"""Convert the layers of third-party networks so that they can use the custom kernels."""

from functools import partial

import torch
from torch import Tensor, nn

from erasing_app.kernels import VECTOR_WIDTH
from erasing_app.networks.layers.batch_norm import FusedBatchNormAct2d
from erasing_app.networks.layers.convolution import FastConv2d


class _BatchNormWithActivation(FusedBatchNormAct2d):
    """timm's `BatchNormAct2d` with a dropout or an activation that the fused kernel does not implement."""

    act: nn.Module
    drop: nn.Module

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        return self.act(self.drop(super().forward(x, shortcut)))


def convert_to_fused_layers[Network: nn.Module](network: Network) -> Network:
    """Convert the 3x3 and grouped convolutions and the batch norms of `network` in place, and return it.

    Parameters and state dict keys are unchanged, and so are the outputs, up to rounding.
    """
    from timm.layers import BatchNormAct2d  # the import is slow, and the built-in networks do not need it

    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            _replace_stride_with_subsampling(layer)
        if type(layer) is nn.BatchNorm2d:
            layer.__class__ = FusedBatchNormAct2d
            vars(layer).update(relu=False, pool=False)
        elif type(layer) is BatchNormAct2d:
            activation = type(layer.act) if type(layer.drop) is nn.Identity else None
            fused_type: type = (
                FusedBatchNormAct2d if activation in (nn.Identity, nn.ReLU, nn.Hardswish) else _BatchNormWithActivation
            )
            layer.__class__ = fused_type
            vars(layer).update(relu=activation is nn.ReLU, hardswish=activation is nn.Hardswish, pool=False)
        elif type(layer) is nn.Conv2d:
            kernel_size = layer.kernel_size[0] if layer.groups > 1 else 3
            geometry = layer.kernel_size, layer.padding, layer.dilation, layer.padding_mode
            is_supported = geometry == (
                (kernel_size, kernel_size),
                (kernel_size // 2, kernel_size // 2),
                (1, 1),
                "zeros",
            )
            if is_supported and kernel_size % 2 and layer.stride[0] == layer.stride[1]:
                layer.__class__ = FastConv2d
    return network


def _replace_stride_with_subsampling(layer: nn.Conv2d) -> None:
    """Make a strided 1x1 convolution with few input channels subsample its input instead. The result is the same.

    With channels-last input of fewer channels than a vector register holds, oneDNN's weight gradient of such a
    convolution writes out of bounds: it crashes the process or returns wrong values.
    """
    is_pointwise = layer.kernel_size == (1, 1) and layer.padding in ((0, 0), "valid")
    if is_pointwise and layer.stride != (1, 1) and layer.in_channels // layer.groups < VECTOR_WIDTH:
        layer.register_forward_pre_hook(partial(_subsample_input, layer.stride))
        layer.stride = (1, 1)


def _subsample_input(stride: tuple[int, ...], layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]].contiguous(memory_format=torch.channels_last)
