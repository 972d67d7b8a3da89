"""The optimised feature extractors, against direct float64 implementations of their definitions."""

import numpy as np
import pytest
import torch
from scipy.signal import correlate2d

from raspireader_pad.training.members.casts import SpeckScorer
from raspireader_pad.training.members.texture import TextureStatistics

SMOOTHING, FIRST_DERIVATIVE, SECOND_DERIVATIVE = np.array([[1, 2, 1], [-1, 0, 1], [1, -2, 1]])
DX, DXX = np.outer(SMOOTHING, FIRST_DERIVATIVE), np.outer(SMOOTHING, SECOND_DERIVATIVE)


def generate_crops(channel_count, level_count):
    """With two levels, black and white, the filters reach their largest responses."""
    levels = np.random.default_rng(0).integers(0, level_count, (3, 24, 24, channel_count))
    if level_count == 2:
        levels[0] = np.indices((24, 24)).sum(0)[..., None] % 2
    return (levels * (255 // (level_count - 1))).astype(np.uint8)


def correlate_patches(patches, kernel):
    return np.array([correlate2d(patch, kernel, "valid") for patch in patches])


def compute_log(values):
    return np.log(values + 1e-3)


def compute_means(patches):
    return patches.mean((1, 2))


def compute_reference_statistics(crops):
    pixels, features = crops / 255, []
    for values in pixels, np.abs(pixels - pixels.mean((1, 2), keepdims=True)):
        first, *others = compute_log(compute_means(values)).T
        features += [first, *(other - first for other in others)]
    grey = pixels.mean(3)
    blocks = grey.reshape(-1, 2, 12, 2, 12)
    features += [compute_log(compute_means(extrema)) for extrema in (blocks.max((2, 4)), blocks.min((2, 4)))]
    contrast = grey.std((1, 2), keepdims=True) + 1e-3
    grey = (grey - grey.mean((1, 2), keepdims=True)) / contrast
    features += [compute_means(grey**3), compute_means(np.abs(grey))]
    kernels = DX, DX.T, DXX + DXX.T, np.outer(SECOND_DERIVATIVE, SECOND_DERIVATIVE)
    for octave in range(3):
        dx, dy, laplacian, high_pass = (correlate_patches(grey, kernel / 4) for kernel in kernels)
        energy, laplacian_energy = compute_means(dx**2 + dy**2) + 1e-3, compute_means(laplacian**2)
        orientation = compute_means((dx + 1j * dy) ** 2) / energy
        magnitudes = compute_means(np.abs(laplacian)), laplacian_energy, compute_means(np.abs(high_pass))
        features += map(compute_log, (energy, *magnitudes, orientation.var()))
        features += [compute_means(laplacian * np.abs(laplacian)) / (laplacian_energy + 1e-3)]
        features += [np.abs(orientation) ** 2]
        for noise in (np.abs(high_pass), np.abs(dx) + np.abs(dy)) if octave == 0 else ():
            features += [
                compute_means(compute_log(noise * contrast)),
                compute_log(noise * contrast).std((1, 2)),
            ]
        grey = grey.reshape(len(grey), -1, 2, grey.shape[2] // 2, 2).mean((2, 4))
    return [np.mean(feature) for feature in features]


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("level_count", [2, 256])
def test_texture_statistics_match_their_definition(channel_count, level_count):
    crops = generate_crops(channel_count, level_count)
    actual = TextureStatistics(None)(torch.from_numpy(crops))[0].numpy()
    assert actual == pytest.approx(compute_reference_statistics(crops), abs=1e-4)


def test_speck_response_is_the_larger_hessian_eigenvalue():
    crops = generate_crops(1, 256)
    grey, gaussian = crops[..., 0].astype(float), np.exp(-(np.arange(-2, 3) ** 2) / (2 * 0.7**2))
    blurred = correlate_patches(grey, np.outer(gaussian, gaussian) / gaussian.sum() ** 2)
    dxx, dyy, dxy = (
        correlate_patches(blurred, kernel)
        for kernel in (DXX, DXX.T, np.outer(FIRST_DERIVATIVE, FIRST_DERIVATIVE))
    )
    eigenvalues = np.linalg.eigvalsh(np.moveaxis([[dxx, dxy], [dxy, dyy]], (0, 1), (3, 4)))
    expected = compute_log(compute_means(np.maximum(-eigenvalues[..., 1], 0)) / (grey.std((1, 2)) + 1))
    actual = SpeckScorer(None).compute_features(torch.from_numpy(crops))[:, 0].numpy()
    assert actual == pytest.approx(expected, abs=1e-4)
