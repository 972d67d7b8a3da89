from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from raspireader_pad.training.patterns import (
    CurvatureHistogram,
    GradientRunHistogram,
    RelativeCurvatureHistogram,
)

# Adjacent pixels differ by 10 grey levels, so the sensor thresholds are just above 5 and 15.
RAMP_CROPS = np.broadcast_to(np.arange(0, 160, 10, dtype=np.uint8)[:, None], (2, 16, 16, 1)).copy()
TRAINING_SET_STUB = SimpleNamespace(
    all_live_rows=np.arange(2), store=SimpleNamespace(read_crops=lambda *_: RAMP_CROPS)
)
THRESHOLDS = [-15.625, -5.625, 5.625, 15.625]


def generate_patch(seed):
    return np.random.default_rng(seed).integers(100, 130, (1, 16, 16, 1), np.uint8)


def extract_histogram(extractor, crops):
    return extractor(torch.from_numpy(crops.copy()))[0].numpy() ** 2


def compute_reference_histogram(codes, bin_count):
    counts = Counter(codes)
    return np.array([counts[code] for code in range(bin_count)]) / counts.total()


# The last patch has the extreme channel sums, which must not overflow the narrow integer types.
PATCHES = [*map(generate_patch, range(3)), 255 * (generate_patch(3) % 2).repeat(3, axis=3)]


@pytest.mark.parametrize("patch", PATCHES)
def test_gradient_run_histogram_matches_reference_implementation(patch):
    pixels = patch[0].sum(2, int)
    scanlines = [scanline for line in (*pixels, *pixels.T) for scanline in (line, line[::-1])]
    digit_strings = ["".join(map(str, np.digitize(np.diff(scanline), THRESHOLDS))) for scanline in scanlines]
    codes = [
        int(digits[start : start + 4], 5) for digits in digit_strings for start in range(len(digits) - 3)
    ]
    actual = extract_histogram(GradientRunHistogram(TRAINING_SET_STUB), patch)
    assert actual == pytest.approx(compute_reference_histogram(codes, 625), abs=1e-6)


@pytest.mark.parametrize("patch", PATCHES)
def test_curvature_histogram_matches_hessian_eigenvalues(patch):
    pixels, codes = patch[0].sum(2, float), []
    intensity_thresholds = np.floor(pixels.mean() + np.array([-0.8, 0, 0.8]) * pixels.std()) + 0.625
    for y, x in np.ndindex(14, 14):
        window = pixels[y : y + 3, x : x + 3]
        dxy = (window[0, 0] + window[2, 2] - window[0, 2] - window[2, 0]) / 4
        hessian = [[window[1] @ [1, -2, 1], dxy], [dxy, window[:, 1] @ [1, -2, 1]]]
        min_level, max_level = np.digitize(np.linalg.eigvalsh(hessian), THRESHOLDS)
        codes.append(25 * np.digitize(window[1, 1], intensity_thresholds) + 5 * max_level + min_level)
    actual = extract_histogram(CurvatureHistogram(TRAINING_SET_STUB), patch)
    assert actual == pytest.approx(compute_reference_histogram(codes, 100), abs=1e-6)


@pytest.mark.parametrize(
    "extractor",
    [
        GradientRunHistogram(TRAINING_SET_STUB),
        CurvatureHistogram(TRAINING_SET_STUB),
        RelativeCurvatureHistogram(),
    ],
)
def test_histograms_are_invariant_to_rotation_reflection_and_intensity_offset(extractor):
    patch = generate_patch(0)
    expected = extract_histogram(extractor, patch)
    assert expected.sum() == pytest.approx(1)
    for transformed_patch in (np.rot90(patch, axes=(1, 2)), patch[:, ::-1], patch + 50):
        assert extract_histogram(extractor, transformed_patch) == pytest.approx(expected)
    assert extract_histogram(extractor, generate_patch(1)) != pytest.approx(expected)
