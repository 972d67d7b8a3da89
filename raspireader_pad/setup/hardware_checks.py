"""The interactive checks of `doctor --hardware`. They save nothing, and their results contain no pixels."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from raspireader_pad.config import Config
from raspireader_pad.errors import PadError, UnscorableError
from raspireader_pad.imaging.transforms import get_image_size
from raspireader_pad.presentation import Image, Presentation
from raspireader_pad.profile import Profile, View, compute_registration_shift
from raspireader_pad.readers.base import CaptureRequest
from raspireader_pad.readers.camera_reader import CameraReader, require_geometry
from raspireader_pad.readers.gpio import find_header_chip
from raspireader_pad.readers.lights import Lights
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.scoring.model import locate_model
from raspireader_pad.setup.camera_adjustment import (
    CameraProbe,
    find_lens_position,
    has_focus_motor,
    open_camera_probe,
)
from raspireader_pad.setup.check_result import CheckResult, Confirm, NamedResult
from raspireader_pad.setup.default_profile import get_wiring
from raspireader_pad.setup.geometry import measure_geometry, require_distinct_views
from raspireader_pad.setup.image_quality import (
    crop_centre,
    measure_frame,
    measure_sharpness,
    validate_quality,
)
from raspireader_pad.verdict import Reason, Verdict

FINGER_TIMEOUT_S = 20.0
SMUDGE_TIMEOUT_S = 3.0
_TIMED_FRAME_COUNT = 10
_MIN_FRAME_RATE_FRACTION = 0.8
_MAX_SWITCH_S = 1.5
_MIN_BRIGHTNESS_RATIO = 1.15  # for a fourfold exposure or the LEDs, after the tone curve and stray light
_MIN_SHARPNESS_FRACTION = 0.9
_MAX_GEOMETRY_SHIFT_PX = 20  # 1 mm: the target is placed by hand
_SKIPPED = CheckResult("skip", "skipped by the operator")
_REMEDY = "see docs/cameras.md, or attach the report to a bug report"
_FINGER_INSTRUCTIONS = {
    "dry-finger": "Have a clean, dry finger ready",
    "wet-finger": "Wipe the platen, and have a damp finger ready",
    "dark-finger": "Wipe the platen, and have a dark-skinned finger ready",
}
_MANUAL_CHECKS = {
    "shutdown": "check that the LEDs go out when you run `systemctl stop raspireader-pad` during a capture",
    "unplugged": "unplug a camera (power off first); check that `ask` gives fault and doctor names it",
    "matcher": "check that your matcher accepts a processed image against an enrolment from another sensor",
    "error-rates": "run `evaluate` on new people, and on a material that was left out of training",
}


class HardwareChecks:
    """The caller must hold the lease of the cameras. `profile` need not have geometry."""

    def __init__(self, config: Config, profile: Profile, confirm: Confirm) -> None:
        self._config, self._profile, self._confirm = config, profile, confirm
        self.control_limits: dict[View, dict[str, str]] = {}  # for the report

    def run_checks(self) -> Iterator[NamedResult]:
        yield _run_check("gpio", self._check_gpio)
        has_target = self._confirm(
            "Shade the reader, and press the wet target on the platen, as for geometry"
        )
        for name, check, needs_target in (
            ("frames", self._check_frames, False),
            ("switching", self._check_switching, False),
            ("leds", self._check_leds, True),
            ("exposure", self._check_exposure, True),
            ("focus", self._check_focus, True),
            ("target", self._check_target, True),
        ):
            if needs_target and not has_target:
                yield name, _SKIPPED
            else:
                yield _run_check(name, partial(self._run_with_probe, check))
        for name, instruction in _FINGER_INSTRUCTIONS.items():
            yield _run_check(name, partial(self._check_finger, instruction))
        yield _run_check("smudge", self._check_smudge)
        yield _run_check("spoof", self._check_spoof)
        for name, instruction in _MANUAL_CHECKS.items():
            yield name, CheckResult("skip", f"manual: {instruction}")

    def _run_with_probe(self, check: Callable[[CameraProbe], CheckResult]) -> CheckResult:
        with open_camera_probe(self._profile) as probe:
            return check(probe)

    def _check_gpio(self) -> CheckResult:
        pins = self._profile.light_pins
        if not pins and not self._profile.multiplexer_pins:
            return CheckResult("skip", "the profile has no pins")
        path, label = find_header_chip()
        for _ in range(2):  # the second claim fails unless the first was released
            with closing(Lights(pins)) as lights:
                lights.turn_on()
        return CheckResult("ok", f"{path.name} is {label}; light_pins {list(pins)} are claimed and released")

    def _check_frames(self, probe: CameraProbe) -> CheckResult:
        """Reading a frame verifies its timestamp, controls and pixels."""
        details, is_slow = [], False
        for view in self._profile.cameras:
            camera, start_time = probe.cameras.open_camera(view), time.monotonic()
            self.control_limits[view] = {name: str(limits) for name, limits in camera.control_limits.items()}
            times = [
                probe.cameras.read_valid_frame(view, start_time, lambda: None).exposure_start
                for _ in range(_TIMED_FRAME_COUNT)
            ]
            period_s = float(np.median([second - first for first, second in pairwise(times)]))
            details.append(f"{view} {1 / period_s:.1f} of {1 / camera.period_s:.1f} frames a second")
            is_slow |= camera.period_s / period_s < _MIN_FRAME_RATE_FRACTION
        if is_slow:
            return CheckResult("warn", ", ".join(details), "stop other programs, or lower size or frame_rate")
        return CheckResult("ok", ", ".join(details))

    def _check_switching(self, probe: CameraProbe) -> CheckResult:
        wiring = get_wiring(self._profile)
        if len(self._profile.cameras) < 2:
            hint = "if it is a multiplexer that GPIO switches, run setup with --arrangement gpio-multiplexer"
            return CheckResult("skip", f"the profile has one camera; {hint}")
        views: tuple[View, ...] = ("direct", "ftir", "direct", "ftir")
        times = [probe.cameras.open_camera(view).read_frame(0, lambda: None).exposure_start for view in views]
        if wiring == "simultaneous":
            return CheckResult("ok", "simultaneous: both cameras stream at once")
        switch_s = max(second - first for first, second in pairwise(times))
        detail = f"{wiring}: a switch takes up to {switch_s:.2f} s"
        if switch_s > _MAX_SWITCH_S:
            remedy = "a capture needs two switches; ask people to hold still, or use a Pi 5's two sockets"
            return CheckResult("warn", f"{detail}, expected at most {_MAX_SWITCH_S:g} s", remedy)
        return CheckResult("ok", detail)

    def _check_leds(self, probe: CameraProbe) -> CheckResult:
        if not self._profile.light_pins:
            return CheckResult("skip", "the profile has no light_pins")
        view = max(self._profile.cameras)
        lit_level = _measure_level(probe.capture_frame(view))
        probe.lights.turn_off()
        off_level = _measure_level(probe.capture_frame(view))
        probe.lights.turn_on()
        probe.lights.close()
        released_level = _measure_level(probe.capture_frame(view))
        detail = (
            f"{view} level {lit_level:.0f} on, {off_level:.0f} off, {released_level:.0f} with pins released"
        )
        if lit_level <= _MIN_BRIGHTNESS_RATIO * off_level:
            return CheckResult("fail", detail, "check the LEDs' wiring and light_pins, and shade the reader")
        if lit_level <= _MIN_BRIGHTNESS_RATIO * released_level:
            return CheckResult("fail", detail, "fit pull-down resistors to light_pins")
        return CheckResult("ok", detail)

    def _check_exposure(self, probe: CameraProbe) -> CheckResult:
        details, is_responsive, is_good = [], True, True
        for view, settings in self._profile.cameras.items():
            frame = probe.capture_frame(view)
            exposure_us = max(settings.exposure_us // 4, probe.get_control_limits(view)["ExposureTime"][0])
            dim_level = _measure_level(probe.capture_frame(view, replace(settings, exposure_us=exposure_us)))
            level, rating = _measure_level(frame), measure_frame(frame).exposure
            details.append(
                f"{view} level {level:.0f} ({rating}) at {settings.exposure_us} µs"
                f" and {dim_level:.0f} at {exposure_us} µs"
            )
            is_responsive &= level > _MIN_BRIGHTNESS_RATIO * dim_level
            is_good &= rating == "good"
        if not is_responsive:
            return CheckResult("fail", ", ".join(details), f"the exposure has no effect; {_REMEDY}")
        if not is_good:
            return CheckResult("warn", ", ".join(details), "check the exposure with a finger in setup")
        return CheckResult("ok", ", ".join(details))

    def _check_focus(self, probe: CameraProbe) -> CheckResult:
        details, is_sharp = [], True
        for view, settings in self._profile.cameras.items():
            frame = probe.capture_frame(view)
            if not has_focus_motor(probe, view):
                details.append(f"{view} has a manual lens, focus {measure_frame(frame).focus:g}")
                continue
            best = find_lens_position(probe, view)
            fraction = measure_sharpness(frame) / measure_sharpness(probe.capture_frame(view, best))
            position = "unset" if settings.lens_position is None else f"{settings.lens_position:g}"
            details.append(
                f"{view} lens_position {position} has {fraction:.0%}"
                f" of the sharpness at {best.lens_position:g}"
            )
            is_sharp &= fraction >= _MIN_SHARPNESS_FRACTION
        if not is_sharp:
            return CheckResult("warn", ", ".join(details), "run `raspireader-pad geometry --focus`")
        return CheckResult("ok", ", ".join(details))

    def _check_target(self, probe: CameraProbe) -> CheckResult:
        profile = self._profile
        frames = {view: probe.capture_frame(view) for view in profile.cameras}
        measurement = measure_geometry(frames, profile.platen_size)
        require_distinct_views(profile, measurement)
        details, max_shift_px = [], 0.0
        for view, fit in measurement.views.items():
            details.append(
                f"{view} {fit.ppi[0]:.0f} × {fit.ppi[1]:.0f} ppi, residual {fit.residual_px:.2f} px"
            )
            if (stored := profile.views.get(view)) and stored.size == get_image_size(frames[view]):
                shift_px = compute_registration_shift(stored, fit.geometry, profile.platen_size)
                details[-1] += f", {shift_px:.1f} px from the profile"
                max_shift_px = max(max_shift_px, shift_px)
        if max_shift_px > _MAX_GEOMETRY_SHIFT_PX:
            remedy = "centre the target; if it is centred, run `raspireader-pad geometry`"
            return CheckResult("warn", "; ".join(details), remedy)
        return CheckResult("ok", "; ".join(details))

    def _check_finger(self, instruction: str) -> CheckResult:
        if skipped := self._prompt_for_capture(f"{instruction}; place it when the LEDs light"):
            return skipped
        presentation, view_gap_ms = self._capture_presentation(FINGER_TIMEOUT_S)
        validate_quality(presentation, self._profile)
        detail = "captured" + ("" if view_gap_ms is None else f", views {view_gap_ms:g} ms apart")
        if not (detector := self._load_detector()):
            return CheckResult("ok", detail)
        result = detector.judge(presentation)
        if result.verdict is not Verdict.LIVE:
            remedy = "collect such fingers, then calibrate or train again"
            return CheckResult("warn", f"{detail}; verdict {result.verdict} ({result.reason})", remedy)
        return CheckResult("ok", f"{detail}; verdict live")

    def _check_smudge(self) -> CheckResult:
        if skipped := self._prompt_for_capture("Press a greasy finger on the platen, and take it away"):
            return skipped
        try:
            validate_quality(self._capture_presentation(SMUDGE_TIMEOUT_S)[0], self._profile)
        except UnscorableError as error:
            if error.reason.verdict is Verdict.FAULT or error.reason is Reason.CANCELLED:
                raise
            return CheckResult("ok", f"not captured ({error.reason})")
        remedy = "shade the reader, and lower the ftir exposure"
        return CheckResult("fail", "the smudge was captured as a finger", remedy)

    def _check_spoof(self) -> CheckResult:
        if not (detector := self._load_detector()):
            return CheckResult("skip", "this check requires a model")
        if skipped := self._prompt_for_capture("Have a spoof ready; place it when the LEDs light"):
            return skipped
        result = detector.judge(self._capture_presentation(FINGER_TIMEOUT_S)[0])
        if result.verdict is Verdict.SPOOF:
            return CheckResult("ok", "verdict spoof")
        detail = f"verdict {result.verdict} ({result.reason})"
        if result.verdict is Verdict.LIVE:
            return CheckResult("fail", detail, "collect spoofs of this material, and train again")
        return CheckResult("warn", detail, "the spoof was not scored; try again")

    def _prompt_for_capture(self, instruction: str) -> CheckResult | None:
        """Return the result of a check that is skipped, or None to continue with it."""
        try:
            require_geometry(self._profile)
        except PadError:
            return CheckResult("skip", "this check requires the geometry; measure it in setup")
        return None if self._confirm(instruction) else _SKIPPED

    def _capture_presentation(self, timeout_s: float) -> tuple[Presentation, float | None]:
        with CameraReader(self._profile) as reader:
            if reader.last_error:
                raise UnscorableError(Reason.CAMERA_LOST, reader.last_error)
            request = CaptureRequest(deadline=time.monotonic() + timeout_s)
            return reader.capture_presentation(request), reader.view_gap_ms

    def _load_detector(self) -> Detector | None:
        try:
            return Detector(locate_model(self._config.model, Path(self._config.state_dir)))
        except PadError:  # the model check reports it
            return None


def _run_check(name: str, check: Callable[[], CheckResult]) -> NamedResult:
    try:
        return name, check()
    except (PadError, OSError) as error:
        return name, CheckResult("fail", str(error), _REMEDY)


def _measure_level(frame: Image) -> float:
    """Return the mean grey level of the centre, plus 1 so that ratios of black frames are finite."""
    return 1 + float(crop_centre(frame).mean())
