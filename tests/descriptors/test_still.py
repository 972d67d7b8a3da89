import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from skimage.feature import graycomatrix, graycoprops, local_binary_pattern

from raspireader_pad.descriptors.filters import (
    PLANE_FREQUENCIES,
    PLANE_TIE_BREAKER,
    build_covariance,
    build_fourier_matrix,
    build_gabor_filters,
    compute_decorrelating_basis,
    list_window_offsets,
)
from raspireader_pad.descriptors.histograms import build_rotation_mapping, build_uniform_mapping
from raspireader_pad.descriptors.still import TEXTURES, describe_still, learn_bsif_filters
from raspireader_pad.errors import ConfigError, DataError

LENGTHS = {"glcm": 48, "lbp": 118, "bsif": 256, "lpq": 256, "bgp": 216}
MIN_SIDES = {"glcm": 4, "lbp": 5, "bsif": 7, "lpq": 5, "bgp": 35}


def render_noise(*shape, seed=0):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=shape), (3, 3), 0.6)
    return np.clip(120 + 50 * noise, 20, 220).astype(np.uint8)


def render_blocks(seed):
    """Render a piecewise-constant image, which is non-Gaussian as ICA requires."""
    levels = np.random.default_rng(seed).integers(256, size=(12, 12), dtype=np.uint8)
    return cv2.resize(levels, (101, 101), interpolation=cv2.INTER_NEAREST)


def compute_reference_histogram(responses, mapping=None):
    codes = (responses >= 0) @ (1 << np.arange(8))
    mapping = np.arange(256) if mapping is None else mapping
    return np.bincount(mapping[codes].ravel(), minlength=mapping.max() + 1) / codes.size


def compute_reference_responses(image, filters):
    return np.einsum("yxij,fij->yxf", sliding_window_view(image.astype(float), filters.shape[1:]), filters)


def compute_l1_distance(first, second):
    return np.abs(first - second).sum()


@pytest.fixture(scope="module")
def filters():
    return learn_bsif_filters([render_blocks(0), render_blocks(1)], seed=0)


