"""Fast R-CNN and Faster R-CNN, built from torchvision's components on timm's backbones."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear, pad
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign, roi_pool
from torchvision.ops.poolers import LevelMapper

from erasing_app.errors import check_argument
from erasing_app.networks.detection.roi_heads import BoxRoIHeads, ImageSizes
from erasing_app.networks.layers.conversion import convert_to_fused_layers
from erasing_app.networks.timm_models import TimmModel
from erasing_app.structures.boxes import LABEL_COLUMN, PROPOSAL_LABEL, select_non_difficult_boxes

FeatureMaps = dict[str, Tensor]
Targets = list[dict[str, Tensor]]
ROI_SIZE = 7
MAX_STRIDE = 32
PROPOSALS_PER_OBJECT = 3


class Detector(nn.Module, ABC):
    """A two-stage detector for normalized images (3,H,W) of any sizes, with box tensors in each image's pixels.

    Only the backbone runs in reduced precision: bfloat16 cannot represent every pixel coordinate of a large image.
    `object_count`, the maximum number of objects in an image, raises the limits on proposals and detections.
    """

    backbone: TimmModel
    regions: BoxRoIHeads
    base_proposal_count: int

    @abstractmethod
    def extract_features(self, images: Tensor) -> FeatureMaps:
        """Return the feature maps of the batch `images`."""

    @abstractmethod
    def generate_proposals(
        self,
        images: ImageList,
        feature_maps: FeatureMaps,
        box_tensors: Sequence[Tensor],
        targets: Targets | None,
        proposal_count: int,
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Return each image's region proposals and, if `targets` are given, the losses of the proposal stage."""

    @abstractmethod
    def extract_roi_features(self, feature_maps: FeatureMaps, image_sizes: ImageSizes, regions: list[Tensor]) -> Tensor:
        """Return the features (R,F) of all images' `regions`."""

    def compute_losses(
        self, images: Sequence[Tensor], box_tensors: Sequence[Tensor], object_count: int = 0
    ) -> dict[str, Tensor]:
        """Return the losses of both stages. `box_tensors` holds each image's objects and precomputed proposals."""
        targets = [
            {"boxes": objects[:, :4], "labels": objects[:, LABEL_COLUMN].long() + 1}
            for objects in map(select_non_difficult_boxes, box_tensors)
        ]
        image_list, feature_maps = self._run_backbone(images)
        with torch.autocast(image_list.tensors.device.type, enabled=False):
            proposals, losses = self.generate_proposals(
                image_list, feature_maps, box_tensors, targets, self._get_proposal_count(object_count)
            )
            extract_features = partial(self.extract_roi_features, feature_maps, image_list.image_sizes)
            return losses | self.regions.compute_losses(extract_features, proposals, targets)

    def forward(self, image: Tensor, boxes: Tensor, object_count: int = 0) -> Tensor:
        """Return the detections (D,6) of one `image`. Only the proposal rows of `boxes` are read."""
        image_list, feature_maps = self._run_backbone([image])
        proposal_count = self._get_proposal_count(object_count)
        proposals, _ = self.generate_proposals(image_list, feature_maps, [boxes], None, proposal_count)
        extract_features = partial(self.extract_roi_features, feature_maps, image_list.image_sizes)
        return self.regions.detect_objects(extract_features, proposals, image_list.image_sizes, object_count)

    def _get_proposal_count(self, object_count: int) -> int:
        return max(self.base_proposal_count, PROPOSALS_PER_OBJECT * object_count)

    def _run_backbone(self, images: Sequence[Tensor]) -> tuple[ImageList, FeatureMaps]:
        """Pad `images` to one size, and return them with their float32 feature maps."""
        image_sizes = [(image.shape[1], image.shape[2]) for image in images]
        height, width = (round_up_to_stride(max(sides)) for sides in zip(*image_sizes, strict=True))
        batch = torch.stack([pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in images])
        feature_maps = self.extract_features(batch.contiguous(memory_format=torch.channels_last))
        return ImageList(batch, image_sizes), {name: features.float() for name, features in feature_maps.items()}


