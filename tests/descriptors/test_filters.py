import numpy as np
import pytest

from raspireader_pad.descriptors.filters import (
    PLANE_FREQUENCIES,
    PLANE_TIE_BREAKER,
    build_covariance,
    build_fourier_matrix,
    build_gabor_filters,
    compute_decorrelating_basis,
    list_window_offsets,
)


@pytest.mark.parametrize("frequencies", [PLANE_FREQUENCIES, [(1, 0, -1), (0, 0, 1), (1, -1, 1)]])
@pytest.mark.parametrize("window", [3, 7])
def test_fourier_matrix_matches_the_fft(window, frequencies):
    samples = np.random.default_rng(0).random((window,) * len(frequencies[0]))
    spectrum = np.fft.fftn(np.fft.ifftshift(samples)).conj()
    expected = [part for index in frequencies for part in (spectrum[index].real, spectrum[index].imag)]
    np.testing.assert_allclose(build_fourier_matrix(window, frequencies) @ samples.ravel(), expected)


def test_covariance_decays_with_euclidean_distance():
    covariance = build_covariance(np.array([(0, 0), (3, 4)]), 0.5)
    assert covariance.tolist() == [[1, 1 / 32], [1 / 32, 1]]


@pytest.mark.parametrize("window", [3, 5, 7, 9])
@pytest.mark.parametrize("correlation", [0.1, 0.9])
def test_basis_decorrelates_and_is_stable_under_rounding_error(window, correlation):
    fourier = build_fourier_matrix(window, PLANE_FREQUENCIES)
    covariance = build_covariance(list_window_offsets(window, 2), correlation)
    basis = compute_decorrelating_basis(fourier, covariance, PLANE_TIE_BREAKER)
    transformed = basis.T @ fourier @ covariance @ fourier.T @ basis / window**2
    np.testing.assert_allclose(basis.T @ basis, np.eye(8), atol=1e-9)
    np.testing.assert_allclose(transformed, np.diag(np.sort(np.diag(transformed))[::-1]), atol=1e-4)
    for seed in range(5):
        perturbed_fourier = fourier + np.random.default_rng(seed).normal(0, 1e-14, fourier.shape)
        perturbed_basis = compute_decorrelating_basis(perturbed_fourier, covariance, PLANE_TIE_BREAKER)
        np.testing.assert_allclose(perturbed_basis, basis, atol=1e-5)


def test_gabor_filters_peak_at_their_wavelength_and_orientation():
    even, odd = build_gabor_filters(5.2, 2.5)
    gains = np.abs(np.fft.fft2(even + 1j * odd, (260, 260)))
    assert np.unravel_index(gains[0].argmax(), (260, 260)) == (0, 50)
    assert np.unravel_index(gains[4].argmax(), (260, 260)) == (50, 0)
