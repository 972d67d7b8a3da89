"""The behaviour that the sessions of all readers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import msgspec
from msgspec.structs import asdict, replace

from raspireader_pad.errors import ConfigError, UnscorableError
from raspireader_pad.presentation import Image, Presentation
from raspireader_pad.profile import CameraSettings, Profile, Size, View
from raspireader_pad.readers.base import CaptureRequest, Reader
from raspireader_pad.scoring.reader_identity import derive_board_id
from raspireader_pad.setup.camera_adjustment import (
    Probe,
    find_exposure,
    find_lens_position,
    has_focus_motor,
)
from raspireader_pad.setup.collection_plan import CaptureStep, CollectionPlan
from raspireader_pad.setup.geometry import GeometryMeasurement, measure_geometry, require_distinct_views
from raspireader_pad.setup.image_quality import validate_quality
from raspireader_pad.verdict import Reason


class CaptureSession:
    """The base session, used directly for a replay reader. Its preview is the last capture."""

    def __init__(self, reader: Reader, profile: Profile | None) -> None:
        self.reader = reader
        self.profile = profile
        self.last_frames: dict[View, Image] = {}

    def get_preview_frames(self, *, of_target: bool = False) -> dict[View, Image]:
        """`of_target` makes a simulated reader show the calibration target instead of a finger."""
        return self.last_frames

    def require_ready(self, plan: CollectionPlan) -> None:
        """Raise `PadError` if this session cannot carry out `plan`."""

    def capture_presentation(self, request: CaptureRequest) -> Presentation:
        presentation = self.reader.capture_presentation(request)
        self.last_frames = presentation.views
        return presentation

    def capture_step(self, person: str, step: CaptureStep, request: CaptureRequest) -> Presentation:
        """Capture `step`. Raises `UnscorableError` if the capture is rejected."""
        presentation = self._acquire_step(person, step, request)
        meta = presentation.meta
        if meta.label not in (None, step.label) or meta.material not in (None, step.material):
            raise UnscorableError(
                Reason.WRONG_INPUT,
                f"the presentation is labelled {meta.material or meta.label}, "
                f"expected {step.material or step.label}",
            )
        if request.press and presentation.press is None:
            raise UnscorableError(Reason.WRONG_INPUT, "the plan requires a press clip, but none was recorded")
        validate_quality(presentation, meta.profile)
        return presentation

    def _acquire_step(self, person: str, step: CaptureStep, request: CaptureRequest) -> Presentation:
        return self.capture_presentation(request)


class AdjustableSession(CaptureSession, ABC):
    """A session whose exposure, focus and geometry can be changed."""

    profile: Profile
    _measurement: GeometryMeasurement | None = None

    def get_geometry_measurement(self) -> GeometryMeasurement | None:
        """Return the last measurement, unless the profile's geometry is no longer the one that it gave."""
        fits = self._measurement.views if self._measurement else {}
        measured = {view: fit.geometry.to_platen for view, fit in fits.items()}
        current = {view: geometry.to_platen for view, geometry in self.profile.views.items()}
        return self._measurement if measured == current else None

    def set_exposure(self, view: View, exposure_us: int) -> None:
        cameras = self.profile.cameras
        if view not in cameras:
            raise ConfigError(f"this reader has no {view} camera; choose from {', '.join(cameras)}")
        try:
            settings = msgspec.convert(asdict(cameras[view]) | {"exposure_us": exposure_us}, CameraSettings)
        except msgspec.ValidationError as error:
            raise ConfigError(f"exposure_us {exposure_us} is out of range: {error}") from error
        self._apply_profile(replace(self.profile, cameras=cameras | {view: settings}))

    def adjust_exposure(self) -> None:
        """Find and save each view's exposure for the finger on the platen. A failure changes nothing."""
        # FTIR is first, because it shows whether there is a finger.
        views = sorted(self.profile.cameras, reverse=True)
        self._adjust_cameras(lambda probe: {view: find_exposure(probe, view) for view in views})

    def adjust_focus(self, views: list[View] | None = None) -> None:
        """Find and save the `lens_position` of each camera with a focus motor, among `views` if given.

        Without `views`, it is an error if there is no such camera.
        """

        def sweep_lenses(probe: Probe) -> dict[View, CameraSettings]:
            cameras = {
                view: find_lens_position(probe, view)
                for view in views or self.profile.cameras
                if has_focus_motor(probe, view)
            }
            if not cameras and not views:
                raise ConfigError("no camera has a focus motor; turn each lens by hand")
            return cameras

        self._adjust_cameras(sweep_lenses)

    def swap_cameras(self) -> None:
        """Exchange the direct and FTIR cameras, and discard the geometry, which no longer applies."""
        cameras = self.profile.cameras
        if len(cameras) < 2:
            raise ConfigError(f"swapping requires 2 cameras, but this reader has {len(cameras)}")
        swapped: dict[View, CameraSettings] = {"direct": cameras["ftir"], "ftir": cameras["direct"]}
        self._apply_profile(replace(self.profile, cameras=swapped, views={}))

    def calibrate_geometry(self, platen_size: Size, ruler_mm: float) -> GeometryMeasurement:
        """Measure and save the geometry from the target on the platen. A failed fit leaves the old one.

        A focus motor that has never been set is focused first.
        """
        unfocused_views = [
            view
            for view, camera in self.profile.cameras.items()
            if camera.lens_position is None and view not in self.profile.views
        ]
        if unfocused_views:
            self.adjust_focus(unfocused_views)
        measurement = measure_geometry(self.get_preview_frames(of_target=True), platen_size, ruler_mm)
        require_distinct_views(self.profile, measurement)
        views = {
            view: replace(fit.geometry, framing=self.profile.cameras[view].framing)
            for view, fit in measurement.views.items()
        }
        profile = replace(self.profile, board_id=derive_board_id(self.profile))
        self._apply_profile(
            replace(profile, ppi=float(measurement.ppi), platen_size=platen_size, views=views)
        )
        self._store_measurement(measurement)
        return measurement

    def _store_measurement(self, measurement: GeometryMeasurement) -> None:
        self._measurement = measurement

    @abstractmethod
    def _adjust_cameras(self, find_settings: Callable[[Probe], dict[View, CameraSettings]]) -> None:
        """Apply the settings that `find_settings` returns."""

    @abstractmethod
    def _apply_profile(self, profile: Profile) -> None: ...
