"""Model the contact of a finger or spoof with the glass, and its deformation under force."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from raspireader_pad.simulation.fields import (
    PX_PER_MM,
    Colour,
    CoordinateMap,
    Field,
    Shape,
    apply_smoothstep,
    blur_field,
    create_grid,
    draw_discs,
    generate_noise,
    remap_field,
    resize_field,
)
from raspireader_pad.simulation.fingers import Finger
from raspireader_pad.simulation.materials import Material, Site

PRESS_DURATION_S = 2.0
# Smooth fields are computed at a resolution that is lower by these factors.
_CONTACT_DOWNSCALE = 8
_DEFORMATION_DOWNSCALE = 16
_ASPECT_RATIO = 1.13  # contact length over width
_MAX_RELATIVE_RADIUS = 1.08  # the fields are 0 beyond this multiple of the contact radii


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The pose and condition of one impression. `pressure` and `moisture` range from 0 to 1."""

    offset_mm: tuple[float, float]  # of the contact from the platen's centre
    roll_mm: tuple[float, float]  # of the contact from the pad's centre
    angle: float  # radians, clockwise
    pressure: float
    moisture: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Contact:
    """The fields are centred on the contact, at `PX_PER_MM`, and rotated so that the tip is at the top."""

    placement: Placement
    material: Material
    colour: Colour  # of the material composited over the finger
    half_width_mm: float  # of the whole finger
    radii_mm: tuple[float, float]  # of the contact
    coupling: Field  # optical coupling with the glass, from 0 to 1
    depth: Field  # penetration of the undeformed surface into the glass, in ridge heights
    max_coupling: Field  # the coupling at full contact
    height: Field  # of the surface; it falls to 0 outside the contact
    bubbles: Field


def sample_placement(rng: np.random.Generator, finger: Finger, site: Site) -> Placement:
    x, y, roll_x, roll_y = rng.uniform(-0.9, 0.9, 4).tolist()
    return Placement(
        offset_mm=(x, y),
        roll_mm=(roll_x, roll_y),
        angle=rng.triangular(-0.3, 0, 0.3),
        pressure=rng.uniform(0.2, 0.9),
        moisture=float(np.clip(finger.moisture + site.humidity + rng.normal(0, 0.15), 0, 1)),
    )


def press(
    finger: Finger,
    placement: Placement,
    material: Material,
    *,
    surface_rng: np.random.Generator,
    material_rng: np.random.Generator,
) -> Contact:
    """Compute the contact at rest.

    `surface_rng` generates the variation of any impression, such as stretch and moist patches, and
    `material_rng` the defects of the material.
    """
    radius_mm = finger.half_width_mm * (0.80 + 0.14 * placement.pressure)
    radii_mm = (radius_mm, radius_mm * _ASPECT_RATIO)
    coarse_shape = tuple(
        int(2 * _MAX_RELATIVE_RADIUS * radius * PX_PER_MM / _CONTACT_DOWNSCALE) + 1
        for radius in radii_mm[::-1]
    )
    shape = tuple(side * _CONTACT_DOWNSCALE for side in coarse_shape)
    coarse_px_per_mm = PX_PER_MM / _CONTACT_DOWNSCALE
    x, y = create_grid(coarse_shape, coarse_px_per_mm)
    relative_radius = (np.abs(x / radii_mm[0]) ** 2.4 + np.abs(y / radii_mm[1]) ** 2.4) ** (1 / 2.4)
    edge_distance = _MAX_RELATIVE_RADIUS - 0.02 - relative_radius
    edge_falloff = resize_field(apply_smoothstep(edge_distance / 0.2), shape)

    stretch_map = _generate_stretch_map(surface_rng, finger, placement, x, y)
    ridges, fine_detail = (
        remap_field(finger.ridges, stretch_map),
        remap_field(finger.fine_detail, stretch_map),
    )
    height, bubbles = _apply_material(material_rng, material, ridges, fine_detail)

    # The surface touches where it exceeds a threshold: lower with pressure and moisture, higher at the rim.
    base_threshold = (
        0.32 - 0.4 * placement.pressure - 0.55 * placement.moisture - 0.5 * (1 - material.ridge_depth)
    )
    rim_noise = generate_noise(surface_rng, coarse_shape, 1.5 * coarse_px_per_mm, 0.015)
    rim = np.maximum(relative_radius + rim_noise - 0.8, 0) / 0.2
    threshold_noise = generate_noise(surface_rng, coarse_shape, 1.8 * coarse_px_per_mm, 0.12)
    threshold = base_threshold + 1.7 * rim**2 + threshold_noise
    dryness = 1 - placement.moisture
    dry_skin_noise = generate_noise(surface_rng, shape, 0.2 * PX_PER_MM, 0.05 + 0.2 * dryness**2)
    depth = height + dry_skin_noise - resize_field(threshold, shape)
    max_coupling = (
        0.92 - 0.25 * dryness + generate_noise(surface_rng, coarse_shape, 0.9 * coarse_px_per_mm, 0.05)
    )
    max_coupling = resize_field(max_coupling * apply_smoothstep(edge_distance / 0.06), shape)

    opacity = min(material.opacity * material_rng.uniform(0.9, 1.15), 1)
    material_colour = np.array(material.colour) * material_rng.normal(1, 0.03, 3)
    blue, green, red = opacity * material_colour + (1 - opacity) * np.array(finger.skin_tone)
    return Contact(
        placement=placement,
        material=material,
        colour=(blue, green, red),
        half_width_mm=finger.half_width_mm,
        radii_mm=radii_mm,
        coupling=_compute_coupling(depth, max_coupling),
        depth=depth,
        max_coupling=max_coupling,
        height=height * edge_falloff,
        bubbles=bubbles * edge_falloff,
    )


