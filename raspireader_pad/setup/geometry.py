"""Geometry calibration: each view's mapping to the platen, from an image of the face-down target."""

from collections.abc import Mapping
from typing import NamedTuple

import cv2
import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from raspireader_pad.errors import ConfigError, DataError
from raspireader_pad.imaging.transforms import (
    Points,
    convert_to_grey,
    get_image_size,
    rectify_view,
    resize_image,
    scale_size,
)
from raspireader_pad.presentation import Image
from raspireader_pad.profile import (
    PLATEN_PPI,
    Profile,
    Size,
    View,
    ViewGeometry,
    build_similarity_transform,
    compute_centre,
    compute_registration_shift,
    project_points,
)
from raspireader_pad.setup.lens_fit import fit_view_geometry
from raspireader_pad.setup.target import MM_PER_INCH, RULER_MM, SQUARE_MM, SQUARES_PER_SIDE, get_board

Matrix = NDArray[np.float64]

_MIN_PLATEN_MM, _MAX_PLATEN_MM = 8, 50
_MIN_RULER_MM, _MAX_RULER_MM = 0.8 * RULER_MM, 1.2 * RULER_MM
_MAX_RESIDUAL_PX = 1.0
_MIN_MARKER_COUNT, _MIN_CORNER_COUNT = 4, 12
_MIN_COVERAGE = 0.9
_MIN_VIEW_DIFFERENCE_PX = 2.0
_MAX_DETECTION_SIDE = 1000  # larger frames are downscaled for marker detection
_RECTIFIED_SQUARE_PX = 96  # side of a square in the image in which corners are refined
_REFINEMENT_RADIUS_PX = 9  # must exclude the nearest marker, 12 px from the corner
_BOARD_TO_RECTIFIED = build_similarity_transform(_RECTIFIED_SQUARE_PX, (0, 0), (-0.5, -0.5))


class ViewFit(Struct, frozen=True, kw_only=True):
    """One view's geometry and its error. Residuals are in platen pixels, at 500 ppi."""

    geometry: ViewGeometry
    ppi: tuple[float, float]  # across and along the finger, at the platen's centre
    corner_count: int = field(name="corners")
    residual_px: float  # root mean square
    max_residual_px: float = field(name="worst_px")
    coverage: float  # fraction of the platen that is inside the frame


class GeometryMeasurement(Struct, frozen=True, kw_only=True):
    """The output of `geometry --json`."""

    platen_size: Size
    ppi: float  # of the view with the lower resolution
    views: dict[View, ViewFit]
    between_views_px: float | None  # RMS distance between the two views' estimates of each corner


class _DetectedCorners(NamedTuple):
    indices: NDArray[np.intp]  # into the board's corners
    frame_points: Points


def compute_platen_size(width_mm: float, height_mm: float) -> Size:
    """Convert the platen's dimensions to pixels at 500 ppi."""
    if not all(_MIN_PLATEN_MM <= side_mm <= _MAX_PLATEN_MM for side_mm in (width_mm, height_mm)):
        raise ConfigError(
            f"the platen size is {width_mm:g} × {height_mm:g} mm, "
            f"expected {_MIN_PLATEN_MM} to {_MAX_PLATEN_MM} mm on each side"
        )
    return round(width_mm / MM_PER_INCH * PLATEN_PPI), round(height_mm / MM_PER_INCH * PLATEN_PPI)


def measure_geometry(
    frames: Mapping[View, Image], platen_size: Size, ruler_mm: float = RULER_MM
) -> GeometryMeasurement:
    """Fit each view to the target. Raises DataError, with a remedy, if any fit is poor."""
    expected_points = project_points(build_board_to_platen(platen_size, ruler_mm), _get_board_corners())
    fits, corners_by_view = {}, []
    for view, frame in frames.items():
        indices, frame_points = _detect_corners(view, convert_to_grey(frame))
        fits[view] = _fit_view(
            view, frame_points, expected_points[indices], get_image_size(frame), platen_size
        )
        platen_points = fits[view].geometry.map_to_platen(frame_points)
        corners_by_view.append(dict(zip(indices.tolist(), platen_points, strict=True)))
    offsets = []
    if len(corners_by_view) > 1:
        first, second = corners_by_view[:2]
        offsets = [first[index] - second[index] for index in first.keys() & second.keys()]
    return GeometryMeasurement(
        platen_size=platen_size,
        ppi=round(min(float(np.sqrt(np.prod(fit.ppi))) for fit in fits.values())),
        views=fits,
        between_views_px=_compute_rms(np.array(offsets)) if offsets else None,
    )


