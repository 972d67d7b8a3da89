"""Radial lens distortion: the mapping between a pinhole camera's pixels and the real frame's."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

_Coefficient = Annotated[float, Meta(ge=-10, le=10)]
_Coordinate = Annotated[float, Meta(ge=-16384, le=16384)]

_RADIUS_STEP = 0.001
_RADII = np.arange(0, 8, _RADIUS_STEP)
_MIN_SLOPE = 0.25


class Distortion(Struct, frozen=True, kw_only=True):
    """Moves a point at distance `r * radius_px` from `centre` to `1 + k1 * r**2 + k2 * r**4` times that.

    A negative `k1` is barrel distortion. Points are (x, y) in the last axis.
    """

    centre: tuple[_Coordinate, _Coordinate]
    radius_px: Annotated[float, Meta(ge=1, le=16384)]  # half the frame's diagonal
    k1: _Coefficient
    k2: _Coefficient = 0.0

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, (*self.centre, self.radius_px, self.k1, self.k2))):
            raise ValueError(f"distortion has a value that is not finite: {self}")

    def distort_points(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        return self._scale_radially(points, _RADII, self._compute_distorted_radii())

    def undistort_points(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        return self._scale_radially(points, self._compute_distorted_radii(), _RADII)

    def _compute_distorted_radii(self) -> NDArray[np.float64]:
        """Tabulate the polynomial. A minimum slope keeps it invertible, so no point folds into the frame."""
        squares = _RADII**2
        steps = np.diff(_RADII * (1 + squares * (self.k1 + squares * self.k2)))
        return np.concatenate([[0], np.maximum(steps, _MIN_SLOPE * _RADIUS_STEP).cumsum()])

    def _scale_radially(
        self,
        points: NDArray[np.float64],
        source_radii: NDArray[np.float64],
        target_radii: NDArray[np.float64],
    ) -> NDArray[np.float64]:
        offsets = points - self.centre
        radii = np.sqrt(offsets[..., 0] ** 2 + offsets[..., 1] ** 2) / self.radius_px + 1e-12
        return offsets * (np.interp(radii, source_radii, target_radii) / radii)[..., None] + self.centre
