"""The profile of a new reader, and changes to how its cameras are wired."""

import math
import socket
from typing import Any, Literal

from msgspec.structs import replace

from raspireader_pad.errors import ConfigError, PadError
from raspireader_pad.profile import NO_PROCESSING, CameraSettings, Profile, View, reference_profile
from raspireader_pad.readers.device import DeviceError, close_device, list_camera_ids, open_device

# The values of `--arrangement`. In a profile, the last is "multiplexer" with `multiplexer_pins`.
Wiring = Literal["simultaneous", "multiplexer", "gpio-multiplexer"]

_MULTIPLEXER_NODE = "/pca@"  # in the id of a camera behind the camera-mux overlays' I2C switch
# The original RaspiReader's board.
_MULTIPLEXER_PINS = (4, 17, 18)
_MULTIPLEXER_LEVELS: dict[View, tuple[Literal[0, 1], ...]] = {"direct": (0, 0, 1), "ftir": (0, 1, 0)}
_MIN_FIELD_FRACTION = 0.99  # of the largest sensor area that a mode covers
_MIN_MODE_WIDTH = 1280  # about 950 ppi with the original reader's optics


def create_default_profile(camera_ids: list[str]) -> Profile:
    """Create a profile with no geometry. A single camera gets the FTIR view, which detects contact."""
    if not camera_ids:
        raise ConfigError("no camera is attached; check the cables, and run `raspireader-pad doctor`")
    views: tuple[View, ...] = ("direct", "ftir") if len(camera_ids) > 1 else ("ftir",)
    is_multiplexed = any(_MULTIPLEXER_NODE in camera_id for camera_id in camera_ids)
    return replace(
        reference_profile(),
        name=socket.gethostname(),
        views={},
        cameras={
            view: CameraSettings(id=camera_id) for view, camera_id in zip(views, camera_ids, strict=False)
        },
        arrangement="multiplexer" if is_multiplexed else "simultaneous",
        processing=NO_PROCESSING,
    )


def detect_profile() -> Profile:
    """Create the default profile, with settings that the attached cameras support."""
    profile = create_default_profile(list_camera_ids())
    cameras = {view: _detect_settings(camera) for view, camera in profile.cameras.items()}
    return replace(profile, cameras=cameras)


def select_full_field_mode(sensor_modes: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the smallest of picamera2's `sensor_modes` that covers the sensor and resolves ridges."""
    modes = [mode for mode in sensor_modes if "crop_limits" in mode]
    if not modes:
        raise DeviceError("has no raw sensor mode; use a camera module on a CSI socket, not a USB camera")
    max_area = max(math.prod(mode["crop_limits"][2:]) for mode in modes)
    modes = [mode for mode in modes if math.prod(mode["crop_limits"][2:]) >= _MIN_FIELD_FRACTION * max_area]
    min_width = min(_MIN_MODE_WIDTH, max(mode["size"][0] for mode in modes))
    return min(
        (mode for mode in modes if mode["size"][0] >= min_width),
        # 16-bit modes need a Pi 5, and are slower.
        key=lambda mode: (math.prod(mode["size"]), abs(mode["bit_depth"] - 12)),
    )


def get_wiring(profile: Profile) -> Wiring:
    return "gpio-multiplexer" if profile.multiplexer_pins else profile.arrangement


def apply_wiring(profile: Profile, wiring: Wiring) -> Profile:
    """Return `profile` for `wiring`. Only leaving a GPIO multiplexer discards settings and geometry."""
    if wiring == get_wiring(profile):
        return profile
    if wiring == "gpio-multiplexer":
        return _add_gpio_multiplexer(profile)
    if not profile.multiplexer_pins:
        return replace(profile, arrangement=wiring)
    cameras = detect_profile().cameras
    if len(cameras) < 2:
        raise ConfigError(
            f"arrangement {wiring} needs 2 cameras, but the system lists {len(cameras)};"
            " for a reader with one camera, delete profile.toml and run setup again"
        )
    return replace(profile, arrangement=wiring, multiplexer_pins=(), cameras=cameras, views={})


def _add_gpio_multiplexer(profile: Profile) -> Profile:
    camera_ids = list_camera_ids()
    if len(camera_ids) != 1:
        raise ConfigError(
            f"a GPIO multiplexer appears as 1 camera, but the system lists {len(camera_ids)};"
            " if the kernel switches the ports, use --arrangement multiplexer"
        )
    default_settings = next(iter(profile.cameras.values()), CameraSettings(id=camera_ids[0]))
    cameras = {
        view: replace(
            profile.cameras.get(view, default_settings), id=camera_ids[0], multiplexer_levels=levels
        )
        for view, levels in _MULTIPLEXER_LEVELS.items()
    }
    try:
        return replace(
            profile, arrangement="multiplexer", multiplexer_pins=_MULTIPLEXER_PINS, cameras=cameras
        )
    except ValueError as error:
        raise ConfigError(f"{error}; edit the pins in profile.toml") from error


def _detect_settings(settings: CameraSettings) -> CameraSettings:
    try:
        device = open_device(settings.id, NO_PROCESSING)
        try:
            mode = select_full_field_mode(device.sensor_modes)
            # The limits depend on the configured mode.
            sensor_mode = {"output_size": mode["size"], "bit_depth": mode["bit_depth"]}
            device.configure(device.create_preview_configuration(raw=None, sensor=sensor_mode))
            limits = device.camera_controls
        finally:
            close_device(device)
    except DeviceError as error:
        raise PadError(f"the camera {settings.id} {error}") from error
    except Exception as error:  # picamera2 and libcamera errors have no common base class
        raise PadError(f"the camera {settings.id} cannot start: {error}") from error
    min_exposure_us, max_exposure_us, _ = limits["ExposureTime"]
    return replace(
        settings,
        sensor_size=mode["size"],
        bit_depth=mode["bit_depth"],
        # Some drivers advertise a maximum of 0.
        exposure_us=max(min_exposure_us, min(settings.exposure_us, max_exposure_us or settings.exposure_us)),
        gain=get_min_gain(limits),
    )


def get_min_gain(limits: dict[str, tuple[Any, Any, Any]]) -> float:
    """Return the least analogue gain, which has the least noise, rounded up to three decimals."""
    return max(1.0, math.ceil(1000 * limits["AnalogueGain"][0]) / 1000)
