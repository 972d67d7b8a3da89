"""Validate exposure, contact area, sharpness and view alignment, for live captures and stored images alike.

The thresholds are tuned on real live prints; docs/benchmarks.md has the rejection rates. Apart from the area
check, everything runs at 250 ppi.
"""

import math

import cv2
import numpy as np

from raspireader_pad.errors import UnscorableError
from raspireader_pad.imaging.segmentation import MIN_RIDGE_AMPLITUDE, Mask
from raspireader_pad.imaging.transforms import (
    RectifiedView,
    RidgeBand,
    compute_centroid,
    compute_ridge_band,
    convert_to_grey,
    downsample_image,
    get_image_size,
    rectify_view,
    resize_image,
)
from raspireader_pad.presentation import Image, Meta
from raspireader_pad.profile import PLATEN_PPI, REFERENCE_NAME, Profile
from raspireader_pad.verdict import Reason

_MAX_BLACK_LEVEL = 80  # grey levels; the FTIR view of an empty platen is almost black
_SATURATION_LEVEL = 245
_MAX_SATURATED_FRACTION = 0.25  # of the platen
_RIDGE_BLUR_SIZE = (5, 5)  # spans one ridge period

_PLATEN_PIXELS_PER_MM2 = (PLATEN_PPI / 25.4) ** 2
_MIN_TOUCH_AREA_MM2 = 5
_MIN_CONTACT_AREA_MM2 = 35  # the smallest complete prints of adults cover about 50
_MIN_PLATEN_FRACTION = 0.3  # applies instead on a sensor too small for that area

_PIXELS_PER_MM = PLATEN_PPI / 2 / 25.4
_MIN_CONTACT_CONTRAST = 15  # grey levels above the black level, in the FTIR view
_MIN_WIDTH_MM = 7.4
_MIN_ASPECT_RATIO = 0.6  # width over length
_MAX_CENTROID_OFFSET = 0.17  # of a narrow print from the platen's centre, as a fraction of its side
_MAX_SMEAR_SCORE = 0.57

# Grey levels in the direct view's brightest channel.
_MIN_RIDGED_FINGER_BRIGHTNESS = 45
_MAX_BACKGROUND_BRIGHTNESS = 110  # up to this, only ridges distinguish a finger from the background
_MIN_VIEW_CORRELATION = 0.45
_MAX_REGISTRATION_ERROR = 2  # pixels: 0.2 mm
_CORRELATION_WINDOW_SIDE = 80  # pixels: 8 mm, too large for two different fingers to correlate by chance


def measure_black_level(ftir_image: Image) -> float:
    """Return the minimum grey level, after averaging over 3×3 pixels to suppress noise."""
    return cv2.minMaxLoc(cv2.blur(ftir_image, (3, 3)))[0]


def is_overexposed(smoothed: Image, black_level: float = 0) -> bool:
    """`smoothed` is a grey view with its ridges blurred out; `black_level` applies to an FTIR view only."""
    saturated_count = cv2.countNonZero(cv2.threshold(smoothed, _SATURATION_LEVEL, 255, cv2.THRESH_BINARY)[1])
    return black_level > _MAX_BLACK_LEVEL or saturated_count > _MAX_SATURATED_FRACTION * smoothed.size


def validate_exposure(image: Image, black_level: float = 0) -> None:
    if is_overexposed(np.asarray(cv2.blur(image, _RIDGE_BLUR_SIZE)), black_level):
        raise UnscorableError(Reason.TOO_BRIGHT, "ambient light overexposes the platen; shade the reader")


