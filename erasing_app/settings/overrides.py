"""The order and the rules by which presets, files and flags override each other."""

from collections.abc import Sequence
from typing import Any

from erasing_app.errors import UserError, check_argument
from erasing_app.runs.migration import migrate_class_paths
from erasing_app.settings.command_line import CONFIG_FLAGS, Option, get_flag_values
from erasing_app.settings.comparison import flatten_settings
from erasing_app.settings.merging import merge_settings
from erasing_app.settings.presets import find_config_file, list_presets
from erasing_app.settings.yaml_loader import read_settings

SETTING_GROUPS = ("seed_everything", "trainer", "model", "data", "selection", "optimizer", "lr_scheduler")
"""The top-level keys that describe a run. All other flags belong to the command."""

_REQUIRED_GROUPS = ("model", "data")
_LENGTH_RESETS: dict[str, dict[str, Any]] = {
    "trainer.max_epochs": {"trainer.max_steps": -1},
    "trainer.max_steps": {"trainer.max_epochs": None},
}
"""For each setting of a run's length, the override that disables the other one."""


def is_settings_option(option: Option) -> bool:
    """Return whether `option` is `--config` or a flag in one of `SETTING_GROUPS`."""
    return option.flag in CONFIG_FLAGS or option.flag.removeprefix("--").partition(".")[0] in SETTING_GROUPS


def merge_options(options: Sequence[Option], stored_settings: dict[str, Any] | None = None) -> dict[str, Any]:
    """Apply the presets, files and flags in `options` to `stored_settings` in order, and return the result."""
    settings = merge_settings({}, stored_settings or {})
    flags = {option.flag for option in options}
    has_both_lengths = all(f"--{key}" in flags for key in _LENGTH_RESETS)
    arch_values = get_flag_values(options, "--model.arch", "--model.init_args.arch")
    selected_groups = {group for group in _REQUIRED_GROUPS if group in settings or f"--{group}" in flags}
    for option in options if selected_groups else _move_base_config_first(options):
        value = _get_single_value(option)
        if option.flag in CONFIG_FLAGS:
            overrides = _read_config(value, arch_values[-1] if arch_values else None)
            flat_overrides = flatten_settings(overrides)
            selected_groups |= {
                group for group in _REQUIRED_GROUPS if {group, f"{group}.class_path"} & flat_overrides.keys()
            }
            _validate_config(value, flat_overrides, selected_groups)
            resets = _get_setting_reset_overrides(flat_overrides)
        else:
            key = option.flag.removeprefix("--")
            overrides = {key: value}
            resets = {} if has_both_lengths else _LENGTH_RESETS.get(key, {})
        settings = merge_settings(merge_settings(settings, resets), overrides)
    return migrate_class_paths(settings)


def _move_base_config_first(options: Sequence[Option]) -> list[Option]:
    """Move the first `--config` to the front, so that flags typed before it override it too."""
    for index, option in enumerate(options):
        if option.flag in CONFIG_FLAGS:
            return [option, *options[:index], *options[index + 1 :]]
    return list(options)


def _get_single_value(option: Option) -> str:
    if option.flag in CONFIG_FLAGS and not any(option.values):
        raise UserError(f"{option.flag} needs a preset or a file. `erasing-app presets` lists the presets.")
    check_argument(option.values, f"{option.flag} needs a value.")
    if len(option.values) > 1:
        raise UserError(f"Unexpected argument {option.values[1]!r}. A preset or file needs -c before it; see --help.")
    return option.values[0]


def _read_config(name: str, arch: str | None) -> dict[str, Any]:
    """Read the preset or file `name`. A preset's `arch_options` are removed if `arch` is not the preset's network."""
    settings = read_settings(find_config_file(name))
    if arch and name in list_presets():
        model_arguments = settings.get("model", {}).get("init_args", {})
        if model_arguments.get("arch", arch) != arch:
            model_arguments.pop("arch_options", None)
    return settings


def _validate_config(name: str, flat_settings: dict[str, Any], selected_groups: set[str]) -> None:
    """Reject a group that YAML read as a string, and an override of a group that has no class in `selected_groups`."""
    for group in (*_REQUIRED_GROUPS, "trainer"):
        check_argument(
            ":" not in str(flat_settings.get(group)), f"{name}: under {group}, put a space after each colon."
        )
    changed_groups = {"data"} if name in list_presets() else {key.partition(".")[0] for key in flat_settings}
    check_argument(
        changed_groups & set(_REQUIRED_GROUPS) <= selected_groups,
        f"{name} only overrides settings, so a base preset must precede it: -c cifar10 -c {name}",
    )


def _get_setting_reset_overrides(flat_settings: dict[str, Any]) -> dict[str, Any]:
    """Return overrides that clear what a file replaces entirely: the length, and each feature whose class it names."""
    resets: dict[str, Any] = {}
    for key, reset in _LENGTH_RESETS.items():
        if key in flat_settings:
            resets |= reset
    features = ["selection"] if "data.class_path" in flat_settings else ["data.erasing", "data.generation", "selection"]
    return resets | {feature: None for feature in features if f"{feature}.class_path" in flat_settings}
