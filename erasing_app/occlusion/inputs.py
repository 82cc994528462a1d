"""The models and the images of an occlusion evaluation."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from erasing_app.occlusion.accumulator import BatchReader
from erasing_app.transforms.occluders.random_fields import Int64Array


class ModelGroup(NamedTuple):
    """Networks that were trained with one configuration, one for each seed.

    Attributes:
        networks: The networks, which take uint8 images.
        seen_occluders: The names of the occluders that were used in training.
        checkpoints: The source of each network's weights.
        get_batch: Replaces `EvaluationSubset.get_batch` for this model. It reads the same images, at the same size,
            with the model's preprocessing. Models with an equal `get_batch` share batches.
    """

    networks: Sequence[nn.Module]
    seen_occluders: frozenset[str] = frozenset()
    checkpoints: Sequence[str] = ()
    get_batch: BatchReader | None = None


class EvaluationSubset(NamedTuple):
    """The images to evaluate on.

    Attributes:
        get_batch: Reads samples by index.
        indices: The indices of the images that are evaluated.
        total_count: The number of images from which `indices` were sampled.
        split_name: The name of their split.
        excluded_count: The number of further images of the split that were training data of a compared run.
    """

    get_batch: BatchReader
    indices: Int64Array
    total_count: int
    split_name: str = "test"
    excluded_count: int = 0
