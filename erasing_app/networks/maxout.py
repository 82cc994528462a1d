"""The maxout networks of Yamashita et al. 2015, Table 2: two convolutions and one hidden layer."""

import math

from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from erasing_app.errors import check_argument, create_unknown_name_error
from erasing_app.kernels import try_conv_pool_maxout

KERNEL_SIZE = 5
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "none": nn.Identity}


class MaxoutConv(nn.Conv2d):
    """An unpadded 5x5 convolution, 2x2 max pooling, and the maximum of filters i and i + `filter_count` / 2."""

    def __init__(self, in_channels: int, filter_count: int) -> None:
        check_argument(
            filter_count > 0 and filter_count % 2 == 0,
            f"kernels1 and kernels2 must be positive and even, since maxout pairs the filters, got {filter_count}.",
        )
        super().__init__(in_channels, filter_count, KERNEL_SIZE)

    def forward(self, images: Tensor) -> Tensor:
        output = try_conv_pool_maxout(images, self.weight, self.bias)
        if output is not None:
            return output
        return max_pool2d(super().forward(images), 2).unflatten(1, (2, -1)).max(1).values


def build_maxout(
    in_channels: int,
    image_size: tuple[int, int],
    output_count: int,
    *,
    kernels1: int = 40,
    kernels2: int = 400,
    hidden: int = 100,
    activation: str = "tanh",
    dropout: float = 0.5,
) -> nn.Sequential:
    """Build a classifier. The defaults are the paper's for MNIST; for hand postures it uses `kernels2=40`."""
    height, width = (((side - KERNEL_SIZE + 1) // 2 - KERNEL_SIZE + 1) // 2 for side in image_size)
    check_argument(
        min(height, width) > 0,
        f"A maxout network needs images of 16x16 or more, got {image_size[0]}x{image_size[1]}. Increase --data.size.",
    )
    check_argument(hidden > 0, f"hidden must be >= 1, got {hidden}.")
    check_argument(0 <= dropout < 1, f"dropout must be in [0, 1), got {dropout}.")
    if activation not in ACTIVATIONS:
        raise create_unknown_name_error("activation", activation, ACTIVATIONS)
    network = nn.Sequential(
        MaxoutConv(in_channels, kernels1),
        MaxoutConv(kernels1 // 2, kernels2),
        nn.Flatten(),
        nn.Linear(kernels2 // 2 * height * width, hidden),
        ACTIVATIONS[activation](),
        nn.Dropout(dropout),
        nn.Linear(hidden, output_count),
    )
    for layer in network:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            # The maximum of eight values has up to three times their mean square. Without this correction, the first
            # steps overshoot.
            variance_gain = 3 if isinstance(layer, MaxoutConv) else 1
            nn.init.normal_(layer.weight, std=1 / math.sqrt(variance_gain * layer.weight[0].numel()))
            nn.init.zeros_(layer.bias)
    return network


def build_maxout_segmentation(
    in_channels: int,
    image_size: tuple[int, int],
    output_count: int,
    *,
    kernels1: int = 40,
    kernels2: int = 40,
    hidden: int = 400,
    activation: str = "tanh",
    dropout: float = 0.5,
) -> nn.Sequential:
    """Build the layers of `build_maxout` with output units for each pixel: logits (N,output_count,H,W)."""
    unit_count = output_count * image_size[0] * image_size[1]
    network = build_maxout(
        in_channels,
        image_size,
        unit_count,
        kernels1=kernels1,
        kernels2=kernels2,
        hidden=hidden,
        activation=activation,
        dropout=dropout,
    )
    return network.append(nn.Unflatten(1, (output_count, *image_size)))
