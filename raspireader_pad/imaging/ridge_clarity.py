"""The `quality` of a print for matching: its area of clear ridges. See docs/integration.md."""

import cv2
import numpy as np
from numpy.typing import NDArray

from raspireader_pad.imaging.transforms import compute_ridge_band, downsample_image
from raspireader_pad.presentation import Image
from raspireader_pad.profile import PLATEN_PPI

_BLOCK_SIDE = 6  # pixels at 250 ppi: a little over one ridge period
_BLOCK_AREA_MM2 = (2 * _BLOCK_SIDE * 25.4 / PLATEN_PPI) ** 2
# A block's weight rises linearly from 0 to 1 over each range.
_COHERENCE_RANGE = (0.5, 0.9)
_GRADIENT_RANGE = (20, 100)  # RMS Sobel response; ridges with a swing of 25 grey levels give about 50
_FULL_QUALITY_AREA_MM2 = 250  # a whole flat fingertip


def compute_print_quality(processed_image: Image) -> int:
    """Return 0 to 100 for a grey 500 ppi print. A block is clear if its ridges are parallel and not faint."""
    if min(processed_image.shape) < 2 * _BLOCK_SIDE:
        return 0
    ridge_band = compute_ridge_band(downsample_image(processed_image))
    dx, dy = cv2.Sobel(ridge_band, -1, 1, 0), cv2.Sobel(ridge_band, -1, 0, 1)
    xx, yy, xy = (_average_blocks(np.asarray(a * b, np.float32)) for a, b in ((dx, dx), (dy, dy), (dx, dy)))
    energy = xx + yy
    coherence = np.hypot(xx - yy, 2 * xy) / np.maximum(energy, 1)
    weights = np.interp(coherence, _COHERENCE_RANGE, (0, 1)) * np.interp(energy**0.5, _GRADIENT_RANGE, (0, 1))
    return min(100, round(100 * float(weights.sum()) * _BLOCK_AREA_MM2 / _FULL_QUALITY_AREA_MM2))


def _average_blocks(values: NDArray[np.float32]) -> NDArray[np.float32]:
    row_count, column_count = (side // _BLOCK_SIDE for side in values.shape)
    whole_blocks = values[: row_count * _BLOCK_SIDE, : column_count * _BLOCK_SIDE]
    return np.asarray(
        cv2.resize(whole_blocks, (column_count, row_count), interpolation=cv2.INTER_AREA), np.float32
    )
