"""Detect finger contact, motion and lift from the FTIR camera's low-resolution stream."""

import math
from dataclasses import dataclass, field

import cv2
import numpy as np

from raspireader_pad.imaging.quality import is_overexposed, measure_black_level
from raspireader_pad.imaging.transforms import compute_centroid, get_image_size, scale_size
from raspireader_pad.presentation import Image
from raspireader_pad.profile import PLATEN_PPI, Profile, build_similarity_transform, project_points
from raspireader_pad.readers.lift import LiftDetector

_SAMPLE_PPI = 250
_PIXELS_PER_MM2 = (_SAMPLE_PPI / 25.4) ** 2
_BLUR_KERNEL_SIZE = (7, 7)  # large enough to remove the ridges
_CONTACT_THRESHOLD = 24  # grey levels above the black level
_MIN_DETECTION_AREA_MM2 = 5
_MIN_CAPTURE_AREA_MM2 = 50
_MIN_CAPTURE_AREA_FRACTION = 0.4  # of the platen; applies instead if it is the smaller area
_MAX_CENTROID_OFFSET = 0.22  # from the platen's centre, as a fraction of its width or height
_BACKGROUND_GRID_SIZE = (8, 8)
_FRAME_NOISE_LEVEL = 2.5  # mean difference between two frames of a stationary finger, in grey levels


@dataclass(frozen=True)
class ContactSample:
    """The rectified platen in one frame, with known residue subtracted, and its contact mask."""

    image: Image = field(repr=False)
    mask: Image = field(repr=False)
    black_level: float
    is_overexposed: bool

    @property
    def area_mm2(self) -> float:
        return cv2.countNonZero(self.mask) / _PIXELS_PER_MM2

    @property
    def is_empty(self) -> bool:
        return not self.is_overexposed and self.area_mm2 < _MIN_DETECTION_AREA_MM2

    @property
    def is_too_small(self) -> bool:
        platen_area_mm2 = self.image.size / _PIXELS_PER_MM2
        return self.area_mm2 < min(_MIN_CAPTURE_AREA_MM2, _MIN_CAPTURE_AREA_FRACTION * platen_area_mm2)

    @property
    def is_off_centre(self) -> bool:
        centroid = compute_centroid(self.mask, binary=True)
        if centroid is None:
            return False
        return bool(
            np.abs(np.array(centroid) / get_image_size(self.image) - 0.5).max() > _MAX_CENTROID_OFFSET
        )

    @property
    def mean_level(self) -> float:
        return cv2.mean(self.image)[0]

    @property
    def background_level(self) -> float:
        """The mean grey level of the darkest region, which a finger affects least."""
        cells = cv2.resize(self.image.astype(np.float32), _BACKGROUND_GRID_SIZE, interpolation=cv2.INTER_AREA)
        return float(cells.min())

    @property
    def intensity(self) -> float:
        """The mean grey level of the whole platen above the black level."""
        return self.mean_level - self.black_level

    def compute_change(self, other: "ContactSample") -> float:
        """Return the mean absolute difference over both contacts, less noise, divided by brightness."""
        union_mask = cv2.bitwise_or(self.mask, other.mask)
        difference = cv2.mean(cv2.absdiff(self.image, other.image), union_mask)[0]
        brightness = cv2.mean(self.image, union_mask)[0] - self.black_level
        return max(0, difference - _FRAME_NOISE_LEVEL) / max(1, brightness)


class ContactTracker:
    """Tracks the platen's residue, its illumination and the lift of a finger across captures."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._sample_size = scale_size(profile.platen_size, _SAMPLE_PPI / PLATEN_PPI)
        self._remap_tables: tuple[Image, Image] | None = None
        self._residue: Image | None = None
        self.lift_detector = LiftDetector()
        self.finger_intensity: float | None = None  # the peak of the finger whose lift is awaited, if known
        self.finger_confirmation_time = -math.inf  # when the direct view last showed that finger
        self.min_background_level = 0.0  # of a lit frame
        # These two describe the latest frame.
        self.is_dark = False
        self.is_overexposed = False

    @property
    def has_residue(self) -> bool:
        return self._residue is not None

    def measure_frame(self, lores_frame: Image) -> ContactSample:
        """Measure the contact in a frame, without subtracting residue or changing any state."""
        self._remap_tables = self._remap_tables or self._build_remap_tables(lores_frame)
        rectified = cv2.remap(lores_frame, *self._remap_tables, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        return _measure_contact(np.asarray(rectified, np.uint8))

    def process_frame(self, lores_frame: Image, exposure_time: float) -> ContactSample:
        """Measure the contact in a frame that was exposed with the LEDs on, and update the state."""
        sample = self.measure_frame(lores_frame)
        self.is_dark = sample.background_level < self.min_background_level
        self.is_overexposed = sample.is_overexposed
        if sample.is_empty and not self.is_dark:
            self._residue = None  # the platen was cleaned
        elif self._residue is not None and not sample.is_overexposed:
            sample = _measure_contact(np.asarray(cv2.subtract(sample.image, self._residue)))
        self.lift_detector.record_frame(exposure_time, is_lit_and_empty=sample.is_empty and not self.is_dark)
        if not self.lift_detector.is_awaiting_lift:
            self.finger_intensity = None
        elif self.finger_intensity is not None and not sample.is_overexposed:
            self.finger_intensity = max(self.finger_intensity, sample.intensity)
        return sample

    def mark_as_residue(self, sample: ContactSample) -> None:
        """Subtract `sample`, which shows a latent print and no finger, from subsequent frames."""
        residue = self._residue
        self._residue = sample.image if residue is None else np.asarray(cv2.add(residue, sample.image))
        self.finger_intensity = None

    def _build_remap_tables(self, lores_frame: Image) -> tuple[Image, Image]:
        """Return fixed-point `cv2.remap` tables from sample pixels to positions in `lores_frame`."""
        geometry = self._profile.views["ftir"]
        sample_to_platen = build_similarity_transform(PLATEN_PPI / _SAMPLE_PPI, (-0.5, -0.5), (-0.5, -0.5))
        grid = np.indices(self._sample_size[::-1], np.float64)[::-1].transpose(1, 2, 0).copy()
        lores_scale = np.divide(get_image_size(lores_frame), geometry.size)
        points = (geometry.map_to_frame(project_points(sample_to_platen, grid)) + 0.5) * lores_scale - 0.5
        integer_table, fraction_table = cv2.convertMaps(points.astype(np.float32), np.empty(0), cv2.CV_16SC2)
        return np.asarray(integer_table), np.asarray(fraction_table)


def _measure_contact(image: Image) -> ContactSample:
    smoothed = np.asarray(cv2.blur(image, _BLUR_KERNEL_SIZE), np.uint8)
    black_level = measure_black_level(image)
    _, mask = cv2.threshold(smoothed, black_level + _CONTACT_THRESHOLD, 255, cv2.THRESH_BINARY)
    return ContactSample(
        image, np.asarray(mask, np.uint8), black_level, is_overexposed(smoothed, black_level)
    )
