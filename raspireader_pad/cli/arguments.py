"""Parse the valid arguments of `ask` and `serve`, which cannot afford to load Typer."""

from collections.abc import Callable, Mapping
from typing import Any

OptionTable = Mapping[str, tuple[str, Callable[[str], Any]]]  # option -> parameter, converter of its value


def parse_arguments(
    arguments: list[str], flags: Mapping[str, str], options: OptionTable
) -> dict[str, Any] | None:
    """Return the parameters by name, or None if Typer must show help or a usage error."""
    parameters: dict[str, Any] = {}
    remaining = iter(arguments)
    try:
        for argument in remaining:
            if argument in flags:
                parameters[flags[argument]] = True
            else:
                option, separator, text = argument.partition("=")
                name, convert_value = options[option]
                parameters[name] = convert_value(text if separator else next(remaining))
    except (KeyError, ValueError, StopIteration):
        return None
    return parameters
