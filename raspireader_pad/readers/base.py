"""The interface between the daemon and a source of presentations."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import ClassVar, Self

from raspireader_pad.errors import UnscorableError
from raspireader_pad.presentation import Presentation
from raspireader_pad.verdict import Reason

UNLIT_DETAIL = "the LEDs do not illuminate the platen; check the LEDs, their wiring and min_light_response"
OVEREXPOSED_DETAIL = "ambient light overexposes the platen; shade the reader"


@dataclass(frozen=True, kw_only=True)
class CaptureRequest:
    """A request for one presentation. Times are `time.monotonic` values.

    Only frames exposed after `arrival_time` may be used. `on_hint` receives each hint for the user.
    `press` also requests a press clip. `same_finger` marks a follow-up to the previous capture, which does
    not require the finger to be lifted first. `on_capture` may be called once the still views are captured.
    If `is_low_quality` is true of the still views, the reader coaches the person before it returns any.
    """

    arrival_time: float = field(default_factory=time.monotonic)
    deadline: float = math.inf
    cancelled: threading.Event = field(default_factory=threading.Event)
    on_hint: Callable[[str], None] = lambda hint: None
    on_capture: Callable[[], None] = lambda: None
    press: bool = False
    same_finger: bool = False
    is_low_quality: Callable[[Presentation], bool] | None = None

    def get_termination_error(self) -> UnscorableError | None:
        """Return the error to report if the request is cancelled or past its deadline, otherwise None."""
        if self.cancelled.is_set():
            return UnscorableError(Reason.CANCELLED, "the request was cancelled")
        if time.monotonic() >= self.deadline:
            return UnscorableError(Reason.TIMEOUT, "no finger was captured in time")
        return None

    def wait_interruptibly(self, duration_s: float) -> None:
        """Sleep for `duration_s`. Raise `UnscorableError` as soon as the request is cancelled or expires."""
        self.cancelled.wait(min(duration_s, self.deadline - time.monotonic()))
        if error := self.get_termination_error():
            raise error


class Reader(ABC):
    """A source of presentations. It accesses its devices only inside its `with` block."""

    name: ClassVar[str]
    # Verdicts are marked as simulated unless this is true.
    is_camera: ClassVar[bool] = False
    # The error that currently prevents capture. Another thread reads it for `status`.
    last_error: str | None = None
    # The interval between the exposures of the two views in the last capture.
    view_gap_ms: float | None = None

    @property
    def heartbeat_time(self) -> float:
        """The last `time.monotonic` at which no device call was blocking, for the watchdog."""
        return time.monotonic()

    @property
    def is_overexposed(self) -> bool:
        """Whether ambient light overexposed the latest frame."""
        return False

    def enable_monitoring(self, on_lift: Callable[[float], None], min_light_response: float) -> None:
        """Report each lift, with the time at which it began, and check the LEDs. Call it before entering."""
        self._on_lift = on_lift

    def require_lift(self, since: float) -> None:
        """Capture no finger until the platen has been empty after `since`. Any thread may call this."""
        self._on_lift(since)  # without a platen, every presentation is a new contact

    @abstractmethod
    def capture_presentation(self, request: CaptureRequest) -> Presentation:
        """Wait for one finger placement, or raise `UnscorableError`.

        A cancelled or expired request must not consume a presentation.
        """

    def acquire_frames(self, request: CaptureRequest) -> AbstractContextManager[Presentation]:
        """Like `capture_presentation` without the copy: the views are valid only inside the `with` block."""
        return nullcontext(self.capture_presentation(request))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None


class VirtualReader(Reader):
    """A reader without hardware, which returns each presentation `delay_s` seconds after the request."""

    def __init__(self, delay_s: float) -> None:
        self._delay_s = delay_s

    def capture_presentation(self, request: CaptureRequest) -> Presentation:
        if not request.same_finger:
            request.on_hint("place")
        request.wait_interruptibly(0 if request.same_finger else self._delay_s)
        presentation = self._produce_presentation(request)
        if request.press or (request.is_low_quality and request.is_low_quality(presentation)):
            request.on_hint("press_harder")
        request.on_capture()
        request.on_hint("lift")
        return presentation

    @abstractmethod
    def _produce_presentation(self, request: CaptureRequest) -> Presentation:
        """Return the next presentation (for `same_finger`, the previous), with a clip only for `press`."""
