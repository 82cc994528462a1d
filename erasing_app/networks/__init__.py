"""The network registry. Each network takes normalized, channels-last floats (N,C,H,W)."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import nn

from erasing_app.errors import UserError, check_argument, create_unknown_name_error
from erasing_app.networks import timm_models
from erasing_app.networks.brisk import build_brisk
from erasing_app.networks.glance import build_glance
from erasing_app.networks.maxout import build_maxout, build_maxout_segmentation
from erasing_app.networks.preact_resnet import build_preact_resnet_18, build_wide_resnet
from erasing_app.networks.resnet import build_resnet, build_resnext
from erasing_app.networks.swift import build_swift
from erasing_app.networks.unet import build_unet

# A builder takes (in_channels, image_size, output_count); its keyword-only parameters are the network's options.
NETWORKS: dict[str, Callable[..., nn.Module]] = {
    **{f"resnet-{depth}": partial(build_resnet, depth) for depth in (20, 32, 44, 56, 110)},
    "preact-resnet-18": build_preact_resnet_18,
    "wrn-28-10": partial(build_wide_resnet, 28, 10),
    "resnext-29-8x64": partial(build_resnext, 29, 8, 64),
    "swift": build_swift,
    "brisk": build_brisk,
    "glance": build_glance,
    "maxout": build_maxout,
    "maxout-segmentation": build_maxout_segmentation,
    "unet": build_unet,
}
SEGMENTATION_NETWORKS = {"maxout-segmentation", "unet"}
"""The networks that output logits for each pixel."""


def get_input_config(name: str | None) -> timm_models.InputConfig:
    """Return the input preprocessing that the network `name` expects."""
    return timm_models.get_input_config(name) if name and is_timm_model(name) else timm_models.InputConfig()


def is_timm_model(name: str) -> bool:
    """Return whether `name` refers to a timm model rather than a built-in network."""
    return name not in NETWORKS and timm_models.is_registered_timm_model(name)


def build_network(
    name: str, in_channels: int, image_size: tuple[int, int], output_count: int, dense: bool = False, /, **options: Any
) -> nn.Module:
    """Build the network `name` for images with `in_channels` and `image_size` (height, width).

    It has `output_count` outputs. If `dense` is true, a timm model gets a decoder and has these outputs for each pixel.
    """
    if is_timm_model(name):
        builder: Callable[..., nn.Module] = partial(
            timm_models.build_segmentation_model if dense else timm_models.build_classifier, name
        )
    elif name in NETWORKS:
        builder = NETWORKS[name]
    else:
        builtin_matches = get_close_matches(name, NETWORKS, n=1, cutoff=0.85)
        if timm_matches := _suggest_timm_names(name, fuzzy=not builtin_matches):
            raise create_unknown_name_error("network", name, timm_matches)
        raise UserError(f"{create_unknown_name_error('network', name, NETWORKS)} Any timm model name is also valid.")
    return _call_network_builder(builder, name, (in_channels, image_size, output_count), options)


def build_with_backbone(builder: Callable[..., nn.Module], name: str, /, *arguments: Any, **options: Any) -> nn.Module:
    """Return `builder(name, *arguments, **options)`, after validating the timm model `name` and the `options`."""
    if name in NETWORKS:
        raise UserError(f"{name} cannot be a backbone. Set --model.arch to a timm model name, such as resnet18.")
    if not timm_models.is_registered_timm_model(name):
        raise create_unknown_name_error(
            "network", name, _suggest_timm_names(name) or ["resnet18", "resnet50", "any other timm model"]
        )
    return _call_network_builder(partial(builder, name), name, arguments, options)


def _suggest_timm_names(name: str, fuzzy: bool = True) -> list[str]:
    """Return at most one timm model name: `name` without hyphens or else, if `fuzzy`, the closest match."""
    if timm_models.is_registered_timm_model(unhyphenated_name := name.replace("-", "")):
        return [unhyphenated_name]
    return get_close_matches(name, timm_models.list_timm_models(), n=1) if fuzzy else []


def _call_network_builder(
    builder: Callable[..., nn.Module], name: str, arguments: tuple[Any, ...], options: dict[str, Any]
) -> nn.Module:
    defaults = {
        key: parameter.default
        for key, parameter in signature(builder).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    for key, value in options.items():
        check_argument(defaults, f"{name} takes no options, but got {key!r}. Set --model.arch_options '{{}}'.")
        if key not in defaults:
            raise create_unknown_name_error(f"option of {name}", key, defaults)
        option_type = type(defaults[key])
        if option_type in (bool, int, float, str):
            has_valid_type = type(value) is option_type or (option_type is float and type(value) is int)
            check_argument(
                has_valid_type,
                f"Option {key} of {name} must be of type {option_type.__name__}, "
                f"such as {defaults[key]!r}, got {value!r}.",
            )
    network = builder(*arguments, **options)
    return network.to(memory_format=torch.channels_last)
