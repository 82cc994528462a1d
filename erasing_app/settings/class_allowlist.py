"""Restricting the classes that the settings stored in a checkpoint may instantiate."""

from collections.abc import Collection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from erasing_app.errors import UserError, check_argument
from erasing_app.settings.type_hints import get_setting_types

_SCALAR_TYPES = (bool, int, float, str, Path, type(None))


def validate_class_paths(specification: Any, base: type, trusted: Collection[str], source: Path) -> None:
    """Reject a stored `{class_path, init_args}` unless it names a built-in subclass of `base` or a `trusted` class.

    The parser imports whatever a class-typed setting names, even as a bare string, so call this before parsing.
    """
    prefix = f"The settings in {source} are damaged"
    check_argument(
        isinstance(specification, dict) and isinstance(specification.get("class_path"), str),
        f"{prefix}: expected a mapping with a class_path.",
    )
    class_path = specification["class_path"]
    arguments = specification.get("init_args", {})
    is_trusted = class_path in trusted
    check_argument(
        is_trusted or class_path.startswith("erasing_app."),
        f"{source} needs the external class {class_path!r}. If you trust its code, add: --trust {class_path}",
    )
    try:
        cls = resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{source} needs the class {class_path!r}, which cannot be imported: {error}.") from error
    is_builtin = isinstance(cls, type) and issubclass(cls, base) and cls.__module__.startswith("erasing_app.")
    check_argument(is_builtin or is_trusted, f"{prefix}: {class_path!r} is not a subclass of {base.__name__}.")
    allowed_fields = {"class_path", "init_args", "dict_kwargs"} if is_trusted else {"class_path", "init_args"}
    check_argument(
        isinstance(arguments, dict) and specification.keys() <= allowed_fields,
        f"{prefix}: {class_path} must have only a class_path and a mapping init_args.",
    )
    setting_types = get_setting_types(cls)
    for key, value in arguments.items():
        check_argument(key in setting_types or is_trusted, f"{prefix}: {class_path} has no setting {key!r}.")
        if value is None or (is_trusted and not isinstance(value, dict | str)):
            continue
        classes = [hint for hint in setting_types.get(key, ()) if isinstance(hint, type) and hint not in _SCALAR_TYPES]
        if classes or (isinstance(value, dict) and "class_path" in value):
            validate_class_paths(value, classes[0] if classes else object, trusted, source)
