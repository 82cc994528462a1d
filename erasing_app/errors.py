"""The exceptions that the command line reports without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_CHOICES = 50


class UserError(ValueError):
    """Invalid settings or input files. The message states the cause and the remedy."""


def check_argument(condition: object, message: str) -> None:
    """Raise `UserError` with `message` if `condition` is false."""
    if not condition:
        raise UserError(message)


def create_unknown_name_error(category: str, name: str, known_names: Iterable[str]) -> UserError:
    """Return an error that suggests the closest of `known_names` to `name`, or lists them if there are few."""
    names = list(dict.fromkeys(known_names))
    close_matches = get_close_matches(name, names, n=1)
    choices = f"Choose from: {', '.join(names)}." if len(names) <= MAX_LISTED_CHOICES else "See --help."
    remedy = f"Did you mean {close_matches[0]!r}?" if close_matches else choices
    return UserError(f"Unknown {category} {name!r}. {remedy}")


class RunAbortedError(Exception):
    """A run that cannot continue. `message` states the cause and the remedy; the process exits with `exit_code`."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code
