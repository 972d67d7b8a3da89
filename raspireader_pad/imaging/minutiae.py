"""Detect ridge endings and bifurcations.

The ridge pattern is modelled as a wave whose phase winds through 2π around each minutia (Larkin and
Fletcher, "A coherent framework for fingerprint analysis", 2007). Detecting these phase singularities needs no
thinning and works at half resolution, which is fast enough for every verdict.
"""

from math import hypot

import cv2
import numpy as np
from numpy.typing import NDArray

from raspireader_pad.imaging.transforms import compute_ridge_band, downsample_image
from raspireader_pad.presentation import Image

_Field = NDArray[np.float32]
_Indices = NDArray[np.intp]

# Lengths are in pixels at 250 ppi, where the ridge period is about 4.5.
_HIGH_PASS_SIZE = (3, 3)  # small enough to restore the narrow ridges that downsampling attenuates
_ORIENTATION_WINDOW_SIZE = (13, 13)
_SMOOTHING_DISTANCE = 2.0  # along a ridge
_PAIR_RADIUS = 5  # a ridge break or island shorter than this is noise
_BORDER_KERNEL = np.ones((9, 9), np.uint8)  # excludes the contact's border, where every ridge ends
_MIN_COHERENCE = 0.3
_NEIGHBOUR_PENALTY = 0.2  # on reliability, for each other singularity within _PAIR_RADIUS

_WINDOW_OFFSETS = (np.indices((2 * _PAIR_RADIUS + 1,) * 2) - _PAIR_RADIUS).reshape(2, -1).T.tolist()
_NEIGHBOUR_OFFSETS = np.array(
    sorted(
        (offset for offset in _WINDOW_OFFSETS if 0 < hypot(*offset) <= _PAIR_RADIUS),
        key=lambda offset: hypot(*offset),
    )
)


