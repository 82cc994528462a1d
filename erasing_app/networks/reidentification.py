"""Re-identification networks, which map images of the same identity to nearby embeddings."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from erasing_app.errors import check_argument
from erasing_app.networks.timm_models import TimmModel

ReIDMethod = Literal["ide", "trinet", "svdnet", "bnneck"]


class ReIDOutput(NamedTuple):
    """The `embedding` that ranks a gallery, and the inputs of the softmax and triplet losses, where used."""

    embedding: Tensor
    logits: Tensor | None = None
    triplet: Tensor | None = None


class IDE(nn.Module):
    """An identity classifier whose embedding is the pooled features (Zheng et al. 2016)."""

    def __init__(self, feature_count: int, identity_count: int, width: int = 128, bias: bool = True) -> None:
        super().__init__()
        self.layer = nn.Linear(feature_count, width, bias)
        self.classifier = nn.Sequential(
            nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.5), _create_classifier(width, identity_count)
        )

    def forward(self, pooled: Tensor) -> ReIDOutput:
        return ReIDOutput(pooled, self.classifier(self.layer(pooled)))


class SVDNet(IDE):
    """IDE with a periodically orthogonalized `layer`, whose output is the embedding (Sun et al. 2017)."""

    def __init__(self, feature_count: int, identity_count: int) -> None:
        # The number of orthogonal vectors cannot exceed feature_count.
        super().__init__(feature_count, identity_count, min(feature_count, 1024), bias=False)

    def forward(self, pooled: Tensor) -> ReIDOutput:
        embedding = self.layer(pooled)
        return ReIDOutput(embedding, self.classifier(embedding))


class TriNet(nn.Sequential):
    """Two linear layers that output a 128-dimensional embedding for a triplet loss (Hermans et al. 2017)."""

    def __init__(self, feature_count: int, identity_count: int) -> None:
        super().__init__(nn.Linear(feature_count, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Linear(1024, 128))

    def forward(self, pooled: Tensor) -> ReIDOutput:
        embedding = super().forward(pooled)
        return ReIDOutput(embedding, triplet=embedding)


class BNNeck(nn.Module):
    """A triplet loss before a batch norm and a softmax after it (Luo et al. 2019). Embeddings have unit norm."""

    def __init__(self, feature_count: int, identity_count: int) -> None:
        super().__init__()
        self.neck = nn.BatchNorm1d(feature_count)
        self.classifier = _create_classifier(feature_count, identity_count, bias=False)
        self.neck.bias.requires_grad_(False)

    def forward(self, pooled: Tensor) -> ReIDOutput:
        centered = self.neck(pooled)
        return ReIDOutput(normalize(centered), self.classifier(centered), pooled)


HEADS = {"ide": IDE, "trinet": TriNet, "svdnet": SVDNet, "bnneck": BNNeck}


class ReIDModel(nn.Module):
    """The timm backbone `name` with the head of `method`."""

    def __init__(
        self, name: str, image_size: tuple[int, int], identity_count: int, method: ReIDMethod, last_stride: int
    ) -> None:
        super().__init__()
        self.backbone = TimmModel(name, 3, image_size, num_classes=0)
        if last_stride == 1:
            _set_last_stage_stride_to_one(self.backbone)
        self.head = HEADS[method](self.backbone.model.head_hidden_size, identity_count)

    def forward(self, images: Tensor, average_with_flip: bool = False) -> ReIDOutput:
        pooled = self.backbone(torch.cat([images, images.flip(3)]) if average_with_flip else images)
        if average_with_flip:
            pooled = pooled.unflatten(0, (2, -1)).mean(0)
        with torch.autocast(images.device.type, enabled=False):  # distances need float32 precision
            return self.head(pooled.float())


def _create_classifier(feature_count: int, identity_count: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(feature_count, identity_count, bias)
    nn.init.normal_(layer.weight, std=0.001)
    return layer


def _set_last_stage_stride_to_one(backbone: TimmModel) -> None:
    layers = list(getattr(backbone.model, "layer4", nn.Identity()).modules())
    strided_layers = [layer for layer in layers if getattr(layer, "stride", 1) == (2, 2)]
    is_plain_resnet = strided_layers and not any(isinstance(layer, nn.AvgPool2d) for layer in layers)
    check_argument(is_plain_resnet, f"--model.last_stride 1 needs a plain ResNet, got {backbone.name}. Set it to 2.")
    for layer in strided_layers:
        layer.stride = (1, 1)
