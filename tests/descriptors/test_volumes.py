"""descriptor_vectors.npz holds a synthetic volume, and the reference implementation's output for it."""

import math
import tracemalloc
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from skimage.metrics import structural_similarity

from raspireader_pad.descriptors import DESCRIPTORS, describe, volume_lbp, volume_lpq
from raspireader_pad.descriptors.registry import PAPER_DESCRIPTORS
from raspireader_pad.errors import ConfigError, UnscorableError

VECTORS = dict(np.load(Path(__file__).with_name("descriptor_vectors.npz")))
REFERENCE_NAMES = [name for name in VECTORS if name != "volume" and not name.endswith("basis")]
INTERVALS, RADII, WINDOWS = st.sampled_from([1, 2]), st.sampled_from([1, 3]), st.sampled_from([3, 5, 7, 9])
BLOCK_SIZES = st.sampled_from([1, 700, 10**6])


def draw_volume(data, name, level_count=256):
    descriptor = DESCRIPTORS[name]
    shape = [
        side + data.draw(st.integers(0, 14))
        for side in (descriptor.min_frame_count, descriptor.min_side, descriptor.min_side)
    ]
    return np.random.default_rng(data.draw(st.integers(0, 999))).integers(0, level_count, shape, np.uint8)


def compute_reference_histogram(bit_planes):
    codes = sum(plane.astype(int) << bit for bit, plane in enumerate(bit_planes))
    return np.bincount(codes.ravel(), minlength=2 ** len(bit_planes)) / codes.size


def interpolate_neighbours(volume, interval, radius, offset):
    """Return each centre's value at `offset`, interpolated in floating point."""
    axes = zip((interval, radius, radius), volume.shape, strict=True)
    centres = np.ix_(*(np.arange(margin, side - margin) for margin, side in axes))
    offset, total = np.round(offset, 12), 0
    for corner in product(*({math.floor(coordinate), math.ceil(coordinate)} for coordinate in offset)):
        weight = np.prod(1 - np.abs(offset - corner))
        shifted = tuple(indices + step for indices, step in zip(centres, corner, strict=True))
        total = total + weight * volume[shifted]
    return total


def compute_reference_lpq(volume, window, axes, frequencies, basis):
    windows = sliding_window_view(volume.astype(float), (window,) * len(axes), axes)
    offsets = np.indices((window,) * len(axes)) - window // 2
    parts = []
    for frequency in frequencies:
        spectrum = np.tensordot(
            windows, np.exp(2j * np.pi * np.tensordot(frequency, offsets, 1) / window), len(axes)
        )
        parts += [spectrum.real, spectrum.imag]
    return compute_reference_histogram(list(np.tensordot(basis.T, parts, 1) >= -1e-9))


@pytest.mark.parametrize("name", REFERENCE_NAMES)
def test_matches_the_reference_vector(name):
    actual = describe(VECTORS["volume"], name, basis=VECTORS.get(f"{name}_basis"))
    assert actual.shape == VECTORS[name].shape
    assert np.abs(actual - VECTORS[name]).sum() < 0.002


def test_every_paper_descriptor_except_gist_has_a_reference_vector():
    assert (len(REFERENCE_NAMES), len(PAPER_DESCRIPTORS)) == (28, 25)
    assert set(PAPER_DESCRIPTORS) - set(REFERENCE_NAMES) == {"gist3d"}


@pytest.mark.parametrize("name", [name for name in REFERENCE_NAMES if "lpq" in name])
def test_default_bases_match_the_reference_up_to_sign(name):
    default_basis, reference_basis = DESCRIPTORS[name].basis_factory(), VECTORS[f"{name}_basis"]
    assert np.allclose(np.abs((default_basis * reference_basis).sum(axis=-2)), 1, atol=1e-6)
    assert np.array_equal(describe(VECTORS["volume"], name), describe(VECTORS["volume"], name, default_basis))


