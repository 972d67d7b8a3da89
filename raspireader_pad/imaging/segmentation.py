"""Locate the finger: its contact area, and the one-class paper's region of interest (its section 2.2)."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from raspireader_pad.imaging.transforms import (
    Points,
    compute_centroid,
    compute_ridge_band,
    convert_to_grey,
    downsample_image,
    get_image_size,
    scale_size,
)
from raspireader_pad.presentation import Image
from raspireader_pad.profile import PLATEN_PPI

Mask = NDArray[np.bool_]

MIN_RIDGE_AMPLITUDE = 1.5  # grey levels in the ridge band; sensor noise is lower
_RELATIVE_AMPLITUDE_THRESHOLD = 0.3  # of the 90th percentile
_CLOSING_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))

# The region is segmented at 250 ppi, where ridges are still resolved and the Laplacian's response peaks.
_REGION_BLUR_SIZE = (9, 9)
_REGION_THRESHOLD = 75
_OPENING_KERNEL = np.ones((3, 3), np.uint8)


class RegionStages(NamedTuple):
    """The intermediate images of region segmentation, as in the paper's Figure 6."""

    equalised: Image
    gradient: Image
    smoothed: Image
    binary: Image


def segment_contact(processed_image: Image) -> Mask:
    """Return the largest area of ridge texture in a 500 ppi image, with its creases and holes filled."""
    ridge_magnitude = np.abs(compute_ridge_band(downsample_image(processed_image)))
    amplitude = cv2.blur(cv2.pyrDown(ridge_magnitude), (5, 5))
    sorted_amplitudes = np.sort(amplitude[::2, ::2], axis=None)
    percentile_90 = float(sorted_amplitudes[len(sorted_amplitudes) * 9 // 10])
    threshold = max(MIN_RIDGE_AMPLITUDE, _RELATIVE_AMPLITUDE_THRESHOLD * percentile_90)
    textured = cv2.morphologyEx((amplitude > threshold).astype(np.uint8), cv2.MORPH_CLOSE, _CLOSING_KERNEL)
    contours, _ = cv2.findContours(textured, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    mask = np.zeros_like(textured)
    if contours:
        cv2.drawContours(mask, [max(contours, key=cv2.contourArea)], 0, (255,), cv2.FILLED)
    # The blur extends the texture beyond the outermost ridge; erosion removes that margin.
    mask = cv2.erode(mask, _CLOSING_KERNEL)
    return cv2.resize(mask, processed_image.shape[::-1], interpolation=cv2.INTER_LINEAR) > 127


def segment_region(image: Image, ppi: float) -> RegionStages:
    size = scale_size(get_image_size(image), PLATEN_PPI / ppi)
    resized = np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_NEAREST), np.uint8)
    equalised = cv2.equalizeHist(downsample_image(convert_to_grey(resized)))
    gradient = cv2.convertScaleAbs(cv2.Laplacian(equalised, cv2.CV_16S, ksize=3))
    smoothed = cv2.GaussianBlur(gradient, _REGION_BLUR_SIZE, 0)
    _, binary = cv2.threshold(smoothed, _REGION_THRESHOLD, 255, cv2.THRESH_BINARY)
    stages = equalised, gradient, smoothed, cv2.morphologyEx(binary, cv2.MORPH_OPEN, _OPENING_KERNEL)
    return RegionStages(*(np.asarray(stage, np.uint8) for stage in stages))


def find_region_centre(image: Image, ppi: float) -> Points | None:
    """Return the centroid of the largest textured component in pixels of `image`, if there is one."""
    binary = segment_region(image, ppi).binary
    contours, _ = cv2.findContours(binary, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    centroid = compute_centroid(max(contours, key=cv2.contourArea)) if contours else None
    if centroid is None:
        return None
    return np.array(centroid) * get_image_size(image) / get_image_size(binary)
