"""The libcamera controls that a profile fixes, and their verification in each frame's metadata."""

from typing import Any

import numpy as np

from raspireader_pad.profile import CameraSettings, Processing

type ControlLimits = dict[str, tuple[Any, Any, Any]]  # minimum, maximum and default of each control

BLANKING_US = 500  # minimum excess of the frame duration over the exposure time
_AF_MODE_MANUAL = 0
_NOISE_REDUCTION_OFF = 0  # on a Pi 5, every other mode averages consecutive frames
# Relative and absolute tolerances of the controls that are verified, which allow for quantisation.
_TOLERANCES = {
    "ExposureTime": (0.02, 70),
    "AnalogueGain": (0.07, 0),
    "ColourGains": (0.02, 0),
    "ScalerCrop": (0, 8),
    "LensPosition": (0, 0.02),
}


class FixedControls:
    """`values` are the controls that apply `settings` to a camera that advertises `limits`."""

    def __init__(self, settings: CameraSettings, frame_rate: float, limits: ControlLimits) -> None:
        self._limits = limits
        self.period_us: int = max(
            round(1e6 / frame_rate), limits["FrameDurationLimits"][0], settings.exposure_us + BLANKING_US
        )
        window = settings.window or limits["ScalerCrop"][1]
        self.values: dict[str, Any] = {
            "ExposureTime": settings.exposure_us,
            "AnalogueGain": settings.gain,
            "ScalerCrop": window,
            "FrameDurationLimits": (self.period_us, self.period_us),
        }
        if "ColourGains" in limits:  # a monochrome sensor has no white balance
            self.values |= {"AwbEnable": False, "ColourGains": settings.colour_gains}
        if "ScalerCrops" in limits:  # on a Pi 5, picamera2 has already set one for each stream
            self.values["ScalerCrops"] = [window, window]
        if settings.lens_position is not None:
            if "LensPosition" not in limits:
                raise ValueError("it has no focus motor; remove lens_position from the profile")
            self.values |= {"AfMode": _AF_MODE_MANUAL, "LensPosition": settings.lens_position}

    def find_mismatch(self, metadata: dict[str, Any]) -> str | None:
        for name, (relative_tolerance, absolute_tolerance) in _TOLERANCES.items():
            actual, expected = metadata.get(name), self.values.get(name)
            if expected is None or actual == expected:
                continue
            if actual is None or not np.allclose(actual, expected, relative_tolerance, absolute_tolerance):
                suffix = self._describe_exceeded_limit(name)
                return f"reports {name} {actual}, expected {expected} from the profile{suffix}"
        return None

    def _describe_exceeded_limit(self, name: str) -> str:
        value, (minimum, maximum, _) = self.values[name], self._limits[name]
        if isinstance(value, tuple) or minimum <= value <= maximum:
            return ""
        return f"; its range is {minimum:g} to {maximum:g}"


def build_processing_controls(processing: Processing) -> dict[str, Any]:
    """Return the controls that disable stages. The adaptive stages have none; see `tuning`."""
    controls: dict[str, Any] = {}
    if not processing.denoise:
        controls["NoiseReductionMode"] = _NOISE_REDUCTION_OFF
    if not processing.sharpening:
        controls["Sharpness"] = 0.0
    return controls
