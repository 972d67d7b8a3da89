"""Filter banks for LBP, LPQ and binary Gabor patterns. The LPQ matrices serve both images and volumes."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]
FilterBank = NDArray[np.float64]  # (count, side, side), with an odd side; each filter sums to 0

PLANE_FREQUENCIES = ((0, 1), (1, 0), (1, 1), (1, -1))
PLANE_TIE_BREAKER = 1 + np.arange(7, -1, -1, dtype=np.float64) * 1e-6

GABOR_RADIUS = 17
GABOR_ORIENTATION_COUNT = 8
_GABOR_ASPECT_RATIO = 1.82


def normalize_filters(filters: FilterBank) -> FilterBank:
    """Scale each filter to an L1 norm of 1."""
    return filters / np.abs(filters).sum(axis=(1, 2), keepdims=True)


@cache
def build_lbp_filters(radius: int, neighbour_count: int) -> FilterBank:
    """Each filter gives one bilinear neighbour minus the centre, anticlockwise from the right."""
    angle = 2 * np.pi / neighbour_count * np.arange(neighbour_count)[:, None]
    offsets = np.arange(-radius, radius + 1)
    row_weights, column_weights = (
        np.maximum(1 - np.abs(offsets - coordinate.round(12)), 0)
        for coordinate in (-radius * np.sin(angle), radius * np.cos(angle))
    )
    filters = row_weights[:, :, None] * column_weights[:, None, :]
    filters[:, radius, radius] -= 1
    return filters


def build_gabor_filters(wavelength: float, sigma: float) -> tuple[FilterBank, FilterBank]:
    """Return the even and the odd filters at 8 orientations, each with zero mean on a disc.

    `sigma` is the standard deviation of the envelope in the direction of the wave.
    """
    y, x = np.mgrid[-GABOR_RADIUS : GABOR_RADIUS + 1, -GABOR_RADIUS : GABOR_RADIUS + 1]
    angle = np.pi / GABOR_ORIENTATION_COUNT * np.arange(GABOR_ORIENTATION_COUNT)[:, None, None]
    rotated_x, rotated_y = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    disc = np.hypot(x, y) <= GABOR_RADIUS
    envelope = disc * np.exp(-(rotated_x**2 + (rotated_y / _GABOR_ASPECT_RATIO) ** 2) / (2 * sigma**2))
    kernels = envelope * np.exp(2j * np.pi / wavelength * rotated_x)
    kernels -= disc * kernels.sum(axis=(1, 2), keepdims=True) / disc.sum()
    return normalize_filters(kernels.real), normalize_filters(kernels.imag)


@cache
def build_lpq_filters(window: int, correlation: float) -> FilterBank:
    """Return the 8 decorrelated LPQ filters, given the `correlation` between adjacent pixels."""
    fourier_matrix = build_fourier_matrix(window, PLANE_FREQUENCIES)
    covariance = build_covariance(list_window_offsets(window, 2), correlation)
    basis = compute_decorrelating_basis(fourier_matrix, covariance, PLANE_TIE_BREAKER)
    return (basis.T @ fourier_matrix).reshape(-1, window, window)


def list_window_offsets(window: int, axis_count: int) -> NDArray[np.intp]:
    """Return each sample's offset from the centre of an odd `window`: shape (samples, axes), in C order."""
    return np.indices((window,) * axis_count).reshape(axis_count, -1).T - window // 2


def build_fourier_matrix(window: int, frequencies: Sequence[Sequence[int]]) -> Matrix:
    """Return the map from a window's samples to the interleaved real and imaginary parts at `frequencies`."""
    angles = 2 * np.pi / window * np.array(frequencies) @ list_window_offsets(window, len(frequencies[0])).T
    return np.stack([np.cos(angles), np.sin(angles)], axis=1).reshape(2 * len(frequencies), -1)


def build_covariance(offsets: NDArray[np.intp], correlation: float) -> Matrix:
    """Return `correlation` raised to the Euclidean distance between each pair of `offsets`.

    For a volume, multiply the result for the spatial columns by the result for the time column.
    """
    return correlation ** np.linalg.norm(offsets[:, None] - offsets, axis=2)


def compute_decorrelating_basis(
    fourier_matrix: Matrix, covariance: Matrix, tie_breaker: NDArray[np.float64]
) -> Matrix:
    """Return unit columns that decorrelate the Fourier coefficients, in descending order of variance.

    The window's symmetry makes some variances equal; scaling the coefficients by `tie_breaker` fixes their
    order. Signs are fixed too, because either ambiguity would permute the bins between machines.
    """
    scaled_matrix = tie_breaker[:, None] * fourier_matrix
    basis = np.linalg.eigh(scaled_matrix @ covariance @ scaled_matrix.T)[1][:, ::-1]
    # Entries occur in pairs of equal magnitude, so choosing the largest would depend on rounding.
    first_nonzero_rows = np.argmax(np.abs(basis) > 0.01, axis=0)
    return basis * np.sign(basis[first_nonzero_rows, np.arange(len(basis))])
