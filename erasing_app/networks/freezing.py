"""Select the parameters of a timm network to freeze, based on the order in which the network uses them."""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves

MAX_STRIDE = 32
"""The value of `freeze` that freezes every block of a network with a single resolution."""
STEM_STRIDE = 4
"""The usual stride of a first stage. Before a coarser first stage, the stem replaces the early stages."""


class Stage(NamedTuple):
    """A stage's output stride, and the keys of all parameters on which its output depends."""

    stride: int
    parameter_keys: frozenset[str]


class LayerFreezePlan(NamedTuple):
    """The keys of the parameters to freeze, those that the next stage's output depends on, and a description."""

    parameter_keys: frozenset[str]
    next_stage_keys: frozenset[str]
    description: str


def normalize_parameter_name(name: str) -> str:
    """Return a name that is equal in a classifier and in timm's feature extractors, which wrap or flatten it."""
    return name.replace(".", "_").removeprefix("model_").removeprefix("body_")


def plan_layer_freezing(arch: str, stride: int) -> LayerFreezePlan:
    """Select the stages of `arch` up to `stride`; in a network with one resolution, `stride` / 32 of its blocks."""
    stem_keys, stages = trace_backbone_stages(arch)
    strides = [stage.stride for stage in stages]
    if stages and max(strides) < 2 * min(strides):
        stage_count = math.ceil(len(stages) * min(stride / MAX_STRIDE, 1))
        description = f"the input embedding and the first {stage_count} of {len(stages)} blocks"
    else:
        stage_count = sum(stage_stride <= stride for stage_stride in strides)
        description = f"the layers up to stride {strides[stage_count - 1]}" if stage_count else "the stem"
    if stage_count:
        keys = stages[stage_count - 1].parameter_keys
        return LayerFreezePlan(keys, stages[min(stage_count, len(stages) - 1)].parameter_keys, description)
    keys = stem_keys if stages and strides[0] > STEM_STRIDE else frozenset()
    return LayerFreezePlan(keys, keys, description)


@cache
def trace_backbone_stages(arch: str) -> tuple[frozenset[str], list[Stage]]:
    """Return the parameter keys of the stem, and the stages, from a forward pass of `arch` on the meta device."""
    import timm

    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]):
        with torch.device("meta"):
            model: Any = timm.create_model(arch).eval()
        images = torch.empty(1, *model.pretrained_cfg["input_size"], device="meta")
        strides = _get_stage_strides(model)
        stem_nodes, stage_nodes = _record_stage_autograd_nodes(model, images, strides)
        if not stage_nodes and hasattr(model, "forward_intermediates"):
            # The `feature_info` of some families names modules that do not exist.
            outputs = model.forward_intermediates(images, intermediates_only=True)
            stage_nodes = dict(zip(strides, map(_get_autograd_nodes, outputs), strict=False))
    stages = [
        Stage(strides[name], _find_reachable_parameter_keys(model, stage_nodes[name]))
        for name in strides
        if name in stage_nodes
    ]
    return _find_reachable_parameter_keys(model, stem_nodes), stages


def find_layers_declared_up_to_stride(model: nn.Module, stride: int) -> list[nn.Module]:
    """Return the last stage of `model` up to `stride`, and the modules that are declared before it."""
    stages = getattr(model, "feature_info", [])
    early_stage_names = [stage["module"] for stage in getattr(stages, "info", stages) if stage["reduction"] <= stride]
    # A feature extractor has its stages' names flattened.
    modules = {name.replace(".", "_"): module for name, module in model.named_modules() if name}
    if not early_stage_names or (last_stage := modules.get(early_stage_names[-1].replace(".", "_"))) is None:
        return []
    declared_modules = list(modules.values())
    return [
        *(
            module
            for module in declared_modules[: declared_modules.index(last_stage)]
            if last_stage not in module.modules()
        ),
        last_stage,
    ]


def _get_stage_strides(model: Any) -> dict[str, int]:
    """Return the stride of each stage by module name. A module with several outputs has the stride of its last."""
    features = getattr(model.feature_info, "info", model.feature_info)
    if hasattr(model, "parallel_blocks"):
        # CoaT lists these final blocks, which mix all resolutions, as every stage but its first.
        return {f"serial_blocks{index}": feature["reduction"] for index, feature in enumerate(features, 1)}
    return {feature["module"]: feature["reduction"] for feature in features}


def _record_stage_autograd_nodes(
    model: nn.Module, images: Tensor, stage_names: Iterable[str]
) -> tuple[list[Node], dict[str, list[Node]]]:
    """Run `model`, and return the autograd nodes of the first stage's input and of each stage's output."""
    # Encoders wrap their blocks, and `feature_info` may omit the wrapper's name.
    modules = dict(getattr(model, "encoder", model).named_modules()) | dict(model.named_modules())
    input_nodes: list[list[Node]] = []
    output_nodes: dict[str, list[Node]] = {}
    for name in stage_names:
        if name and name in modules:
            # A ModuleList is never called: its children are, in order.
            stage_modules = (
                list(modules[name].children()) if isinstance(modules[name], nn.ModuleList) else [modules[name]]
            )
            stage_modules[0].register_forward_pre_hook(
                lambda _, inputs: input_nodes.append(_get_autograd_nodes(inputs))
            )
            stage_modules[-1].register_forward_hook(
                lambda _, inputs, outputs, name=name: output_nodes.update({name: _get_autograd_nodes(outputs)})
            )
    model(images)
    return next(iter(input_nodes), []), output_nodes


def _get_autograd_nodes(values: Any) -> list[Node]:
    return [value.grad_fn for value in tree_leaves(values) if isinstance(value, Tensor) and value.grad_fn]


def _find_reachable_parameter_keys(model: nn.Module, nodes: list[Node]) -> frozenset[str]:
    """Return the keys of the parameters of `model` that are reachable from the autograd `nodes`."""
    visited = set(nodes)
    pending = list(nodes)
    while pending:
        parents = {parent for parent, _ in pending.pop().next_functions if parent is not None} - visited
        visited |= parents
        pending += parents
    leaves = {getattr(node, "variable", None) for node in visited}
    named_parameters = model.named_parameters(remove_duplicate=False)
    return frozenset(normalize_parameter_name(name) for name, parameter in named_parameters if parameter in leaves)
