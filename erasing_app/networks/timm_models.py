"""timm models by name. Only `load_pretrained` needs internet access; building a model does not."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from erasing_app.errors import UserError, check_argument, create_unknown_name_error
from erasing_app.networks.fpn_decoder import FPNSegmentationModel
from erasing_app.networks.freezing import (
    find_layers_declared_up_to_stride,
    normalize_parameter_name,
    plan_layer_freezing,
)
from erasing_app.networks.layers.conversion import convert_to_fused_layers


class InputConfig(NamedTuple):
    """The input preprocessing that a network expects. The defaults are the standard ones for ImageNet."""

    size: tuple[int, int] = (224, 224)
    crop: float = 0.875
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_mode: Literal["center", "squash", "border"] = "center"


@cache
def list_timm_models() -> list[str]:
    import timm  # the import takes seconds, and the built-in networks do not need it

    return timm.list_models()


def is_registered_timm_model(name: str) -> bool:
    """Return whether `name` is a timm model name, with or without a pretrained tag."""
    return name.partition(".")[0] in list_timm_models()


def get_input_config(name: str) -> InputConfig:
    """Return the input size, crop and normalization of the pretrained weights of the timm model `name`."""
    pretrained_config = _get_pretrained_config(name)
    if pretrained_config is None or len(pretrained_config.mean) != 3:
        return InputConfig()
    size = pretrained_config.input_size[1], pretrained_config.input_size[2]
    return InputConfig(
        size,
        min(pretrained_config.crop_pct, 1.0),
        tuple(pretrained_config.mean),
        tuple(pretrained_config.std),
        pretrained_config.crop_mode,
    )


def get_pretrained_classes(name: str) -> tuple[str, ...]:
    """Return the WordNet ids of the classes of the published weights `name`. Raise `UserError` if there are none."""
    classes = find_pretrained_wordnet_ids(name)
    check_argument(
        classes, f"{name} has no published weights for the ImageNet classes. Fine-tune it with `fit -c folder` first."
    )
    return classes


def find_pretrained_wordnet_ids(name: str) -> tuple[str, ...]:
    """Return the WordNet ids of the outputs of the published weights `name`; empty if they are not ImageNet's."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    pretrained_config = _get_pretrained_config(name)
    subset = pretrained_config and infer_imagenet_subset(pretrained_config.to_dict())
    return tuple(ImageNetInfo(str(subset)).label_names()) if subset else ()


def build_classifier(
    name: str,
    in_channels: int,
    image_size: tuple[int, int],
    output_count: int,
    *,
    drop_rate: float = 0.0,
    drop_path_rate: float = 0.0,
) -> nn.Module:
    rates = {key: rate for key, rate in {"drop_rate": drop_rate, "drop_path_rate": drop_path_rate}.items() if rate}
    return TimmModel(name, in_channels, image_size, num_classes=output_count, **rates)


def build_segmentation_model(
    name: str, in_channels: int, image_size: tuple[int, int], output_count: int, *, width: int = 48
) -> nn.Module:
    check_argument(width >= 1, f"Option width must be >= 1, got {width}.")
    encoder = TimmModel(name, in_channels, image_size, features_only=True)
    stages = encoder.model.feature_info
    return FPNSegmentationModel(encoder, stages.channels(), stages.reduction(), width, output_count)