def press_force(seconds: float, wait_s: float = 0.45, rise_s: float = 1.0) -> float:
    """Return the force at time `seconds`: 0 (a light touch) until `wait_s`, rising to 1 over `rise_s`."""
    return float(apply_smoothstep(np.asarray((seconds - wait_s) / rise_s)))


def apply_force(contact: Contact, force: float, rng: np.random.Generator) -> Contact:
    """Return the contact deformed by `force`. Seed `rng` identically for every frame of one press."""
    if force <= 0:
        return contact
    material, shape = contact.material, contact.depth.shape
    force *= rng.uniform(0.7, 1.15)  # subjects differ in strength
    coarse_shape = (shape[0] // _DEFORMATION_DOWNSCALE, shape[1] // _DEFORMATION_DOWNSCALE)
    coarse_px_per_mm = PX_PER_MM / _DEFORMATION_DOWNSCALE
    x, y = create_grid(shape, PX_PER_MM)

    # Ridges are compressed and widen. For a stiff sheet, force only closes the gaps to the glass.
    compression_noise = generate_noise(
        rng, coarse_shape, 1.5 * coarse_px_per_mm, 0.3 * material.deformation_noise
    )
    compression = 0.55 * material.softness + 0.1 + compression_noise
    depth = blur_field(contact.depth, 0.1 + force * material.press_blur_mm * PX_PER_MM)
    depth = depth + resize_field(force * compression, shape)
    coupling = _compute_coupling(depth, contact.max_coupling) * np.float32(1 + 0.16 * force)

    # The pad expands, and its centre shifts slightly towards the tip.
    deformation = force * material.softness
    centre_weight = np.exp(-(x**2) / 30) * np.exp(-(y**2) / 30)
    shifts_mm = (rng.normal(0, 0.025), rng.uniform(0.04, 0.1))
    noise_std_px = force * 0.1 * material.deformation_noise * PX_PER_MM
    columns, rows = (
        (position_mm * (1 - 0.014 * deformation) + deformation * shift_mm * centre_weight) * PX_PER_MM
        + resize_field(generate_noise(rng, coarse_shape, 2.5 * coarse_px_per_mm, noise_std_px), shape)
        + (side - 1) / 2
        for position_mm, shift_mm, side in zip((x, y), shifts_mm, shape[::-1], strict=True)
    )
    deformation_map = (columns.astype(np.float32), rows.astype(np.float32))
    return replace(
        contact,
        coupling=remap_field(coupling, deformation_map),
        height=remap_field(contact.height, deformation_map),
    )


def _compute_coupling(depth: Field, max_coupling: Field) -> Field:
    return apply_smoothstep(depth * 0.85 + 0.45) * max_coupling


def _generate_stretch_map(
    rng: np.random.Generator, finger: Finger, placement: Placement, x: Field, y: Field
) -> CoordinateMap:
    """Map each pixel of the contact to its source pixel in the finger's fields."""
    coarse_shape, shape = (y.size, x.size), (y.size * _CONTACT_DOWNSCALE, x.size * _CONTACT_DOWNSCALE)
    scale = 1.01 - 0.03 * placement.pressure
    columns, rows = (
        resize_field(
            (position_mm * scale + roll_mm + generate_noise(rng, coarse_shape, x.size / 2, 0.07)) * PX_PER_MM
            + (side - 1) / 2,
            shape,
        )
        for position_mm, roll_mm, side in zip(
            (x, y), placement.roll_mm, finger.ridges.shape[::-1], strict=True
        )
    )
    return columns, rows


def _apply_material(
    rng: np.random.Generator, material: Material, ridges: Field, fine_detail: Field
) -> tuple[Field, Field]:
    """Return the surface height as `material` reproduces it, and the mask of its bubbles."""
    shape = ridges.shape
    height = ridges + fine_detail * (material.fine_detail * rng.uniform(0.75, 1.2))
    if material.roughness:
        roughness = material.roughness * rng.uniform(0.8, 1.25)
        height += generate_noise(rng, shape, material.roughness_scale_mm * PX_PER_MM, roughness)
    if material.halftone_pitch_mm:
        x, y = create_grid(shape, PX_PER_MM * material.halftone_pitch_mm / (2 * np.pi))
        height += 0.4 * np.cos(x) + 0.4 * np.cos(y)
    bubbles = _generate_bubbles(rng, material, shape)
    # A bubble in the cast leaves a pit in a ridge, and one in the mould leaves a bump in a valley.
    height -= bubbles * (height + 0.9 * np.tanh(3 * ridges + 1.5))
    return height, bubbles


def _generate_bubbles(rng: np.random.Generator, material: Material, shape: Shape) -> Field:
    if not material.bubbles_per_mm2:
        return np.zeros(shape, np.float32)
    count = rng.poisson(material.bubbles_per_mm2 * rng.uniform(0.6, 1.4) * shape[0] * shape[1] / PX_PER_MM**2)
    centres: NDArray[np.float64] = rng.random((count, 2)) * shape[::-1]
    return draw_discs(shape, centres, material.bubble_radius_mm * rng.lognormal(0, 0.3, count))
