import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raspireader_pad.imaging.ridge_clarity import compute_print_quality

SIDE = 288
Y, X = np.mgrid[:SIDE, :SIDE]
RIDGES = np.cos(np.hypot(X - 120, Y - 150) * 2 * np.pi / 9)
NOISE = np.random.default_rng(0).normal(size=RIDGES.shape)


def measure_quality(levels):
    return compute_print_quality(np.clip(levels, 0, 255).astype(np.uint8))


@pytest.mark.parametrize(
    "render_levels",
    [
        pytest.param(lambda step: 128 + RIDGES * (100, 18, 9)[step], id="faint"),
        pytest.param(lambda step: 128 + 60 * RIDGES + NOISE * (0, 80, 160)[step], id="noisy"),
        pytest.param(lambda step: np.where((SIDE >> step) > X, 128 + 100 * RIDGES, 255), id="partial"),
        pytest.param(
            lambda step: 128 + 100 * cv2.GaussianBlur(RIDGES, (0, 0), (0.1, 2.6, 3.2)[step]), id="blurred"
        ),
    ],
)
def test_quality_falls_with_each_degradation(render_levels):
    clear, degraded, worst = (measure_quality(render_levels(step)) for step in range(3))
    assert clear > degraded > worst and clear > 70


def test_image_without_ridges_has_low_quality():
    assert measure_quality(np.full((SIDE, SIDE), 255)) == 0
    assert measure_quality(128 + 40 * NOISE) < 5


@given(st.integers(1, 400), st.integers(1, 400))
def test_quality_is_in_range_at_any_size(height, width):
    assert 0 <= measure_quality(np.tile(128 + 100 * RIDGES, (2, 2))[:height, :width]) <= 100
