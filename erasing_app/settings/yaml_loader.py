"""Strict YAML loading: duplicate keys are rejected, sizes are limited, and ambiguous scalars stay strings."""

import re
from pathlib import Path
from typing import Any

import yaml

from erasing_app.errors import UserError, check_argument
from erasing_app.runs.migration import migrate_class_paths

MAX_BYTES = 2**18
MAX_VALUE_COUNT = 50_000
MAX_DEPTH = 32


class _SettingsLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                seen_keys.add(key.value)
                if key.value != "<<":  # keys are strings, including `off` and `20`
                    key.tag = self.DEFAULT_SCALAR_TAG
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > MAX_VALUE_COUNT:  # nested merge keys grow exponentially
            raise yaml.MarkedYAMLError(problem="too many merged keys", problem_mark=node.start_mark)

    def construct_float(self, node: Any) -> float | str:
        return node.value if ":" in node.value else self.construct_yaml_float(node)

    def construct_integer(self, node: Any) -> int | str:
        if ":" in node.value:  # a duration such as 12:00:00, which YAML 1.1 reads in base 60
            return node.value
        return int(node.value) if node.value.lstrip("-+").isdecimal() else self.construct_yaml_int(node)


# YAML 1.1 reads 1e-3 as a string, 010 as 8 and 2027-01-04 as a date. Read them as a float, 10 and a string.
_SettingsLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d\.?[eE][-+]?\d+$"), "-+.0123456789"
)
_SettingsLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_SettingsLoader.add_constructor("tag:yaml.org,2002:int", _SettingsLoader.construct_integer)
_SettingsLoader.add_constructor("tag:yaml.org,2002:float", _SettingsLoader.construct_float)


def parse_yaml_value(text: str) -> Any:
    """Return the YAML value of a flag's `text`, or `text` itself if it is not valid YAML."""
    try:
        value = yaml.load(text, _SettingsLoader)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError):
        return text
    validate_settings_tree(value, "the command line")
    return value


def read_settings(path: Path) -> dict[str, Any]:
    """Return the settings in the YAML file at `path`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    check_argument(
        len(content) <= MAX_BYTES, f"{path} exceeds the limit of {MAX_BYTES // 1024} KiB for a configuration file."
    )
    try:
        settings = yaml.load(content, _SettingsLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        hint += (
            " It contains no-break spaces; replace them with ASCII spaces."
            if "\N{NO-BREAK SPACE}".encode() in content
            else ""
        )
        raise UserError(f"{path}{line}: {error.problem}.{hint} Fix the file and try again.") from error
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path} is not UTF-8 text (at byte {error.position}). Save it as UTF-8.") from error
    except (ValueError, LookupError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} contains a value that cannot be read ({error}).") from error
    check_argument(
        isinstance(settings, dict), f"{path} contains no settings. `erasing-app presets NAME` prints an example."
    )
    validate_settings_tree(settings, str(path))
    return migrate_class_paths(settings)


def validate_settings_tree(settings: object, source: str) -> None:
    """Reject `settings` unless it is a small tree of scalars. YAML aliases can make a short file huge or cyclic."""
    pending = [(settings, 0)]
    for _ in range(MAX_VALUE_COUNT):
        if not pending:
            return
        value, depth = pending.pop()
        check_argument(
            depth < MAX_DEPTH, f"The settings in {source} are nested too deeply (limit: {MAX_DEPTH} levels)."
        )
        if isinstance(value, dict):
            check_argument(
                all(isinstance(key, str) for key in value), f"The keys of settings in {source} must be strings."
            )
            value = list(value.values())
        if isinstance(value, list | tuple):
            pending += [(item, depth + 1) for item in value]
        else:
            check_argument(
                value is None or isinstance(value, str | int | float),
                f"{source} contains a value of the unsupported type {type(value).__name__}.",
            )
        if len(pending) > MAX_VALUE_COUNT:
            break
    raise UserError(f"{source} contains more than {MAX_VALUE_COUNT:,} values.")
