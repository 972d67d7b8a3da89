"""The thread that writes the audit trail, so that a slow or locked database never blocks the event loop."""

import logging
import shutil
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, Queue, ShutDown

from raspireader_pad.config import AuditSettings
from raspireader_pad.service.audit import AuditRecord, ChangeRecord
from raspireader_pad.service.audit_database import AuditDatabase

log = logging.getLogger(__name__)

CHECK_INTERVAL_S = 1.0
MAX_BACKLOG_LENGTH = 1000
MIN_FREE_BYTES = 1 << 16  # a few transactions
_WRITE_TIMEOUT_S = 10.0


@dataclass
class PendingRecord:
    """`on_done` receives the error of the first attempt, or None. `is_retried` allows further attempts."""

    record: AuditRecord | ChangeRecord
    is_retried: bool = True
    on_done: Callable[[str | None], None] = lambda error: None
    record_number: int | None = None


class AuditWriter:
    """Commits everything that is queued in one transaction, and checks the database while idle."""

    def __init__(self, state_dir: Path, settings: AuditSettings) -> None:
        self.settings = settings
        self.failure_count = 0
        self.database = AuditDatabase(state_dir)
        self._state_dir = state_dir
        self._error: str | None = None
        self._write_start_time: float | None = None
        self._backlog: deque[PendingRecord] = deque(maxlen=MAX_BACKLOG_LENGTH)
        self._queue: Queue[PendingRecord | Callable[[], None] | threading.Event] = Queue()
        self._thread = threading.Thread(target=self._process_queue, name="audit", daemon=True)
        self._thread.start()

    @property
    def error(self) -> str | None:
        """Why a record cannot be written now."""
        start_time = self._write_start_time
        if start_time is not None and time.monotonic() - start_time > _WRITE_TIMEOUT_S:
            return f"the audit trail cannot be written: a write has blocked for over {_WRITE_TIMEOUT_S:g} s"
        return self._error

    @property
    def warnings(self) -> tuple[str, ...]:
        if directory_names := self.database.damaged_directory_names:
            return (f"a damaged audit trail was moved to {directory_names[-1]} in the state directory",)
        if self.database.replacement_count:
            return ("the audit trail was deleted or replaced while the daemon was running",)
        return ()

    def submit_record(self, pending_record: PendingRecord) -> None:
        with suppress(ShutDown):
            self._queue.put(pending_record)

    def submit_task(self, task: Callable[[], None]) -> None:
        """Run `task` before any record that is submitted later is written."""
        with suppress(ShutDown):
            self._queue.put(task)

    def flush_queue(self, timeout_s: float) -> None:
        """Wait for one attempt at everything that is queued."""
        flushed = threading.Event()
        self._queue.put(flushed)
        flushed.wait(timeout_s)

    def close(self) -> None:
        self._queue.shutdown()
        self._thread.join(0.3)

    def _process_queue(self) -> None:
        with suppress(ShutDown):
            while True:
                items = []
                with suppress(Empty):
                    items.append(self._queue.get(timeout=CHECK_INTERVAL_S))
                items += [self._queue.get() for _ in range(self._queue.qsize())]
                self._write_start_time = time.monotonic()
                for task in filter(callable, items):
                    task()
                self._write_records([item for item in items if isinstance(item, PendingRecord)])
                self._write_start_time = None
                for item in items:
                    if isinstance(item, threading.Event):
                        item.set()
        self.database.close()

    def _write_records(self, new_records: list[PendingRecord]) -> None:
        batch, write_error = [*self._backlog, *new_records], None
        try:
            numbers = self.database.write_records([item.record for item in batch], self.settings.max_records)
        except (sqlite3.Error, OSError) as error:
            write_error = f"the audit trail cannot be written: {error}"
            self.failure_count += 1
            self._backlog.extend(item for item in new_records if item.is_retried)
        else:
            self._backlog.clear()
            for item, number in zip(batch, numbers, strict=True):
                item.record_number = number
        self._set_error(write_error or self._find_disk_error())
        for item in new_records:
            item.on_done(write_error)

    def _find_disk_error(self) -> str | None:
        with suppress(OSError):
            if shutil.disk_usage(self._state_dir).free < MIN_FREE_BYTES:
                return f"the audit trail cannot grow: the disk has less than {MIN_FREE_BYTES} bytes free"
        return None

    def _set_error(self, error: str | None) -> None:
        if bool(error) != bool(self._error):
            log.log(
                logging.ERROR if error else logging.INFO, "%s", error or "the audit trail is writable again"
            )
        self._error = error
