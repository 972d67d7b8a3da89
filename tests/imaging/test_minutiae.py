import runpy
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raspireader_pad.imaging.minutiae import find_minutiae
from raspireader_pad.imaging.segmentation import segment_contact
from raspireader_pad.profile import reference_profile
from raspireader_pad.simulation import simulate

TOOL_PATH = Path(__file__).parents[2] / "tools" / "benchmarks" / "compare_minutiae.py"
MINUTIAE = np.array([(60, 70), (200, 55), (135, 130), (70, 205), (230, 190)])
Y, X = np.mgrid[:267, :290]
FULL_MASK = np.ones(X.shape, bool)


def render_ridges(minutiae=MINUTIAE, period=9.0, angle=0.5, contrast=80, distance_field=None):
    """Render a wave with a phase singularity, and so one extra ridge, at each of `minutiae`."""
    if distance_field is None:
        distance_field = X * np.cos(angle) + Y * np.sin(angle)
    spiral_phase = sum((-1) ** i * np.arctan2(Y - y, X - x) for i, (x, y) in enumerate(minutiae))
    noise = np.random.default_rng(0).normal(0, contrast / 10, X.shape)
    wave = np.tanh(2 * np.cos(2 * np.pi * distance_field / period + spiral_phase))
    return np.clip(128 + contrast * wave + noise, 0, 255).astype(np.uint8)


def assert_points_match(actual, expected):
    assert actual.dtype == np.float32
    assert actual.shape == (len(expected), 2)
    assert np.linalg.norm(actual[:, None] - expected, axis=2).min(axis=0).max() <= 5


@given(period=st.floats(6.5, 12), angle=st.floats(0, np.pi), contrast=st.integers(20, 110))
def test_detects_exactly_the_rendered_minutiae(period, angle, contrast):
    assert_points_match(find_minutiae(render_ridges(MINUTIAE, period, angle, contrast), FULL_MASK), MINUTIAE)


def test_orientation_wraparound_in_a_whorl_adds_no_minutiae():
    points = find_minutiae(render_ridges(distance_field=np.hypot(X - 150, Y - 200)), FULL_MASK)
    assert_points_match(points[np.linalg.norm(points - (150, 200), axis=1) > 15], MINUTIAE)


def test_ignores_pores_and_scratches():
    image = render_ridges()
    cv2.line(image, (10, 100), (280, 100), 208, 2)
    for x in range(20, 280, 17):
        cv2.circle(image, (x, 165), 2, 208, -1)
    assert_points_match(find_minutiae(image, FULL_MASK), MINUTIAE)


def test_ignores_ridge_endings_at_the_contact_border():
    image = np.where(X < 170, render_ridges(), 230).astype(np.uint8)
    assert_points_match(find_minutiae(image, segment_contact(image)), MINUTIAE[MINUTIAE[:, 0] < 170])


def test_ignores_minutiae_outside_the_mask():
    assert_points_match(find_minutiae(render_ridges(), Y > 100), MINUTIAE[MINUTIAE[:, 1] > 100])


def test_minutiae_in_a_noisy_area_rank_last():
    noise = np.random.default_rng(1).normal(0, 90, X.shape) * (X > 165)
    points = find_minutiae(np.clip(render_ridges(contrast=50) + noise, 0, 255).astype(np.uint8), FULL_MASK)
    assert len(points) > 3
    assert_points_match(points[:3], MINUTIAE[MINUTIAE[:, 0] < 165])


@pytest.mark.parametrize("level", [0, 128, 255])
def test_constant_image_has_no_minutiae(level):
    assert find_minutiae(np.full(X.shape, level, np.uint8), FULL_MASK).shape == (0, 2)


@given(height=st.integers(0, 70), width=st.integers(0, 70), level_count=st.integers(1, 256))
def test_noise_of_any_size_gives_deterministic_points_within_bounds(height, width, level_count):
    image = np.random.default_rng(0).integers(level_count, size=(width, height), dtype=np.uint8).T
    points = find_minutiae(image, np.ones(image.shape, bool))
    assert points.shape[1:] == (2,)
    assert ((points >= 0) & (points < (width, height))).all()
    np.testing.assert_array_equal(find_minutiae(image.copy(), np.ones(image.shape, bool)), points)


@pytest.fixture(scope="module")
def comparison_tool():
    pytest.importorskip("nbis")
    return runpy.run_path(str(TOOL_PATH))


def test_mindtct_returns_image_coordinates(comparison_tool):
    points, reliability = comparison_tool["run_mindtct"](render_ridges())
    assert_points_match(points[reliability >= 0.25], MINUTIAE)


def test_agreement_covers_reliable_reference_points_and_all_detected_points(comparison_tool):
    detected = np.array([(0, 12), (100, 5), (200, 13), (400, 0)])
    reference = np.array([(0, 0), (100, 0), (200, 0), (300, 0)])
    reliability = np.array([0.5, 0.49, 0.9, 0.9])
    is_recalled, is_confirmed = comparison_tool["match_minutiae"](detected, reference, reliability)
    assert is_recalled.tolist() == [True, False, False]
    assert is_confirmed.tolist() == [True, True, False, False]


@pytest.mark.usefixtures("comparison_tool")
def test_agrees_with_mindtct_on_simulated_fingers(tmp_path):
    profile = reference_profile(950)
    for subject in range(6):
        ftir = simulate(0, subject=subject, profile=profile).views["ftir"]
        grey_image = cv2.GaussianBlur(cv2.cvtColor(ftir, cv2.COLOR_BGR2GRAY), (0, 0), 1)
        rectified = cv2.warpPerspective(grey_image, profile.views["ftir"].matrix, profile.platen_size)
        inverted = ~cv2.normalize(rectified, None, 0, 255, cv2.NORM_MINMAX)
        cv2.imwrite(str(tmp_path / f"{subject}_0.png"), inverted)
    command = [sys.executable, TOOL_PATH, tmp_path]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    percentages = [float(line.partition("%")[0]) for line in output.splitlines() if "%" in line]
    assert len(percentages) == 2
    assert min(percentages) >= 75
