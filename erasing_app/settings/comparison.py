"""Comparing the settings of two runs."""

from collections.abc import Mapping
from typing import Any

RUNTIME_ONLY_KEYS = (
    "data.root",
    "data.num_workers",
    "model.cuda_graph",
    "trainer.accelerator",
    "trainer.default_root_dir",
    "trainer.devices",
    "trainer.enable_model_summary",
    "trainer.enable_progress_bar",
    "trainer.log_every_n_steps",
    "trainer.logger",
    "trainer.num_nodes",
    "trainer.profiler",
    "trainer.strategy",
)
"""The settings that describe where and how a run is executed. They may change when it is resumed."""


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested `settings` under dotted keys without `init_args`, such as `data.erasing.p`."""
    flat_settings: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat_settings |= flatten_settings(value, prefix if key == "init_args" else f"{prefix}{key}.")
        elif key != "init_args":
            flat_settings[f"{prefix}{key}".replace(".init_args.", ".")] = value
    return flat_settings


def diff_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each setting that differs, except for `RUNTIME_ONLY_KEYS`."""
    old_values = flatten_settings(old)
    new_values = flatten_settings(new)
    changes = {
        key: (old_values.get(key), new_values.get(key))
        for key in old_values | new_values
        if old_values.get(key) != new_values.get(key) and not _is_setting_added_by_later_version(key, old_values)
    }
    # If a class changed, report only that, and not each of its arguments.
    replaced_keys = [key.removesuffix(".class_path") for key in changes if key.endswith(".class_path")]
    return {
        key: values
        for key, values in changes.items()
        if not is_runtime_only_key(key)
        and not any(_is_setting_key_under(key, parent) and key != f"{parent}.class_path" for parent in replaced_keys)
    }


def is_runtime_only_key(key: str) -> bool:
    return any(_is_setting_key_under(key, parent) for parent in RUNTIME_ONLY_KEYS)


def _is_setting_added_by_later_version(key: str, old_values: Mapping[str, Any]) -> bool:
    """A run stores every setting of the trainer and of its classes, so a missing one did not exist yet."""
    parent = key.rpartition(".")[0]
    return key not in old_values and (parent == "trainer" or f"{parent}.class_path" in old_values)


def _is_setting_key_under(key: str, parent: str) -> bool:
    return key == parent or key.startswith(f"{parent}.")