def test_glcm_matches_scikit_image():
    image = render_noise(40, 57)
    # scikit-image rounds each offset, so a diagonal offset is specified by its Euclidean length.
    offsets = [
        (distance * (np.sqrt(2) if index % 2 else 1), index * np.pi / 4)
        for distance in (1, 3)
        for index in range(4)
    ]
    matrices = [graycomatrix(image // 8, [distance], [angle], 32, True, True) for distance, angle in offsets]
    names = ("contrast", "dissimilarity", "homogeneity", "energy", "correlation", "entropy")
    expected = [graycoprops(matrix, name).item() for matrix in matrices for name in names]
    np.testing.assert_allclose(describe_still(image, "glcm"), expected)


def test_lbp_matches_scikit_image():
    image = render_noise(90, 70)
    for radius, actual in zip((1, 2), describe_still(image, "lbp").reshape(2, 59), strict=True):
        codes = local_binary_pattern(image, 8, radius)[radius:-radius, radius:-radius].astype(int)
        expected = np.bincount(build_uniform_mapping(8)[codes].ravel(), minlength=59) / codes.size
        assert compute_l1_distance(actual, expected) < 0.003  # scikit-image's ties depend on rounding


def test_lpq_matches_a_per_window_fft():
    image = render_noise(40, 57)
    spectra = np.fft.fft2(np.fft.ifftshift(sliding_window_view(image, (5, 5)), axes=(2, 3))).conj()
    parts = [part(spectra[:, :, v, u]) for v, u in PLANE_FREQUENCIES for part in (np.real, np.imag)]
    basis = compute_decorrelating_basis(
        build_fourier_matrix(5, PLANE_FREQUENCIES),
        build_covariance(list_window_offsets(5, 2), 0.9),
        PLANE_TIE_BREAKER,
    )
    expected = compute_reference_histogram(np.dstack(parts) @ basis)
    assert compute_l1_distance(describe_still(image, "lpq"), expected) < 0.003


def test_bsif_matches_direct_convolution(filters):
    image = render_noise(40, 57)
    expected = compute_reference_histogram(compute_reference_responses(image, filters))
    assert compute_l1_distance(describe_still(image, "bsif", filters=filters), expected) < 0.003


@pytest.mark.parametrize("shape", [(70, 81), (45, 256), (257, 45), (40, 500)])
def test_bgp_matches_direct_convolution_across_tiles(shape):
    image = render_noise(*shape)
    banks = [bank for scale in ((1.3, 0.7), (5.2, 2.5), (22, 4.5)) for bank in build_gabor_filters(*scale)]
    for bank, actual in zip(banks, describe_still(image, "bgp").reshape(6, 36), strict=True):
        responses = compute_reference_responses(image, bank)
        expected = compute_reference_histogram(responses, build_rotation_mapping(8))
        assert compute_l1_distance(actual, expected) < 0.003


def test_even_gabor_patterns_are_invariant_to_90_degree_rotation():
    image = render_noise(80, 90)
    original, rotated = (
        describe_still(variant, "bgp").reshape(6, 36)[::2] for variant in (image, np.rot90(image))
    )
    assert compute_l1_distance(original, rotated) < 0.003


@pytest.mark.parametrize("name", TEXTURES)
@given(extra_size=st.tuples(st.integers(0, 30), st.integers(0, 30)), seed=st.integers(0, 99))
def test_colour_descriptor_concatenates_channels_at_any_size(filters, name, extra_size, seed):
    image = render_noise(*(MIN_SIDES[name] + increment for increment in extra_size), 3, seed=seed)
    channels = [describe_still(image[..., index], name, filters=filters) for index in range(3)]
    combined = describe_still(image, name, filters=filters)
    assert combined.shape == (3 * LENGTHS[name],)
    assert combined.dtype == np.float64
    assert np.isfinite(combined).all()
    np.testing.assert_array_equal(combined, np.concatenate(channels))


@pytest.mark.parametrize("name", ["lbp", "bsif", "lpq", "bgp"])
def test_codes_are_invariant_to_brightness_in_constant_areas(filters, name):
    image = np.full((200, 200), 220, np.uint8)
    image[:60, :60] = render_noise(60, 60)
    darker, saturated = (
        describe_still(variant, name, filters=filters) for variant in (image - 20, image + 35)
    )
    assert compute_l1_distance(darker, saturated) < 0.003


@pytest.mark.parametrize("name", TEXTURES)
def test_constant_images_have_equal_descriptors_at_every_level(filters, name):
    black, *others = (
        describe_still(np.full((256, 256), level, np.uint8), name, filters=filters) for level in (0, 201, 255)
    )
    assert np.isfinite(black).all()
    np.testing.assert_array_equal(others, [black, black])


@pytest.mark.parametrize("name", TEXTURES)
def test_blurred_texture_differs_more_than_a_second_sample(filters, name):
    images = (
        render_noise(200, 200),
        render_noise(200, 200, seed=1),
        cv2.GaussianBlur(render_noise(200, 200), (0, 0), 2),
    )
    baseline, second_sample, blurred = (describe_still(image, name, filters=filters) for image in images)
    assert compute_l1_distance(baseline, blurred) > 2 * compute_l1_distance(baseline, second_sample)


def test_bsif_filters_are_reproducible_and_give_uncorrelated_responses(filters):
    np.testing.assert_allclose(learn_bsif_filters([render_blocks(0), render_blocks(1)], seed=0), filters)
    np.testing.assert_allclose(filters.sum(axis=(1, 2)), 0, atol=1e-12)
    responses = np.concatenate(
        [compute_reference_responses(render_blocks(seed), filters).reshape(-1, 8) for seed in (0, 1)]
    )
    np.testing.assert_allclose(np.cov(responses, rowvar=False), np.eye(8), atol=0.08)


def test_bsif_learning_recovers_independent_components():
    rng = np.random.default_rng(0)
    patterns = rng.normal(size=(8, 49))
    patches = np.clip(128 + 3 * rng.laplace(size=(2000, 8)) @ patterns, 0, 255).astype(np.uint8)
    bsif_filters = learn_bsif_filters(list(patches.reshape(-1, 7, 7)), seed=0)
    responses = np.abs(bsif_filters.reshape(8, 49) @ patterns.T)
    assert sorted(responses.argmax(axis=1)) == list(range(8))
    assert (responses.max(axis=1) / np.linalg.norm(responses, axis=1) > 0.97).all()


@pytest.mark.parametrize("images", [[], [np.zeros((50, 50, 3), np.uint8)], [render_noise(6, 50)]])
def test_bsif_learning_rejects_missing_constant_or_small_images(images):
    with pytest.raises(DataError, match="bsif"):
        learn_bsif_filters(images, seed=0)


@pytest.mark.parametrize("name", TEXTURES)
def test_small_or_non_8_bit_images_are_rejected(filters, name):
    with pytest.raises(DataError, match="at least"):
        describe_still(render_noise(MIN_SIDES[name] - 1, 50), name, filters=filters)
    with pytest.raises(DataError, match="8-bit"):
        describe_still(render_noise(50, 50) / 255, name, filters=filters)


@pytest.mark.parametrize(("name", "message"), [("hog", "choose from glcm"), ("bsif", "learn_bsif_filters")])
def test_unknown_texture_and_missing_filters_are_rejected(name, message):
    with pytest.raises(ConfigError, match=message):
        describe_still(render_noise(50, 50), name)
