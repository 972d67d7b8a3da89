"""Read `manifest.csv` files, and look up the rows that describe a presentation."""

import os
import re
import time
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import msgspec

from raspireader_pad.datasets.files import find_case_variant
from raspireader_pad.datasets.layout import MANIFEST_FILENAME, PresentationFiles, normalize_path
from raspireader_pad.datasets.metadata import TEXT_FIELDS, MetaFields, convert_fields, normalize_name
from raspireader_pad.datasets.tables import MissingColumnsError, Row, parse_numbers, read_table
from raspireader_pad.errors import DataError
from raspireader_pad.presentation import Label

_OPTIONAL_COLUMNS = (*TEXT_FIELDS, "scenario", "ppi", "simulated")
_MAX_MTIME_GRANULARITY_S = 2


class Manifest:
    """The rows of one manifest, indexed by the real path that each refers to."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise DataError(f"{path} is not a regular file")
        self.path = path
        table = read_table(path, ("path", "label"), _OPTIONAL_COLUMNS)
        self.rows, self.warnings = table.rows, table.warnings
        self._rows_by_path: dict[str, list[tuple[str, Row]]] = {}
        resolve_directory = cache(os.path.realpath)
        for row in self.rows:
            if not row.cells["path"] or "\0" in row.cells["path"]:
                raise row.create_error(
                    f"path {row.cells['path']!r} is invalid; give a path or remove the row"
                )
            target = normalize_path(get_row_target(row, path.parent))
            real_path = f"{resolve_directory(target.parent)}/{target.name}"
            self._rows_by_path.setdefault(normalize_name(real_path), []).append((real_path, row))

    def find_rows(self, real_path: str) -> list[Row]:
        """Match regardless of case, as on Windows and macOS, unless the row names another existing file."""
        return [
            row
            for row_path, row in self._rows_by_path.get(normalize_name(real_path), [])
            if row_path == real_path or not os.path.lexists(row_path) or Path(row_path).samefile(real_path)
        ]


class ManifestIndex:
    """Looks up a presentation in the manifests of its own directory and of all ancestor directories.

    Ancestors above the dataset root count too, so a presentation has the same ppi alone as in its dataset.
    """

    def __init__(self, manifest_files: Sequence[Path] = ()) -> None:
        self.scanned_manifests = [_read_manifest(path) for path in manifest_files]
        self._scanned_by_directory: dict[Path, list[Manifest]] = {}
        for manifest in self.scanned_manifests:
            self._scanned_by_directory.setdefault(manifest.path.parent, []).append(manifest)
        self._applicable_by_directory: dict[Path, list[Manifest]] = {}
        self._resolve_directory = cache(os.path.realpath)

    def find_rows(self, files: PresentationFiles, extra_manifest: Manifest | None = None) -> list[list[Row]]:
        """Return each manifest's rows for the presentation or any of its views, outermost manifest first."""
        files = files.parent_or_self
        path = files.path.absolute()
        manifests = self._find_applicable_manifests(path if files.is_directory else path.parent)
        if extra_manifest and extra_manifest not in manifests:
            manifests = [*manifests, extra_manifest]
        if not manifests:
            return []
        target = normalize_path(path)
        real_path = f"{self._resolve_directory(target.parent)}/{target.name}"
        candidates = [real_path]
        if files.is_directory:
            directory = os.path.realpath(target) if os.path.islink(real_path) else real_path  # noqa: PTH114
            candidates += [f"{directory}/{file.name}" for paths in files.views.values() for file in paths]
            candidates += [directory] if directory != real_path else []
        return [
            [row for candidate in candidates for row in manifest.find_rows(candidate)]
            for manifest in manifests
        ]

    def list_warnings(self) -> list[str]:
        """Return the warnings of every manifest that a lookup has used."""
        used = (manifest for manifests in self._applicable_by_directory.values() for manifest in manifests)
        return list(dict.fromkeys(warning for manifest in used for warning in manifest.warnings))

    def _find_applicable_manifests(self, directory: Path) -> list[Manifest]:
        if directory not in self._applicable_by_directory:
            inherited = (
                [] if directory.parent == directory else self._find_applicable_manifests(directory.parent)
            )
            local = self._scanned_by_directory.get(directory) or _read_local_manifests(directory)
            self._applicable_by_directory[directory] = inherited + local
        return self._applicable_by_directory[directory]


def get_row_target(row: Row, manifest_directory: Path) -> Path:
    return manifest_directory / row.cells["path"].replace("\\", "/")


def parse_manifest_fields(rows: list[Row]) -> MetaFields:
    """Merge one manifest's rows for one presentation, except for the label. The rows must agree."""
    fields: MetaFields = {}
    for row in rows:
        cells: MetaFields = {column: row.cells[column] for column in _OPTIONAL_COLUMNS if row.cells[column]}
        cells["ppi"] = _parse_ppi(row)
        try:
            row_fields = convert_fields(
                {column: value for column, value in cells.items() if value is not None}
            )
        except msgspec.ValidationError as error:
            raise row.create_error(
                f"{error} (ppi is 100 to 6000, scenario ordinary or pressure, simulated true or false)"
            ) from None
        for column, value in row_fields.items():
            if normalize_name(str(fields.setdefault(column, value))) != normalize_name(str(value)):
                raise _create_conflict_error(rows[0], row, column)
    return fields


def parse_manifest_label(rows: list[Row]) -> Label | None:
    """Return the label in one manifest's rows for one presentation. The rows must agree."""
    labelled_rows = [row for row in rows if row.parse_label()]
    if not labelled_rows:
        return None
    label = labelled_rows[0].parse_label()
    for row in labelled_rows[1:]:
        if row.parse_label() != label:
            raise _create_conflict_error(labelled_rows[0], row, "label")
    return label


def _create_conflict_error(first_row: Row, second_row: Row, column: str) -> DataError:
    return second_row.create_error(
        f"{second_row.cells['path']} is also on line {first_row.line_number}, "
        f"with another {column} (here {second_row.cells[column]!r}); keep one row"
    )


def _parse_ppi(row: Row) -> float | None:
    # No sensor has 1.9 ppi, so a separator before three digits is a thousands separator.
    match = re.fullmatch(r"(\d)[.,'\s](\d{3})", row.cells["ppi"])
    return float(match[1] + match[2]) if match else parse_numbers([row], "ppi")[0]


def _read_manifest(path: Path) -> Manifest:
    """Cache an unchanged manifest, so that loading a dataset path by path takes linear time."""
    try:
        status = path.stat()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    # Another edit this soon might leave the timestamps unchanged.
    if abs(time.time() - status.st_mtime) < _MAX_MTIME_GRANULARITY_S:
        return Manifest(path.absolute())
    return _read_cached_manifest(path.absolute(), (status.st_ino, status.st_ctime_ns, status.st_size))


@lru_cache(maxsize=8)
def _read_cached_manifest(path: Path, cache_key: tuple[int, ...]) -> Manifest:
    return Manifest(path)


def _read_local_manifests(directory: Path) -> list[Manifest]:
    path = find_case_variant(directory, MANIFEST_FILENAME)
    try:
        return [_read_manifest(path)] if path else []
    except MissingColumnsError:  # outside the dataset, the file may belong to another program
        return []
