"""Option types that several command modules use."""

from pathlib import Path
from typing import Annotated

import typer

from raspireader_pad.config import DEFAULT_CONFIG, DEFAULT_STATE_DIR

_MIN_FDR = 1e-9


def _validate_fdr(fdr: float) -> float:
    if not _MIN_FDR <= fdr < 1:
        raise typer.BadParameter(
            f"expected a fraction from {_MIN_FDR:g} to below 1, such as 0.002 for 0.2%, got {fdr:g}"
        )
    return fdr


# Typer cannot resolve aliases declared with the `type` statement.
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help=f"Configuration file; options override it. Default: {DEFAULT_CONFIG}"
    ),
]
FdrOption = Annotated[
    float,
    typer.Option(
        "--fdr",
        callback=_validate_fdr,
        help="The fraction of live presentations rejected at which TDR is reported.",
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON on standard output.")]
ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="MODEL", help="A model directory, or 'demo'. Default: the installed model."
    ),
]
ReaderOption = Annotated[
    str | None,
    typer.Option("--reader", metavar="READER", help="picamera (the default), replay:PATH or simulated."),
]
SeedOption = Annotated[
    int, typer.Option("--seed", min=0, max=2**32 - 1, help="The same seed gives the same result.")
]
StateDirOption = Annotated[
    str | None,
    typer.Option(
        "--state-dir",
        metavar="DIR",
        help=f"Directory of the models and the audit trail. Default: {DEFAULT_STATE_DIR}",
    ),
]
SubjectPatternOption = Annotated[
    str | None,
    typer.Option(
        "--subject-pattern",
        metavar="REGEX",
        help="Its first group is the person, in each name or else each path. Default: inferred.",
    ),
]
