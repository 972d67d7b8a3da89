"""The records of the audit trail, and reading and exporting them. They contain no images."""

import csv
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

import msgspec
from msgspec import UNSET, Struct

from raspireader_pad.errors import ServiceError
from raspireader_pad.service.messages import VerdictMessage

DATABASE_FILE_NAME = "audit.sqlite3"
_CLIENT_TEXT_COLUMNS = ("id", "detail", "client")  # these may contain text that a client chose


class AuditRecord(Struct, frozen=True):
    """One verdict. The field names are stored as columns, and are also the CSV and JSON keys."""

    record: int
    time: str
    id: str | None
    verdict: str
    reason: str
    score: float | None
    threshold: float | None
    scores: dict[str, float]
    model: str | None
    image_sha256: str | None
    simulated: bool
    # These are None in the records of release 0.1.0.
    level: str | None = None
    detail: str | None = None
    client: str | None = None
    reader_id: str | None = None


class ChangeRecord(Struct, frozen=True):
    """A start or a change of the daemon. `settings` has the values that changed; at a start, all."""

    record: int
    time: str
    event: str
    model: str | None
    settings: dict[str, Any]


RECORD_COLUMNS = AuditRecord.__struct_fields__


def create_audit_record(message: VerdictMessage, client: str | None) -> AuditRecord:
    """Return a record with the current time, which it keeps however late it is written."""
    return AuditRecord(
        record=0,
        time=_format_timestamp(datetime.now(UTC)),
        id=None if message.id is None else str(message.id),
        verdict=message.verdict.value,
        reason=message.reason.value,
        score=message.score,
        threshold=message.threshold,
        scores=message.scores,
        model=message.model,
        image_sha256=None if message.image is UNSET else message.image.sha256,
        simulated=message.simulated,
        level=message.level,
        detail=message.detail.encode(errors="backslashreplace").decode(),  # a path may not be valid Unicode
        client=client,
        reader_id=message.reader_id,
    )


def create_change_record(event: str, model: str | None, settings: dict[str, Any]) -> ChangeRecord:
    return ChangeRecord(0, _format_timestamp(datetime.now(UTC)), event, model, settings)


def list_verdict_columns(database: sqlite3.Connection) -> set[str]:
    return {name for (name,) in database.execute("SELECT name FROM pragma_table_info('verdicts')")}


def read_audit_records(
    state_dir: Path, *, last: int | None = None, since: datetime | None = None, id: str | None = None
) -> Iterator[AuditRecord]:
    """Yield the matching records, oldest first, without blocking a running daemon."""
    with _open_read_only(state_dir) as database:
        condition = "(:id IS NULL OR id = :id)"
        for fields in _select_rows(database, "verdicts", last, since, condition, id=id):
            yield msgspec.convert(
                fields | {"scores": json.loads(fields["scores"])}, AuditRecord, strict=False
            )


def read_change_records(
    state_dir: Path, *, last: int | None = None, since: datetime | None = None
) -> Iterator[ChangeRecord]:
    with _open_read_only(state_dir) as database:
        if database.execute("SELECT 1 FROM sqlite_schema WHERE name = 'changes'").fetchone():
            for fields in _select_rows(database, "changes", last, since):
                yield msgspec.convert(fields | {"settings": json.loads(fields["settings"])}, ChangeRecord)


def write_csv(
    records: Iterable[AuditRecord | ChangeRecord], file: TextIO, columns: tuple[str, ...] = RECORD_COLUMNS
) -> None:
    writer = csv.DictWriter(file, columns)
    writer.writeheader()
    for record in records:
        row = encode_row(record)
        writer.writerow(
            row | {key: _escape_csv_formula(row[key]) for key in _CLIENT_TEXT_COLUMNS if key in row}
        )


def encode_row(record: AuditRecord | ChangeRecord) -> dict[str, Any]:
    return {
        key: json.dumps(value, separators=(",", ":")) if isinstance(value, dict) else value
        for key, value in msgspec.structs.asdict(record).items()
    }


@contextmanager
def _open_read_only(state_dir: Path) -> Iterator[sqlite3.Connection]:
    path = state_dir.resolve() / DATABASE_FILE_NAME
    if not path.exists():
        raise ServiceError(f"there is no audit trail at {path}")
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            database.row_factory = sqlite3.Row
            yield database
    except (sqlite3.Error, json.JSONDecodeError, msgspec.DecodeError) as error:
        raise ServiceError(f"{path} cannot be read: {error}") from error


def _select_rows(
    database: sqlite3.Connection,
    table: str,
    last: int | None,
    since: datetime | None,
    condition: str = "TRUE",
    **parameters: object,
) -> Iterator[dict[str, Any]]:
    parameters |= {"since": _format_timestamp(since) if since else "", "last": last}
    filter_sql = f"FROM {table} WHERE time >= :since AND {condition}"
    first_record_sql = (
        f"(SELECT min(record) FROM (SELECT record {filter_sql} ORDER BY record DESC LIMIT :last))"
    )
    query = f"SELECT * {filter_sql} AND record >= {first_record_sql if last else 0} ORDER BY record"
    return map(dict, database.execute(query, parameters))


def _format_timestamp(time: datetime) -> str:
    """Format as fixed-width UTC, so that lexicographic order is chronological order."""
    return time.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _escape_csv_formula(text: str | None) -> str:
    """Escape client-supplied text so that a spreadsheet cannot evaluate it as a formula.

    Depending on its delimiter, a spreadsheet starts a new cell after a semicolon, tab or line break.
    """
    escaped = "".join(
        char if char.isprintable() and char != ";" else f"\\u{ord(char):04x}" for char in text or ""
    )
    return f"'{escaped}" if escaped and not escaped[0].isalnum() else escaped
