"""The callback that Typer runs before every command."""

from typing import Annotated

import typer

from raspireader_pad.cli.console_log import configure_logging


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("raspireader-pad"))
        raise typer.Exit


def prepare_command(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Run before every command. The parameter declares the global `--version` option."""
    configure_logging()
