"""Save scored presentations for replay, if configured, within limits on age and total size."""

import logging
import re
import shutil
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from queue import Empty, Full, Queue, ShutDown

from raspireader_pad.config import CaptureSettings
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.errors import PadError
from raspireader_pad.presentation import Presentation
from raspireader_pad.verdict import Verdict

log = logging.getLogger(__name__)

MIN_FREE_BYTES = 200_000_000  # disk space reserved for the audit trail
_MAX_QUEUE_LENGTH = 8
_PRUNE_INTERVAL_S = 60.0
CAPTURE_NAME_PATTERN = re.compile(r"(?P<time>\d{8}T\d{6}Z)-\d+-(?P<verdict>live|spoof|retry|fault)")


def get_captures_directory(state_dir: str | Path) -> Path:
    return Path(state_dir) / "captures"


def find_kept_captures(directory: Path) -> list[Path]:
    """Return the captures, oldest first, including any that an operator sorted into subdirectories."""
    paths = []
    for parent, directory_names, _ in directory.walk():  # it does not follow symbolic links
        paths += [parent / name for name in directory_names if CAPTURE_NAME_PATTERN.match(name)]
        directory_names[:] = [name for name in directory_names if not CAPTURE_NAME_PATTERN.match(name)]
    return sorted(paths, key=lambda path: path.name)


def should_keep_capture(settings: CaptureSettings, verdict: Verdict) -> bool:
    return settings.keep == "all" or (settings.keep == "rejected" and verdict is not Verdict.LIVE)


class CaptureWriter:
    """Writes captures in a background thread, skipping them when the queue or the disk is full."""

    def __init__(self, directory: Path, settings: CaptureSettings) -> None:
        self.settings = settings
        self.skipped_count = 0
        self._directory = directory
        self._index: dict[Path, tuple[float, int]] = {}  # modification time and size in bytes, oldest first
        self._queue: Queue[tuple[str, Presentation]] = Queue(_MAX_QUEUE_LENGTH)
        self._thread = threading.Thread(target=self._process_queue, name="captures", daemon=True)
        self._thread.start()

    def submit_capture(self, presentation: Presentation, verdict: Verdict, record_number: int) -> None:
        """Queue the presentation if the settings keep captures with this verdict. Never blocks."""
        if should_keep_capture(self.settings, verdict):
            try:
                name = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{record_number:09d}-{verdict}"
                self._queue.put_nowait((name, presentation))
            except (Full, ShutDown):
                self.skipped_count += 1

    def close(self, timeout_s: float = 0.5) -> None:
        self._queue.shutdown()
        self._thread.join(timeout_s)

    def _process_queue(self) -> None:
        for path in self._directory.glob(".partial-*"):
            shutil.rmtree(path, ignore_errors=True)
        next_scan_time = 0.0
        with suppress(ShutDown):
            while True:
                if time.monotonic() >= next_scan_time:
                    next_scan_time = time.monotonic() + _PRUNE_INTERVAL_S
                    self._rebuild_index()
                self._prune_captures()
                with suppress(Empty):
                    self._save_capture(*self._queue.get(timeout=max(0, next_scan_time - time.monotonic())))

    def _rebuild_index(self) -> None:
        self._index.clear()
        for path in find_kept_captures(self._directory):
            with suppress(OSError):
                self._index_capture(path)

    def _save_capture(self, name: str, presentation: Presentation) -> None:
        try:
            self._directory.mkdir(0o700, exist_ok=True)
            if (free_bytes := shutil.disk_usage(self._directory).free) < MIN_FREE_BYTES:
                raise OSError(
                    f"free disk space is {free_bytes // 10**6} MB (minimum {MIN_FREE_BYTES // 10**6} MB)"
                )
            save_presentation(presentation, self._directory / name, compact=True)
            self._index_capture(self._directory / name)
        except (OSError, PadError) as error:
            self.skipped_count += 1
            log.warning("capture %s was not saved: %s", name, error)

    def _index_capture(self, directory: Path) -> None:
        statuses = [path.lstat() for path in directory.rglob("*")]
        # Moving a directory can update its modification time, but not that of its files.
        modification_time = min(status.st_mtime for status in (directory.stat(), *statuses))
        self._index[directory] = modification_time, sum(status.st_size for status in statuses)

    def _prune_captures(self) -> None:
        """Enforce `max_megabytes` and `max_age_days`, even when `keep` is "none"."""
        excess_bytes = sum(size for _, size in self._index.values()) - self.settings.max_megabytes * 1e6
        cutoff_time = time.time() - self.settings.max_age_days * 86400
        for directory, (modification_time, size_bytes) in list(self._index.items()):
            if excess_bytes > 0 or modification_time < cutoff_time:
                shutil.rmtree(directory, ignore_errors=True)
                del self._index[directory]
                excess_bytes -= size_bytes
