"""One capture with the cameras: send hints, wait for a stable contact, and acquire the views."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from raspireader_pad.errors import UnscorableError
from raspireader_pad.imaging.quality import is_finger_in_direct_frame
from raspireader_pad.imaging.transforms import convert_to_grey, rectify_view, resize_image
from raspireader_pad.presentation import Clip, Image, Meta, Presentation
from raspireader_pad.profile import View
from raspireader_pad.readers.base import OVEREXPOSED_DETAIL, UNLIT_DETAIL, CaptureRequest
from raspireader_pad.readers.camera import AbortCheck, CameraGroup, Frame
from raspireader_pad.readers.contact import ContactSample, ContactTracker
from raspireader_pad.readers.illumination import IlluminationMonitor
from raspireader_pad.readers.lift import LIFT_DURATION_S
from raspireader_pad.verdict import Reason

PRESS_DURATION_S = 2.0
COACHING_DURATION_S = 3.0  # afterwards a contact is captured even if its quality is low
MAX_SKEW_PERIODS = 0.6  # the closest frames of two free-running cameras are at most 0.5 periods apart
_MAX_UNPAIRED_FRAMES = 90  # of a stable contact, before the skew is reported as a fault
_MAX_FRAME_CHANGE = 0.1  # `ContactSample.compute_change` between consecutive frames
_MAX_SWITCH_CHANGE = 0.25  # `ContactSample.compute_change` across a multiplexer switch
_MAX_RESIDUE_FRACTION = 0.6  # of the captured contact's intensity; a fainter contact may be its residue
_RESIDUE_CHECK_INTERVAL_S = 1.0  # while the direct view shows that a faint contact is still the finger
_DIRECT_CHECK_INTERVAL_S = 0.25  # while waiting for a finger


@dataclass(frozen=True)
class _WaitState:
    """The hint to send in this state, if any, and the error to report if the request expires in it."""

    hint: str
    reason: Reason
    detail: str


_EMPTY = _WaitState("place", Reason.TIMEOUT, "no finger was captured in time")
_RESIDUE = _WaitState(
    "place", Reason.NO_FINGER, "there is a print on the platen but no finger; clean the glass"
)
_AWAITING_LIFT = _WaitState("lift", Reason.TIMEOUT, "the finger was not lifted after the last request")
_OVEREXPOSED = _WaitState("place", Reason.TOO_BRIGHT, OVEREXPOSED_DETAIL)
_DARK = _WaitState("", Reason.CAMERA_LOST, UNLIT_DETAIL)
_MOVING = _WaitState("hold_still", Reason.FINGER_MOVED, "the finger did not keep still")
_OFF_CENTRE = _WaitState("move", Reason.PARTIAL_FINGER, "the finger stayed at the edge of the platen")
_SMALL_CONTACT = _WaitState(
    "press_harder", Reason.PARTIAL_FINGER, "too little of the finger touched the platen"
)
_LOW_QUALITY = _WaitState("press_harder", Reason.LOW_QUALITY, "the print's quality stayed below min_quality")
_PRESSING = _WaitState("press_harder", Reason.TIMEOUT, "the press was not finished in time")


@dataclass(frozen=True)
class FtirObservation:
    frame: Frame
    contact: ContactSample


@dataclass(frozen=True)
class _CapturedViews:
    images: dict[View, Image]
    view_gap_s: float | None
    last_observation: FtirObservation


class _MultiplexerTimeoutError(Exception):
    """The request expired. `Camera.read_frame` would report a slow switch at the deadline as a stall."""


class CaptureOperation:
    """Captures one presentation from frames exposed after `start_time`.

    The returned views may be mapped camera buffers, which closing `mapped_buffers` releases.
    """

    def __init__(
        self,
        cameras: CameraGroup,
        tracker: ContactTracker,
        request: CaptureRequest,
        start_time: float,
        check_abort: AbortCheck,
        mapped_buffers: ExitStack,
        illumination: IlluminationMonitor | None,
    ) -> None:
        self._cameras = cameras
        self._tracker = tracker
        self._request = request
        self._start_time = start_time
        self._check_request = check_abort
        self._illumination = illumination
        self._mapped_buffers = mapped_buffers
        self._profile = cameras.profile
        self._has_direct_camera = "direct" in self._profile.cameras
        self._is_multiplexed = self._has_direct_camera and self._profile.arrangement == "multiplexer"
        self._wait_state = _EMPTY
        self._last_hint = ""
        self._direct_frame: Frame | None = None
        self._direct_frame_count = 0
        self._unpaired_count = 0
        self._previous: FtirObservation | None = None
        self._residue_since: float | None = None
        self._coaching_since: float | None = None
        self.view_gap_s: float | None = None
        tracker.lift_detector.reset_timer()

    def capture_presentation(self) -> Presentation:
        try:
            while not (views := self._process_next_frame()):
                if self._previous:
                    self._check_direct_camera(self._previous.frame)
            self._tracker.finger_intensity = views.last_observation.contact.intensity
            self._tracker.lift_detector.record_capture(views.last_observation.frame.exposure_start)
            self._request.on_capture()
            clip = self._record_press(views.last_observation) if self._request.press else None
        except (UnscorableError, _MultiplexerTimeoutError) as error:
            if isinstance(error, _MultiplexerTimeoutError) or error.reason is Reason.TIMEOUT:
                raise UnscorableError(self._wait_state.reason, self._wait_state.detail) from None
            raise
        self._set_wait_state(_AWAITING_LIFT)
        self.view_gap_s = views.view_gap_s
        return self._build_presentation(views, clip)

    def watch_for_lift(self, should_stop: Callable[[bool], bool]) -> None:
        """Read frames until the lift, or until `should_stop(may_be_lifted)` returns true."""
        while self._tracker.lift_detector.is_awaiting_lift:
            self._process_next_frame()
            contact = self._previous.contact if self._previous else None
            may_be_lifted = contact is None or not (
                self._tracker.is_dark or contact.is_overexposed or self._is_known_finger(contact)
            )
            if should_stop(may_be_lifted):
                return

    def _build_presentation(self, views: _CapturedViews, clip: Clip | None = None) -> Presentation:
        return Presentation(views.images, Meta(ppi=self._profile.ppi, profile=self._profile), clip)

    @property
    def _is_awaiting_lift(self) -> bool:
        return self._tracker.lift_detector.is_awaiting_lift and not self._request.same_finger

    def _check_abort(self) -> None:
        try:
            self._check_request()
        except UnscorableError as error:
            if self._is_multiplexed and error.reason is Reason.TIMEOUT:
                raise _MultiplexerTimeoutError from None
            raise

    def _process_next_frame(self) -> _CapturedViews | None:
        """Read one FTIR frame, and return all views if it shows a new, stable finger."""
        previous, current = self._previous, self._read_ftir_frame()
        self._previous = current
        wait_state = self._find_wait_state(current.contact, previous.contact if previous else None)
        if wait_state is None and previous:
            views = self._capture_views(previous, current)
            if views and self._confirm_new_finger(views) and self._confirm_quality(views):
                return views
            self._mapped_buffers.close()
            if self._is_multiplexed:  # closing the FTIR camera released its frames
                self._previous = None
            return None
        if previous:
            self._residue_since = None
        if current.contact.is_empty:
            self._coaching_since = None
        # While the platen is empty, send no hint until the lift is confirmed.
        if wait_state and not (wait_state is _AWAITING_LIFT and current.contact.is_empty):
            self._set_wait_state(wait_state)
        elif self._wait_state is _DARK:
            self._wait_state = _EMPTY
        is_idle = current.contact.is_empty or self._tracker.is_dark
        if is_idle and self._illumination and self._illumination.is_check_due():
            self._previous = None  # reading further frames releases this one
            self._illumination.check_lights(self._check_abort)
        return None

    def _is_known_finger(self, contact: ContactSample) -> bool:
        """Return whether `contact` is the finger whose lift is awaited, without using the direct view."""
        if contact.is_empty or not self._has_direct_camera:
            return not contact.is_empty
        tracker = self._tracker
        return tracker.finger_intensity is not None and (
            contact.intensity > _MAX_RESIDUE_FRACTION * tracker.finger_intensity
            or time.monotonic() - tracker.finger_confirmation_time < _RESIDUE_CHECK_INTERVAL_S
        )

    def _find_wait_state(self, current: ContactSample, previous: ContactSample | None) -> _WaitState | None:
        """Return the condition that prevents a capture, or None if there is none."""
        if current.is_overexposed:
            return _OVEREXPOSED
        is_awaiting_lift = self._is_awaiting_lift
        if self._tracker.is_dark and (current.is_empty or is_awaiting_lift):
            return _DARK
        if is_awaiting_lift and (current.is_empty or self._is_known_finger(current)):
            return _AWAITING_LIFT
        if current.is_empty:
            return _RESIDUE if self._tracker.has_residue else _EMPTY
        if (
            previous is None
            or previous.is_overexposed
            or current.compute_change(previous) > _MAX_FRAME_CHANGE
        ):
            return _AWAITING_LIFT if is_awaiting_lift else _MOVING
        if is_awaiting_lift:
            return None  # the direct view determines whether the finger was lifted
        if current.is_off_centre:
            return _OFF_CENTRE
        return _SMALL_CONTACT if current.is_too_small else None

    def _capture_views(self, previous: FtirObservation, current: FtirObservation) -> _CapturedViews | None:
        """Acquire all views of a contact that was stable from `previous` to `current`, or None to retry."""
        if not self._has_direct_camera:
            return _CapturedViews(self._acquire_images({"ftir": current.frame}), None, current)
        if self._is_multiplexed:
            return self._capture_sequentially(current)
        return self._capture_simultaneously(previous, current)

    def _capture_simultaneously(
        self, previous: FtirObservation, current: FtirObservation
    ) -> _CapturedViews | None:
        # A direct frame exposed between the two FTIR frames has usually arrived, so this rarely waits.
        # The first direct frame is never used, because a frozen camera is detected only at the second.
        direct = self._direct_frame
        if (
            direct is None
            or self._direct_frame_count == 1
            or direct.exposure_start <= previous.frame.exposure_start
        ):
            direct = self._read_direct_frame(previous.frame.exposure_start)
        ftir = min(
            previous.frame, current.frame, key=lambda frame: abs(frame.exposure_start - direct.exposure_start)
        )
        skew_s = abs(ftir.exposure_start - direct.exposure_start)
        max_skew_s = MAX_SKEW_PERIODS * self._cameras.open_camera("ftir").period_s
        if skew_s <= max_skew_s:
            self._unpaired_count = 0
            return _CapturedViews(self._acquire_images({"direct": direct, "ftir": ftir}), skew_s, current)
        self._unpaired_count += 1
        if self._unpaired_count > _MAX_UNPAIRED_FRAMES:
            raise UnscorableError(
                Reason.BAD_FRAMES,
                f"the cameras' frames are {1000 * skew_s:.0f} ms apart (maximum {1000 * max_skew_s:.0f} ms)",
            )
        return None

    def _capture_sequentially(self, previous: FtirObservation) -> _CapturedViews | None:
        """Capture the direct view between two FTIR frames, which must show that the finger did not move."""
        self._read_direct_frame(self._start_time)
        direct = self._read_direct_frame(self._start_time)
        direct_image = direct.copy_image()
        current = self._read_ftir_frame()
        if (
            current.contact.is_overexposed
            or current.contact.compute_change(previous.contact) > _MAX_SWITCH_CHANGE
        ):
            self._set_wait_state(_MOVING)
            return None
        view_gap_s = current.frame.exposure_start - direct.exposure_start
        return _CapturedViews(
            {"direct": direct_image, "ftir": current.frame.copy_image()}, view_gap_s, current
        )

    def _acquire_images(self, frames: dict[View, Frame]) -> dict[View, Image]:
        """Map the frames, or copy them if a press follows. Copying takes a quarter of the scoring time."""
        if self._request.press:
            return {view: frame.copy_image() for view, frame in frames.items()}
        images = {
            view: self._mapped_buffers.enter_context(frame.map_pixels()) for view, frame in frames.items()
        }
        self._mapped_buffers.callback(images.clear)  # prevents reads of a released buffer
        return images

    def _confirm_new_finger(self, views: _CapturedViews) -> bool:
        """Return whether `views` shows a new finger. If not, record the contact in the tracker."""
        contact, exposure_time = views.last_observation.contact, views.last_observation.frame.exposure_start
        if self._has_direct_camera and not is_finger_in_direct_frame(
            views.images["direct"], self._profile, contact.mask
        ):
            # A few dark direct frames must not turn a finger into residue, and so into a lift.
            self._residue_since = self._residue_since or exposure_time
            if exposure_time - self._residue_since >= LIFT_DURATION_S:
                self._tracker.mark_as_residue(contact)
            return False
        self._residue_since = None
        if self._is_awaiting_lift:
            self._tracker.finger_intensity = self._tracker.finger_intensity or contact.intensity
            self._tracker.finger_confirmation_time = time.monotonic()
            self._set_wait_state(_AWAITING_LIFT)
            return False
        return True

    def _confirm_quality(self, views: _CapturedViews) -> bool:
        """Return whether to keep `views`. If not, coach the person."""
        is_low_quality, now = self._request.is_low_quality, time.monotonic()
        self._coaching_since = self._coaching_since or now
        if (
            is_low_quality
            and not self._request.press  # pressing early would leave no rise in pressure to record
            and now - self._coaching_since < COACHING_DURATION_S
            and is_low_quality(self._build_presentation(views))
        ):
            self._set_wait_state(_LOW_QUALITY)
            return False
        return True

    def _check_direct_camera(self, ftir_frame: Frame) -> None:
        """Read a direct frame periodically, to detect a fault before a finger is placed."""
        if not self._has_direct_camera or self._is_multiplexed:
            return
        if (
            self._direct_frame is None
            or ftir_frame.exposure_start - self._direct_frame.exposure_start > _DIRECT_CHECK_INTERVAL_S
        ):
            self._read_direct_frame(self._start_time)

    def _read_direct_frame(self, start_time: float) -> Frame:
        self._direct_frame = self._cameras.read_valid_frame("direct", start_time, self._check_abort)
        self._direct_frame_count += 1
        return self._direct_frame

    def _read_ftir_frame(self) -> FtirObservation:
        frame = self._cameras.read_valid_frame("ftir", self._start_time, self._check_abort)
        process_frame = partial(self._tracker.process_frame, exposure_time=frame.exposure_start)
        return FtirObservation(frame, frame.process_pixels(process_frame, "lores"))

    def _record_press(self, current: FtirObservation) -> Clip:
        """Record from the stable contact for `PRESS_DURATION_S`, or until the finger is lifted."""
        self._set_wait_state(_PRESSING)
        press_start, frames, times_ms = current.frame.exposure_start, [], []
        while not current.contact.is_empty:
            if current.contact.is_overexposed:
                raise UnscorableError(_OVEREXPOSED.reason, _OVEREXPOSED.detail)
            elapsed_s = current.frame.exposure_start - press_start
            frames.append(current.frame.process_pixels(self._rectify_press_frame))
            times_ms.append(round(1000 * elapsed_s, 3))
            if elapsed_s >= PRESS_DURATION_S:
                break
            current = self._read_ftir_frame()
        return Clip(np.stack(frames), tuple(times_ms))

    def _rectify_press_frame(self, pixels: Image) -> Image:
        profile = self._profile
        rectified = rectify_view(pixels, profile.views["ftir"], profile.ppi, profile.platen_size)
        return 255 - resize_image(convert_to_grey(rectified.image), profile.platen_size)

    def _set_wait_state(self, wait_state: _WaitState) -> None:
        self._wait_state = wait_state
        if wait_state.hint not in ("", self._last_hint):
            self._last_hint = wait_state.hint
            self._request.on_hint(wait_state.hint)
