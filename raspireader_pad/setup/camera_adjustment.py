"""One-time searches for a fixed exposure and a fixed lens position."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Protocol

import cv2
import numpy as np
from msgspec.structs import replace

from raspireader_pad.errors import DataError
from raspireader_pad.imaging.transforms import convert_to_grey, get_image_size, scale_size
from raspireader_pad.presentation import Image
from raspireader_pad.profile import CameraSettings, Profile, View
from raspireader_pad.readers.camera import CameraGroup
from raspireader_pad.readers.controls import BLANKING_US, ControlLimits
from raspireader_pad.readers.lights import Lights
from raspireader_pad.setup.default_profile import get_min_gain
from raspireader_pad.setup.image_quality import crop_centre, measure_frame, measure_sharpness

log = logging.getLogger(__name__)

_TARGET_BRIGHTNESS, _BRIGHTNESS_TOLERANCE = 0.7, 0.05  # leaves headroom for wet and pale fingers
_MAX_EXPOSURE_STEP_COUNT = 12
_MAX_GAIN = 8.0  # beyond this, noise hides the texture of the skin
_MIN_EXPOSURE_US = 10
_TEXTURE_SIDE = 160  # pixels across the centre of the frame, at which a ridge period is 3 to 10
_MIN_TEXTURE_CONTRAST = 0.06  # simulated: under 0.04 for an empty platen, and 0.2 for a finger
_COARSE_POSITION_COUNT, _FINE_POSITION_COUNT = 16, 9
_MIN_FOCUS_PEAK_RATIO = 1.15  # of the highest to the lowest focus metric


class Probe(Protocol):
    """Real or simulated cameras that capture single frames with trial settings."""

    profile: Profile

    def get_control_limits(self, view: View) -> ControlLimits: ...

    def capture_frame(self, view: View, settings: CameraSettings | None = None) -> Image: ...


class CameraProbe:
    """Captures single frames with trial settings. The cameras must not be open elsewhere."""

    def __init__(self, cameras: CameraGroup, lights: Lights) -> None:
        self.profile = cameras.profile
        self.cameras = cameras
        self.lights = lights

    def get_control_limits(self, view: View) -> ControlLimits:
        return self.cameras.open_camera(view).control_limits

    def capture_frame(self, view: View, settings: CameraSettings | None = None) -> Image:
        """Capture with `settings` (default: the profile's), and with the lights as they are."""
        camera = self.cameras.open_camera(view)
        camera.update_controls(settings or self.profile.cameras[view])
        camera.read_frame(time.monotonic(), lambda: None)
        # The metadata reports a lens position before the lens has settled there.
        return camera.read_frame(time.monotonic(), lambda: None).copy_image()


@contextmanager
def open_camera_probe(profile: Profile) -> Iterator[CameraProbe]:
    """Yield a probe with the lights on."""
    with closing(CameraGroup(profile)) as cameras, closing(Lights(profile.light_pins)) as lights:
        lights.turn_on()
        yield CameraProbe(cameras, lights)


def find_exposure(probe: Probe, view: View) -> CameraSettings:
    """Return the view's settings with a good exposure for the finger on the platen, or raise `DataError`.

    The gain rises only once the exposure time fills the frame period.
    """
    settings, limits = probe.profile.cameras[view], probe.get_control_limits(view)
    min_gain, max_gain = get_min_gain(limits), min(_MAX_GAIN, limits["AnalogueGain"][1])
    min_exposure_us = max(_MIN_EXPOSURE_US, limits["ExposureTime"][0])
    max_exposure_us = round(1e6 / probe.profile.frame_rate) - BLANKING_US
    # The product of exposure time and gain, and the interval that contains its best value.
    low, high = min_exposure_us * min_gain, max_exposure_us * max_gain
    product = min(max(settings.exposure_us * settings.gain, low), high)
    best_settings, is_too_bright = None, False
    for _ in range(_MAX_EXPOSURE_STEP_COUNT):
        exposure_us = min(max(round(product / min_gain), min_exposure_us), max_exposure_us)
        gain = min_gain if exposure_us < max_exposure_us else max(min_gain, round(product / exposure_us, 3))
        trial_settings = replace(settings, exposure_us=exposure_us, gain=gain)
        frame = probe.capture_frame(view, trial_settings)
        metrics = measure_frame(frame)
        if metrics.exposure == "good":
            if view == "ftir" and not _has_contact(frame):
                raise DataError("the ftir view shows no contact; rest a finger on the platen, and try again")
            best_settings = trial_settings
            if abs(metrics.brightness - _TARGET_BRIGHTNESS) <= _BRIGHTNESS_TOLERANCE:
                break
        is_too_bright = metrics.exposure == "bright" or metrics.brightness > _TARGET_BRIGHTNESS
        low, high = (low, product) if is_too_bright else (product, high)
        # Clipping hides the true brightness, and the tone curve makes a proportional step an underestimate.
        estimate = product * _TARGET_BRIGHTNESS / max(metrics.brightness, 0.01)
        is_usable = metrics.exposure != "bright" and low < estimate < high
        product = estimate if is_usable else math.sqrt(low * high)
    if best_settings:
        return best_settings
    problem, remedy = (
        ("bright", "shade the reader, or dim the LEDs")
        if is_too_bright
        else ("dark", "check the LEDs, and rest a finger on the platen")
    )
    raise DataError(
        f"the {view} view is too {problem} at exposure_us {exposure_us} and gain {gain:g}; {remedy}"
    )


def has_focus_motor(probe: Probe, view: View) -> bool:
    return "LensPosition" in probe.get_control_limits(view)


def find_lens_position(probe: Probe, view: View) -> CameraSettings:
    """Sweep the focus motor, and return the view's settings with the sharpest `lens_position`."""
    settings = probe.profile.cameras[view]
    minimum, maximum, _ = probe.get_control_limits(view)["LensPosition"]

    def sweep_lens(start: float, stop: float, count: int) -> dict[float, float]:
        return {
            position: measure_sharpness(probe.capture_frame(view, replace(settings, lens_position=position)))
            for position in np.linspace(start, stop, count).round(2).tolist()
        }

    coarse = sweep_lens(minimum, maximum, _COARSE_POSITION_COUNT)
    peak = max(coarse, key=coarse.__getitem__)
    if coarse[peak] <= _MIN_FOCUS_PEAK_RATIO * min(coarse.values()):
        raise DataError(
            f"the {view} view is equally blurred at every lens_position from {minimum:g} to {maximum:g};"
            " lay the wet target on the platen, and check the exposure"
        )
    step = (maximum - minimum) / (_COARSE_POSITION_COUNT - 1)
    fine = sweep_lens(max(minimum, peak - step), min(maximum, peak + step), _FINE_POSITION_COUNT)
    position = max(fine, key=fine.__getitem__)
    if position >= round(maximum, 2):
        log.warning(
            "the %s view is sharpest at the limit of lens_position (%g), so it may still be blurred;"
            " move the camera further from the platen",
            view,
            position,
        )
    return replace(settings, lens_position=position)


def _has_contact(frame: Image) -> bool:
    """Test for ridges, because enough exposure makes the stray light of an empty platen as bright."""
    centre = convert_to_grey(crop_centre(frame))
    size = scale_size(get_image_size(centre), _TEXTURE_SIDE / max(centre.shape))
    levels = cv2.resize(centre, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    band = cv2.GaussianBlur(levels, (0, 0), 0.8) - cv2.GaussianBlur(levels, (0, 0), 3)
    return bool(band.std() > _MIN_TEXTURE_CONTRAST * np.percentile(levels, 95))
