"""The loader of unlabeled images for prediction."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from erasing_app.datasets.images import ImageDecodeError
from erasing_app.datasets.preprocessing import compute_letterbox_region, read_network_input
from erasing_app.runtime.concurrency import map_in_threads
from erasing_app.runtime.distributed import get_rank_and_world_size
from erasing_app.structures.batch import Batch
from erasing_app.structures.spec import Spec


class PredictionLoader:
    """This rank's batches of `image_paths`, with their `indices` and `original_sizes`, and empty targets (N,0).

    Full batches are assigned to ranks, so the result for an image does not depend on the number of processes. An
    image that cannot be decoded is omitted, and the cause is stored in `decode_errors` under its index.
    """

    def __init__(self, image_paths: Sequence[Path], spec: Spec, batch_size: int) -> None:
        self.image_paths = image_paths
        self.spec = spec
        self.batch_size = batch_size
        self.decode_errors: dict[int, str] = {}

    def __iter__(self) -> Iterator[Batch]:
        rank, world_size = get_rank_and_world_size()
        local_indices = [
            index for index in range(len(self.image_paths)) if index // self.batch_size % world_size == rank
        ]
        progress_title = "Predicting" if rank == 0 else None
        samples = map_in_threads(self._read_sample, local_indices, progress_title, 2 * self.batch_size)
        while batch_samples := list(islice(samples, self.batch_size)):
            if decoded_samples := [sample for sample in batch_samples if sample]:
                yield self._collate_samples(decoded_samples)

    def _read_sample(self, index: int) -> tuple[Tensor, tuple[int, int], int] | None:
        try:
            image, original_size = read_network_input(self.image_paths[index], self.spec)
        except ImageDecodeError as error:
            self.decode_errors[index] = error.cause
            return None
        return image, original_size, index

    def _collate_samples(self, samples: Sequence[tuple[Tensor, tuple[int, int], int]]) -> Batch:
        images, original_sizes, indices = zip(*samples, strict=True)
        content_regions = None
        if self.spec.shorter:
            regions = (compute_letterbox_region(size, self.spec) for size in original_sizes)
            content_regions = torch.tensor(
                [[left, top, left + width, top + height] for top, left, height, width in regions]
            )
        return Batch(
            torch.stack(images),
            torch.empty(len(images), 0),
            content_regions,
            torch.tensor(original_sizes),
            torch.tensor(indices),
        )