def validate_contact_area(contact_mask: Mask) -> None:
    """Reject a 500 ppi contact mask that is too small to be a complete print."""
    area_mm2 = np.count_nonzero(contact_mask) / _PLATEN_PIXELS_PER_MM2
    min_area_mm2 = min(
        _MIN_CONTACT_AREA_MM2, _MIN_PLATEN_FRACTION * contact_mask.size / _PLATEN_PIXELS_PER_MM2
    )
    if area_mm2 < _MIN_TOUCH_AREA_MM2:
        raise UnscorableError(
            Reason.NO_FINGER,
            f"no ridges were detected (contact area {area_mm2:.1f} mm², minimum {_MIN_TOUCH_AREA_MM2} mm²)",
        )
    if area_mm2 < min_area_mm2:
        raise UnscorableError(
            Reason.PARTIAL_FINGER, f"the contact area is {area_mm2:.0f} mm² (minimum {min_area_mm2:.0f} mm²)"
        )


def is_registered(profile: Profile | None, meta: Meta) -> bool:
    """Whether the direct view's homography is known. For the original reader it is only an estimate."""
    return profile is not None and (meta.simulated or bool(profile.cameras) or profile.name != REFERENCE_NAME)


def is_finger_in_direct_frame(frame: Image, profile: Profile, contact_mask: Image) -> bool:
    """Whether an unrectified direct frame shows a finger within `contact_mask`, which is at 250 ppi."""
    rectified = rectify_view(frame, profile.views["direct"], PLATEN_PPI / 2, profile.platen_size)
    direct_image = resize_image(rectified.image, get_image_size(contact_mask))
    return _is_finger_visible(direct_image, compute_ridge_band(convert_to_grey(direct_image)), contact_mask)


def _is_finger_visible(direct_image: Image, ridge_band: RidgeBand, contact_mask: Image) -> bool:
    """Distinguish a finger from a residue, which appears in the FTIR view but not in the direct view.

    All three arguments share one 250 ppi pixel grid.
    """
    brightness = max(cv2.mean(direct_image, contact_mask))
    ridge_amplitude = cv2.mean(np.abs(ridge_band), contact_mask)[0]
    return brightness > _MAX_BACKGROUND_BRIGHTNESS or (
        brightness > _MIN_RIDGED_FINGER_BRIGHTNESS and ridge_amplitude > MIN_RIDGE_AMPLITUDE
    )


def compute_correlation(direct_band: RidgeBand, ftir_band: RidgeBand, centre: tuple[float, float]) -> float:
    """Return the peak normalised cross-correlation around `centre`, from 0 to 1, ignoring ridge polarity."""
    margin = _MAX_REGISTRATION_ERROR
    side = min(_CORRELATION_WINDOW_SIDE, min(ftir_band.shape) - 2 * margin)
    left, top = (
        int(np.clip(coordinate - side / 2, margin, extent - side - margin))
        for coordinate, extent in zip(centre, ftir_band.shape[::-1], strict=True)
    )
    search_area = direct_band[top - margin : top + side + margin, left - margin : left + side + margin]
    template = ftir_band[top : top + side, left : left + side]
    return float(np.abs(cv2.matchTemplate(search_area, template, cv2.TM_CCORR_NORMED)).max())


