"""A task on the reader, which ends with the page that started it.

While a page displays a capture's prompt, it sends heartbeats. Without them, a finger placed later would be
saved under a label that nobody can see.
"""

import threading
import time

from raspireader_pad.errors import UnscorableError
from raspireader_pad.readers.base import CaptureRequest
from raspireader_pad.setup.session import CAPTURE_TIMEOUT_S
from raspireader_pad.verdict import Reason

HEARTBEAT_TIMEOUT_S = 3.0


class PageTask:
    """`capture_id` identifies the heartbeats. It is None for an adjustment, which needs none."""

    def __init__(self, prompt: str, capture_id: str | None, *, press: bool = False) -> None:
        self.prompt, self.capture_id = prompt, capture_id
        self.hint: str | None = None
        self.cancellation_cause: str | None = None
        self.request = CaptureRequest(
            deadline=time.monotonic() + CAPTURE_TIMEOUT_S, on_hint=self._set_hint, press=press
        )
        self._condition = threading.Condition()
        self._heartbeat_count = 0
        self._is_finished = False
        if capture_id:
            threading.Thread(target=self._monitor_heartbeats, name="heartbeats", daemon=True).start()

    def record_heartbeat(self) -> None:
        with self._condition:
            self._heartbeat_count += 1
            self._condition.notify_all()

    def cancel_capture(self, cause: str) -> None:
        with self._condition:
            self.cancellation_cause = self.cancellation_cause or cause
            self.request.cancelled.set()
            self._condition.notify_all()

    def confirm_page(self) -> None:
        """Wait for proof that the page outlasted the capture. Raises `UnscorableError` if it did not."""
        # The first heartbeat may have been sent before the capture ended.
        self._wait_for_heartbeats(2, timeout_s=None)
        if self.cancellation_cause:
            raise UnscorableError(Reason.CANCELLED, self.cancellation_cause)

    def close(self) -> None:
        with self._condition:
            self._is_finished = True
            self._condition.notify_all()

    def _monitor_heartbeats(self) -> None:
        while not (self._is_finished or self.cancellation_cause):
            if not self._wait_for_heartbeats(1, HEARTBEAT_TIMEOUT_S):
                self.cancel_capture("its page was closed, hidden or disconnected")

    def _wait_for_heartbeats(self, count: int, timeout_s: float | None) -> bool:
        """Return False on a timeout. The end of the task also ends the wait."""
        with self._condition:
            expected_count = self._heartbeat_count + count
            return self._condition.wait_for(
                lambda: (
                    self._heartbeat_count >= expected_count
                    or self._is_finished
                    or bool(self.cancellation_cause)
                ),
                timeout_s,
            )

    def _set_hint(self, hint: str) -> None:
        self.hint = hint
