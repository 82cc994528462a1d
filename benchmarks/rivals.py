"""torchvision's CutMix and TrivialAugment, in the forms that `erasing-app fit` takes."""

from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot
from torchvision.transforms import TrivialAugmentWide, v2

from erasing_app.structures.batch import Batch
from erasing_app.tasks import Classification
from erasing_app.transforms.base import ErasingTransform


class CutMix(Classification):
    """CutMix on half of the batches, the probability of the erasing transforms."""

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        images = batch.images
        targets = one_hot(batch.targets, self.output_count).float()
        if torch.rand(()) < 0.5:
            images, targets = v2.CutMix(num_classes=self.output_count)(images, targets)
        return super().training_step(Batch(images, targets), batch_idx)

    def compute_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, targets, reduction="none", label_smoothing=self.label_smoothing)

    def compute_batch_metrics(self, *_: Any) -> dict[str, Tensor]:
        return {}


class TrivialAugment(ErasingTransform):
    """TrivialAugment as an erasing transform, sampled separately for each image."""

    def __init__(self) -> None:
        super().__init__()
        self.augment = TrivialAugmentWide()
        # It would build its table of operations again for each image, which takes longer than the operations.
        self.augment._augmentation_space = cache(self.augment._augmentation_space)

    def transform_batch(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        arrays = images.permute(0, 2, 3, 1).squeeze(3).contiguous().cpu().numpy()
        augmented = np.stack([np.atleast_3d(self.augment.forward(Image.fromarray(array))) for array in arrays])
        return torch.from_numpy(augmented).permute(0, 3, 1, 2).contiguous().to(images.device)
