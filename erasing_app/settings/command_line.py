"""Splitting a command line into flags and their values."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

CONFIG_FLAGS = ("-c", "--config")

_FLAG_PATTERN = re.compile(r"--[^\s=]+(=.*)?|-[a-zA-Z](=.*)?", re.DOTALL)


class Option(NamedTuple):
    """A flag and the values that follow it. For values before the first flag, `flag` is empty."""

    flag: str
    values: list[str]

    def format_arguments(self) -> list[str]:
        """Return the command-line arguments that represent this option."""
        if not self.flag:
            return self.values
        if self.values and self.values[0].startswith("-"):
            return [f"{self.flag}={self.values[0]}", *self.values[1:]]
        return [self.flag, *self.values]


def split_options(arguments: Sequence[str]) -> list[Option]:
    """Group `arguments` by flag. `--flag=value` and `--flag value` give the same option."""
    options: list[Option] = []
    for argument in arguments:
        if _FLAG_PATTERN.fullmatch(argument):
            flag, separator, value = argument.partition("=")
            options.append(Option(flag, [value] if separator else []))
        elif options:
            options[-1].values.append(argument)
        else:
            options.append(Option("", [argument]))
    return options


def get_flag_values(options: Iterable[Option], *flags: str) -> list[str]:
    """Return the values that `options` give to any of `flags`, in order."""
    return [value for option in options if option.flag in flags for value in option.values]


def is_help_option(option: Option) -> bool:
    """Return whether `option` requests help, including the help of a class such as `--data.help`."""
    return option.flag in ("-h", "--help", "--help-all") or option.flag.endswith(".help")
