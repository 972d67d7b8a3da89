"""Decide from timestamped observations of the platen whether a finger has been lifted."""

import math
from collections.abc import Callable

LIFT_DURATION_S = 0.3


class LiftDetector:
    """A lift is a run of lit, empty frames that spans `LIFT_DURATION_S` and starts after it was required.

    `on_lift` receives the exposure time of the run's first frame. Any thread may call `require_lift`.
    """

    def __init__(self) -> None:
        self.on_lift: Callable[[float], None] = lambda empty_since: None
        # Each attribute has one writing thread, so no lock is needed.
        self._required_since = -math.inf
        self._capture_time = -math.inf
        self._lift_time = -math.inf
        self._empty_since = -math.inf

    @property
    def is_awaiting_lift(self) -> bool:
        return self._lift_time < max(self._required_since, self._capture_time)

    def require_lift(self, since: float) -> None:
        self._required_since = since

    def record_capture(self, exposure_time: float) -> None:
        self._capture_time = exposure_time

    def reset_timer(self) -> None:
        """Discard the current run, because the platen was not observed continuously."""
        self._empty_since = -math.inf

    def record_frame(self, exposure_time: float, *, is_lit_and_empty: bool) -> None:
        if not (is_lit_and_empty and self.is_awaiting_lift):
            self.reset_timer()
        elif self._empty_since < max(self._required_since, self._capture_time):
            self._empty_since = exposure_time
        elif exposure_time - self._empty_since >= LIFT_DURATION_S:
            self._lift_time = self._empty_since
            self.on_lift(self._lift_time)
