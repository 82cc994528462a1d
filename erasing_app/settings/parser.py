"""The argument parser, and the translation of its errors into short messages."""

import re
from argparse import ArgumentError
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from jsonargparse import Namespace, set_parsing_settings
from jsonargparse._common import subclasses_enabled_types
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from erasing_app.errors import UserError, create_unknown_name_error
from erasing_app.structures.spec import Spec

SPEC_KEY = "model.init_args.spec"

_MESSAGE_REPLACEMENTS = {
    r"a typing\.Literal\[(.*?)\]": r"one of \1",
    r"a <class 'int'>": "an integer",
    r"<class 'float'>": "number",
    r"<class 'bool'>": "boolean (true or false)",
    r"<class '(collections\.abc\.Sequence|list|tuple)'>": "list, such as [1, 2]",
    r"\. Got value: .*": "",
}
_UNKNOWN_NAME_PATTERN = re.compile(
    r"[Uu]nrecognized arguments: (\S+)"
    r"|(?:Option|Key|key|option) '([^']+)' is not (?:accepted|expected)"
    r"|does not accept option '([^']+)'"
)
_IGNORED_PREFIXES = (
    "Parser key",
    "Problem with given",
    "Does not validate",
    "Subtypes",
    "Errors",
    "Given value",
    "Got value",
)


class Parser(LightningArgumentParser):
    """Lightning's parser, raising instead of exiting, and without abbreviations: `--trainer.max` is ambiguous."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "allow_abbrev": False, "exit_on_error": False})

    def add_trainer_arguments(self) -> None:
        """Add the `--trainer.*` flags. They are instantiated as arguments of a `Trainer`, not as the `Trainer`."""
        # 1 is one batch and 1.0 is all. `typing` caches unions, so Lightning's annotation may try float before int.
        limits = {f"limit_{split}_batches": split for split in ("train", "val", "test", "predict")}
        self.add_class_arguments(
            Trainer, "trainer", skip=set(limits), fail_untyped=False, instantiate=False, sub_configs=True
        )
        for name, split in limits.items():
            description = f"The number (integer) or fraction (float) of {split} batches to use."
            self.add_argument(f"--trainer.{name}", type=int | float | None, help=description)

    def list_flags(self) -> list[str]:
        """Return the flags that do not depend on a selected class."""
        return list(self._option_string_actions)

    def dump(self, config: Namespace, *args: Any, **kwargs: Any) -> str:
        """Serialize `config` with its linked `data.arch`, which runs store, but without the model's `spec`."""
        config = config.clone()
        config.pop(SPEC_KEY, None)
        with _treat_spec_as_value():
            return super().dump(config, *args, **{**kwargs, "skip_link_targets": False})


@contextmanager
def translate_parser_errors(known_flags: Iterable[str] = ()) -> Iterator[None]:
    """Convert an error in parsing settings, or in instantiating classes from them, into a `UserError`.

    Args:
        known_flags: The candidates for a suggestion. They are iterated only if a flag is unknown.
    """
    try:
        with _treat_spec_as_value():
            yield
    except UserError:
        raise
    except (ArgumentError, ValueError, TypeError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, UserError):
            cause = cause.__cause__ or cause.__context__
        if cause:
            raise cause from None
        if not isinstance(error, ArgumentError):
            raise
        raise _create_user_error(str(error), known_flags) from error


@contextmanager
def _treat_spec_as_value() -> Iterator[None]:
    """Parse a `Spec` as one value and not as a group of settings, so that it can be passed or linked to a task."""
    was_enabled = Spec in subclasses_enabled_types
    set_parsing_settings(subclasses_enabled=[Spec])
    try:
        yield
    finally:
        if not was_enabled:
            subclasses_enabled_types.discard(Spec)  # jsonargparse has no public way to undo the setting


def _create_user_error(message: str, known_flags: Iterable[str]) -> UserError:
    """Reduce the nested `message` of jsonargparse to the flag, the value and at most three reasons."""
    keys = re.findall(r'Parser key "([^"]+)"', message)
    if match := _UNKNOWN_NAME_PATTERN.search(message):
        name = next(filter(None, match.groups())).partition("=")[0]
        if match[1] and not name.startswith("-"):
            return UserError(f"Unexpected argument {name!r}. A preset or file needs -c before it; see --help.")
        groups = re.findall(r"Group '([^']+)'", message)
        return create_unknown_name_error("setting", _format_flag([*keys, *groups, name.lstrip("-")]), known_flags)
    flag = _format_flag(keys)
    if flag == "--data.erasing" and "{'init_args'" in message:
        return UserError(f"{flag} is off, so it has no settings. Enable it first, for example with -c with/erasing.")
    values = re.findall(r"(?:Given|Got) value: ([^{\n]{1,59})$", message, re.MULTILINE)
    if keys and values[:1] == ["None"]:
        return UserError(f"{flag} is empty. Give it a value, or omit it.")
    for pattern, replacement in _MESSAGE_REPLACEMENTS.items():
        message = re.sub(pattern, replacement, message)
    lines = [line.strip(" -") for line in message.splitlines()]
    reasons = [line for line in lines if line and not line.startswith(_IGNORED_PREFIXES) and "NoneType" not in line]
    explanation = "\n  ".join(line[:200] for line in list(dict.fromkeys(reasons))[:3])
    if not keys:
        return UserError(explanation)
    subject = f"{flag} {values[0]}" if values else flag
    return UserError(f"{subject} is not valid:\n  {explanation}")


def _format_flag(keys: Iterable[str]) -> str:
    return "--" + ".".join(keys).replace(".init_args", "")
