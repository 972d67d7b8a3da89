"""Verify that the LEDs illuminate the platen, by comparing an unlit FTIR frame with a lit one."""

import math
import time

from raspireader_pad.errors import UnscorableError
from raspireader_pad.readers.base import UNLIT_DETAIL
from raspireader_pad.readers.camera import AbortCheck, CameraGroup
from raspireader_pad.readers.contact import ContactSample, ContactTracker
from raspireader_pad.readers.lights import Lights
from raspireader_pad.verdict import Reason

CHECK_INTERVAL_S = 5.0
_DARK_CHECK_INTERVAL_S = 1.0  # applies instead while the frames are dark
_ATTEMPT_COUNT = 2  # ambient light can change between the two frames of one attempt
_MIN_RESPONSE_FRACTION = 0.5  # of the usual response; a dimmer frame is no evidence of a lift


class IlluminationMonitor:
    """Maintains `tracker.min_background_level`, without which darkness would count as a lift.

    The response is the number of grey levels that the LEDs add to the platen's background.
    A `min_response` of 0 disables that test, and leaves only the test for overexposure.
    """

    def __init__(
        self, cameras: CameraGroup, lights: Lights, tracker: ContactTracker, min_response: float
    ) -> None:
        self._cameras = cameras
        self._lights = lights
        self._tracker = tracker
        self._min_response = min_response
        self._usual_response: float | None = None
        self._check_time = -math.inf

    def is_check_due(self) -> bool:
        interval_s = _DARK_CHECK_INTERVAL_S if self._tracker.is_dark else CHECK_INTERVAL_S
        return time.monotonic() - self._check_time >= interval_s

    def check_lights(self, check_abort: AbortCheck) -> None:
        """Raise `UnscorableError` if the LEDs have no effect on the image. They are left on."""
        self._tracker.lift_detector.reset_timer()
        is_lit = any(self._measure_response(check_abort) for _ in range(_ATTEMPT_COUNT))
        self._check_time = time.monotonic()
        if not is_lit:
            raise UnscorableError(Reason.CAMERA_LOST, UNLIT_DETAIL)

    def _measure_response(self, check_abort: AbortCheck) -> bool:
        """Update the tracker from one pair of frames, and return whether the response is sufficient."""
        tracker = self._tracker
        unlit_background = unlit_mean = 0.0
        if self._min_response and self._cameras.profile.light_pins:  # with no pins, the LEDs are always on
            self._lights.turn_off()
            unlit = self._read_sample(time.monotonic(), check_abort)
            unlit_background, unlit_mean = unlit.background_level, unlit.mean_level
        lit = self._read_sample(max(time.monotonic(), self._lights.turn_on()), check_abort)
        tracker.is_overexposed = lit.is_overexposed
        if lit.is_overexposed or not self._min_response:
            return True
        response = lit.background_level - unlit_background
        # While a lift is awaited, an apparently empty platen may be a dimly lit finger.
        if lit.is_empty and response >= self._min_response and not tracker.lift_detector.is_awaiting_lift:
            self._usual_response = min(response, self._usual_response or math.inf)
        required_response = max(self._min_response, _MIN_RESPONSE_FRACTION * (self._usual_response or 0))
        tracker.min_background_level = unlit_background + required_response
        tracker.is_dark = response < required_response
        return not tracker.is_dark or (not lit.is_empty and lit.mean_level - unlit_mean >= required_response)

    def _read_sample(self, start_time: float, check_abort: AbortCheck) -> ContactSample:
        # The pixels are not validated, because unlit frames may be blank and identical.
        frame = self._cameras.open_camera("ftir").read_frame(start_time, check_abort)
        return frame.process_pixels(self._tracker.measure_frame, "lores")
