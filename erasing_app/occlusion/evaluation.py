"""Running an occlusion evaluation, in one process or in several."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, reduce
from operator import add

import numpy as np
from torch import nn

from erasing_app.errors import check_argument
from erasing_app.occlusion.accumulator import (
    BatchReader,
    OcclusionAccumulator,
    accumulate_occlusion_statistics,
    compute_predictions,
    get_module_device,
    merge_network_accumulators,
    read_batch,
)
from erasing_app.occlusion.inputs import EvaluationSubset, ModelGroup
from erasing_app.occlusion.protocol import OcclusionProtocol
from erasing_app.occlusion.results import OcclusionExampleInputs, OcclusionExamplePredictions, OcclusionResult
from erasing_app.occlusion.scorers.base import Scorer
from erasing_app.runtime.devices import get_inference_batch_size
from erasing_app.runtime.distributed import all_gather_objects, get_rank_and_world_size
from erasing_app.runtime.module_modes import use_eval_mode
from erasing_app.transforms.occluders.random_fields import Int64Array

EXAMPLE_COUNT = 4
EXAMPLE_LEVEL = 0.3


def evaluate_occlusion(
    models: Mapping[str, ModelGroup],
    subset: EvaluationSubset,
    protocol: OcclusionProtocol,
    scorer: Scorer,
    batch_size: int | None = None,
    report_progress: Callable[[float], None] = lambda image_count: None,
    distributed: bool = False,
) -> OcclusionResult:
    """Evaluate `models`, which take uint8 images, on `subset` under every condition of `protocol`.

    If `distributed` is true, every rank must call this function, and each evaluates one shard of the images.
    """
    check_argument(batch_size is None or batch_size > 0, f"batch_size must be 1 or more, got {batch_size}.")
    networks = [network for model in models.values() for network in model.networks]
    devices = {get_module_device(network) for network in networks}
    check_argument(len(devices) == 1, f"All models must be on one device, got {sorted(map(str, devices))}.")
    [device] = devices
    image_size = protocol.fill_resources.shape[1:]
    if batch_size is None:
        batch_size = min(get_inference_batch_size(*image_size, device), scorer.get_max_batch_size(image_size, device))
    rank, world_size = get_rank_and_world_size() if distributed else (0, 1)
    shard = np.array_split(subset.indices, world_size)[rank]
    readers = [model.get_batch or subset.get_batch for model in models.values() for _ in model.networks]
    with ExitStack() as stack:
        for network in networks:
            stack.enter_context(use_eval_mode(network))
        local_accumulator = None
        if len(shard):
            local_accumulator = _accumulate_per_batch_reader(
                networks, readers, shard, protocol, scorer, batch_size, report_progress
            )
        accumulators = all_gather_objects(local_accumulator) if distributed else [local_accumulator]
        accumulator = reduce(add, filter(None, accumulators))
        examples = _predict_report_examples(models, subset, protocol, scorer)
        return OcclusionResult(models, subset, protocol, scorer, accumulator, examples)


def _accumulate_per_batch_reader(
    networks: Sequence[nn.Module],
    readers: Sequence[BatchReader],
    indices: Int64Array,
    protocol: OcclusionProtocol,
    scorer: Scorer,
    batch_size: int,
    report_progress: Callable[[float], None],
) -> OcclusionAccumulator:
    """Evaluate `networks[i]` on the images of `readers[i]`. An occlusion depends on the image index, not the reader."""
    groups = {reader: [index for index, other in enumerate(readers) if other == reader] for reader in readers}
    expected_shape = tuple(protocol.fill_resources.shape)
    for reader in groups:
        shape = read_batch(reader, indices[:1]).images.shape[1:]
        check_argument(shape == expected_shape, f"All models must take images of shape {expected_shape}, got {shape}.")

    def report_group_progress(image_count: int) -> None:
        report_progress(image_count / len(groups))

    accumulators = [
        accumulate_occlusion_statistics(
            [networks[index] for index in group], reader, indices, protocol, scorer, batch_size, report_group_progress
        )
        for reader, group in groups.items()
    ]
    return merge_network_accumulators(accumulators, [index for group in groups.values() for index in group])


def _predict_report_examples(
    models: Mapping[str, ModelGroup], subset: EvaluationSubset, protocol: OcclusionProtocol, scorer: Scorer
) -> OcclusionExamplePredictions:
    """Return the predictions of each model's first network for `EXAMPLE_COUNT` random images of `subset`."""
    indices = subset.indices[protocol.sample_indices(len(subset.indices), EXAMPLE_COUNT)]
    level = min(protocol.levels, key=lambda level: abs(level - EXAMPLE_LEVEL))

    @cache
    def read_inputs(reader: BatchReader) -> OcclusionExampleInputs:
        images, targets, content_regions = read_batch(reader, indices)
        regions = scorer.get_occlusion_regions(targets)
        occluded_views = {
            str(occluder): protocol.occlude_images((occluder, level), images, indices, regions)[0]
            for occluder in protocol.occluders
        }
        return OcclusionExampleInputs({"clean": images} | occluded_views, targets, content_regions)

    inputs = {}
    predictions = {}
    for name, model in models.items():
        inputs[name] = read_inputs(model.get_batch or subset.get_batch)
        predictions[name] = {
            view: compute_predictions(model.networks[:1], images, inputs[name].content_regions, scorer)[0]
            for view, images in inputs[name].views.items()
        }
    return OcclusionExamplePredictions(level, inputs, predictions)
