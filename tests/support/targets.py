"""Synthetic camera frames of the printed calibration target, derived only from its physical size."""

import cv2
import numpy as np

from raspireader_pad.profile import build_similarity_transform, compute_centre
from raspireader_pad.setup.target import render_board_image

DPI = 600


def undistort_points(distortion, points):
    """Invert the radial model with OpenCV, independently of the implementation under test."""
    camera_matrix = build_similarity_transform(distortion.radius_px, (0, 0), distortion.centre)
    coefficients = np.array([distortion.k1, distortion.k2, 0, 0])
    undistorted = cv2.undistortPoints(
        points.reshape(-1, 1, 2),
        camera_matrix,
        coefficients,
        P=camera_matrix,
        criteria=(cv2.TERM_CRITERIA_COUNT, 20, 0),
    )
    return undistorted.reshape(points.shape)


def render_target(profile, view, *, print_scale=1.0, blur_sigma=0.7, noise_std=3.0):
    """Render the `view` camera's frame of the target lying face down at the centre of the platen."""
    geometry = profile.views[view]
    face_down = cv2.resize(render_board_image()[:, ::-1], None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    to_platen = build_similarity_transform(
        print_scale * 250 / DPI, compute_centre(face_down.shape), compute_centre(profile.platen_size)
    )
    to_frame = np.linalg.inv(geometry.matrix) @ to_platen
    width, height = geometry.size
    to_supersampled = build_similarity_transform(2, (-0.5, -0.5), (-0.5, -0.5)) @ to_frame
    if geometry.distortion:
        points = undistort_points(
            geometry.distortion, (np.indices((2 * height, 2 * width))[::-1].T - 0.5) / 2
        )
        table = cv2.perspectiveTransform(points.swapaxes(0, 1).copy(), np.linalg.inv(to_frame))
        supersampled = cv2.remap(face_down, table.astype(np.float32), None, cv2.INTER_LINEAR, borderValue=255)
    else:
        supersampled = cv2.warpPerspective(
            face_down, to_supersampled, (2 * width, 2 * height), borderValue=255
        )
    downsampled = cv2.resize(supersampled, geometry.size, interpolation=cv2.INTER_AREA)
    illuminated = 35 + cv2.GaussianBlur(downsampled, (0, 0), blur_sigma) * np.linspace(0.45, 0.7, width)
    noise = np.random.default_rng(0).normal(0, noise_std, illuminated.shape)
    return cv2.cvtColor(np.clip(illuminated + noise, 0, 255).astype(np.uint8), cv2.COLOR_GRAY2BGR)


def compute_registration_error(true_profile, measured_profile, view):
    """Return the maximum displacement over a grid of platen points, in pixels at 500 ppi."""
    width, height = true_profile.platen_size
    grid = np.stack(np.meshgrid(np.linspace(0, width - 1, 9), np.linspace(0, height - 1, 9)), -1)
    round_trip = measured_profile.views[view].map_to_platen(true_profile.views[view].map_to_frame(grid))
    return np.linalg.norm(round_trip - grid, axis=2).max()
