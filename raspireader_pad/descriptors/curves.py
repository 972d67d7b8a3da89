"""Per-frame measurements of a press with dark ridges: structural similarity and contact geometry."""

from itertools import pairwise
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from raspireader_pad.descriptors.histograms import Volume

Curve = NDArray[np.float64]

SSIM_WINDOW = 11
_SSIM_SIGMA = 1.5
_SSIM_C1, _SSIM_C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
_RIDGE_BLUR_SIZE = (13, 13)  # merges the ridges into one component, at up to about 600 ppi
_MIN_CONTACT_CONTRAST = 20  # grey levels below the empty platen
_RESAMPLED_LENGTH = 16


def compute_ssim_curve(volume: Volume) -> Curve:
    """Return the SSIM of each frame with the next (Wang, Bovik, Sheikh and Simoncelli, 2004)."""

    def compute_local_mean(values: NDArray[Any]) -> NDArray[Any]:
        margin = SSIM_WINDOW // 2
        return cv2.GaussianBlur(values, (SSIM_WINDOW,) * 2, _SSIM_SIGMA)[margin:-margin, margin:-margin]

    def compute_local_moments(frame: NDArray[np.uint8]) -> tuple[NDArray[Any], ...]:
        values = frame.astype(np.float64)
        mean = compute_local_mean(values)
        return values, mean, compute_local_mean(values * values) - mean * mean

    curve = []
    for (a, mean_a, variance_a), (b, mean_b, variance_b) in pairwise(map(compute_local_moments, volume)):
        mean_product = mean_a * mean_b
        covariance = compute_local_mean(a * b) - mean_product
        numerator = (2 * mean_product + _SSIM_C1) * (2 * covariance + _SSIM_C2)
        denominator = (mean_a**2 + mean_b**2 + _SSIM_C1) * (variance_a + variance_b + _SSIM_C2)
        curve.append(np.mean(numerator / denominator))
    return np.array(curve, np.float64)


def compute_contact_curves(volume: Volume) -> Curve:
    """Return rows of area (pixels), intensity (mean darkness, 0 to 255) and perimeter (pixels), by frame.

    The contact is the largest component that is darker than the empty platen. Without one, all three are 0.
    """
    threshold = float(np.percentile(volume[:, ::4, ::4], 98)) - _MIN_CONTACT_CONTRAST
    curves = np.zeros((3, len(volume)))
    for column, frame in zip(curves.T, volume, strict=True):
        dark_mask = (cv2.blur(frame, _RIDGE_BLUR_SIZE) < threshold).view(np.uint8)
        contours, _ = cv2.findContours(dark_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        if contours:
            contour = max(contours, key=cv2.contourArea)
            mask = cv2.drawContours(np.zeros_like(dark_mask), [contour], 0, (1,), cv2.FILLED)
            column[:] = cv2.countNonZero(mask), 255 - cv2.mean(frame, mask)[0], cv2.arcLength(contour, True)
    return curves


def compute_resampled_curves(volume: Volume) -> Curve:
    """Return the SSIM curve and the peak-normalised contact curves, each resampled to 16 points."""
    contact_curves = compute_contact_curves(volume)
    peaks = np.maximum(contact_curves.max(axis=1, keepdims=True), 1)
    curves = [compute_ssim_curve(volume), *(contact_curves / peaks)]
    return np.array(
        [
            np.interp(np.linspace(0, len(curve) - 1, _RESAMPLED_LENGTH), np.arange(len(curve)), curve)
            for curve in curves
        ]
    )
