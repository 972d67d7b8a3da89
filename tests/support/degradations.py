"""Image degradations that input validation must detect."""

import cv2
import numpy as np

from raspireader_pad.presentation import Image


def add_motion_blur(image: Image, length_px: int, angle: float = 0.0) -> Image:
    """Simulate a finger that slides `length_px` during the exposure, in the direction `angle` (radians)."""
    kernel = np.zeros((length_px + 1, length_px + 1), np.float32)
    offsets = np.linspace(-0.5, 0.5, 4 * length_px)[:, None] * (np.sin(angle), np.cos(angle))
    np.add.at(kernel, tuple(np.rint((offsets + 0.5) * length_px).astype(int).T), 1)
    return np.asarray(cv2.filter2D(image, -1, kernel / kernel.sum()), np.uint8)


def erase_half(image: Image, quarter_turns: int = 0) -> Image:
    """Fill one half of the frame with the background colour, taken from the top left pixel."""
    result = image.copy()
    rotated_view = np.rot90(result, quarter_turns)
    rotated_view[:, rotated_view.shape[1] // 2 :] = image[0, 0]
    return result


def reduce_contrast(ftir: Image, factor: float) -> Image:
    """Simulate a latent print on the glass: scale the brightness above the background by `factor`."""
    background = float(ftir.min())
    return np.asarray(cv2.convertScaleAbs(ftir, alpha=factor, beta=background * (1 - factor)), np.uint8)


def add_ambient_light(image: Image, grey_levels: int = 150) -> Image:
    """Simulate sunlight or a torch by adding `grey_levels` to every pixel."""
    return np.asarray(cv2.convertScaleAbs(image, beta=grey_levels), np.uint8)
