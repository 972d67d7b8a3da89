"""The session of the simulated reader, on which every step of commissioning can be rehearsed."""

import secrets
import zlib
from collections.abc import Callable
from functools import cached_property

import cv2
import numpy as np
from msgspec.structs import replace

from raspireader_pad.config import Config
from raspireader_pad.errors import ConfigError
from raspireader_pad.imaging.transforms import build_pixel_grid
from raspireader_pad.presentation import Image, Presentation
from raspireader_pad.profile import CameraSettings, Profile, View, build_similarity_transform, project_points
from raspireader_pad.readers.base import CaptureRequest
from raspireader_pad.readers.configuration import create_reader
from raspireader_pad.readers.controls import ControlLimits
from raspireader_pad.readers.simulated import SEED
from raspireader_pad.setup.base_session import AdjustableSession
from raspireader_pad.setup.camera_adjustment import Probe
from raspireader_pad.setup.collection_plan import FINGER_NAMES, CaptureStep, CollectionPlan
from raspireader_pad.setup.geometry import build_board_to_platen
from raspireader_pad.setup.target import RULER_MM, SQUARES_PER_SIDE, render_board_image
from raspireader_pad.simulation import MATERIALS, simulate
from raspireader_pad.simulation.cameras import SIMULATED_CAMERAS, apply_exposure

_VIEW_BY_CAMERA_ID = {camera.id: view for view, camera in SIMULATED_CAMERAS.items()}
_CONTROL_LIMITS: ControlLimits = {
    "ExposureTime": (10, 500_000, 10_000),
    "AnalogueGain": (1.0, 16.0, 1.0),
    "LensPosition": (0.0, 15.0, 1.0),
}
_SHARPEST_LENS_POSITION = 8.0
_BLUR_PX_PER_DIOPTRE = 0.4  # at 500 ppi
_TARGET_BLACK, _TARGET_WHITE = 35, 180


class SimulatedSession(AdjustableSession):
    """Simulates each step's finger and material, seeded by the pseudonym. It is its own `Probe`.

    `optics` is the true geometry. Changes stay in memory, so a rehearsal cannot alter a real profile.
    """

    def __init__(self, config: Config, optics: Profile) -> None:
        self._config, self._optics = config, optics
        cameras = {
            view: replace(SIMULATED_CAMERAS[view], size=geometry.size)
            for view, geometry in optics.views.items()
        }
        cameras |= {
            view: camera for view, camera in optics.cameras.items() if camera.id in _VIEW_BY_CAMERA_ID
        }
        self._initial_profile = replace(optics, cameras=cameras, multiplexer_pins=())
        self._apply_profile(self._initial_profile)

    def get_preview_frames(self, *, of_target: bool = False) -> dict[View, Image]:
        if of_target not in self._preview_frames:
            scene = self._target_frames if of_target else self._finger_frames
            self._preview_frames[of_target] = {
                view: self._render_frame(scene, camera) for view, camera in self.profile.cameras.items()
            }
        self.last_frames = self._preview_frames[of_target]
        return self.last_frames

    def require_ready(self, plan: CollectionPlan) -> None:
        for material in plan.materials:
            if material not in MATERIALS:
                raise ConfigError(
                    f"cannot simulate material {material!r}; choose from {', '.join(MATERIALS)}"
                )
        if any(_VIEW_BY_CAMERA_ID[camera.id] != view for view, camera in self.profile.cameras.items()):
            raise ConfigError("the ftir view comes from the direct camera; swap the cameras again")
        if not self.profile.views:
            raise ConfigError("the reader has no geometry; measure it first")

    def capture_presentation(self, request: CaptureRequest) -> Presentation:
        self.require_ready(CollectionPlan())
        return self._show_capture(super().capture_presentation(request))

    def get_control_limits(self, view: View) -> ControlLimits:
        return _CONTROL_LIMITS

    def capture_frame(self, view: View, settings: CameraSettings | None = None) -> Image:
        return self._render_frame(self._finger_frames, settings or self.profile.cameras[view])

    def _acquire_step(self, person: str, step: CaptureStep, request: CaptureRequest) -> Presentation:
        request.on_hint("place")
        request.wait_interruptibly(self._config.placement_delay_s or 0)
        presentation = simulate(
            zlib.crc32(person.encode()),
            subject=zlib.adler32(person.encode()),
            finger=FINGER_NAMES.index(step.finger),
            impression=secrets.randbits(32),
            material=step.material,
            profile=self._capture_profile,
            press=request.press,
        )
        return self._show_capture(presentation)

    def _show_capture(self, presentation: Presentation) -> Presentation:
        self.last_frames = self._preview_frames[False] = presentation.views
        return presentation

    def _adjust_cameras(self, find_settings: Callable[[Probe], dict[View, CameraSettings]]) -> None:
        self._apply_profile(replace(self.profile, cameras=self.profile.cameras | find_settings(self)))

    def _apply_profile(self, profile: Profile) -> None:
        # Until something is adjusted, captures have the same profile as those of `simulate`.
        self._capture_profile = self._optics if profile == self._initial_profile else profile
        self._preview_frames: dict[bool, dict[View, Image]] = {}  # by `of_target`
        super().__init__(create_reader(self._config, self._capture_profile), profile)

    def _render_frame(self, scene: dict[View, Image], camera: CameraSettings) -> Image:
        frame = scene[_VIEW_BY_CAMERA_ID[camera.id]]
        if camera.lens_position not in (None, _SHARPEST_LENS_POSITION):
            defocus = abs((camera.lens_position or 0) - _SHARPEST_LENS_POSITION)
            sigma_px = defocus * _BLUR_PX_PER_DIOPTRE * self._optics.ppi / 500
            frame = np.asarray(cv2.GaussianBlur(frame, (0, 0), sigma_px), np.uint8)
        return apply_exposure(frame, camera)

    @cached_property
    def _finger_frames(self) -> dict[View, Image]:
        return simulate(SEED, subject=0, profile=replace(self._optics, cameras={}, multiplexer_pins=())).views

    @cached_property
    def _target_frames(self) -> dict[View, Image]:
        board = render_board_image()
        board_to_image = build_similarity_transform(len(board) / SQUARES_PER_SIDE, (0, 0), (-0.5, -0.5))
        platen_to_image = board_to_image @ np.linalg.inv(
            build_board_to_platen(self._optics.platen_size, RULER_MM)
        )
        # The blur stands for the optics, and prevents aliasing.
        levels = np.where(board, _TARGET_WHITE, _TARGET_BLACK).astype(np.uint8)
        paper = cv2.cvtColor(cv2.GaussianBlur(levels, (0, 0), 0.9), cv2.COLOR_GRAY2BGR)
        frames = {}
        for view, geometry in self._optics.views.items():
            points = project_points(platen_to_image, geometry.map_to_platen(build_pixel_grid(geometry.size)))
            x_table, y_table = np.moveaxis(points, 2, 0).astype(np.float32, order="C")
            frame = cv2.remap(paper, x_table, y_table, cv2.INTER_LINEAR, borderValue=(_TARGET_WHITE,) * 3)
            frames[view] = np.asarray(frame, np.uint8)
        return frames
