"""The five still-image texture descriptors of the one-class SVM baseline.

The paper that compares with this baseline gives no parameters, so these are this project's choice:

| Name   | Values | Parameters                                                                           |
|--------|--------|--------------------------------------------------------------------------------------|
| `glcm` | 48     | 32 levels; distances of 1 and 3 px in 4 directions; symmetric; 6 statistics          |
| `lbp`  | 118    | 8 bilinear neighbours at radii 1 and 2; u2 bins                                      |
| `bsif` | 256    | 8 filters of 7×7, learnt by ICA from 50,000 patches                                  |
| `lpq`  | 256    | 5×5 uniform window; decorrelated for a correlation of 0.9 between adjacent pixels    |
| `bgp`  | 216    | 3 scales, even and odd, 8 orientations on a disc of radius 17; rotation classes      |

Images are not padded. All but `glcm` are histograms that each sum to 1; `glcm`'s values differ in scale.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from raspireader_pad.descriptors.filters import (
    GABOR_ORIENTATION_COUNT,
    GABOR_RADIUS,
    FilterBank,
    build_gabor_filters,
    build_lbp_filters,
    build_lpq_filters,
    normalize_filters,
)
from raspireader_pad.descriptors.histograms import (
    Histogram,
    build_rotation_mapping,
    build_uniform_mapping,
    compute_histogram,
    pack_bits,
)
from raspireader_pad.errors import ConfigError, DataError
from raspireader_pad.presentation import Image

TEXTURES = ("glcm", "lbp", "bsif", "lpq", "bgp")

_BIT_COUNT = 8
# In grey levels, for a filter with an L1 norm of 1. In a flat or saturated area the exact response is zero,
# and rounding error must not determine the bit.
_ZERO_TOLERANCE = 1e-4

_GLCM_LEVEL_COUNT = 32
_GLCM_DISTANCES = (1, 3)
_GLCM_DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))  # (dy, dx)
_LBP_RADII = (1, 2)
_LBP_MAPPING = build_uniform_mapping(_BIT_COUNT)
_LPQ_SIDE = 5
_LPQ_CORRELATION = 0.9
_BSIF_SIDE = 7
_BSIF_SHAPE = (_BIT_COUNT, _BSIF_SIDE, _BSIF_SIDE)
_BSIF_PATCH_COUNT = 50_000
_BSIF_MIN_VARIANCE = 1e-6
_BGP_SCALES = ((1.3, 0.7), (5.2, 2.5), (22.0, 4.5))  # (wavelength, sigma), as chosen by the authors
_BGP_SIDE = 2 * GABOR_RADIUS + 1
_BGP_TILE_SIDE = 256  # a fixed DFT size, so that the filters' spectra are computed once
_BGP_MAPPING = build_rotation_mapping(GABOR_ORIENTATION_COUNT)


def describe_still(image: Image, name: str, *, filters: FilterBank | None = None) -> NDArray[np.float64]:
    """Compute the descriptor `name`, one of `TEXTURES`, of an 8-bit image, concatenated over its channels.

    `bsif` needs `filters` from `learn_bsif_filters`. The other descriptors ignore them.
    """
    describe_channel, min_side = _select_descriptor(name, filters)
    return np.concatenate([describe_channel(channel) for channel in _split_channels(image, name, min_side)])


def learn_bsif_filters(images: Sequence[Image], seed: int) -> FilterBank:
    """Learn BSIF filters, with shape (8, 7, 7), from patches sampled evenly from all images and channels.

    This is Kannala and Rahtu's method (ICPR 2012); their published filters come from natural images.
    Another run may order the filters differently, so store them with any model fitted to their codes.
    """
    from sklearn.decomposition import FastICA
    from sklearn.exceptions import ConvergenceWarning

    if len(images) == 0:
        raise DataError("cannot learn bsif filters: images is empty")
    rng, patch_batches = np.random.default_rng(seed), []
    patches_per_image = -(-_BSIF_PATCH_COUNT // len(images))
    for image in images:
        channels = _split_channels(image, "bsif", _BSIF_SIDE)
        windows = sliding_window_view(channels, (_BSIF_SIDE, _BSIF_SIDE), axis=(1, 2))
        indices = rng.integers(windows.shape[:3], size=(patches_per_image, 3))
        patch_batches.append(windows[tuple(indices.T)].reshape(-1, _BSIF_SIDE**2))
    patches = np.concatenate(patch_batches).astype(np.float64)
    patches -= patches.mean(axis=1, keepdims=True)
    variances, eigenvectors = np.linalg.eigh(np.cov(patches, rowvar=False))
    if variances[-_BIT_COUNT] < _BSIF_MIN_VARIANCE:
        raise DataError(
            f"cannot learn bsif filters: the images have too little texture (principal component"
            f" {_BIT_COUNT} has variance {variances[-_BIT_COUNT]:.2g}, minimum {_BSIF_MIN_VARIANCE})"
        )
    whitening = eigenvectors[:, -_BIT_COUNT:] / np.sqrt(variances[-_BIT_COUNT:])
    ica = FastICA(algorithm="deflation", whiten=False, max_iter=100, random_state=int(rng.integers(2**32)))
    # Near-Gaussian components have no optimal rotation, so more iterations would not converge either.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        ica.fit((patches - patches.mean(axis=0)) @ whitening)
    return (ica.components_ @ whitening.T).reshape(_BSIF_SHAPE)


def _select_descriptor(
    name: str, filters: FilterBank | None
) -> tuple[Callable[[Image], NDArray[np.float64]], int]:
    """Return the function that describes one channel, and the minimum image side that it accepts."""
    match name:
        case "glcm":
            return _compute_glcm_statistics, max(_GLCM_DISTANCES) + 1
        case "lbp":
            return _compute_lbp, 2 * max(_LBP_RADII) + 1
        case "bsif":
            if filters is None or filters.shape != _BSIF_SHAPE:
                actual = None if filters is None else filters.shape
                raise ConfigError(
                    f"bsif needs filters of shape {_BSIF_SHAPE} from learn_bsif_filters, got {actual}"
                )
            return partial(_compute_sign_histogram, filters=filters), _BSIF_SIDE
        case "lpq":
            lpq_filters = build_lpq_filters(_LPQ_SIDE, _LPQ_CORRELATION)
            return partial(_compute_sign_histogram, filters=lpq_filters), _LPQ_SIDE
        case "bgp":
            return _compute_bgp, _BGP_SIDE
    raise ConfigError(f"unknown texture {name!r}: choose from {', '.join(TEXTURES)}")


def _split_channels(image: Image, name: str, min_side: int) -> Image:
    """Validate `image` for the descriptor `name`, and return it with shape (channels, height, width)."""
    if image.dtype != np.uint8 or image.ndim not in (2, 3):
        raise DataError(
            f"{name} needs an 8-bit grey or colour image, got dtype {image.dtype} and shape {image.shape}"
        )
    if min(image.shape[:2]) < min_side:
        raise DataError(
            f"{name} needs at least {min_side}×{min_side} pixels, got {image.shape[1]}×{image.shape[0]}"
        )
    return np.ascontiguousarray(np.atleast_3d(image).transpose(2, 0, 1))


def _centre_levels(channel: Image) -> NDArray[np.float32]:
    """Centre the grey levels on zero, where float32 has the smallest rounding error."""
    return np.subtract(channel, 128, dtype=np.float32)


def _compute_sign_histogram(
    channel: Image, filters: FilterBank, mapping: NDArray[np.intp] | None = None
) -> Histogram:
    """Histogram the codes of all complete windows. Bit i is set where filter i's response is not negative."""
    image, margin = _centre_levels(channel), filters.shape[1] // 2
    height, width = image.shape
    signs = (cv2.filter2D(image, -1, kernel) >= -_ZERO_TOLERANCE for kernel in normalize_filters(filters))
    codes = pack_bits(signs, len(filters))[margin : height - margin, margin : width - margin]
    return compute_histogram(codes, _BIT_COUNT, mapping)