@given(st.data(), INTERVALS, RADII, BLOCK_SIZES, st.sampled_from([2, 9, 256]))
def test_lbptop_matches_a_naive_implementation(data, interval, radius, block_size, level_count):
    name = f"lbptop_{interval}_8_{radius}"
    volume = draw_volume(data, name, level_count)
    directions = [(np.cos(index * np.pi / 4), np.sin(index * np.pi / 4)) for index in range(8)]
    planes = (
        [(0, -radius * sin, radius * cos) for cos, sin in directions],
        [(interval * sin, 0, radius * cos) for cos, sin in directions],
        [(interval * cos, -radius * sin, 0) for cos, sin in directions],
    )
    centre = interpolate_neighbours(volume, interval, radius, (0, 0, 0))
    with patch.object(volume_lbp, "_BLOCK_SIZE", block_size):
        actual = describe(volume, name)
    for row, ring in zip(actual, planes, strict=True):
        differences = [interpolate_neighbours(volume, interval, radius, offset) - centre for offset in ring]
        # Integer weights may flip the bit of a neighbour within 0.03 grey levels of the centre.
        is_near_tie = np.abs(differences) < 0.03
        tie_count = (
            is_near_tie.sum()
            if radius == 3 and level_count > 2
            else (is_near_tie & (np.abs(differences) > 1e-9)).sum()
        )
        expected = compute_reference_histogram([difference > -1e-9 for difference in differences])
        assert np.abs(row - expected).sum() <= 2 * tie_count / centre.size + 1e-9


@given(st.data(), INTERVALS, RADII, BLOCK_SIZES)
def test_vlbp_matches_a_naive_implementation_and_vlbp_ri_is_rotation_invariant(
    data, interval, radius, block_size
):
    name = f"vlbp_{interval}_4_{radius}"
    volume = draw_volume(data, name, 12)
    ring = [(0, radius), (-radius, 0), (0, -radius), (radius, 0)]
    offsets = [
        (-interval, 0, 0),
        *((t, y, x) for t in (-interval, 0, interval) for y, x in ring),
        (interval, 0, 0),
    ]
    centre, *neighbours = (
        interpolate_neighbours(volume, interval, radius, offset) for offset in [(0, 0, 0), *offsets]
    )
    with patch.object(volume_lbp, "_BLOCK_SIZE", block_size):
        assert np.allclose(
            describe(volume, name),
            compute_reference_histogram([neighbour >= centre for neighbour in neighbours]),
        )
    invariant_name = name.replace("vlbp", "vlbp_ri")
    assert np.allclose(
        describe(volume, invariant_name), describe(np.rot90(volume, axes=(1, 2)), invariant_name)
    )


@given(st.data(), WINDOWS, st.sampled_from([5, 200]))
def test_lpq_matches_naive_implementations(data, window, block_size):
    volume = draw_volume(data, f"vlpq_{window}")
    volume_basis, plane_bases = VECTORS[f"vlpq_{window}_basis"], VECTORS[f"lpqtop_{window}_basis"]
    volume_frequencies = [(y, x, t) for y, x in ((1, 0), (0, 1), (1, 1), (1, -1)) for t in (0, 1, -1)]
    volume_frequencies.append((0, 0, 1))
    planes = [
        compute_reference_lpq(volume, window, axes, [(0, 1), (1, 0), (1, 1), (1, -1)], basis)
        for axes, basis in zip([(1, 2), (1, 0), (2, 0)], plane_bases, strict=True)
    ]
    with patch.multiple(volume_lpq, _BLOCK_SIDE=block_size, _INNER_BAND_LENGTH=block_size):
        assert np.allclose(describe(volume, f"lpqtop_{window}", plane_bases), planes)
        assert np.allclose(
            describe(volume, f"vlpq_{window}", volume_basis),
            compute_reference_lpq(volume, window, (1, 2, 0), volume_frequencies, volume_basis),
        )


