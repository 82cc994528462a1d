"""The forward passes of an occlusion evaluation, and the statistics that are accumulated from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from erasing_app.occlusion.protocol import OcclusionProtocol
from erasing_app.occlusion.scorers.base import Float64Array, Scorer, StatisticsArray
from erasing_app.runtime.concurrency import map_with_prefetch
from erasing_app.runtime.devices import copy_to_device
from erasing_app.structures.batch import Batch
from erasing_app.transforms.occluders.random_fields import Int64Array, UInt8Array

BatchReader = Callable[[Tensor], Batch]


class NumpyBatch(NamedTuple):
    """The fields of a `Batch` as NumPy arrays."""

    images: UInt8Array
    targets: StatisticsArray
    content_regions: Int64Array | None


@dataclass
class OcclusionAccumulator:
    """The statistics of a range of images. Adding the accumulators of two ranges gives that of their concatenation.

    Attributes:
        outcomes: The scorer's statistics of each image, (networks, 1 + conditions, images, K). Only this array grows
            with the number of images.
        class_counts: The numerator and denominator of each class, (networks, 1 + conditions, classes, 2).
        total_counts: The sums of the scorer's additive counts, (networks, 1 + conditions, K).
        cell_counts: Those counts, clean and occluded, summed over the images in which a grid cell was occluded,
            (networks, conditions, 2, rows, columns, K).
        occlusion_counts: The number of images in which each cell was occluded, (networks, conditions, rows, columns).
    """

    outcomes: StatisticsArray
    class_counts: StatisticsArray
    total_counts: Float64Array
    cell_counts: Float64Array
    occlusion_counts: Float64Array

    def __add__(self, other: "OcclusionAccumulator") -> "OcclusionAccumulator":
        return OcclusionAccumulator(
            np.concatenate([self.outcomes, other.outcomes], 2),
            self.class_counts + other.class_counts,
            self.total_counts + other.total_counts,
            self.cell_counts + other.cell_counts,
            self.occlusion_counts + other.occlusion_counts,
        )

    def add_per_image_statistics(
        self,
        condition_index: int,
        image_range: slice,
        outcomes: list[StatisticsArray],
        targets: StatisticsArray,
        scorer: Scorer,
    ) -> None:
        """Record each network's `outcomes` for the images in `image_range`. `condition_index` 0 is the clean image."""
        for network_index, network_outcomes in enumerate(outcomes):
            index = (network_index, condition_index)
            self.outcomes[index][image_range] = network_outcomes
            self.class_counts[index] += scorer.compute_class_statistics(network_outcomes, targets)
            self.total_counts[index] += scorer.compute_additive_counts(network_outcomes).sum(0, dtype=np.float64)

    def add_sensitivity_map_counts(
        self,
        index: int,
        cell_masks: UInt8Array,
        clean: list[StatisticsArray],
        occluded: list[StatisticsArray],
        scorer: Scorer,
    ) -> None:
        """Add each network's outcomes under `protocol.conditions[index]` to the cells that `cell_masks` marks."""
        self.occlusion_counts[:, index] += cell_masks.sum(0, dtype=np.int32)
        weights = torch.from_numpy(cell_masks).flatten(1).double().T
        for network_index, outcome_pair in enumerate(zip(clean, occluded, strict=True)):
            counts = np.stack([*map(scorer.compute_additive_counts, outcome_pair)], dtype=np.float64)
            # A NumPy matrix product would start a second thread pool, whose spinning threads compete with PyTorch's.
            sums = weights @ torch.from_numpy(counts)
            self.cell_counts[network_index, index] += sums.numpy().reshape(self.cell_counts.shape[2:])


def merge_network_accumulators(
    accumulators: Sequence[OcclusionAccumulator], network_indices: Sequence[int]
) -> OcclusionAccumulator:
    """Merge accumulators of different networks on the same images. The i-th network gets row `network_indices[i]`."""
    if len(accumulators) == 1:
        return accumulators[0]
    order = np.argsort(network_indices)
    return OcclusionAccumulator(
        *(
            np.concatenate([getattr(accumulator, field.name) for accumulator in accumulators])[order]
            for field in fields(OcclusionAccumulator)
        )
    )


