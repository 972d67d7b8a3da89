"""Write to the audit database: its schema and migration, retention, and recovery from damage."""

import logging
import os
import sqlite3
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from raspireader_pad.filesystem import sync_path
from raspireader_pad.service.audit import (
    DATABASE_FILE_NAME,
    RECORD_COLUMNS,
    AuditRecord,
    ChangeRecord,
    create_change_record,
    encode_row,
    list_verdict_columns,
)

log = logging.getLogger(__name__)

DAMAGED_DIRECTORY_PREFIX = "audit-damaged-"
_WAL_SUFFIXES = ("-wal", "-shm")
_BUSY_TIMEOUT_S = 0.5
_MAX_DELETIONS_PER_WRITE = 100  # bounds the latency of a verdict after max_records is lowered
_MAX_CHANGE_RECORDS = 10_000
_DAMAGE_CODES = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CONSTRAINT}

# `judged` is 1 if the verdict has a score, and `turn` counts from 1 for each value of `judged`. They give
# the two kinds separate retention limits, so that a flood of bad requests cannot evict an accepted finger.
_CREATE_SCHEMA_SQL = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA journal_size_limit = 4194304;
CREATE TABLE IF NOT EXISTS verdicts (
    record INTEGER PRIMARY KEY, time TEXT NOT NULL, id TEXT, verdict TEXT NOT NULL, reason TEXT NOT NULL,
    score REAL, threshold REAL, scores TEXT NOT NULL, model TEXT, image_sha256 TEXT,
    simulated INTEGER NOT NULL, judged INTEGER NOT NULL, turn INTEGER NOT NULL,
    UNIQUE (judged, turn)
);
CREATE TABLE IF NOT EXISTS changes (
    record INTEGER PRIMARY KEY, time TEXT NOT NULL, event TEXT NOT NULL, model TEXT, settings TEXT NOT NULL
);
"""
_INSERT_VERDICT_SQL = f"""
INSERT INTO verdicts ({", ".join(RECORD_COLUMNS)}, judged, turn)
VALUES (
    1 + max(:record, coalesce((SELECT max(record) FROM verdicts), 0)),
    {", ".join(f":{column}" for column in RECORD_COLUMNS[1:])}, :judged,
    1 + coalesce((SELECT max(turn) FROM verdicts WHERE judged = :judged), 0)
)
RETURNING record, turn
"""
_PRUNE_VERDICTS_SQL = """
DELETE FROM verdicts WHERE record IN (
    SELECT record FROM verdicts WHERE judged = ? AND turn <= ? ORDER BY turn LIMIT ?
)
"""
_INSERT_CHANGE_SQL = """
INSERT INTO changes (time, event, model, settings) VALUES (:time, :event, :model, :settings) RETURNING record
"""
_PROBE_RECORDS = [
    AuditRecord(0, "", None, "", "", score, None, {}, None, None, simulated=False) for score in (None, 0.0)
]


class _DamageError(sqlite3.DatabaseError):
    """The database must be replaced."""


class _FileState(NamedTuple):
    inodes: tuple[int | None, ...]  # of the database, its WAL and its shared memory; None if missing
    size: int
    modification_time_ns: int


class AuditDatabase:
    """Use it from one thread. Methods raise `sqlite3.Error` or `OSError`.

    SQLite keeps committing to a file that was deleted or overwritten under it, so every write compares
    the files with their state after the previous one.
    """

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / DATABASE_FILE_NAME
        self._wal_paths = [Path(f"{self._path}{suffix}") for suffix in _WAL_SUFFIXES]
        self._connection: sqlite3.Connection | None = None
        self._file_state = self._read_file_state()
        self._last_record_number = 0  # numbers continue in a replacement, since captures are named by them
        self._unwritten_changes: list[ChangeRecord] = []
        self.replacement_count = 0
        self.damaged_directory_names: list[str] = []

    def write_records(self, records: Sequence[AuditRecord | ChangeRecord], max_records: int) -> list[int]:
        """Commit `records` durably, and return their numbers. With none, test that a write would succeed."""
        try:
            return self._commit_records(records, max_records)
        except sqlite3.DatabaseError as error:
            error_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if isinstance(error, _DamageError) or error_code in _DAMAGE_CODES:
                self._move_files_aside([self._path, *self._wal_paths], str(error))
            elif error_code == sqlite3.SQLITE_ERROR:  # such as a dropped table, which reopening creates
                self.close()
            else:
                raise
            return self._commit_records(records, max_records)
        finally:
            damaged_paths = self._path.parent.glob(f"{DAMAGED_DIRECTORY_PREFIX}*")
            self.damaged_directory_names = sorted(path.name for path in damaged_paths)

    def open_connection(self) -> sqlite3.Connection:
        """Return the connection, after creating, checking and migrating the database if necessary."""
        if self._connection:
            self._detect_external_change()
        if self._connection is None:
            self._path.touch(0o600)  # SQLite copies this mode to its WAL and shared-memory files
            self._connection = sqlite3.connect(self._path, timeout=_BUSY_TIMEOUT_S, check_same_thread=False)
            try:
                self._prepare_schema(self._connection)
                sync_path(self._path.parent)
            except (sqlite3.Error, OSError):
                self.close()
                raise
            self._file_state = self._read_file_state()
        return self._connection

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _prepare_schema(self, connection: sqlite3.Connection) -> None:
        if (report := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise _DamageError(" ".join(report.split()))
        connection.executescript(_CREATE_SCHEMA_SQL)
        # Each added column is nullable, so an interrupted migration resumes, and older releases can write.
        existing_columns = list_verdict_columns(connection)
        for column in RECORD_COLUMNS:
            if column not in existing_columns:
                connection.execute(f"ALTER TABLE verdicts ADD COLUMN {column} TEXT")
        [(last_number,)] = connection.execute("SELECT max(record) FROM verdicts")
        self._last_record_number = max(self._last_record_number, last_number or 0)

    def _commit_records(self, records: Sequence[AuditRecord | ChangeRecord], max_records: int) -> list[int]:
        connection = self.open_connection()
        try:
            with connection:
                for change in self._unwritten_changes:
                    self._insert_record(connection, change, max_records)
                numbers = [self._insert_record(connection, record, max_records) for record in records]
                if not (records or self._unwritten_changes):
                    for probe in _PROBE_RECORDS:
                        self._insert_record(connection, probe, max_records)
                    connection.rollback()  # so an idle daemon does not wear the card
                    return []
        finally:
            file_state = self._read_file_state()
            if is_same_file := file_state.inodes == self._file_state.inodes and file_state.size > 0:
                self._file_state = file_state
        if not is_same_file:
            return self._commit_records(records, max_records)
        self._unwritten_changes.clear()
        for record, number in zip(records, numbers, strict=True):
            if isinstance(record, AuditRecord):
                self._last_record_number = number
        return numbers

    def _insert_record(
        self, connection: sqlite3.Connection, record: AuditRecord | ChangeRecord, max_records: int
    ) -> int:
        if isinstance(record, ChangeRecord):
            [(number,)] = connection.execute(_INSERT_CHANGE_SQL, encode_row(record))
            connection.execute("DELETE FROM changes WHERE record <= ?", (number - _MAX_CHANGE_RECORDS,))
            return number
        has_score = record.score is not None
        parameters = encode_row(record) | {"record": self._last_record_number, "judged": has_score}
        [(number, turn)] = connection.execute(_INSERT_VERDICT_SQL, parameters)
        connection.execute(_PRUNE_VERDICTS_SQL, (has_score, turn - max_records, _MAX_DELETIONS_PER_WRITE))
        return number

    def _detect_external_change(self) -> None:
        file_state = self._read_file_state()
        if file_state == self._file_state:
            return
        if file_state.inodes[0] != self._file_state.inodes[0]:
            # The WAL has the latest records of the previous file, and would corrupt its replacement.
            self._move_files_aside(self._wal_paths, "the file was deleted or replaced")
        elif file_state.size == 0:
            raise _DamageError("the file was emptied")
        self.close()  # reopening discards the cached pages, and checks the file

    def _move_files_aside(self, paths: list[Path], cause: str) -> None:
        """Move the files before closing them, so that SQLite neither modifies nor deletes them."""
        directory_name = None
        if existing_paths := [path for path in paths if path.exists()]:
            prefix = f"{DAMAGED_DIRECTORY_PREFIX}{datetime.now(UTC):%Y%m%dT%H%M%SZ}-"
            directory = Path(tempfile.mkdtemp(prefix=prefix, dir=self._path.parent))
            for path in existing_paths:
                path.rename(directory / path.name)
            sync_path(directory)
            directory_name = directory.name
        self.close()
        self.replacement_count += 1
        settings = {"cause": cause, "moved_to": directory_name}
        self._unwritten_changes.append(create_change_record("audit_replaced", None, settings))
        log.error(
            "the audit trail was replaced (%s); its remains are in %s", cause, directory_name or "no file"
        )

    def _read_file_state(self) -> _FileState:
        # Only `stat` is safe here: closing any descriptor of the file would release SQLite's locks.
        statuses: list[os.stat_result | None] = []
        for path in self._path, *self._wal_paths:
            try:
                statuses.append(path.stat())
            except FileNotFoundError:
                statuses.append(None)
        inodes = tuple(status.st_ino if status else None for status in statuses)
        status = statuses[0]
        return _FileState(inodes, status.st_size, status.st_mtime_ns) if status else _FileState(inodes, 0, 0)