def require_distinct_views(profile: Profile, measurement: GeometryMeasurement) -> None:
    """Raise `DataError` if a GPIO multiplexer gave the same camera for both views, which nothing reports."""
    if not profile.multiplexer_pins or len(measurement.views) < 2:
        return
    first, second = (fit.geometry for fit in measurement.views.values())
    if compute_registration_shift(first, second, measurement.platen_size) < _MIN_VIEW_DIFFERENCE_PX:
        raise DataError(
            "both views come from one camera, so the multiplexer does not switch; check its wiring,"
            f" multiplexer_pins {list(profile.multiplexer_pins)} and each camera's multiplexer_levels"
        )


def compute_platen_outline(profile: Profile, view: View) -> Points:
    """Return the platen's corners in frame coordinates, clockwise from the left of the fingertip."""
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * profile.platen_size - 0.5
    return profile.views[view].map_to_frame(corners)


def build_board_to_platen(platen_size: Size, ruler_mm: float) -> Matrix:
    """The transform mirrors the board, because matchers expect the orientation of an inked print."""
    if not _MIN_RULER_MM <= ruler_mm <= _MAX_RULER_MM:
        raise ConfigError(
            f"ruler_mm is {ruler_mm:g}, expected {_MIN_RULER_MM:g} to {_MAX_RULER_MM:g}; "
            "print the target at actual size"
        )
    square_px = SQUARE_MM * ruler_mm / RULER_MM / MM_PER_INCH * PLATEN_PPI
    mirrored_centre = (-SQUARES_PER_SIDE / 2, SQUARES_PER_SIDE / 2)
    mirror = np.diag([-1.0, 1.0, 1.0])
    return build_similarity_transform(square_px, mirrored_centre, compute_centre(platen_size)) @ mirror


def _get_board_corners() -> Points:
    return np.asarray(get_board().getChessboardCorners(), np.float64).reshape(-1, 3)[:, :2]


def _get_board_quads() -> Points:
    return np.asarray(get_board().getObjPoints(), np.float64)[..., :2]


def _detect_corners(view: View, frame: Image) -> _DetectedCorners:
    """Locate chessboard corners to subpixel precision, after rectification to avoid perspective bias."""
    frame_to_rectified = _BOARD_TO_RECTIFIED @ _estimate_frame_to_board(view, frame)
    rectified_size = (SQUARES_PER_SIDE * _RECTIFIED_SQUARE_PX,) * 2
    warped = cv2.warpPerspective(frame, frame_to_rectified, rectified_size, flags=cv2.INTER_CUBIC)
    rectified = np.asarray(cv2.GaussianBlur(warped, (0, 0), 1.5), np.uint8)
    # Use only corners between two decoded markers: the paper there is visible and wet.
    marker_quads, marker_ids = _detect_markers(rectified)
    marker_centres = marker_quads.mean(axis=1)
    nominal_centres = project_points(_BOARD_TO_RECTIFIED, _get_board_quads().mean(axis=1))[marker_ids]
    expected_points = project_points(_BOARD_TO_RECTIFIED, _get_board_corners())
    is_adjacent = np.linalg.norm(expected_points[:, None] - nominal_centres, axis=2) < _RECTIFIED_SQUARE_PX
    is_adjacent &= np.linalg.norm(marker_centres - nominal_centres, axis=1) < _RECTIFIED_SQUARE_PX
    indices = np.flatnonzero(is_adjacent.sum(axis=1) == 2)
    if len(indices) < _MIN_CORNER_COUNT:
        raise _create_detection_error(
            view, f"{len(indices)} corners of the target, expected at least {_MIN_CORNER_COUNT}"
        )
    criteria = (cv2.TERM_CRITERIA_EPS | cv2.TERM_CRITERIA_COUNT, 50, 0.005)
    # Start midway between the two markers, because lens distortion displaces a corner beyond the window.
    initial_points = (is_adjacent[indices] @ marker_centres / 2)[:, None].astype(np.float32)
    window = (_REFINEMENT_RADIUS_PX, _REFINEMENT_RADIUS_PX)
    refined_points = cv2.cornerSubPix(rectified, initial_points, window, (-1, -1), criteria).reshape(-1, 2)
    frame_points = project_points(np.linalg.inv(frame_to_rectified), np.asarray(refined_points, np.float64))
    return _DetectedCorners(indices, frame_points)