class FastRCNN(Detector):
    """Classifies precomputed proposals (Girshick 2015). A VGG's two hidden layers are reused; others get new ones."""

    STRIDE = 16

    def __init__(self, name: str, size: tuple[int, int], class_count: int, *, proposals: int = 2000) -> None:
        super().__init__()
        check_argument(proposals >= 1, f"The option proposals must be 1 or more; got {proposals}.")
        self.base_proposal_count = proposals
        self.head = None
        if name.startswith("vgg"):
            self.backbone = TimmModel(name, 3, size, num_classes=0)
            feature_count = self.backbone.model.head_hidden_size
        else:
            self.backbone = _build_backbone(name, size, {-2: self.STRIDE})
            feature_count = 1024
            self.head = TwoMLPHead(self.backbone.model.feature_info.channels()[0] * ROI_SIZE**2, feature_count)
        self.regions = BoxRoIHeads(feature_count, class_count, min_background_iou=0.1, nms_threshold=0.3, beta=1.0)

    def extract_features(self, images: Tensor) -> FeatureMaps:
        return {"0": self.backbone(images)[0] if self.head else self.backbone.model.features[:-1](images)}

    def generate_proposals(
        self,
        images: ImageList,
        feature_maps: FeatureMaps,
        box_tensors: Sequence[Tensor],
        targets: Targets | None,
        proposal_count: int,
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        return [boxes[boxes[:, LABEL_COLUMN] == PROPOSAL_LABEL][:proposal_count, :4] for boxes in box_tensors], {}

    def extract_roi_features(self, feature_maps: FeatureMaps, image_sizes: ImageSizes, regions: list[Tensor]) -> Tensor:
        features = roi_pool(feature_maps["0"], regions, ROI_SIZE, 1 / self.STRIDE)
        if self.head:
            return self.head(features)
        # timm implements the hidden layers as convolutions. Matrix products are several times faster.
        hidden_layers = self.backbone.model.pre_logits
        features = features.movedim(1, -1).flatten(1)
        for layer in (hidden_layers.fc1, hidden_layers.fc2):
            features = linear(features, layer.weight.movedim(1, -1).flatten(1), layer.bias).relu()
            features = dropout(features, 0.5, self.training)
        return features


class FasterRCNN(Detector):
    """Generates proposals with an RPN on a feature pyramid (Ren et al. 2015, Lin et al. 2017)."""

    STRIDES = (8, 16, 32)
    ANCHOR_SIZES = ((16, 32, 48), (64, 96, 128), (192, 256, 384))
    ASPECT_RATIOS = (0.5, 1.0, 2.0)

    def __init__(
        self,
        name: str,
        size: tuple[int, int],
        class_count: int,
        *,
        width: int = 96,
        hidden: int = 512,
        proposals: int = 150,
    ) -> None:
        super().__init__()
        check_argument(
            min(width, hidden, proposals) >= 1,
            f"The options width, hidden and proposals must be 1 or more; got {width}, {hidden} and {proposals}.",
        )
        self.backbone = _build_backbone(name, size, dict(enumerate(self.STRIDES, -len(self.STRIDES))))
        self.base_proposal_count = proposals
        self.pyramid = convert_to_fused_layers(
            FeaturePyramidNetwork(self.backbone.model.feature_info.channels(), width)
        )
        anchor_generator = AnchorGenerator(self.ANCHOR_SIZES, (self.ASPECT_RATIOS,) * len(self.STRIDES))
        self.rpn = RegionProposalNetwork(
            anchor_generator,
            convert_to_fused_layers(RPNHead(width, anchor_generator.num_anchors_per_location()[0])),
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=256,
            positive_fraction=0.5,
            pre_nms_top_n={},  # `generate_proposals` sets both limits
            post_nms_top_n={},
            nms_thresh=0.7,
        )
        self.pool = MultiScaleRoIAlign(list(map(str, self.STRIDES)), ROI_SIZE, sampling_ratio=2)
        # If these were unset, torchvision would infer them from the size of the first image.
        self.pool.scales = [1 / stride for stride in self.STRIDES]
        self.pool.map_levels = LevelMapper(3, 5)
        self.head = TwoMLPHead(width * ROI_SIZE**2, hidden)
        self.regions = BoxRoIHeads(hidden, class_count, min_background_iou=0.0, nms_threshold=0.5, beta=1 / 9)

    def extract_features(self, images: Tensor) -> FeatureMaps:
        return self.pyramid(dict(zip(map(str, self.STRIDES), self.backbone(images), strict=True)))

    def generate_proposals(
        self,
        images: ImageList,
        feature_maps: FeatureMaps,
        box_tensors: Sequence[Tensor],
        targets: Targets | None,
        proposal_count: int,
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        self.rpn._pre_nms_top_n = {"training": 4 * proposal_count, "testing": 2 * proposal_count}
        self.rpn._post_nms_top_n = {"training": 2 * proposal_count, "testing": proposal_count}
        # The RPN returns losses only in training mode, and selection requests them in evaluation mode.
        proposals, losses = self.rpn.train(targets is not None)(images, feature_maps, targets)
        return proposals, {"proposal_loss": torch.stack(list(losses.values())).sum()} if losses else {}

    def extract_roi_features(self, feature_maps: FeatureMaps, image_sizes: ImageSizes, regions: list[Tensor]) -> Tensor:
        return self.head(self.pool(feature_maps, regions, image_sizes))


def round_up_to_stride(side: int) -> int:
    """Return the side length to which a detector pads `side`: the next multiple of `MAX_STRIDE`."""
    return math.ceil(side / MAX_STRIDE) * MAX_STRIDE


def _build_backbone(name: str, size: tuple[int, int], stride_by_stage: dict[int, int]) -> TimmModel:
    """Return a backbone that outputs the feature maps of the stages in `stride_by_stage`, indexed from the end."""
    backbone = TimmModel(name, 3, size, features_only=True, out_indices=tuple(stride_by_stage))
    has_expected_strides = backbone.model.feature_info.reduction() == list(stride_by_stage.values())
    check_argument(
        has_expected_strides and not backbone.has_fixed_input_size,
        f"--model.arch must be a backbone for any input size with strides up to 32, such as resnet18; got {name}.",
    )
    return backbone
