"""Terminal and JSON output for all commands."""

import json
import sys
from typing import TYPE_CHECKING, NoReturn

import msgspec

from raspireader_pad.verdict import Result

if TYPE_CHECKING:
    from raspireader_pad.evaluation.formatting import Table


def print_json(value: object) -> None:
    # Unlike msgspec, the standard encoder can escape file names that are not valid Unicode.
    print(json.dumps(value, default=msgspec.to_builtins, allow_nan=False), flush=True)


def escape_unprintable(text: object) -> str:
    """Escape line breaks and control characters, so that untrusted text cannot control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def print_table(table: "Table") -> None:
    """Print the first column left-aligned and the others right-aligned. An empty table prints nothing."""
    if not table.rows:
        return
    rows = [[escape_unprintable(cell) for cell in row] for row in (table.columns, *table.rows)]
    label_width, *cell_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    print()
    for label, *cells in rows:
        print("  ".join([label.ljust(label_width), *map(str.rjust, cells, cell_widths)]).rstrip())


def format_result(result: Result) -> str:
    """Format `result` as one line: the verdict, the score or reason, and the detail."""
    basis = (
        result.reason
        if result.score is None
        else f"score {result.score:.3f}, threshold {result.threshold:.3f}"
    )
    description = f"{basis}: {escape_unprintable(result.detail)}".removesuffix(": ")
    return f"{result.verdict:<5}  {description}{'  [simulated]' if result.simulated else ''}"


def exit_with_error(message: str, exit_status: int = 1) -> NoReturn:
    print(f"error: {escape_unprintable(message)}", file=sys.stderr)
    sys.exit(exit_status)
