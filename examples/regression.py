"""A custom task and its data: predict the side length of a square, in pixels."""

import torch
from torch import Tensor, nn
from torchmetrics import MeanAbsoluteError, Metric, R2Score

from erasing_app.datamodules import DataModule, Splits
from erasing_app.networks import build_network
from erasing_app.packages.samples import Arrays
from erasing_app.tasks import Task


class Regression(Task):
    """Predict one number for each image."""

    target_type = "values"

    def build_network(self, output_count: int) -> nn.Module:
        return build_network(self.arch, self.spec.channels, self.spec.size, output_count, **self.arch_options)

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.mse_loss(outputs, targets, reduction="none")

    def create_metrics(self) -> dict[str, Metric]:
        return {"mae": MeanAbsoluteError(), "r2": R2Score()}


class Squares(DataModule):
    """16x16 images of a bright square on noise."""

    def load(self) -> Splits:
        generator = torch.Generator().manual_seed(0)
        sides = torch.randint(2, 15, (1000, 1), generator=generator)
        images = torch.randint(100, (1000, 1, 16, 16), generator=generator, dtype=torch.uint8)
        for image, side in zip(images, sides, strict=True):
            image[:, :side, :side] += 150
        targets = sides.float()
        return Splits(Arrays(images[:800], targets[:800]), None, Arrays(images[800:], targets[800:]), ("side",))
