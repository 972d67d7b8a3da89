"""Least-squares fit of a homography and a radial lens distortion to point correspondences."""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from raspireader_pad.distortion import Distortion
from raspireader_pad.imaging.transforms import Points
from raspireader_pad.profile import Size, ViewGeometry, build_similarity_transform, compute_centre

type Vector = NDArray[np.float64]

_NEGLIGIBLE_RESIDUAL_PX = 0.1  # RMS; about the error of corner detection
_MAX_RESIDUAL_RATIO = 0.7  # a smaller improvement on the homography may be a fit to noise
# Residual per unit of centre offset (x, y), k1 and k2. It resolves what a small target leaves undetermined.
_PRIOR_WEIGHTS = np.array([1.0, 1.0, 0.1, 1.0])
_MAX_ITERATION_COUNT = 60
_DERIVATIVE_STEP = 1e-6


def fit_view_geometry(frame_points: Points, platen_points: Points, frame_size: Size) -> ViewGeometry:
    """Return the best geometry. It has a distortion only if a homography alone fits clearly worse."""
    homography = np.asarray(cv2.findHomography(frame_points, platen_points)[0], np.float64)
    pinhole = ViewGeometry.from_matrix(frame_size, homography)

    def compute_residual(geometry: ViewGeometry) -> float:
        offsets = geometry.map_to_platen(frame_points) - platen_points
        return float(np.sqrt(np.square(offsets).sum(axis=1).mean()))

    if compute_residual(pinhole) < _NEGLIGIBLE_RESIDUAL_PX:
        return pinhole
    distorted = _fit_distortion(pinhole, frame_points, platen_points)
    is_better = compute_residual(distorted) < _MAX_RESIDUAL_RATIO * compute_residual(pinhole)
    return distorted if is_better else pinhole


def _fit_distortion(pinhole: ViewGeometry, frame_points: Points, platen_points: Points) -> ViewGeometry:
    frame_centre, radius_px = compute_centre(pinhole.size), float(np.hypot(*pinhole.size)) / 2
    normalization = build_similarity_transform(1 / radius_px, frame_centre, (0, 0))

    def build_geometry(parameters: Vector) -> ViewGeometry:
        """Eight parameters adjust the homography, and the rest are as in `_PRIOR_WEIGHTS`."""
        adjustment = np.eye(3) + np.append(parameters[:8], 0).reshape(3, 3)
        centre_x, centre_y = (frame_centre + radius_px * parameters[8:10].clip(-1, 1)).tolist()
        k1, k2 = parameters[10:].clip(-10, 10).tolist()
        return ViewGeometry.from_matrix(
            pinhole.size,
            pinhole.matrix @ np.linalg.inv(normalization) @ adjustment @ normalization,
            Distortion(centre=(centre_x, centre_y), radius_px=radius_px, k1=k1, k2=k2),
        )

    def compute_residuals(parameters: Vector) -> Vector:
        offsets = build_geometry(parameters).map_to_platen(frame_points) - platen_points
        return np.append(offsets, _PRIOR_WEIGHTS * parameters[8:])

    return build_geometry(_minimize_squares(compute_residuals, np.zeros(12)))


def _minimize_squares(compute_residuals: Callable[[Vector], Vector], parameters: Vector) -> Vector:
    """Levenberg-Marquardt. SciPy has it, but is not installed on the reader."""
    identity, damping = np.eye(len(parameters)), 1.0
    residuals = compute_residuals(parameters)
    for _ in range(_MAX_ITERATION_COUNT):
        shifted = np.array([compute_residuals(parameters + _DERIVATIVE_STEP * axis) for axis in identity])
        gradients = (shifted - residuals) / _DERIVATIVE_STEP
        step = np.linalg.solve(gradients @ gradients.T + damping * identity, -gradients @ residuals)
        new_residuals = compute_residuals(parameters + step)
        improvement = 1 - (new_residuals @ new_residuals) / (residuals @ residuals)
        if not improvement > 0:
            damping *= 10
            continue
        parameters, residuals, damping = parameters + step, new_residuals, damping / 3
        if improvement < 1e-6:
            break
    return parameters
