"""The occlusion evaluation of any PyTorch model on any dataset."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from erasing_app.errors import check_argument
from erasing_app.occlusion.accumulator import get_module_device
from erasing_app.occlusion.adapters import DatasetAdapter, ModelAdapter
from erasing_app.occlusion.evaluation import evaluate_occlusion
from erasing_app.occlusion.image_encoding import ChannelValues, ImageEncoding
from erasing_app.occlusion.inputs import EvaluationSubset, ModelGroup
from erasing_app.occlusion.protocol import DEFAULT_LEVELS, OcclusionProtocol
from erasing_app.occlusion.results import OcclusionResult
from erasing_app.occlusion.scorers.classification import ClassificationScorer
from erasing_app.occlusion.scorers.segmentation import SegmentationScorer
from erasing_app.occlusion.target_encoding import TargetEncoding
from erasing_app.runtime.module_modes import use_eval_mode
from erasing_app.structures.batch import Batch
from erasing_app.transforms.occluders.occluder import Occluder

MAX_SAMPLE_COUNT = 256
"""The image encoding and the mean color are inferred from at most this many evenly spaced images."""
MASK_SCAN_BATCH_SIZE = 16


def measure_occlusion(
    models: nn.Module | Mapping[str, nn.Module | Sequence[nn.Module]],
    dataset: Any,
    *,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    normalized: bool | None = None,
    occluders: Sequence[str] | None = None,
    levels: Sequence[float] = DEFAULT_LEVELS,
    photos: Path | str | None = None,
    cutouts: Path | str | None = None,
    classes: Sequence[str] | None = None,
    met: Mapping[str, Iterable[str]] | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> OcclusionResult:
    """Evaluate classifiers or segmentation models on identical occluded images, on the models' device.

    Args:
        models: One module, which is named "model", or modules by name. A list holds the seeds of one configuration.
            Each returns scores as (N,classes) or (N,classes,H,W); a single score is a logit or a probability.
        dataset: A map-style dataset of (image, label) or (image, mask), with images of one size. A model receives
            tensors (C,H,W) in the dataset's dtype, and PIL images as floats in 0..1.
        mean: The mean of the normalization that the models expect. It is applied to images that are not normalized.
        std: The standard deviation of that normalization.
        normalized: Whether float images have that normalization already. `None` infers it from their values.
        occluders: Names such as "rectangle-noise". `None` selects the ten defaults of `erasing-app occlusion`.
        levels: The fractions of each image to occlude.
        photos: A directory of photographs for the fill `photo`.
        cutouts: A directory of objects on a transparent background. It adds the occluder "cutout-own".
        classes: The models' class names, in the order of their outputs. `dataset.classes` is matched to them by
            name. `None` uses `dataset.classes`, or else the class indices.
        met: By model name, the occluders that the model has seen in training.
        limit: The number of random images to evaluate. `None` evaluates all images.
        batch_size: The number of images in a forward pass. `None` chooses it from the image size and the device.
        seed: The seed of the occlusions, the subset and the bootstrap.

    Returns:
        A result whose methods `score`, `clean` and `added` return (value, low, high): the error or the IoU as a
        fraction, with its 95% interval.

    Raises:
        UserError: An argument is invalid, or the images, targets or model outputs cannot be interpreted.

    Example:
        >>> import torch
        >>> from torchvision.datasets import FakeData
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 10))
        >>> result = measure_occlusion({"linear": model}, FakeData(20, (3, 32, 32)), levels=[0.2, 0.5])
        >>> error, low, high = result.score("linear", "rectangle-noise", 0.5)
        >>> result.image_count
        20
    """
    modules_by_name = _group_seed_networks_by_model(models)
    seen_occluders = _parse_seen_occluders(met or {}, list(modules_by_name))
    check_argument(
        hasattr(dataset, "__getitem__") and len(dataset),
        f"dataset must be a non-empty map-style dataset, not a DataLoader; got {type(dataset).__name__}.",
    )
    sample_count = min(len(dataset), MAX_SAMPLE_COUNT)
    sample_indices = torch.linspace(0, len(dataset) - 1, sample_count, dtype=torch.float64).long()
    dataset_adapter = DatasetAdapter(dataset)
    sample_images, sample_targets = dataset_adapter.read_samples(sample_indices)
    image_encoding = ImageEncoding(sample_images, dataset_adapter.is_pil, mean, std, normalized)
    pixels = image_encoding.convert_to_uint8_pixels(sample_images)
    model_adapters = {
        name: [ModelAdapter(module, image_encoding, pixels) for module in modules]
        for name, modules in modules_by_name.items()
    }
    mean_color = (pixels.numpy().mean((0, 2, 3)) / 255).tolist()
    protocol = OcclusionProtocol.create_occlusion_protocol(
        dataset_adapter.shape, mean_color, occluders, levels, seed, photos, cutouts
    )
    indices = protocol.sample_indices(len(dataset), limit)

    networks = [network for adapters in model_adapters.values() for network in adapters]
    with use_eval_mode(networks[0]), torch.no_grad():
        class_count = max(networks[0](pixels[:1].to(get_module_device(networks[0]))).shape[1], 2)
    for network in networks:
        network.class_count = class_count
    has_masks = sample_targets.ndim == 3
    class_names, label_indices = _match_dataset_to_model_classes(dataset, classes, class_count, has_masks)
    scan_batches = torch.cat([sample_indices, torch.from_numpy(indices)]).unique().split(MASK_SCAN_BATCH_SIZE)
    masks = (dataset_adapter.read_samples(batch_indices)[1] for batch_indices in scan_batches) if has_masks else ()
    target_encoding = TargetEncoding(class_count, masks, label_indices)

    def get_batch(batch_indices: Tensor) -> Batch:
        images, targets = dataset_adapter.read_samples(batch_indices)
        return Batch(image_encoding.convert_to_uint8_pixels(images), target_encoding.convert_to_class_indices(targets))

    groups = {name: ModelGroup(adapters, seen_occluders[name]) for name, adapters in model_adapters.items()}
    scorer = SegmentationScorer(class_names) if has_masks else ClassificationScorer(class_names)
    return evaluate_occlusion(groups, EvaluationSubset(get_batch, indices, len(dataset)), protocol, scorer, batch_size)


def _group_seed_networks_by_model(
    models: nn.Module | Mapping[str, nn.Module | Sequence[nn.Module]],
) -> dict[str, list[nn.Module]]:
    """Return the modules of each model, one for each seed."""
    if isinstance(models, nn.Module):
        return {"model": [models]}
    groups = {name: [modules] if isinstance(modules, nn.Module) else list(modules) for name, modules in models.items()}
    check_argument(groups and all(groups.values()), "models must have at least one name, and a module for each name.")
    return groups


def _parse_seen_occluders(met: Mapping[str, Iterable[str]], model_names: list[str]) -> dict[str, frozenset[str]]:
    """Return the canonical names of the occluders in `met`, for every model."""
    check_argument(
        set(met) <= set(model_names), f"The keys of met must be among the model names {model_names}, got {list(met)}."
    )
    return {
        name: frozenset(str(Occluder.parse_name(occluder)) for occluder in met.get(name, ())) for name in model_names
    }


def _match_dataset_to_model_classes(
    dataset: Any, classes: Sequence[str] | None, class_count: int, has_masks: bool
) -> tuple[list[str], list[int] | None]:
    """Return a name for each class of the models, and the index among those of each class of `dataset` if known."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    dataset_names = [str(name) for name in getattr(dataset, "classes", ())]
    # Only these labels are known to index `dataset.classes`.
    is_indexed = bool(dataset_names) and not has_masks and getattr(dataset, "target_transform", None) is None
    if classes is None:
        check_argument(
            not is_indexed or len(dataset_names) == class_count,
            f"The dataset has {len(dataset_names)} classes, but the model has {class_count}. "
            "Pass the model's class names as classes, in the order of its outputs.",
        )
    names = dataset_names[:class_count] if classes is None else [str(name) for name in classes]
    check_argument(
        len(names) <= class_count, f"classes has {len(names)} names, but the model has {class_count} classes."
    )
    label_indices = None
    if is_indexed and names != dataset_names:
        missing_names = [name for name in dataset_names if name not in names]
        is_renaming = len(names) == len(dataset_names) and all(
            name not in names or names[index] == name for index, name in enumerate(dataset_names)
        )
        check_argument(
            not missing_names or is_renaming, f"classes lacks these classes of the dataset: {missing_names[:5]}."
        )
        label_indices = None if missing_names else [names.index(name) for name in dataset_names]
    return [*names, *map(str, range(len(names), class_count))], label_indices
