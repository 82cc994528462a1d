"""Merging nested settings, including class specifications of the form `{class_path, init_args}`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from erasing_app.errors import check_argument
from erasing_app.settings.class_lookup import list_class_settings
from erasing_app.settings.presets import CONFIG_EXTENSIONS
from erasing_app.settings.yaml_loader import parse_yaml_value, read_settings

CLASS_KEYS = ("model", "data", "data.erasing", "data.generation", "selection", "optimizer", "lr_scheduler")
"""The settings whose value is a class specification, even if `class_path` or `init_args` is omitted."""

_GROUP_KEYS = ("", "trainer")
_CLASS_FIELDS = ("class_path", "init_args", "dict_kwargs")


def merge_settings(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with `overrides` applied. Neither argument is modified.

    Groups and class specifications are merged key by key; other values, such as `arch_options`, are replaced. A key of
    `overrides` may be dotted, may omit `init_args`, and appends to a list if it ends in `+`. Values that are strings
    stay strings: the parser converts them to the type of their setting.
    """
    return _merge_value(settings, overrides, "")


def _merge_value(current: Any, value: Any, key: str) -> Any:
    """Return the value of the setting `key` after `value` is applied to `current`."""
    if not (key in _GROUP_KEYS or key in CLASS_KEYS or _is_class_specification(current)):
        return value
    value = _parse_setting_value(value)
    if key in _GROUP_KEYS:
        value = {} if value is None else value
        check_argument(isinstance(value, dict), f"--{key} must be a mapping or a YAML file, got {value!r}.")
    if isinstance(value, str) and (key in CLASS_KEYS or list_class_settings(value)):
        value = {"class_path": value}
    if not isinstance(value, dict):
        return value
    for name in sorted(value, key=lambda name: name != "class_path"):
        current = _merge_nested_value(current, name.split("."), value[name], key)
    return {} if current is None else current


def _merge_nested_value(current: Any, names: Sequence[str], value: Any, key: str) -> Any:
    """Return `current`, the value of the setting `key`, after `value` is applied at the path `names` inside it."""
    current = _parse_setting_value(current)
    if isinstance(current, list) and current:
        return [*current[:-1], _merge_nested_value(current[-1], names, value, key)]
    if isinstance(current, str):
        current = {"class_path": current}
    if not isinstance(current, dict):
        current = {}
    if key not in _GROUP_KEYS and (key in CLASS_KEYS or "class_path" in current or names[0] in _CLASS_FIELDS):
        return _merge_into_class_specification(current, names, value, key)
    return _merge_into_mapping(current, names, value, key)


def _merge_into_mapping(mapping: dict[str, Any], names: Sequence[str], value: Any, key: str) -> dict[str, Any]:
    name, *inner_names = names
    inner_key = f"{key}.{name}" if key else name
    if inner_names:
        return mapping | {name: _merge_nested_value(mapping.get(name), inner_names, value, inner_key)}
    if name.endswith("+"):
        name = name.removesuffix("+")
        return mapping | {name: [*_parse_setting_list(mapping.get(name)), *_parse_setting_list(value)]}
    return mapping | {name: _merge_value(mapping.get(name), value, inner_key)}


def _merge_into_class_specification(
    specification: dict[str, Any], names: Sequence[str], value: Any, key: str
) -> dict[str, Any]:
    if list(names) == ["class_path"]:
        return _replace_class_path_setting(specification, value)
    field = "init_args"
    if names[0] in ("init_args", "dict_kwargs"):
        field, *names = names
    arguments = specification.get(field) or {}
    if names:
        return specification | {field: _merge_into_mapping(arguments, names, value, key)}
    overrides = _parse_setting_value(value) or {}
    check_argument(isinstance(overrides, dict), f"--{key}.{field} must be a mapping, got {value!r}.")
    for name, item in overrides.items():
        arguments = _merge_into_mapping(arguments, name.split("."), item, key)
    return specification | {field: arguments}


def _replace_class_path_setting(specification: dict[str, Any], class_path: Any) -> dict[str, Any]:
    """Set `class_path`, and remove the arguments that the previous class accepts and the new class does not."""
    previous_path = specification.get("class_path", class_path)
    if previous_path == class_path:
        return specification | {"class_path": class_path}
    removed_names = set(list_class_settings(str(previous_path))) - set(list_class_settings(str(class_path)))
    arguments = specification.get("init_args", {})
    kept_arguments = {name: value for name, value in arguments.items() if name not in removed_names}
    return {"class_path": class_path, "init_args": kept_arguments}


def _is_class_specification(value: Any) -> bool:
    return isinstance(value, dict) and "class_path" in value


def _parse_setting_value(value: Any) -> Any:
    """Parse a string as YAML, or read the configuration file that it names. Return other values unchanged."""
    if not isinstance(value, str):
        return value
    if value.endswith(CONFIG_EXTENSIONS) and Path(value).is_file():
        return read_settings(Path(value))
    return parse_yaml_value(value)


def _parse_setting_list(value: Any) -> list[Any]:
    value = _parse_setting_value(value)
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
