"""The Lightning callback that passes each batch's outputs to a `PredictionWriter`."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from erasing_app.prediction.base import PredictionWriter
from erasing_app.structures.batch import Batch


class PredictionCallback(BasePredictionWriter):
    """Calls `writer.process_prediction` for each image of this rank, and keeps the results in `predictions`."""

    def __init__(self, writer: PredictionWriter) -> None:
        super().__init__(write_interval="batch")
        self.writer = writer
        self.predictions: dict[int, Any] = {}

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Tensor,
        batch_indices: Sequence[int] | None,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        # Lightning derives `batch_indices` from a batch sampler, which cannot omit images that fail to decode.
        assert batch.indices is not None
        assert batch.original_sizes is not None
        samples = zip(batch.indices.tolist(), batch.original_sizes.tolist(), prediction.cpu(), strict=True)
        for index, (height, width), outputs in samples:
            self.predictions[index] = self.writer.process_prediction(index, (height, width), outputs)
