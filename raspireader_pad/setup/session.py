"""Capture sessions: a reader opened for preview, calibration and data collection."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from raspireader_pad.config import Config
from raspireader_pad.errors import PadError
from raspireader_pad.filesystem import read_bounded, write_atomically
from raspireader_pad.presentation import Image
from raspireader_pad.profile import NO_PROCESSING, CameraSettings, Profile, View, reference_profile
from raspireader_pad.readers.camera_reader import CameraReader, require_geometry
from raspireader_pad.readers.configuration import (
    create_reader,
    get_profile_path,
    is_camera_reader,
    read_profile,
    write_profile,
)
from raspireader_pad.service.camera_lock import lease_cameras
from raspireader_pad.setup.base_session import AdjustableSession, CaptureSession
from raspireader_pad.setup.camera_adjustment import (
    Probe,
    open_camera_probe,
)
from raspireader_pad.setup.collection_plan import CollectionPlan
from raspireader_pad.setup.default_profile import Wiring, apply_wiring, detect_profile
from raspireader_pad.setup.geometry import GeometryMeasurement
from raspireader_pad.setup.simulated_session import SimulatedSession

CAPTURE_TIMEOUT_S = 60.0
_MAX_MEASUREMENT_BYTES = 1 << 16


class CameraSession(AdjustableSession):
    """A session on the real cameras. Each change is saved to `profile_path`, and reopens the reader."""

    reader: CameraReader

    def __init__(self, profile: Profile, profile_path: Path) -> None:
        self._profile_path = profile_path
        self._measurement_path = profile_path.with_name("geometry.json")
        # The measurement is only displayed, so a missing or corrupt file is no error.
        with suppress(OSError, msgspec.DecodeError):
            content = read_bounded(self._measurement_path, _MAX_MEASUREMENT_BYTES, regular_only=True)
            self._measurement = msgspec.json.decode(content, type=GeometryMeasurement)
        self._exit_stack = ExitStack()
        self._open_reader(profile)

    def close(self) -> None:
        self._exit_stack.close()

    def get_preview_frames(self, *, of_target: bool = False) -> dict[View, Image]:
        self.last_frames = self.reader.capture_raw_frames()
        return self.last_frames

    def require_ready(self, plan: CollectionPlan) -> None:
        require_geometry(self.profile)
        if self.reader.last_error:
            raise PadError(self.reader.last_error)

    def _store_measurement(self, measurement: GeometryMeasurement) -> None:
        super()._store_measurement(measurement)
        write_atomically(self._measurement_path, msgspec.json.encode(measurement))

    def _adjust_cameras(self, find_settings: Callable[[Probe], dict[View, CameraSettings]]) -> None:
        profile = self.profile
        self.close()
        try:
            with open_camera_probe(profile) as probe:
                cameras = profile.cameras | find_settings(probe)
            if cameras != profile.cameras:
                write_profile(self._profile_path, replace(profile, cameras=cameras))
                profile = replace(profile, cameras=cameras)
        finally:
            self._open_reader(profile)

    def _apply_profile(self, profile: Profile) -> None:
        write_profile(self._profile_path, profile)
        self.close()
        self._open_reader(profile)

    def _open_reader(self, profile: Profile) -> None:
        super().__init__(CameraReader(profile), profile)
        self._exit_stack.enter_context(self.reader)
        self._exit_stack.enter_context(self.reader.keep_lights_on())


@contextmanager
def open_capture_session(
    config: Config,
    *,
    simulated_profile: Profile | None = None,
    arrangement: Wiring | None = None,
    disable_processing: bool = False,
) -> Iterator[CaptureSession]:
    """Open the configured reader. Cameras ignore `simulated_profile`, and other readers the rest."""
    if is_camera_reader(config.reader):
        with open_camera_session(config, arrangement, disable_processing=disable_processing) as session:
            yield session
    elif config.reader == "simulated":
        yield SimulatedSession(config, simulated_profile or reference_profile())
    else:
        with create_reader(config, simulated_profile) as reader:
            yield CaptureSession(reader, simulated_profile)


@contextmanager
def open_camera_session(
    config: Config, arrangement: Wiring | None = None, *, disable_processing: bool = False
) -> Iterator[CameraSession]:
    """Lease the cameras from the daemon and open them. The options are saved to the profile."""
    profile_path = get_profile_path(config.state_dir)
    with lease_cameras(config):
        profile = read_profile(profile_path) if profile_path.exists() else detect_profile()
        if arrangement:
            profile = apply_wiring(profile, arrangement)
        if disable_processing:
            profile = replace(profile, processing=NO_PROCESSING)
        if arrangement or disable_processing:
            write_profile(profile_path, profile)
        with closing(CameraSession(profile, profile_path)) as session:
            yield session
