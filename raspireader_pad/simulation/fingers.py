"""Generate a finger: the ridge pattern and other traits that are the same in every impression."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import cv2
import numpy as np

from raspireader_pad.simulation.fields import (
    PX_PER_MM,
    Colour,
    CoordinateMap,
    Field,
    RandomStream,
    Shape,
    blur_field,
    create_grid,
    draw_discs,
    generate_noise,
    remap_field,
    resize_field,
)

Pattern = Literal["arch", "loop", "whorl"]
_PATTERN_PROBABILITIES: dict[Pattern, float] = {"arch": 0.08, "loop": 0.62, "whorl": 0.30}

_PAD_SIZE_MM = (20, 18)  # height, width
_LIGHTEST_TONE, _DARKEST_TONE = np.array([0.62, 0.68, 0.88]), np.array([0.27, 0.36, 0.56])
_PX_PER_PERIOD = 5.5
_SEED_POINTS_PER_MM2 = 0.3
_GROWTH_ITERATIONS = 14
# Under half a period, because interpolation attenuates fine ridges and so widens the converged pattern.
_INHIBITION_DISTANCE_PERIODS = 0.445


@dataclass(frozen=True, eq=False)
class Finger:
    """The fields are centred on the pad, at `PX_PER_MM`, with the tip at the top."""

    pattern: Pattern
    period_mm: float
    half_width_mm: float
    skin_tone: Colour
    moisture: float  # the subject's mean, from 0 (dry) to 1 (wet)
    ridges: Field  # near 1 on crests and near -1 in valleys and creases
    fine_detail: Field  # pores and ridge-edge irregularity, in the units of `ridges`


@lru_cache(maxsize=12)
def make_finger(seed: int, subject: int, finger: int) -> Finger:
    subject_rng = RandomStream.SUBJECT.create_rng(seed, subject)
    blue, green, red = (
        _LIGHTEST_TONE
        + subject_rng.random() * (_DARKEST_TONE - _LIGHTEST_TONE)
        + subject_rng.normal(0, 0.012, 3)
    )
    period_mm = float(np.clip(subject_rng.normal(0.46, 0.03), 0.39, 0.54))
    moisture, wear = subject_rng.uniform(0.2, 0.8), subject_rng.random()
    pore_radius_mm = subject_rng.uniform(0.055, 0.075)

    rng = RandomStream.FINGER.create_rng(seed, subject, finger)
    patterns = list(_PATTERN_PROBABILITIES)
    pattern = patterns[rng.choice(len(patterns), p=list(_PATTERN_PROBABILITIES.values()))]
    coarse_ridges = _grow_ridges(rng, pattern, period_mm)
    shape = tuple(round(side * PX_PER_MM) for side in _PAD_SIZE_MM)
    ridges = resize_field(coarse_ridges, shape, cv2.INTER_CUBIC)
    edge_noise = generate_noise(rng, shape, 0.11 * PX_PER_MM, 0.24)
    fine_detail = edge_noise - 1.2 * _generate_pores(rng, ridges, pore_radius_mm)
    ridges -= (ridges + 1) * _generate_creases(rng, shape, count=rng.poisson(1 + 6 * wear**2))
    for field in (ridges, fine_detail):
        field.flags.writeable = False  # cached, so all callers get the same arrays
    half_width_mm = 7.2 + 6 * (period_mm - 0.46) + rng.uniform(-0.3, 0.3)
    return Finger(pattern, period_mm, half_width_mm, (blue, green, red), moisture, ridges, fine_detail)


def _grow_ridges(rng: np.random.Generator, pattern: Pattern, period_mm: float) -> Field:
    """Grow low-resolution ridges from random seed points, by iterated filtering along an orientation field.

    Minutiae form where the regions of two seed points meet. Values are near 1 on crests and -1 in valleys.
    """
    px_per_mm = _PX_PER_PERIOD / period_mm
    shape = tuple(round(side * px_per_mm) for side in _PAD_SIZE_MM)
    x, y = create_grid(shape, px_per_mm)
    angle = _generate_orientation_field(rng, pattern, x, y) + generate_noise(rng, shape, 5 * px_per_mm, 0.05)
    # Ridges are closer at the tip than at the joint.
    period_px = _PX_PER_PERIOD * (1 + 0.008 * y + generate_noise(rng, shape, 4 * px_per_mm, 0.04))
    parallel_neighbours = _build_neighbour_map(angle, 0.6 * period_px)
    normal_neighbours = _build_neighbour_map(
        angle + np.float32(np.pi / 2), _INHIBITION_DISTANCE_PERIODS * period_px
    )

    ridges: Field = np.zeros(shape, np.float32)
    point_count = round(_SEED_POINTS_PER_MM2 * _PAD_SIZE_MM[0] * _PAD_SIZE_MM[1])
    ridges.flat[rng.integers(ridges.size, size=point_count)] = rng.choice([-6, 6], point_count)
    ridges = blur_field(ridges, 1.0)
    for _ in range(_GROWTH_ITERATIONS):
        ridges = ridges + _sum_neighbours(ridges, parallel_neighbours)
        ridges = np.tanh(0.55 * ridges - 0.35 * _sum_neighbours(ridges, normal_neighbours))
    ridges = blur_field(ridges, 0.8)
    return ridges / np.float32(np.sqrt(2) * ridges.std())


def _generate_orientation_field(rng: np.random.Generator, pattern: Pattern, x: Field, y: Field) -> Field:
    """Return the ridge angle, with a Poincaré index of 1/2 at each core and -1/2 at each delta."""
    centre = complex(rng.uniform(-1, 1), rng.uniform(-1.8, 0.6))
    dx, dy = x - centre.real, y - centre.imag
    if pattern == "arch":
        width = rng.uniform(2.8, 4.2)
        amplitude = rng.uniform(1.1, 1.9) * np.exp(-((np.maximum(dy, 0) / 4) ** 2))
        slope = amplitude * dx / width * np.exp(-((dx / width) ** 2) / 2)
        angle = np.arctan(slope)
    else:
        delta_side = rng.choice([-1, 1]).item()
        cores, deltas = [0j], [complex(delta_side * rng.uniform(2.5, 5.5), rng.uniform(4, 7))]
        if pattern == "whorl":
            core = complex(rng.uniform(-0.6, 0.6), rng.uniform(0.3, 1.3))
            cores = [core, -core]
            deltas = [complex(side * rng.uniform(4.5, 7), rng.uniform(4, 7)) for side in (-1, 1)]
        singularities = [(point, 0.5) for point in cores] + [(point, -0.5) for point in deltas]
        angle = np.sum(
            [index * np.arctan2(dy - point.imag, dx - point.real) for point, index in singularities], axis=0
        )
        if pattern == "loop":
            # Ridges diverge from an isolated core, but are parallel in a real loop.
            off_axis_angle = np.arctan2(dy, dx) + np.angle(-deltas[0])
            angle -= 0.42 * np.sin(off_axis_angle) * np.exp(-(dx**2 + dy**2) / 45)
    # Ridges curve around the tip, and are straight at the joint.
    tip_curvature = rng.uniform(0.02, 0.045) * dx * (1 - np.tanh(dy / 4)) / 2
    return (angle + tip_curvature).astype(np.float32)


def _build_neighbour_map(angle: Field, distance_px: Field) -> CoordinateMap:
    """Return the points at plus and minus `distance_px` from each pixel, as two vertically stacked maps."""
    rows, columns = np.indices(angle.shape, np.float32)
    dx, dy = distance_px * np.cos(angle), distance_px * np.sin(angle)
    return np.vstack([columns + dx, columns - dx]), np.vstack([rows + dy, rows - dy])


def _sum_neighbours(ridges: Field, neighbour_map: CoordinateMap) -> Field:
    neighbours = remap_field(ridges, neighbour_map)
    return neighbours[: len(ridges)] + neighbours[len(ridges) :]


def _generate_pores(rng: np.random.Generator, ridges: Field, radius_mm: float) -> Field:
    """Put one pore in most grid cells, at the highest of 12 random points, so that pores lie on crests."""
    cell_px = round(0.42 * PX_PER_MM)
    corners = cell_px * np.indices([side // cell_px for side in ridges.shape]).reshape(2, -1, 1)
    rows, columns = corners + rng.integers(1, cell_px - 1, (2, corners.shape[1], 12))
    cells, highest = np.arange(len(rows)), ridges[rows, columns].argmax(axis=1)
    centres = np.column_stack([columns[cells, highest], rows[cells, highest]])[rng.random(len(cells)) < 0.85]
    return draw_discs(ridges.shape, centres.astype(float), radius_mm * rng.uniform(0.7, 1.25, len(centres)))


def _generate_creases(rng: np.random.Generator, shape: Shape, count: int) -> Field:
    """Draw `count` thin, roughly horizontal polylines."""
    canvas = np.zeros((shape[0] // 2, shape[1] // 2), np.uint8)
    for _ in range(count):
        angles = rng.normal(0, 0.5) + np.cumsum(rng.normal(0, 0.09, 12))
        path = np.cumsum(np.column_stack([np.cos(angles), np.sin(angles)]), axis=0)
        points = (path - path.mean(axis=0)) * rng.uniform(4, 13) + rng.random(2) * canvas.shape[::-1]
        depth = rng.uniform(130, 230)
        cv2.polylines(
            canvas, [points.astype(np.int32)], False, (depth,), int(rng.integers(1, 3)), cv2.LINE_AA
        )
    return resize_field(cv2.blur(canvas, (2, 2)).astype(np.float32) / 255, shape)