class ContactValidator:
    """Quality checks of the contact in a 500 ppi processed view. Each raises `UnscorableError` on failure."""

    def __init__(self, processed_image: Image, contact_mask: Mask) -> None:
        self._image = downsample_image(processed_image)
        self._ridge_band = compute_ridge_band(self._image)
        self._mask = contact_mask[::2, ::2].astype(np.uint8)

    def validate_illumination(self, ftir: RectifiedView) -> None:
        """Reject an FTIR view that is overexposed, or whose contact is as faint as a residue."""
        image = convert_to_grey(self._resample_view(ftir))
        black_level = measure_black_level(image)
        validate_exposure(image, black_level)
        contrast = cv2.mean(image, self._mask)[0] - black_level
        if contrast < _MIN_CONTACT_CONTRAST:
            raise UnscorableError(
                Reason.NO_FINGER,
                f"the print is too faint to be a finger (contrast {contrast:.1f} grey levels,"
                f" minimum {_MIN_CONTACT_CONTRAST}); clean the glass",
            )

    def validate_shape(self) -> None:
        """Reject a narrow strip, which can pass the area check and still be only part of a finger."""
        contours, _ = cv2.findContours(self._mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        _, bounding_size, _ = cv2.minAreaRect(np.vstack(contours))
        width_mm, length_mm = sorted(side / _PIXELS_PER_MM for side in bounding_size)
        sensor_width_mm = min(self._mask.shape) / _PIXELS_PER_MM
        min_width_mm = min(_MIN_WIDTH_MM, _MIN_ASPECT_RATIO * sensor_width_mm)
        offset = np.abs(np.divide(self._compute_centroid(), get_image_size(self._mask)) - 0.5).max()
        is_elongated = width_mm < _MIN_ASPECT_RATIO * length_mm
        if width_mm < min_width_mm and (is_elongated or offset > _MAX_CENTROID_OFFSET):
            raise UnscorableError(
                Reason.PARTIAL_FINGER,
                f"the print is a strip {width_mm:.1f} mm wide (minimum {min_width_mm:.1f} mm)",
            )

    def validate_sharpness(self) -> None:
        """Reject motion blur: one dominant orientation with low contrast. An arch has high contrast."""
        dx, dy = cv2.Sobel(self._ridge_band, -1, 1, 0), cv2.Sobel(self._ridge_band, -1, 0, 1)
        xx, yy, xy, ridge_amplitude, mean_level = (
            cv2.mean(image, self._mask)[0]
            for image in (dx * dx, dy * dy, dx * dy, np.abs(self._ridge_band), self._image)
        )
        coherence = math.hypot(xx - yy, 2 * xy) / max(xx + yy, 1e-6)
        samples = self._image[::3, ::3].ravel()
        rank = int(0.98 * samples.size)
        white_level = float(np.partition(samples, rank)[rank])
        smear_score = coherence - ridge_amplitude / max(1, white_level - mean_level)
        if smear_score > _MAX_SMEAR_SCORE:
            raise UnscorableError(
                Reason.SMEARED_FINGER,
                f"the ridges are smeared (smear score {smear_score:.2f}, maximum {_MAX_SMEAR_SCORE})",
            )

    def validate_direct_view(self, direct: RectifiedView, *, registered: bool) -> None:
        """Require a finger in the direct view and, if `registered`, ridges aligned with the FTIR view's."""
        if not registered:  # the origin is unreliable, and the image already contains the finger
            direct = RectifiedView(direct.image, direct.ppi)
        image = self._resample_view(direct)
        grey_image = convert_to_grey(image)
        validate_exposure(grey_image)
        direct_band = compute_ridge_band(grey_image)
        if not _is_finger_visible(image, direct_band, self._mask):
            raise UnscorableError(
                Reason.NO_FINGER, "the direct view shows no finger in the contact area; clean the glass"
            )
        if not registered:
            return
        correlation = compute_correlation(direct_band, self._ridge_band, self._compute_centroid())
        if correlation < _MIN_VIEW_CORRELATION:
            raise UnscorableError(
                Reason.FINGER_MOVED,
                "the direct and ftir views do not show the same finger at the same position"
                f" (correlation {correlation:.2f}, minimum {_MIN_VIEW_CORRELATION})",
            )

    def _compute_centroid(self) -> tuple[float, float]:
        centroid = compute_centroid(self._mask, binary=True)
        if centroid is None:
            raise UnscorableError(Reason.NO_FINGER, "the contact mask is empty")
        return centroid

    def _resample_view(self, view: RectifiedView) -> Image:
        """Resample `view` onto the 250 ppi grid of the contact mask."""
        step, (left, top) = 2 * view.ppi / PLATEN_PPI, view.map_platen_points(np.zeros(2))
        grid_to_view = np.array([[step, 0, left], [0, step, top]])
        flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, get_image_size(self._image)
        return np.asarray(cv2.warpAffine(view.image, grid_to_view, size, None, flags, cv2.BORDER_REPLICATE))
