"""GIST 3-D (Solmaz, Assari and Shah, 2013): a video's local energy in each spatiotemporal frequency band.

No reference code is published, so docs/press.md lists the parameters that this project chose.
"""

from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from raspireader_pad.descriptors.histograms import Volume

MIN_FRAME_COUNT = 4
_CLIP_COUNT, _MAX_CLIP_LENGTH = 3, 64
_CLIP_SHAPE = (16, 64, 64)
_CELLS_PER_AXIS = 4
# Centre frequency in cycles per sample, and the azimuth count at each elevation from spatial to temporal.
_SCALES = ((0.25, (6, 12, 12, 6, 1)), (0.125, (6, 12, 12, 1)))
_RADIAL_SIGMA = 0.3  # as a fraction of the centre frequency
_ANGULAR_SIGMA = 0.5  # as a fraction of the spacing between filters


def compute_gist3d(volume: Volume) -> NDArray[np.float64]:
    """Return mean responses with shape (3 clips, 68 filters, 4, 4, 4 cells in time, y and x)."""
    frames = np.array([_resize_to_shape(frame, _CLIP_SHAPE[1:]) for frame in volume])
    length = min(max((len(volume) + 1) // 2, MIN_FRAME_COUNT), _MAX_CLIP_LENGTH)
    starts = np.linspace(0, len(volume) - length, _CLIP_COUNT).round().astype(int)
    return np.array([_compute_cell_energies(frames[start : start + length]) for start in starts], np.float64)


def _resize_to_shape(
    image: NDArray[np.uint8] | NDArray[np.float32], shape: tuple[int, ...]
) -> NDArray[np.float32]:
    method = cv2.INTER_AREA if image.shape[0] >= shape[0] else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(image.astype(np.float32), shape[::-1], interpolation=method), np.float32)


def _compute_cell_energies(clip: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    clip = _resize_to_shape(clip.reshape(len(clip), -1), (_CLIP_SHAPE[0], clip[0].size)).reshape(_CLIP_SHAPE)
    # A standard deviation below one grey level is quantisation noise, and is not amplified.
    spectrum = np.fft.fftn((clip - clip.mean()) / max(float(clip.std()), 1)).astype(np.complex64)
    grid_shape = [length for side in _CLIP_SHAPE for length in (_CELLS_PER_AXIS, side // _CELLS_PER_AXIS)]
    responses = (np.abs(np.fft.ifftn(spectrum * gain)).reshape(grid_shape) for gain in _build_filter_gains())
    return [response.mean(axis=1).mean(axis=2).mean(axis=3) for response in responses]


@cache
def _build_filter_gains() -> list[NDArray[np.float32]]:
    """The filters cover half of the spectrum, because that of a real signal is conjugate-symmetric."""
    t, y, x = np.meshgrid(*(np.fft.fftfreq(side) for side in _CLIP_SHAPE), indexing="ij")
    radius, azimuth, elevation = np.sqrt(t**2 + y**2 + x**2), np.arctan2(y, x), np.arctan2(t, np.hypot(y, x))
    gains = []
    for centre_frequency, azimuth_counts in _SCALES:
        elevation_step = np.pi / 2 / (len(azimuth_counts) - 1)
        for elevation_index, azimuth_count in enumerate(azimuth_counts):
            elevation_offset = elevation - elevation_index * elevation_step
            band = _evaluate_gaussian(radius - centre_frequency, _RADIAL_SIGMA * centre_frequency)
            band *= _evaluate_gaussian(elevation_offset, _ANGULAR_SIGMA * elevation_step)
            azimuth_step = (2 if elevation_index else 1) * np.pi / azimuth_count
            for azimuth_index in range(azimuth_count):
                azimuth_offset = (azimuth - azimuth_index * azimuth_step + np.pi) % (2 * np.pi) - np.pi
                gain = band
                if azimuth_count > 1:
                    gain = band * _evaluate_gaussian(azimuth_offset, _ANGULAR_SIGMA * azimuth_step)
                # Subnormal float32 values would slow every multiplication.
                gains.append(np.where(gain > 1e-6, gain, 0).astype(np.float32))
    return gains


def _evaluate_gaussian(distance: NDArray[np.float64], sigma: float) -> NDArray[np.float64]:
    return np.exp(-0.5 * (distance / sigma) ** 2)
