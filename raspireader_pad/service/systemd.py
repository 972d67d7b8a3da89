"""systemd integration: readiness, status and watchdog notifications, and structured journal logging."""

import logging
import math
import os
import sys
import time

log = logging.getLogger(__name__)
# One entry per verdict, written only to the journal.
verdict_log = logging.getLogger("raspireader_pad.verdicts")
verdict_log.propagate = False


class SystemdNotifier:
    """Sends sd_notify messages. Every method is a no-op unless NOTIFY_SOCKET is set."""

    def __init__(self) -> None:
        self._notify = None
        self._last_status = ""
        self._last_ping_time = -math.inf
        self._ping_interval_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6 / 4
        if "NOTIFY_SOCKET" in os.environ:
            try:
                from systemd.daemon import notify
            except ImportError:
                log.warning("cannot notify systemd that the daemon is ready: install python3-systemd")
            else:
                self._notify = notify

    def send_state(self, state: str) -> None:
        if self._notify:
            self._notify(state)

    def set_status(self, status: str) -> None:
        """Set the line that `systemctl status` prints."""
        if status != self._last_status:
            self._last_status = status
            self.send_state(f"STATUS={' '.join(status.split())}")

    def ping_watchdog(self) -> None:
        if self._ping_interval_s and time.monotonic() - self._last_ping_time >= self._ping_interval_s:
            self._last_ping_time = time.monotonic()
            self.send_state("WATCHDOG=1")


def configure_journal_logging() -> None:
    """Log with priorities and structured fields, if standard error is connected to the journal."""
    stderr_stat = os.fstat(sys.stderr.fileno())
    if os.environ.get("JOURNAL_STREAM") != f"{stderr_stat.st_dev}:{stderr_stat.st_ino}":
        return
    try:
        from systemd.journal import JournalHandler
    except ImportError:
        return  # the journal still receives plain text through standard error
    handler = JournalHandler(SYSLOG_IDENTIFIER="raspireader-pad")
    logging.getLogger().handlers = [handler]
    verdict_log.addHandler(handler)