def find_minutiae(processed_image: Image, contact_mask: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Return the (x, y) of ridge endings and bifurcations, with shape (N, 2), most reliable first.

    `processed_image` is grey at 500 ppi. N may be 0.
    """
    mask = contact_mask[::2, ::2]
    if min(mask.shape) < len(_BORDER_KERNEL):
        return np.empty((0, 2), np.float32)
    ridge_band = compute_ridge_band(downsample_image(processed_image), _HIGH_PASS_SIZE)
    normal_angle, coherence = _estimate_orientation(ridge_band)
    winding = _compute_winding(_compute_phase(ridge_band, normal_angle), normal_angle)
    y, x = np.divmod(np.flatnonzero((winding != 0) & mask[:-1, :-1]), winding.shape[1])

    # Each minutia's direction, up to a constant offset of π/2.
    direction = normal_angle[y, x] + np.pi * (winding[y, x] < 0)
    first, second = _find_close_pairs(y, x, mask.shape)
    is_opposed = np.cos(direction[first] - direction[second]) < 0
    is_unpaired = _cancel_pairs(len(x), first[is_opposed], second[is_opposed])

    interior = cv2.erode(mask.astype(np.uint8), _BORDER_KERNEL, borderValue=(0,))
    accepted = np.flatnonzero(is_unpaired & (interior[y, x] > 0) & (coherence[y, x] > _MIN_COHERENCE))
    reliability = coherence[y, x] / (1 + _NEIGHBOUR_PENALTY * np.bincount(first, minlength=len(x)))
    order = accepted[np.argsort(-reliability[accepted], kind="stable")]
    return np.column_stack([x[order], y[order]]).astype(np.float32) * 2 + 1


def _compute_gradient(field: _Field) -> tuple[_Field, _Field]:
    dx, dy = (cv2.Sobel(field, -1, x_order, 1 - x_order, ksize=1, scale=0.5) for x_order in (1, 0))
    return np.asarray(dx, np.float32), np.asarray(dy, np.float32)


def _estimate_orientation(ridge_band: _Field) -> tuple[_Field, _Field]:
    """Return the angle of the ridge normal, from 0 to π, and its local coherence, from 0 to 1."""
    dx, dy = _compute_gradient(ridge_band)
    xx, yy = dx * dx, dy * dy
    cos, sin, energy = (cv2.blur(term, _ORIENTATION_WINDOW_SIZE) for term in (xx - yy, 2 * dx * dy, xx + yy))
    magnitude, doubled_angle = cv2.cartToPolar(cos, sin)
    # The constant prevents rounding noise in a flat area from giving a high coherence.
    return np.asarray(doubled_angle / 2, np.float32), np.asarray(magnitude / (energy + 0.25), np.float32)


def _compute_phase(ridge_band: _Field, normal_angle: _Field) -> NDArray[np.int16]:
    """Return the ridge phase, with 2π mapped to the range of int16 so that differences wrap on overflow.

    Eight bits are too few: a difference of exactly π has no sign, and would add or drop a singularity.
    """
    cos, sin = np.cos(normal_angle), np.sin(normal_angle)
    y, x = (np.arange(side, dtype=np.float32) for side in ridge_band.shape)
    forward, backward = (
        cv2.remap(ridge_band, x - step * sin, y[:, None] + step * cos, cv2.INTER_LINEAR)
        for step in (_SMOOTHING_DISTANCE, -_SMOOTHING_DISTANCE)
    )
    smoothed = np.asarray(ridge_band + forward + backward, np.float32)
    dx, dy = _compute_gradient(smoothed)
    phase = cv2.phase(smoothed, dx * cos + dy * sin)
    return (phase * np.float32(2**15 / np.pi)).astype(np.int32).astype(np.int16)


def _compute_winding(phase: NDArray[np.int16], normal_angle: _Field) -> NDArray[np.int32]:
    """Return the total phase change around each 2×2 cell: 0 or ±2π, in the units of `phase`."""
    first_corner, *other_corners = np.s_[:-1, :-1], np.s_[:-1, 1:], np.s_[1:, 1:], np.s_[1:, :-1]
    corner_phases = [phase[first_corner]]
    for corner in other_corners:
        # Where the angle wraps between 0 and π the phase changes sign; inverting the bits restores it.
        is_reversed = np.abs(normal_angle[corner] - normal_angle[first_corner]) > np.pi / 2
        corner_phases.append(phase[corner] ^ -is_reversed.astype(np.int16))
    return np.sum([corner_phases[i] - corner_phases[i - 1] for i in range(4)], axis=0, dtype=np.int32)


def _find_close_pairs(y: _Indices, x: _Indices, shape: tuple[int, ...]) -> tuple[_Indices, _Indices]:
    """Return the indices of all ordered pairs of points within `_PAIR_RADIUS`, closest first."""
    padded_width = shape[1] + 2 * _PAIR_RADIUS
    pixel_indices = (y + _PAIR_RADIUS) * padded_width + x + _PAIR_RADIUS
    point_by_pixel = np.full((shape[0] + 2 * _PAIR_RADIUS) * padded_width, -1, np.int32)
    point_by_pixel[pixel_indices] = np.arange(len(pixel_indices))
    neighbours = point_by_pixel[(_NEIGHBOUR_OFFSETS @ (padded_width, 1))[:, None] + pixel_indices].ravel()
    matches = np.flatnonzero(neighbours >= 0)
    return matches % max(len(pixel_indices), 1), neighbours[matches].astype(np.intp)


def _cancel_pairs(point_count: int, first: _Indices, second: _Indices) -> NDArray[np.bool_]:
    """Greedily remove pairs, such as the two ends of a pore or scratch; return a mask of the other points."""
    is_unpaired = [True] * point_count
    for i, j in zip(first.tolist(), second.tolist(), strict=True):
        if is_unpaired[i] and is_unpaired[j]:
            is_unpaired[i] = is_unpaired[j] = False
    return np.array(is_unpaired, bool)
