"""Render the direct and FTIR views of a contact: shading, perspective, defocus and sensor noise."""

from dataclasses import dataclass
from statistics import NormalDist

import cv2
import numpy as np
from numpy.typing import NDArray

from raspireader_pad.distortion import Distortion
from raspireader_pad.presentation import Image
from raspireader_pad.profile import (
    PLATEN_PPI,
    CameraSettings,
    Profile,
    View,
    build_similarity_transform,
    compute_centre,
    project_points,
)
from raspireader_pad.simulation.contact import Contact
from raspireader_pad.simulation.fields import (
    MM_PER_INCH,
    PX_PER_MM,
    Field,
    Shape,
    apply_smoothstep,
    blur_field,
    generate_noise,
    resize_field,
)
from raspireader_pad.simulation.materials import Site

CAMERA_VIEWS: tuple[View, ...] = ("direct", "ftir")
SIMULATED_CAMERAS = {view: CameraSettings(id=f"simulated-{view}") for view in CAMERA_VIEWS}

_SHADING_PX_PER_MM = 5
_AMBIENT_COLOUR = np.array([1.05, 1.0, 0.95], np.float32)
_BLANCHING_GAIN = np.array([0.10, 0.13, 0.03], np.float32)  # pressure displaces blood and lightens the skin
# Maps uniform random bytes to normally distributed bytes with a mean of 128.
_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)])
_NOISE_TABLE_STD = 32
_NOISE_TABLE = np.round(128 + _NOISE_TABLE_STD * _NORMAL_QUANTILES).astype(np.uint8)

Homography = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class CameraState:
    """The parameters that vary between captures, independently of the finger."""

    gain: tuple[float, ...]  # exposure and white balance, as B, G, R
    defocus_mm: float
    noise_std: float  # grey levels


@dataclass(frozen=True, eq=False)
class _Radiance:
    """The light towards a camera, as `base + tint * texture`.

    `base` and `tint` are low-resolution colour images, and `texture` is a grey field of the contact.
    """

    base: Field
    tint: Field
    texture: Field | None


def photograph(
    contact: Contact | None,
    view: View,
    profile: Profile,
    site: Site,
    rng: np.random.Generator,
    noise_rng: np.random.Generator | None = None,
) -> Image:
    """Render one frame of the `direct` or `ftir` camera. If `contact` is None, the platen is empty.

    `noise_rng` replaces `rng` for the sensor noise, to render further frames with the same lighting.
    """
    frame, state = render_noiseless_frame(contact, view, profile, site, rng)
    return _add_sensor_noise(noise_rng or rng, frame, state.noise_std)


def apply_exposure(frame: Image, camera: CameraSettings | None) -> Image:
    """Scale `frame` by a simulated camera's exposure. A real camera's settings are ignored."""
    for nominal in SIMULATED_CAMERAS.values():
        if camera and camera.id == nominal.id:
            gain = camera.exposure_us * camera.gain / nominal.exposure_us
            return np.asarray(cv2.convertScaleAbs(frame, alpha=gain), np.uint8)
    return frame


def render_noiseless_frame(
    contact: Contact | None, view: View, profile: Profile, site: Site, rng: np.random.Generator
) -> tuple[Image, CameraState]:
    state = _sample_camera_state(rng, site)
    geometry = profile.views[view]
    frame_shape = geometry.size[::-1]
    platen_to_mm = build_similarity_transform(
        MM_PER_INCH / PLATEN_PPI, compute_centre(profile.platen_size), (0, 0)
    )
    frame_to_mm = platen_to_mm @ geometry.matrix
    px_per_mm = _compute_px_per_mm(frame_to_mm, frame_shape)
    frame_to_contact = _invert_placement(contact) @ frame_to_mm

    # Lighting and colour are smooth, so they are computed at a low resolution.
    shading_shape = _downscale_shape(frame_shape, _SHADING_PX_PER_MM / px_per_mm)
    points_mm = _map_pixels(shading_shape, frame_shape, geometry.distortion, frame_to_contact)
    ambient = site.ambient_brightness * np.exp(
        generate_noise(rng, shading_shape, max(shading_shape) / 5, 0.4)
    )
    compute_radiance = {"direct": _compute_direct_radiance, "ftir": _compute_ftir_radiance}[view]
    radiance = compute_radiance(contact, points_mm[..., 0], points_mm[..., 1], ambient)
    gain = (255 * _compute_vignette(shading_shape)[..., None] * state.gain).astype(np.float32)

    # Render at no more than the skin model's resolution, and upscale for a finer camera.
    render_shape = _downscale_shape(frame_shape, PX_PER_MM / px_per_mm)
    image = resize_field(radiance.base * gain, render_shape)
    if radiance.texture is not None:
        pixel_mm = max(1 / px_per_mm, 1 / PX_PER_MM)
        texture = blur_field(radiance.texture, float(np.hypot(state.defocus_mm, 0.35 * pixel_mm)) * PX_PER_MM)
        texture = _project_texture(texture, render_shape, frame_shape, geometry.distortion, frame_to_contact)
        projected = cv2.cvtColor(texture, cv2.COLOR_GRAY2BGR)
        cv2.accumulateProduct(projected, resize_field(radiance.tint * gain, render_shape), image)
    frame = cv2.resize(cv2.convertScaleAbs(np.maximum(image, 0, out=image)), geometry.size)
    return np.asarray(frame, np.uint8), state