def _estimate_frame_to_board(view: View, frame: Image) -> Matrix:
    """Fit a coarse homography to the markers, in both parities: a prism or a mount may mirror the frame."""
    scale = min(1, _MAX_DETECTION_SIDE / max(frame.shape))
    downscaled = resize_image(frame, scale_size(get_image_size(frame), scale))
    frame_to_downscaled = build_similarity_transform(scale, (-0.5, -0.5), (-0.5, -0.5))
    mirror = np.array([[-1, 0, downscaled.shape[1] - 1], [0, 1, 0], [0, 0, 1]], np.float64)
    candidates = [
        (downscaled, frame_to_downscaled),
        (np.ascontiguousarray(downscaled[:, ::-1]), mirror @ frame_to_downscaled),
    ]
    board_quads = _get_board_quads()
    best_homography, best_inlier_count = np.eye(3), 0
    for image, frame_to_image in candidates:
        quads, marker_ids = _detect_markers(image)
        if len(marker_ids) >= _MIN_MARKER_COUNT:
            correspondences = quads.reshape(-1, 2), board_quads[marker_ids].reshape(-1, 2)
            homography, inlier_mask = cv2.findHomography(*correspondences, cv2.RANSAC, 0.15)
            if homography is not None and inlier_mask.sum() > best_inlier_count:
                best_homography, best_inlier_count = homography @ frame_to_image, int(inlier_mask.sum())
    if best_inlier_count < 4 * _MIN_MARKER_COUNT:
        raise _create_detection_error(view, "no target")
    return best_homography


def _detect_markers(image: Image) -> tuple[Points, NDArray[np.intp]]:
    """Return the four corners and the id of each detected marker that belongs to the board."""
    parameters = cv2.aruco.DetectorParameters()
    parameters.adaptiveThreshWinSizeMax, parameters.adaptiveThreshWinSizeStep = 43, 20
    # The default merges a marker with the white square around it.
    parameters.minMarkerDistanceRate = 0.03
    quads, ids, _ = cv2.aruco.ArucoDetector(get_board().getDictionary(), parameters).detectMarkers(image)
    marker_ids = np.ravel([] if ids is None else ids).astype(np.intp)
    is_on_board = marker_ids < len(get_board().getObjPoints())
    return np.array(quads, np.float64).reshape(-1, 4, 2)[is_on_board], marker_ids[is_on_board]


def _fit_view(
    view: View, frame_points: Points, platen_points: Points, frame_size: Size, platen_size: Size
) -> ViewFit:
    geometry = fit_view_geometry(frame_points, platen_points, frame_size)
    residuals = geometry.map_to_platen(frame_points) - platen_points
    residual_px = _compute_rms(residuals)
    if residual_px > _MAX_RESIDUAL_PX:
        raise DataError(
            f"the {view} view has an RMS residual of {residual_px:.1f} px, expected at most "
            f"{_MAX_RESIDUAL_PX:g}; flatten the target, and check the focus"
        )
    frame_mask = np.ones(frame_size[::-1], np.uint8)
    coverage = float(rectify_view(frame_mask, geometry, PLATEN_PPI, platen_size).image.mean())
    if coverage < _MIN_COVERAGE:
        raise DataError(
            f"the {view} view covers {coverage:.0%} of the platen, expected at least {_MIN_COVERAGE:.0%}; "
            "centre the target, aim the camera, or specify a smaller platen"
        )
    # The local scale, from the centre and the points one platen pixel from it along each axis.
    centre, *unit_points = geometry.map_to_frame(compute_centre(platen_size) + np.eye(3, 2, -1))
    across_ppi, along_ppi = (PLATEN_PPI * float(np.linalg.norm(point - centre)) for point in unit_points)
    return ViewFit(
        geometry=geometry,
        ppi=(round(across_ppi, 1), round(along_ppi, 1)),
        corner_count=len(residuals),
        residual_px=residual_px,
        max_residual_px=round(float(np.linalg.norm(residuals, axis=1).max()), 3),
        coverage=round(coverage, 3),
    )


def _compute_rms(offsets: Points) -> float:
    return round(float(np.sqrt(np.square(offsets).sum(axis=1).mean())), 3)


def _create_detection_error(view: View, observation: str) -> DataError:
    return DataError(
        f"the {view} view shows {observation}; wet the target, press it flat on the platen, "
        "and check the focus and exposure"
    )
