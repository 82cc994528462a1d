"""The types of a class's settings, read from the type hints of its constructors."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Any, get_args, get_origin, get_type_hints

from erasing_app.errors import UserError
from erasing_app.structures.spec import Spec


def get_setting_types(cls: type, package: str = "") -> dict[str, list[Any]]:
    """Return the leaf types of each constructor parameter of `cls` and its bases, for the classes in `package`."""
    classes = (base for base in reversed(cls.__mro__) if base.__module__.startswith(package))
    constructors = (vars(base)["__init__"] for base in classes if "__init__" in vars(base))
    hints = {key: hint for constructor in constructors for key, hint in get_type_hints(constructor).items()}
    return {key: list(_iterate_leaf_types(hint)) for key, hint in hints.items() if key not in ("return", "kwargs")}


def reject_null_values(settings: Mapping[str, Any], types: Mapping[str, list[Any]], prefix: str = "--") -> None:
    """Raise `UserError` for each null in `settings` that `types` does not allow.

    The parser accepts null for any setting, and YAML reads a key without a value as null.
    """
    for key, value in settings.items():
        # A Spec is null until it is linked from the data module.
        if value is None and key in types and not {type(None), Spec} & set(types[key]):
            raise UserError(f"{prefix}{key} is empty. Give it a value, or omit it.")
        if isinstance(value, Mapping) and "class_path" in value:
            argument_types = get_setting_types(resolve_name(value["class_path"]), "erasing_app.")
            reject_null_values(value.get("init_args", {}), argument_types, f"{prefix}{key}.")


def _iterate_leaf_types(hint: Any) -> Iterator[Any]:
    if get_origin(hint) is None:
        yield hint
    for argument in get_args(hint):
        yield from _iterate_leaf_types(argument)
