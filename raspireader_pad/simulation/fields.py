"""Random streams and operations on 2D float fields. x points right, and y towards the palm."""

from enum import IntEnum
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Field = NDArray[np.floating[Any]]  # float32, for speed
Colour = tuple[float, float, float]  # B, G, R, from 0 to 1
CoordinateMap = tuple[Field, Field]  # source columns and rows, in pixels
Shape = tuple[int, ...]  # height, width

MM_PER_INCH = 25.4
# Skin is modelled at a fixed resolution, so that every camera profile renders the same contact.
PX_PER_MM = 1000 / MM_PER_INCH


class RandomStream(IntEnum):
    """Each stage has its own stream, so that the material cannot affect any nuisance variable."""

    SUBJECT = 1
    FINGER = 2
    PLACEMENT = 3
    SURFACE = 4
    MATERIAL = 5
    CAMERA = 6
    PRESS = 7
    SENSOR_NOISE = 8

    def create_rng(self, *seed_key: int) -> np.random.Generator:
        return np.random.default_rng([self.value, *seed_key])


def create_grid(shape: Shape, px_per_mm: float) -> tuple[Field, Field]:
    """Return a row of x and a column of y, in millimetres from the image centre."""
    y, x = (((np.arange(side) - (side - 1) / 2) / px_per_mm).astype(np.float32) for side in shape)
    return x[None, :], y[:, None]


def resize_field(field: Field, shape: Shape, interpolation: int = cv2.INTER_LINEAR) -> Field:
    return np.asarray(cv2.resize(field, (shape[1], shape[0]), interpolation=interpolation), np.float32)


def blur_field(field: Field, sigma_px: float) -> Field:
    kernel_size = 2 * int(2.5 * sigma_px + 0.5) + 1
    return np.asarray(cv2.GaussianBlur(field, (kernel_size, kernel_size), sigma_px), np.float32)


def remap_field(field: Field, coordinates: CoordinateMap) -> Field:
    return np.asarray(cv2.remap(field, coordinates[0], coordinates[1], cv2.INTER_LINEAR), np.float32)


def generate_noise(rng: np.random.Generator, shape: Shape, scale_px: float, std: float) -> Field:
    """Return smooth noise with a feature size of about `scale_px` and a standard deviation of about `std`."""
    lattice = rng.standard_normal([int(side / scale_px) + 2 for side in shape], np.float32)
    return resize_field(lattice * np.float32(std), shape, cv2.INTER_CUBIC)


def apply_smoothstep(field: Field) -> Field:
    clipped = np.clip(field, 0, 1)
    return clipped * clipped * (3 - 2 * clipped)


def draw_discs(shape: Shape, centres: NDArray[np.float64], radii_mm: NDArray[np.float64]) -> Field:
    """Draw discs of 1 on a background of 0. `centres` has rows of (x, y), in pixels."""
    fractional_bits = 4
    canvas = np.zeros(shape, np.uint8)
    discs = np.column_stack([centres, radii_mm * PX_PER_MM]) * 2**fractional_bits
    for x, y, radius in discs.astype(int).tolist():
        cv2.circle(canvas, (x, y), radius, (1,), cv2.FILLED, cv2.LINE_8, fractional_bits)
    return blur_field(canvas.astype(np.float32), 0.9)
