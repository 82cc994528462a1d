"""The base class of tasks whose network outputs a logit for each class."""

from abc import abstractmethod
from typing import ClassVar

from lightning.pytorch import Trainer
from torch import Tensor, nn

from erasing_app import networks
from erasing_app.datasets.base import BatchDataset
from erasing_app.errors import UserError
from erasing_app.occlusion.scorers.base import Scorer
from erasing_app.structures.batch import Batch
from erasing_app.tasks.base import OcclusionSetup, Task


class CategoricalTask(Task):
    """A task that assigns a class to an image, or to each of its pixels."""

    scores_are_fractions = True

    is_dense: ClassVar[bool] = False
    """Whether the network outputs logits for each pixel."""

    @property
    @abstractmethod
    def scorer(self) -> Scorer:
        """The scorer that computes per-sample statistics and reduces them to a metric."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the class probabilities along axis 1, which `predict` and an exported model output."""

    def build_network(self, output_count: int) -> nn.Module:
        if self.arch in networks.NETWORKS and (self.arch in networks.SEGMENTATION_NETWORKS) != self.is_dense:
            example = "unet" if self.is_dense else "resnet-20"
            raise UserError(
                f"{self.arch} does not output {self.target_type}. Choose another --model.arch, such as {example}."
            )
        return networks.build_network(
            self.arch, self.spec.channels, self.spec.size, output_count, self.is_dense, **self.arch_options
        )

    def check_training(self, trainer: Trainer, batch: Batch) -> None:
        self.check_network(trainer, batch)

    def create_occlusion_setup(self, samples: BatchDataset) -> OcclusionSetup:
        return OcclusionSetup(self.scorer, self.run_inference, len(samples))

    def get_export_outputs(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"probabilities": self.probabilities(outputs)}

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.probabilities(self.run_batch_inference(batch))