def _compute_lbp(channel: Image) -> Histogram:
    filter_banks = (build_lbp_filters(radius, _BIT_COUNT) for radius in _LBP_RADII)
    return np.concatenate([_compute_sign_histogram(channel, bank, _LBP_MAPPING) for bank in filter_banks])


def _compute_glcm_statistics(channel: Image) -> NDArray[np.float64]:
    """Return grey-level co-occurrence statistics (Haralick, Shanmugam and Dinstein, 1973).

    For each distance and direction: contrast, dissimilarity, homogeneity, energy, correlation and entropy.
    A constant image has a correlation of 1.
    """
    offsets = [(distance * dy, distance * dx) for distance in _GLCM_DISTANCES for dy, dx in _GLCM_DIRECTIONS]
    probabilities = np.array([_compute_glcm(channel, dy, dx) for dy, dx in offsets])
    i, j = np.indices((_GLCM_LEVEL_COUNT, _GLCM_LEVEL_COUNT)).reshape(2, -1)
    contrast = probabilities @ (i - j) ** 2
    variance = (probabilities * (i - (probabilities @ i)[:, None]) ** 2).sum(axis=1)
    statistics = [
        contrast,
        probabilities @ np.abs(i - j),
        probabilities @ (1 / (1 + (i - j) ** 2)),
        np.linalg.norm(probabilities, axis=1),
        1 - contrast / np.where(variance > 0, 2 * variance, 1),
        -(probabilities * np.log(np.where(probabilities > 0, probabilities, 1))).sum(axis=1),
    ]
    return np.column_stack(statistics).ravel()