class TimmModel(nn.Module):
    """A timm network, whose early layers can be frozen."""

    def __init__(self, name: str, in_channels: int, image_size: tuple[int, int], **arguments: Any) -> None:
        super().__init__()
        pretrained_config = _get_pretrained_config(name)
        self.has_fixed_input_size = bool(pretrained_config and pretrained_config.fixed_input_size)
        if self.has_fixed_input_size and image_size != tuple(pretrained_config.input_size[1:]):
            arguments["img_size"] = image_size
        self.name = name
        self.arguments = {"in_chans": in_channels, **arguments}
        self._frozen_layers: list[nn.Module] = []
        self._frozen_parameters: list[nn.Parameter] = []
        self._frozen_norms: list[nn.Module] = []
        self.frozen_description = ""
        try:
            self.model = convert_to_fused_layers(_create_model(name, **self.arguments))
        except (TypeError, RuntimeError, AssertionError, ValueError, IndexError) as error:
            raise UserError(f"timm cannot build {name} for this data: {error}. Choose another --model.arch.") from error
        check_argument(
            "num_classes" not in arguments or hasattr(self.model, "get_classifier"),
            f"{name} is an encoder without a classifier head. Set --model.arch {name.split('_enc')[0]} or another.",
        )

    def forward(self, images: Tensor) -> Any:
        outputs = self.model(images)
        if isinstance(outputs, list) and getattr(self.model, "output_fmt", "NCHW") == "NHWC":
            return [features.permute(0, 3, 1, 2) for features in outputs]
        return outputs

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in (*self._frozen_layers, *self._frozen_norms):
            module.eval()
        return self

    def freeze_layers(self, stride: int) -> None:
        """Freeze the weights and statistics of the layers that `plan_layer_freezing` selects for `stride`."""
        if not stride:
            return
        plan = plan_layer_freezing(self.name, stride)
        parameters = {normalize_parameter_name(name): parameter for name, parameter in self.model.named_parameters()}
        selected = {parameters[key] for key in plan.parameter_keys & parameters.keys()}
        declared_layers = find_layers_declared_up_to_stride(self.model, stride)
        declared = {parameter for layer in declared_layers for parameter in layer.parameters()}
        next_stage_parameters = {parameters[key] for key in plan.next_stage_keys & parameters.keys()}
        if declared == selected or selected < declared < next_stage_parameters:
            # Freeze entire layers, including a shortcut that is parallel to the stage's last layer.
            self._set_frozen_layers(declared_layers, declared, plan.description)
        else:
            layers = [layer for layer in self.model.modules() if set() < set(layer.parameters()) <= selected]
            self._set_frozen_layers(layers, selected, plan.description)

    def freeze_layers_by_declaration_order(self, stride: int) -> None:
        """Freeze by declaration order alone, as runs of format 1 did. This replaces the effect of `freeze`."""
        layers = find_layers_declared_up_to_stride(self.model, stride)
        parameters = {parameter for layer in layers for parameter in layer.parameters()}
        self._set_frozen_layers(layers, parameters, "the layers that the run was started with")

    def _set_frozen_layers(self, layers: list[nn.Module], parameters: set[nn.Parameter], description: str) -> None:
        for parameter in self._frozen_parameters:
            parameter.requires_grad_(True)
        self._frozen_parameters = [parameter for parameter in parameters if parameter.requires_grad]
        for parameter in self._frozen_parameters:
            parameter.requires_grad_(False)
        self._frozen_layers = layers
        self.frozen_description = description if parameters else ""
        self.train(self.training)

    def freeze_batch_norm_statistics(self) -> None:
        """Freeze the running statistics of every batch norm. Its scale and shift stay trainable."""
        self._frozen_norms = [module.eval() for module in self.modules() if isinstance(module, nn.BatchNorm2d)]

    def get_head_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of the classifier head; empty for a feature extractor."""
        head = self.model.get_classifier() if "num_classes" in self.arguments else ()
        return [weight for layer in (head if isinstance(head, tuple) else [head]) for weight in layer.parameters()]

    def load_pretrained(self, weights_path: Path | None = None) -> dict[str, Tensor] | None:
        """Load the weights from the Hugging Face hub or `weights_path`, and set a classifier's output layers to zero.

        Returns:
            The output layers of the source by parameter name, or `None` if this network is not a classifier.
        """
        pretrained_config = _get_pretrained_config(self.name)
        has_published_weights = pretrained_config and pretrained_config.has_weights
        check_argument(
            weights_path or has_published_weights,
            f"No weights are published for {self.name}. Set --model.pretrained false.",
        )
        output_names = _find_per_class_parameter_names(self.name)
        class_count = self.arguments.get("num_classes")
        arguments = dict(self.arguments)
        try:
            if weights_path:
                weights = self._read_weights(weights_path)
                has_head = all(name in weights for name in output_names)
                source_class_count = len(weights[output_names[0]]) if has_head else 0
                # timm loads a head only if the class counts are equal, and otherwise tolerates its absence.
                declared_count = source_class_count or (class_count or 0) + 1
                config_overrides = {"state_dict": weights, "num_classes": declared_count, "label_offset": 0}
                arguments["pretrained_cfg_overlay"] = config_overrides
            else:
                source_class_count = pretrained_config.num_classes
            if class_count and source_class_count:
                arguments["num_classes"] = source_class_count
            with _suppress_loading_warnings():
                state = _create_model(self.name, **arguments, pretrained=True).state_dict()
        except Exception as error:  # The hub client and each file format raise different exception types.
            if "img_size" in arguments and "size mismatch" in str(error):
                raise UserError(
                    f"The weights do not fit {self.name} at --data.size {list(arguments['img_size'])}: they depend on "
                    f"the input size. Set the size that they were trained at, "
                    f"by default {pretrained_config.input_size[1]}."
                ) from error
            cause = str(error).strip().partition("\n")[0][:160].rstrip(".: ")
            remedy = "Check the connection, name a weights file with --model.weights, or set --model.pretrained false."
            if weights_path:
                raise UserError(
                    f"{weights_path} holds no weights of {self.name} ({cause}). Check --model.arch."
                ) from error
            raise UserError(f"Cannot download the weights of {self.name} ({cause}). {remedy}") from error
        if not class_count:
            self.model.load_state_dict(state)
            return None
        # Random logits would send large and meaningless gradients into the pretrained layers. Only the last layers
        # are zeroed: two consecutive zero layers block each other's gradient.
        zeros = {name: torch.zeros_like(self.model.get_parameter(name)) for name in output_names}
        self.model.load_state_dict(state | zeros)
        return {name: state[name] for name in output_names if source_class_count}

    def _read_weights(self, weights_path: Path) -> dict[str, Tensor]:
        """Return the state dict in `weights_path`, after checking that its keys match this architecture.

        If the class counts differ, timm itself loads whichever keys match, even those of another architecture.
        """
        from timm.models import load_state_dict

        weights = load_state_dict(str(weights_path), weights_only=True)
        expected_keys = _create_model_on_meta_device(self.name, 2).state_dict().keys()
        head_keys = expected_keys - _create_model_on_meta_device(self.name, 0).state_dict().keys()
        mismatched_keys = [
            key for key in (expected_keys ^ weights.keys()) - head_keys if not key.endswith("num_batches_tracked")
        ]
        if mismatched_keys:
            key = min(mismatched_keys)
            raise ValueError(f"{'unexpected' if key in weights else 'missing'} key {key}")
        return weights


def _find_per_class_parameter_names(name: str) -> list[str]:
    """Return the names of the parameters of the classifier `name` that have one row for each class."""
    reference_parameters = dict(_create_model_on_meta_device(name, 3).named_parameters())
    return [
        key
        for key, value in _create_model_on_meta_device(name, 2).named_parameters()
        if value.shape != reference_parameters[key].shape
    ]


def _create_model_on_meta_device(name: str, class_count: int) -> nn.Module:
    with torch.device("meta"), torch.random.fork_rng([]):
        return _create_model(name, num_classes=class_count)


@contextmanager
def _suppress_loading_warnings() -> Iterator[None]:
    """Drop timm's warning about the head that an encoder does not use."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("timm.models._builder")
    logger.addFilter(is_error)
    try:
        yield
    finally:
        logger.removeFilter(is_error)


def _create_model(name: str, **arguments: Any) -> Any:
    import timm

    return timm.create_model(name, **arguments)


def _get_pretrained_config(name: str) -> Any:
    import timm

    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        tagged_names = timm.list_models(f"{name.partition('.')[0]}.*", include_tags=True)
        raise create_unknown_name_error("set of weights", name, tagged_names) from None
