"""The `doctor` checks of the profile, hardware, model and daemon. A raised PadError fails the check."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from raspireader_pad.config import Config
from raspireader_pad.errors import ConfigError, PadError
from raspireader_pad.profile import Profile
from raspireader_pad.readers.base import OVEREXPOSED_DETAIL, UNLIT_DETAIL
from raspireader_pad.readers.camera import list_camera_ids
from raspireader_pad.readers.camera_reader import CameraReader, require_geometry
from raspireader_pad.readers.configuration import get_profile_path, is_camera_reader, read_profile
from raspireader_pad.readers.lights import Lights
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.scoring.reader_identity import is_same_setup
from raspireader_pad.service.camera_lock import CameraLocks
from raspireader_pad.service.lifecycle import create_authenticator, validate_endpoints
from raspireader_pad.service.local_status import fetch_local_status
from raspireader_pad.service.messages import Status
from raspireader_pad.service.model_validation import find_retraining_reason, validate_model
from raspireader_pad.service.resources import load_trusted_detector
from raspireader_pad.setup.benchmark import simulate_benchmark_input, time_verdict
from raspireader_pad.setup.doctor import SKIPPED_FOR_LIBRARIES, CheckResult

_MAX_VERDICT_MS = 500
_TIMING_RUN_COUNT = 5
_SKIPPED_WITHOUT_CAMERAS = CheckResult("skip", "the configured reader does not use the cameras")
_RESTART_REMEDY = "run `sudo systemctl restart raspireader-pad`, and read `journalctl -u raspireader-pad`"
_AUTO_RECOVERY_REMEDY = "fix the failures above; the daemon then recovers automatically"
_REMEDIES_BY_BLOCKER: dict[str | None, str] = {
    "model": _AUTO_RECOVERY_REMEDY,
    "reader": _AUTO_RECOVERY_REMEDY,
    "maintenance": "stop that command",
    "lights": _AUTO_RECOVERY_REMEDY,
    "ambient_light": "shade the reader, or move it out of direct light",
    "audit": "free some disk space, and stop any program that locks audit.sqlite3",
    "lockout": "wait for the delay to end, and review the spoofs with `raspireader-pad audit`",
}


def _build_illumination_failure(detail: str) -> CheckResult:
    cause, _, remedy = detail.partition("; ")
    return CheckResult("fail", cause, remedy)


class ReaderChecks:
    """Call the checks in definition order: later ones use the profile and model that earlier ones load."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._uses_cameras = is_camera_reader(config.reader)
        self._profile: Profile | None = None
        self._detector: Detector | None = None

    def check_profile(self) -> CheckResult:
        if not self._uses_cameras:
            return _SKIPPED_WITHOUT_CAMERAS
        path = get_profile_path(self._config.state_dir)
        if not path.exists():
            remedy = "run `raspireader-pad setup`, and measure the geometry"
            return CheckResult("fail", f"{path} does not exist", remedy)
        self._profile = profile = read_profile(path)
        require_geometry(profile)
        view_names = " and ".join(profile.views)
        return CheckResult(
            "ok", f"{profile.name}: {view_names} at {profile.ppi:g} ppi, {profile.arrangement}"
        )

    def check_cameras(self) -> CheckResult:
        if not self._uses_cameras:
            return _SKIPPED_WITHOUT_CAMERAS
        with self._try_lock_hardware() as acquired:
            if not acquired:
                status = self._daemon_status
                if not isinstance(status, str) and status.cause == "reader":
                    raise PadError(status.detail)
                return self._check_through_daemon("the daemon is receiving frames")
            try:
                camera_ids = list_camera_ids()
            except ConfigError:
                return SKIPPED_FOR_LIBRARIES
            if not camera_ids:
                raise PadError("no camera is attached")
            if self._profile is None:
                return CheckResult("ok", f"found {', '.join(camera_ids)}")
            with CameraReader(self._profile) as reader:
                if reader.last_error:
                    raise PadError(reader.last_error)
        view_names = " and ".join(self._profile.cameras)
        return CheckResult("ok", f"{view_names} frames arrive with the profile's settings")

    def check_lights(self) -> CheckResult:
        if not self._uses_cameras:
            return _SKIPPED_WITHOUT_CAMERAS
        if self._profile is None:
            return CheckResult("skip", "there is no profile to read light_pins from")
        pins = self._profile.light_pins
        with self._try_lock_hardware() as acquired:
            if not acquired:
                status = self._daemon_status
                if not isinstance(status, str) and status.cause in ("lights", "ambient_light"):
                    return _build_illumination_failure(status.detail)
                return self._check_through_daemon("the daemon drives the pins")
            with closing(Lights(pins)) as lights:
                lights.turn_on()
            if failure := self._find_illumination_failure(self._profile):
                return failure
        return CheckResult("ok", f"light_pins {list(pins)} can be driven; check visually that each LED works")

    def _find_illumination_failure(self, profile: Profile) -> CheckResult | None:
        """Test the LEDs' effect on the image, if the profile and the cameras allow it."""
        with suppress(ConfigError):
            require_geometry(profile)
            reader = CameraReader(profile)
            reader.enable_monitoring(lambda empty_since: None, self._config.min_light_response)
            with reader:
                if reader.last_error == UNLIT_DETAIL:
                    return _build_illumination_failure(UNLIT_DETAIL)
                if reader.is_overexposed:
                    return _build_illumination_failure(OVEREXPOSED_DETAIL)
        return None

    def check_model(self) -> CheckResult:
        config = self._config
        self._detector = load_trusted_detector(config)
        manifest, digest = self._detector.model.manifest, self._detector.model.digest
        if self._uses_cameras and self._profile is None and get_profile_path(config.state_dir).exists():
            return CheckResult("skip", "fix the profile check first")
        validate_model(config, manifest, digest)
        if self._profile and not (manifest.profile and is_same_setup(manifest.profile, self._profile)):
            return CheckResult(
                "warn",
                f"model {digest} was calibrated for another reader, or for other settings of this one",
                "collect on this reader, then run `raspireader-pad calibrate` or retrain",
            )
        if reason := find_retraining_reason(manifest):
            return CheckResult(
                "warn", f"model {digest} {reason}", "train it again with `raspireader-pad train`"
            )
        suffix = ", and is simulated" if manifest.simulated else ""
        checks = "signature, checksums" if config.model_keys else "checksums"
        return CheckResult("ok", f"{digest} passes its {checks} and test vectors{suffix}")

    def check_sockets(self) -> CheckResult:
        validate_endpoints(self._config)
        create_authenticator(self._config)  # raises for a missing or invalid key
        status = self._daemon_status
        if isinstance(status, str):
            return CheckResult("warn", status, _RESTART_REMEDY)
        if not status.ready:
            remedy = _REMEDIES_BY_BLOCKER.get(status.cause, _RESTART_REMEDY)
            return CheckResult("fail", f"the daemon is not ready: {status.detail}", remedy)
        if status.warnings:
            remedy = "check the card, then archive and remove the audit-damaged-* directories, and restart"
            return CheckResult("warn", "; ".join(status.warnings), remedy)
        if self._detector and status.model != self._detector.model.digest:
            detail = f"the daemon is serving model {status.model}, expected {self._detector.model.digest}"
            return CheckResult("warn", detail, _RESTART_REMEDY)
        return CheckResult("ok", f"the daemon is ready at {self._config.endpoint}")

    def check_speed(self) -> CheckResult:
        detector = self._detector
        if not detector:
            return CheckResult("skip", "this check requires a model")
        try:
            presentation = simulate_benchmark_input(detector.model.manifest)
            median_ms = time_verdict(detector, presentation, _TIMING_RUN_COUNT).median_ms
        except ConfigError as error:
            return CheckResult("skip", str(error))
        detail = f"scoring a simulated finger takes {median_ms:.0f} ms"
        if median_ms > _MAX_VERDICT_MS:
            remedy = "stop other programs, and check threads in the configuration"
            return CheckResult("warn", f"{detail}, expected at most {_MAX_VERDICT_MS} ms", remedy)
        return CheckResult("ok", detail)

    @cached_property
    def _daemon_status(self) -> Status | str:
        """The daemon's status, or the error message if the request failed."""
        try:
            return fetch_local_status(self._config)
        except (PadError, OSError) as error:
            return str(error)

    def _check_through_daemon(self, success_detail: str) -> CheckResult:
        """Infer the state of hardware that another process has locked from the daemon's status."""
        status = self._daemon_status
        if isinstance(status, str):
            return CheckResult("skip", "the cameras are locked by another process")
        if not status.ready:
            return CheckResult("skip", "the daemon is not ready; see the sockets check")
        return CheckResult("ok", success_detail)

    @contextmanager
    def _try_lock_hardware(self) -> Iterator[bool]:
        """Yield whether this process may use the cameras and lights for the duration of the block."""
        locks = None
        with suppress(FileNotFoundError):  # state_dir does not exist, so no daemon is running
            locks = CameraLocks(Path(self._config.state_dir))
        if locks is None:
            yield True
            return
        with closing(locks):
            yield locks.device_lock.acquire()