def _compute_glcm(channel: Image, dy: int, dx: int) -> NDArray[np.float64]:
    """Return the symmetric, normalised co-occurrence matrix for one offset, flattened."""
    height, width = channel.shape
    left, right = max(-dx, 0), max(dx, 0)
    pair = [channel[: height - dy, left : width - right], channel[dy:, right : width - left]]
    counts = cv2.calcHist(pair, [0, 1], None, [_GLCM_LEVEL_COUNT] * 2, [0, 256] * 2).astype(np.float64)
    return (counts + counts.T).ravel() / (2 * counts.sum())


def _compute_bgp(channel: Image) -> Histogram:
    """Return binary Gabor patterns (Zhang, Zhou and Li, ICIP 2012).

    For each scale: 36 rotation classes of the even filters' signs, then 36 of the odd filters'.
    """
    image, step = _centre_levels(channel), _BGP_TILE_SIDE - _BGP_SIDE + 1
    tops, lefts = (range(0, side - _BGP_SIDE + 1, step) for side in image.shape)
    tiles = [
        image[top : top + _BGP_TILE_SIDE, left : left + _BGP_TILE_SIDE] for top, left in product(tops, lefts)
    ]
    window_counts = [(tile.shape[0] - _BGP_SIDE + 1) * (tile.shape[1] - _BGP_SIDE + 1) for tile in tiles]
    return np.average([_compute_tile_bgp(tile) for tile in tiles], axis=0, weights=window_counts)


def _compute_tile_bgp(tile: NDArray[np.float32]) -> Histogram:
    height, width = tile.shape
    padded = np.pad(tile, ((0, _BGP_TILE_SIDE - height), (0, _BGP_TILE_SIDE - width)))
    spectrum = cv2.dft(padded, flags=cv2.DFT_COMPLEX_OUTPUT)
    valid_area = np.s_[GABOR_RADIUS : height - GABOR_RADIUS, GABOR_RADIUS : width - GABOR_RADIUS]
    histograms = []
    for scale_gains in _compute_gabor_spectra():
        signs = (cv2.idft(spectrum * gain) >= -_ZERO_TOLERANCE for gain in scale_gains)
        codes = pack_bits(signs, GABOR_ORIENTATION_COUNT)[valid_area]
        histograms += [
            compute_histogram(codes[..., parity], GABOR_ORIENTATION_COUNT, _BGP_MAPPING) for parity in (0, 1)
        ]
    return np.concatenate(histograms)


@cache
def _compute_gabor_spectra() -> NDArray[np.float32]:
    """Return gains by scale and orientation. Even + i·odd has a real spectrum, so one DFT applies both."""
    even, odd = np.array([build_gabor_filters(*scale) for scale in _BGP_SCALES]).swapaxes(0, 1)
    offsets = np.arange(-GABOR_RADIUS, GABOR_RADIUS + 1)
    dft_matrix = np.exp(2j * np.pi / _BGP_TILE_SIDE * np.outer(np.arange(_BGP_TILE_SIDE), offsets))
    gains = [
        [(dft_matrix @ kernel @ dft_matrix.T).real / _BGP_TILE_SIDE**2 for kernel in scale_kernels]
        for scale_kernels in even + 1j * odd
    ]
    return np.repeat(np.array(gains, np.float32)[..., None], 2, axis=-1)