def get_module_device(network: nn.Module) -> torch.device:
    """Return the device of the first parameter or buffer of `network`, or the CPU if it has none."""
    return next(network.parameters(), next(network.buffers(), torch.empty(0))).device


def compute_predictions(
    networks: Sequence[nn.Module], images: UInt8Array, content_regions: Int64Array | None, scorer: Scorer
) -> list[StatisticsArray]:
    """Return each network's predictions for `images`.

    The networks must be on one device, in evaluation mode. `content_regions` is their second argument unless `None`.
    """
    device = get_module_device(networks[0])
    inputs = [copy_to_device(array, device) for array in (images, content_regions) if array is not None]
    with torch.no_grad():
        predictions = [scorer.decode_predictions(network(*inputs)) for network in networks]
    return [prediction.cpu().numpy() for prediction in predictions]


def read_batch(get_batch: BatchReader, indices: Int64Array) -> NumpyBatch:
    """Return the samples at `indices` as NumPy arrays."""
    batch = get_batch(torch.from_numpy(indices))
    content_regions = None if batch.content_regions is None else batch.content_regions.cpu().contiguous().numpy()
    return NumpyBatch(batch.images.cpu().contiguous().numpy(), batch.targets.cpu().numpy(), content_regions)


def accumulate_occlusion_statistics(
    networks: Sequence[nn.Module],
    get_batch: BatchReader,
    indices: Int64Array,
    protocol: OcclusionProtocol,
    scorer: Scorer,
    batch_size: int,
    report_progress: Callable[[int], None] = lambda image_count: None,
) -> OcclusionAccumulator:
    """Evaluate `networks` on the images at `indices`, clean and under every condition. All share each occlusion."""

    def compute_outcomes(
        images: UInt8Array, targets: StatisticsArray, content_regions: Int64Array | None
    ) -> list[StatisticsArray]:
        return [
            scorer.compute_sample_statistics(predictions, targets)
            for predictions in compute_predictions(networks, images, content_regions, scorer)
        ]

    # On a CPU the networks use every core, so prefetch threads would only delay them.
    thread_count = 0 if get_module_device(networks[0]).type == "cpu" else torch.get_num_threads()
    accumulator = None
    for start in range(0, len(indices), batch_size):
        image_range = slice(start, start + batch_size)
        images, targets, content_regions = read_batch(get_batch, indices[image_range])
        clean_outcomes = compute_outcomes(images, targets, content_regions)
        if accumulator is None:
            accumulator = _create_accumulator(clean_outcomes, len(indices), protocol, scorer)
        accumulator.add_per_image_statistics(0, image_range, clean_outcomes, targets, scorer)
        report_progress(len(images))
        regions = scorer.get_occlusion_regions(targets)
        occlude_batch = partial(protocol.occlude_images, images=images, indices=indices[image_range], regions=regions)
        occluded_batches = map_with_prefetch(occlude_batch, protocol.conditions, thread_count, thread_count)
        for index, (occluded_images, cell_masks) in enumerate(occluded_batches):
            occluded_outcomes = compute_outcomes(occluded_images, targets, content_regions)
            accumulator.add_per_image_statistics(index + 1, image_range, occluded_outcomes, targets, scorer)
            accumulator.add_sensitivity_map_counts(index, cell_masks, clean_outcomes, occluded_outcomes, scorer)
            report_progress(len(images))
    assert accumulator is not None
    return accumulator


def _create_accumulator(
    outcomes: list[StatisticsArray], image_count: int, protocol: OcclusionProtocol, scorer: Scorer
) -> OcclusionAccumulator:
    """Allocate an accumulator for `image_count` images, with the widths and dtype of one batch's `outcomes`."""
    network_count = len(outcomes)
    condition_count = len(protocol.conditions)
    column_count = scorer.compute_additive_counts(outcomes[0]).shape[1]
    return OcclusionAccumulator(
        np.empty((network_count, 1 + condition_count, image_count, outcomes[0].shape[1]), outcomes[0].dtype),
        np.zeros((network_count, 1 + condition_count, len(scorer.classes), 2)),
        np.zeros((network_count, 1 + condition_count, column_count)),
        np.zeros((network_count, condition_count, 2, *protocol.grid_size, column_count)),
        np.zeros((network_count, condition_count, *protocol.grid_size)),
    )
