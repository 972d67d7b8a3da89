"""The simulation pipeline: generate a finger, compute its contact, and render its views and press clip."""

from dataclasses import dataclass

import cv2
import numpy as np
from msgspec.structs import replace

from raspireader_pad.errors import ConfigError
from raspireader_pad.presentation import Clip, Image, Meta, Presentation
from raspireader_pad.profile import PLATEN_PPI, Profile, View, ViewGeometry, reference_profile
from raspireader_pad.simulation.cameras import (
    CAMERA_VIEWS,
    apply_exposure,
    photograph,
    render_noiseless_frame,
)
from raspireader_pad.simulation.contact import (
    PRESS_DURATION_S,
    Contact,
    apply_force,
    press,
    press_force,
    sample_placement,
)
from raspireader_pad.simulation.fields import RandomStream
from raspireader_pad.simulation.fingers import make_finger
from raspireader_pad.simulation.materials import MATERIALS, SKIN, Site, get_site

_FRAME_PERIOD_MS = 50.0
_KEYFRAME_COUNT = 9  # ridges move less than a pixel between keyframes, so other frames are interpolated
_MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class Touch:
    """A finger resting on the glass, which can be rendered at any force."""

    seed_key: tuple[int, ...]
    site: Site
    contact: Contact

    def photograph(self, view: View, profile: Profile, force: float = 0.0, frame: int = 0) -> Image:
        """Render one camera's frame. `force` ranges from 0 to 1; `frame` selects only the sensor noise."""
        camera_index = CAMERA_VIEWS.index(view)
        camera_rng = RandomStream.CAMERA.create_rng(*self.seed_key, camera_index)
        noise_rng = (
            RandomStream.SENSOR_NOISE.create_rng(*self.seed_key, camera_index, frame) if frame else None
        )
        return photograph(self._deform_contact(force), view, profile, self.site, camera_rng, noise_rng)

    def render_clip(self, profile: Profile) -> Clip:
        """Render a whole press as a reader records it: the FTIR stream, rectified and inverted."""
        identity_geometry = ViewGeometry.from_matrix(profile.platen_size, np.eye(3))
        rectified_profile = replace(profile, ppi=PLATEN_PPI, views={"ftir": identity_geometry})

        def render_keyframe(force: float) -> Image:
            camera_rng = RandomStream.CAMERA.create_rng(*self.seed_key, CAMERA_VIEWS.index("ftir"))
            contact = self._deform_contact(force)
            image, _ = render_noiseless_frame(contact, "ftir", rectified_profile, self.site, camera_rng)
            return np.asarray(255 - cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), np.uint8)

        keyframes = [render_keyframe(force) for force in np.linspace(0, 1, _KEYFRAME_COUNT).tolist()]
        rng = RandomStream.SENSOR_NOISE.create_rng(*self.seed_key)
        # The strength and correlation length of rectified noise depend on the camera.
        noise_std, noise_blur_sigma = rng.uniform(0.4, 1.8), rng.uniform(0.2, 0.8)
        wait_s, rise_s = rng.uniform(0.25, 0.7), rng.uniform(0.5, 1.3)
        times_ms = np.arange(0, 1000 * PRESS_DURATION_S, _FRAME_PERIOD_MS).tolist()
        frames = np.empty((len(times_ms), *keyframes[0].shape), np.uint8)
        for frame, time_ms in zip(frames, times_ms, strict=True):
            position = press_force(time_ms / 1000, wait_s, rise_s) * (_KEYFRAME_COUNT - 1)
            index = min(int(position), _KEYFRAME_COUNT - 2)
            interpolated = cv2.addWeighted(
                keyframes[index],
                index + 1 - position,
                keyframes[index + 1],
                position - index,
                0,
                dtype=cv2.CV_32F,
            )
            noise = cv2.GaussianBlur(rng.standard_normal(frame.shape, np.float32), (3, 3), noise_blur_sigma)
            frame[:] = cv2.addWeighted(interpolated, 1, noise, noise_std, 0, dtype=cv2.CV_8U)
        return Clip(frames, tuple(times_ms))

    def _deform_contact(self, force: float) -> Contact:
        return apply_force(self.contact, force, RandomStream.PRESS.create_rng(*self.seed_key))


def touch(
    seed: int, *, subject: int, finger: int = 0, impression: int = 0, material: str | None = None
) -> Touch:
    """Return one impression of a live finger or, given a `material`, of a spoof of it.

    Placement, moisture, lighting, focus and noise depend on the integer arguments, and not on `material`.
    """
    arguments = {"seed": seed, "subject": subject, "finger": finger, "impression": impression}
    for name, value in arguments.items():
        if not 0 <= value <= _MAX_SEED:
            raise ConfigError(f"{name} must be from 0 to {_MAX_SEED}, not {value}")
    if material is not None and material not in MATERIALS:
        raise ConfigError(f"unknown material {material!r}; choose from {', '.join(MATERIALS)}")
    seed_key = (seed, subject, finger, impression)
    site = get_site(subject)
    finger_model = make_finger(seed, subject, finger)
    contact = press(
        finger_model,
        sample_placement(RandomStream.PLACEMENT.create_rng(*seed_key), finger_model, site),
        SKIN if material is None else MATERIALS[material],
        surface_rng=RandomStream.SURFACE.create_rng(*seed_key),
        material_rng=RandomStream.MATERIAL.create_rng(*seed_key),
    )
    return Touch(seed_key, site, contact)


def simulate(
    seed: int,
    *,
    subject: int,
    finger: int = 0,
    impression: int = 0,
    material: str | None = None,
    profile: Profile | None = None,
    press: bool = False,
) -> Presentation:
    """Render the camera views of a `touch`. `press` adds a clip, and does not change the views."""
    profile = profile or reference_profile()
    if not any(view in profile.views for view in CAMERA_VIEWS):
        raise ConfigError(f"profile {profile.name!r} has neither a direct nor an ftir view to simulate")
    finger_touch = touch(seed, subject=subject, finger=finger, impression=impression, material=material)
    views = {
        view: apply_exposure(finger_touch.photograph(view, profile), profile.cameras.get(view))
        for view in CAMERA_VIEWS
        if view in profile.views
    }
    subject_name = f"s{seed}-{subject:03d}"
    meta = Meta(
        label="live" if material is None else "spoof",
        material=material,
        subject=subject_name,
        finger=f"{subject_name}-f{finger}",
        site=finger_touch.site.name,
        scenario="pressure" if press else None,
        ppi=profile.ppi,
        profile=profile,
        simulated=True,
    )
    return Presentation(views, meta, finger_touch.render_clip(profile) if press else None)
