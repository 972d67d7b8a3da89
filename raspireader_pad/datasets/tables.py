"""Parse CSV files as spreadsheets export them. Used for manifests and score files."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from raspireader_pad.datasets.columns import LABEL_BY_BOOLEAN_COLUMN, find_column_key, normalize_column_name
from raspireader_pad.datasets.metadata import TEXT_FIELDS, parse_label
from raspireader_pad.errors import DataError
from raspireader_pad.filesystem import FileTooLargeError, read_bounded
from raspireader_pad.presentation import Label

MAX_TABLE_BYTES = 64 * 2**20
_MAX_HEADER_LINE_NUMBER = 50
_DELIMITERS = ",;\t|"
_MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"}
_GIVEN_NAMES = {"Na", "Nan"}  # no program writes a missing value in this letter case
_BOOLEAN_VALUES = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?")
# The separator of such a number, as in 1,234, may be a decimal or a thousands separator.
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class MissingColumnsError(DataError):
    """The file has no header line with all the required columns."""


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """`cells` has every requested column, stripped of whitespace; a blank cell or an absent column is ""."""

    path: Path
    line_number: int
    delimiter: str
    cells: dict[str, str]

    def get_text(self, column: str) -> str | None:
        return self.cells[column] or None

    def parse_label(self) -> Label | None:
        try:
            return parse_label(self.cells["label"]) if self.cells["label"] else None
        except ValueError as error:
            raise self.create_error(str(error)) from None

    def create_error(self, message: str) -> DataError:
        return DataError(f"{self.path}, line {self.line_number}: {message}")


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    column_keys: dict[str, str]  # the normalised header name of each requested column that is present
    warnings: list[str]


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """Read the rows after the first line that has every `required` column, or a synonym of it."""
    lines = io.StringIO(read_text(path), newline="")
    header_line_number, delimiter, header = _find_header(path, lines, required)
    header_keys = [normalize_column_name(name) for name in header]
    columns = (*required, *optional)
    column_keys = {column: key for column in columns if (key := find_column_key(column, header_keys))}
    for key in column_keys.values():
        if header_keys.count(key) > 1:
            raise DataError(f"{path}, line {header_line_number}: two columns are named {key!r}; remove one")
    column_indices = {column: header_keys.index(key) for column, key in column_keys.items()}
    column_count = max(index for index, name in enumerate(header) if name) + 1
    blank_cells = dict.fromkeys(columns, "")

    rows = []
    for line_number, cells in _parse_records(path, lines, delimiter, header_line_number):
        named_cells = {column: cells[index] for column, index in column_indices.items() if index < len(cells)}
        row = Row(path, line_number, delimiter, blank_cells | named_cells)
        if any(cells[column_count:]):
            raise row.create_error(
                f"it has more cells ({len(cells)}) than the header has columns ({column_count}); "
                f"quote any value that contains {delimiter!r}, or name the last column"
            )
        repeats_header = all(
            normalize_column_name(row.cells[column]) == column_keys[column] for column in required
        )
        if any(cells) and not repeats_header:
            _normalize_cells(row, column_keys)
            rows.append(row)
    unused_names = [
        name for index, name in enumerate(header) if name and index not in column_indices.values()
    ]
    warning = (
        f"Unused columns in {path.name!r}: {', '.join(map(repr, unused_names))}. "
        f"The columns that are read are {', '.join(columns)}."
    )
    return Table(rows, column_keys, [warning] if unused_names else [])


def _normalize_cells(row: Row, column_keys: dict[str, str]) -> None:
    """Blank the markers of missing values, and convert a boolean label to its name."""
    for column in column_keys.keys() & {*TEXT_FIELDS, "scenario", "simulated"}:
        text = row.cells[column]
        if text == "-" or (text.casefold() in _MISSING_VALUES and text not in _GIVEN_NAMES):
            row.cells[column] = ""
    if (true_label := LABEL_BY_BOOLEAN_COLUMN.get(column_keys.get("label", ""))) and row.cells["label"]:
        value = _BOOLEAN_VALUES.get(row.cells["label"].casefold())
        if value is None:
            raise row.create_error(f"label {row.cells['label']!r} is not true or false")
        row.cells["label"] = "live" if value == (true_label == "live") else "spoof"


def parse_numbers(rows: Sequence[Row], column: str) -> list[float | None]:
    """Parse a column of finite numbers, with None for a missing value.

    The column is parsed as a whole because its other values show which decimal separator it uses.
    """
    texts = [row.cells[column].casefold().replace("−", "-") for row in rows]
    unambiguous_texts = [text for text in texts if not _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text)]
    decimal_separators = {
        separator for separator in ".," if any(separator in text for text in unambiguous_texts)
    }
    return [
        _parse_number(row, column, text, decimal_separators) for row, text in zip(rows, texts, strict=True)
    ]


def _parse_number(row: Row, column: str, text: str, decimal_separators: set[str]) -> float | None:
    if text in _MISSING_VALUES:
        return None
    digits = text.removesuffix("%").rstrip()
    if not _NUMBER_PATTERN.fullmatch(digits) or not math.isfinite(value := float(digits.replace(",", "."))):
        raise row.create_error(
            f"{column} {row.cells[column]!r} is not a finite number; "
            "write one such as 0.25, without units or thousands separators"
        )
    if _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
        default_separator = "," if row.delimiter == ";" else "."
        if (decimal_separators or {default_separator}) != {text[-4]}:
            raise row.create_error(
                f"{column} {row.cells[column]!r} could be a fraction or a thousand; "
                "use one decimal separator throughout, and no thousands separators"
            )
    return value / 100 if text.endswith("%") else value


def read_text(path: Path) -> str:
    try:
        return read_bounded(path, MAX_TABLE_BYTES).decode("utf-8-sig")
    except FileTooLargeError:
        raise DataError(
            f"{path} is larger than the limit of {MAX_TABLE_BYTES >> 20} MiB for a table"
        ) from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise DataError(f'{path} is not UTF-8 text; save it from the spreadsheet as "CSV UTF-8"') from None


def _find_header(path: Path, lines: Iterator[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """Consume `lines` through the header, and return its line number, delimiter and column names.

    The delimiter is the one that yields the required columns. csv.Sniffer cannot skip title lines.
    """
    fewest_missing = list(required)
    for line_number, line in enumerate(islice(lines, _MAX_HEADER_LINE_NUMBER), 1):
        for delimiter in _DELIMITERS:
            cells = next(
                csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
            )
            keys = [normalize_column_name(cell) for cell in cells]
            missing = [column for column in required if not find_column_key(column, keys)]
            if not missing:
                return line_number, delimiter, [cell.strip() for cell in cells]
            fewest_missing = min(fewest_missing, missing, key=len)
    raise MissingColumnsError(
        f"{path} has no column named {' or '.join(map(repr, fewest_missing))}; "
        f"it needs a header line such as: {','.join(required)}"
    )


def _parse_records(
    path: Path, lines: Iterator[str], delimiter: str, header_line_number: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's first line number and its cells."""
    # Without strict, one unmatched quotation mark would merge all the following rows into one cell.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = header_line_number + 1
    try:
        for cells in reader:
            yield line_number, [cell.strip() for cell in cells]
            line_number = header_line_number + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line_number}: {error}; check its quotation marks") from None
