"""LED control through GPIO."""

import logging
import threading
import time

from raspireader_pad.errors import UnscorableError
from raspireader_pad.readers.gpio import OutputLines
from raspireader_pad.verdict import Reason

log = logging.getLogger(__name__)


class Lights:
    """Thread-safe. After `close` the LEDs stay off, even if a blocked thread later calls `turn_on`."""

    def __init__(self, pins: tuple[int, ...]) -> None:
        self._pins = pins
        self._lines = OutputLines(pins)
        self._lock = threading.Lock()
        self._closed = False
        self._turn_on_time: float | None = None

    def turn_on(self) -> float:
        """Turn the LEDs on if they are off. Return the `time.monotonic` at which they were turned on."""
        with self._lock:
            if self._closed:
                raise UnscorableError(Reason.CANCELLED, "the reader is closing")
            if self._turn_on_time is None:
                self._set_level(1)
                self._turn_on_time = time.monotonic()
            return self._turn_on_time

    def turn_off(self) -> None:
        with self._lock:
            self._turn_on_time = None
            if self._lines.is_claimed:
                self._set_level(0)

    def close(self) -> None:
        """Turn the LEDs off, and release the pins for other processes."""
        self._closed = True
        try:
            self.turn_off()  # Raspberry Pi kernels keep the level of a released pin
        finally:
            with self._lock:
                self._lines.release()

    def _set_level(self, level: int) -> None:
        try:
            self._lines.set_levels([level] * len(self._pins))
        except OSError as error:
            self._lines.release()
            message = f"the lights cannot be driven (light_pins {list(self._pins)}): {error}"
            if level:
                raise UnscorableError(Reason.CAMERA_LOST, message) from error
            log.warning("%s", message)  # callers turn the LEDs off while they handle other errors