def _sample_camera_state(rng: np.random.Generator, site: Site) -> CameraState:
    gain = np.array(site.light_gain) * rng.uniform(0.88, 1.1) * rng.normal(1, 0.012, 3)
    return CameraState(
        gain=tuple(gain.tolist()), defocus_mm=rng.uniform(0.012, 0.03), noise_std=rng.uniform(1.2, 2.4)
    )


def _compute_direct_radiance(contact: Contact | None, x: Field, y: Field, ambient: Field) -> _Radiance:
    """Shade the finger, lit from the tip's side, against a dark background.

    `x` and `y` are each pixel's position on the contact in millimetres, and `ambient` is the room light.
    """
    background = ambient[..., None] * _AMBIENT_COLOUR
    if contact is None:
        return _Radiance(background, background, None)
    material, (radius_x, radius_y) = contact.material, contact.radii_mm
    # The finger is a cylinder with a rounded tip. It darkens towards the palm, where it leaves the glass.
    relative_radius = np.hypot(
        x / contact.half_width_mm, np.minimum(y + 1.5, 0) / (1.05 * contact.half_width_mm)
    )
    normal_z = np.sqrt(np.clip(1 - relative_radius**2, 0, 1))
    contact_mask = apply_smoothstep((1.1 - np.hypot(x / radius_x, y / radius_y)) / 0.35)
    cylinder_shading = (0.42 + 0.4 * normal_z) * (1 - 0.45 * apply_smoothstep((y - 5) / 10))
    shading = cylinder_shading + contact_mask * (0.8 - 0.004 * y - cylinder_shading)
    blanching = contact_mask * (contact.placement.pressure * (1 - material.opacity))
    skin = (
        np.array(contact.colour, np.float32)
        * shading[..., None]
        * (1 + blanching[..., None] * _BLANCHING_GAIN)
    )
    skin *= 1 + 0.06 * np.tanh(np.log(ambient / ambient.mean()))[..., None]
    rim_mask = np.exp(-(((relative_radius - 0.86) / 0.07) ** 2))
    specular = material.gloss * 0.3 * rim_mask * apply_smoothstep(0.3 - (x + y) / 12)
    alpha = apply_smoothstep((1.04 - relative_radius) / 0.1)[..., None]
    base = background + alpha * (skin + specular[..., None] - background)
    return _Radiance(base, alpha * (0.8 * skin + 0.12), _compute_direct_texture(contact))


def _compute_direct_texture(contact: Contact) -> Field:
    """Combine valley shadows, specular highlights on slopes, ink, and the bright rims of bubbles."""
    material, height = contact.material, contact.height
    slope = np.zeros_like(height)
    slope[1:-1] = height[2:] - height[:-2]
    specularity = material.gloss * (0.5 + contact.placement.moisture)
    texture = (height * 0.19 + slope * 0.06) * material.ridge_depth**0.5
    texture += np.square(np.clip(slope, 0, 0.9)) * (0.5 * specularity)
    texture -= contact.coupling * (0.04 + 1.5 * material.ink_density)
    texture += contact.bubbles * (0.5 - 0.45 * contact.bubbles)
    return texture