@pytest.mark.parametrize("name", ["lbptop_1_8_1", "lbptop_2_8_3", "vlpq_3", "lpqtop_5"])
def test_constant_volume_has_one_code_at_any_grey_level(name):
    for level in (0, 200, 255):
        assert (describe(np.full((7, 24, 28), level, np.uint8), name)[..., -1] == 1).all()


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_minimum_shape_is_accepted_and_smaller_is_rejected(name):
    descriptor = DESCRIPTORS[name]
    shape = descriptor.min_frame_count, descriptor.min_side, descriptor.min_side
    volume = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert np.isfinite(describe(volume, name)).all()
    with pytest.raises(UnscorableError, match=f"too short: {name} needs {descriptor.min_frame_count} frames"):
        describe(volume[1:], name)
    with pytest.raises(UnscorableError, match="too small"):
        describe(volume[:, :, 1:], name)


def test_invalid_arguments_are_rejected():
    volume = VECTORS["volume"]
    assert np.array_equal(describe(volume.astype(float), "vlbp_1_4_1"), describe(volume, "vlbp_1_4_1"))
    for invalid_volume in (volume / 255, volume.astype(int) + 256, volume[0], volume * np.nan):
        with pytest.raises(UnscorableError):
            describe(invalid_volume, "vlbp_1_4_1")
    for name, basis in (("lbp", None), ("vlpq_3", np.eye(8)), ("gist3d", np.eye(8))):
        with pytest.raises(ConfigError):
            describe(volume, name, basis)


@pytest.mark.parametrize("name", ["lbptop_1_8_1", "vlbp_1_4_1", "vlpq_9", "lpqtop_3"])
def test_peak_memory_is_independent_of_clip_length(name):
    def measure_peak_memory(frame_count):
        volume = np.zeros((frame_count, 200, 200), np.uint8)
        tracemalloc.start()
        describe(volume, name)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(40) < min(measure_peak_memory(20) + 500_000, 50_000_000)


def render_grating(cycles_t, cycles_y, cycles_x):
    t, y, x = np.indices((32, 64, 64))
    return (
        (128 + 60 * np.cos(2 * np.pi * (cycles_t * t + cycles_y * y + cycles_x * x))).round().astype(np.uint8)
    )


@pytest.mark.parametrize(
    ("frequency", "expected_filter"),
    [
        ((0, 0, 0.25), 0),
        ((0, 0.25, 0), 3),
        ((0.25, 0, 0), 36),
        ((0, 0, 0.125), 37),
        ((3 / 16, 0, 3 / 16), 18),
        ((3 / 16, 0, -3 / 16), 24),
    ],
)
def test_gist_separates_scale_orientation_and_motion(frequency, expected_filter):
    actual = describe(render_grating(*frequency), "gist3d")
    assert actual.shape == (3, 68, 4, 4, 4)
    assert actual.mean(axis=(0, 2, 3, 4)).argmax() == expected_filter


def test_gist_localises_energy_and_is_invariant_to_exposure():
    volume = np.full((32, 64, 64), 100, np.uint8)
    assert not describe(volume, "gist3d").any()
    volume[28:, :16, 48:] = render_grating(0, 0, 0.25)[28:, :16, 48:] // 2 + 36
    actual = describe(volume, "gist3d")
    assert np.unravel_index(actual.argmax(), actual.shape) == (2, 0, 3, 0, 3)
    assert np.allclose(describe(volume * 2 - 60, "gist3d"), actual, atol=1e-4)


def test_ssim_matches_scikit_image():
    volume = VECTORS["volume"]
    expected = [
        structural_similarity(*volume[t : t + 2], gaussian_weights=True, use_sample_covariance=False)
        for t in range(len(volume) - 1)
    ]
    assert np.allclose(describe(volume, "ssim"), expected)


def test_contact_curves_measure_a_growing_disc():
    y, x = np.indices((200, 200)) - 100
    radii = np.array([0, 40, 60, 80])
    volume = np.array([np.where(np.hypot(x, y) < radius, 220 - radius, 240) for radius in radii], np.uint8)
    assert np.allclose(describe(volume, "area"), np.pi * radii**2, rtol=0.12)
    assert np.allclose(describe(volume, "contour"), 2 * np.pi * radii, rtol=0.12)
    assert np.allclose(describe(volume, "intensity"), [0, 75, 95, 115], rtol=0.1)
    assert describe(volume, "development").shape == (4, 16)