def _compute_ftir_radiance(contact: Contact | None, x: Field, y: Field, ambient: Field) -> _Radiance:
    """Apart from stray light, only what is optically coupled with the glass is visible to this camera."""
    stray_light = (0.035 + 0.08 * ambient)[..., None] * _AMBIENT_COLOUR
    if contact is None:
        return _Radiance(stray_light, stray_light, None)
    # Part of the light is reflected at the surface, and is not tinted by the material.
    colour = 0.3 + 0.7 * np.array(contact.colour, np.float32)
    radius_x, radius_y = contact.radii_mm
    scattered_light = 0.07 * apply_smoothstep((1.15 - np.hypot(x / radius_x, y / radius_y)) / 0.4)
    tint = (1 - 0.008 * x)[..., None] * colour * (1 - 0.45 * contact.material.ink_density)
    return _Radiance(stray_light + scattered_light[..., None] * colour, tint, contact.coupling)


def _invert_placement(contact: Contact | None) -> Homography:
    """Return the transform from platen coordinates to contact coordinates, both in millimetres."""
    if contact is None:
        return np.eye(3)
    cos, sin = np.cos(contact.placement.angle), np.sin(contact.placement.angle)
    rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    return rotation @ build_similarity_transform(1, contact.placement.offset_mm, (0, 0))


def _compute_px_per_mm(frame_to_mm: Homography, frame_shape: Shape) -> float:
    """Return the resolution at the frame's centre. The profile's ppi is only nominal."""
    depth = frame_to_mm[2] @ (*compute_centre((frame_shape[1], frame_shape[0])), 1)
    return float(np.sqrt(abs(depth**3 / np.linalg.det(frame_to_mm))))


def _downscale_shape(shape: Shape, scale: float) -> Shape:
    return tuple(max(round(side * min(scale, 1)), 2) for side in shape)


def _build_resize_transform(source_shape: Shape, target_shape: Shape) -> Homography:
    """Return the pixel mapping that `cv2.resize` applies."""
    scale_y, scale_x = np.divide(target_shape, source_shape)
    return np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])


def _compute_vignette(shape: Shape) -> Field:
    y, x = (np.linspace(-1, 1, side, dtype=np.float32) for side in shape)
    return 1 - 0.1 * (x[None, :] ** 2 + y[:, None] ** 2)


def _map_pixels(
    shape: Shape, frame_shape: Shape, distortion: Distortion | None, homography: Homography
) -> Field:
    """Apply `homography` to the undistorted position of each pixel of a frame that was resized to `shape`."""
    points = np.indices(shape, np.float32)[::-1].transpose(1, 2, 0).copy()
    to_frame = _build_resize_transform(shape, frame_shape)
    if not distortion:
        return np.asarray(cv2.perspectiveTransform(points, homography @ to_frame), np.float32)
    undistorted = distortion.undistort_points(project_points(to_frame, points.astype(np.float64)))
    return project_points(homography, undistorted).astype(np.float32)


def _project_texture(
    texture: Field,
    shape: Shape,
    frame_shape: Shape,
    distortion: Distortion | None,
    frame_to_contact: Homography,
) -> Field:
    texture_centre = compute_centre((texture.shape[1], texture.shape[0]))
    contact_to_texture = build_similarity_transform(PX_PER_MM, (0, 0), texture_centre)
    if distortion:
        table = _map_pixels(shape, frame_shape, distortion, contact_to_texture @ frame_to_contact)
        return np.asarray(cv2.remap(texture, table[..., 0], table[..., 1], cv2.INTER_LINEAR), np.float32)
    image_to_texture = contact_to_texture @ (frame_to_contact @ _build_resize_transform(shape, frame_shape))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpPerspective(texture, image_to_texture, shape[::-1], flags=flags), np.float32)


def _add_sensor_noise(rng: np.random.Generator, frame: Image, noise_std: float) -> Image:
    """The noise has half the resolution, because a Bayer sensor samples a colour once in 2×2 pixels."""
    height, width = frame.shape[:2]
    shape = (height // 2, width // 2, 3)
    random_bytes = np.frombuffer(rng.bytes(int(np.prod(shape))), np.uint8).reshape(shape)
    noise = cv2.resize(cv2.LUT(random_bytes, _NOISE_TABLE), (width, height))
    weight = noise_std / _NOISE_TABLE_STD
    return np.asarray(cv2.addWeighted(frame, 1, noise, weight, -128 * weight), np.uint8)
