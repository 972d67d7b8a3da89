"""Local phase quantisation of a volume: VLPQ and LPQ-TOP (Päivärinta, Rahtu and Heikkilä, 2011)."""

from collections.abc import Sequence
from functools import cache, reduce

import numpy as np

from raspireader_pad.descriptors.buffers import BufferPool
from raspireader_pad.descriptors.filters import (
    PLANE_FREQUENCIES,
    PLANE_TIE_BREAKER,
    Matrix,
    build_covariance,
    build_fourier_matrix,
    compute_decorrelating_basis,
    list_window_offsets,
)
from raspireader_pad.descriptors.histograms import (
    Codes,
    Histogram,
    Volume,
    compute_block_histograms,
    pack_bits,
)

_T, _Y, _X = range(3)
_PLANES = ((_Y, _X), (_Y, _T), (_X, _T))
_VOLUME_AXES = (_Y, _X, _T)
_VOLUME_FREQUENCIES = (
    *((y, x, t) for y, x in ((1, 0), (0, 1), (1, 1), (1, -1)) for t in (0, 1, -1)),
    (0, 0, 1),
)
_VOLUME_TIE_BREAKER = 1 + np.array([(13 - j) * (1e-6 if 4 <= j <= 6 else 1e-7) for j in range(26)])
_VOLUME_BIT_COUNT = 10
_BLOCK_SIDE = 136  # along the outer axis; even, so that `_ROWS_PER_PRODUCT` divides it
# A band matrix costs more per output the longer its axis is, but a short axis has relatively larger margins.
_MIDDLE_BAND_LENGTH, _INNER_BAND_LENGTH = 8, 16
_BLOCK_SECTION_SIZE = 384  # voxels for each index of the outer axis, so that a block stays in the CPU cache
_ROWS_PER_PRODUCT = 2  # adjacent windows overlap, so BLAS then packs their samples once
_ZERO_TOLERANCE = 1e-9  # a constant window's spectrum is zero, and rounding error must not determine its bits


def vlpq_basis(window: int, spatial: float = 0.8, temporal: float = 0.6) -> Matrix:
    """Return a basis of shape (26, 10). `spatial` and `temporal` are the correlations of adjacent samples."""
    covariance = _build_window_covariance(window, _VOLUME_AXES, spatial, temporal)
    fourier_matrix = build_fourier_matrix(window, _VOLUME_FREQUENCIES)
    return compute_decorrelating_basis(fourier_matrix, covariance, _VOLUME_TIE_BREAKER)[:, :_VOLUME_BIT_COUNT]


def lpqtop_basis(window: int, spatial: float = 0.1, temporal: float = 0.1) -> Matrix:
    """Return one basis for each plane, with shape (3, 8, 8). The parameters are those of `vlpq_basis`."""
    fourier_matrix = build_fourier_matrix(window, PLANE_FREQUENCIES)
    covariances = (_build_window_covariance(window, axes, spatial, temporal) for axes in _PLANES)
    return np.array(
        [compute_decorrelating_basis(fourier_matrix, matrix, PLANE_TIE_BREAKER) for matrix in covariances]
    )


def compute_vlpq(volume: Volume, window: int, basis: Matrix) -> Histogram:
    """Return 1,024 bins."""
    return _compute_phase_histogram(volume, window, _VOLUME_AXES, _VOLUME_FREQUENCIES, basis)


def compute_lpqtop(volume: Volume, window: int, basis: Matrix) -> Histogram:
    """Return a row of 256 bins for each of the planes YX, YT and XT."""
    return np.array(
        [
            _compute_phase_histogram(volume, window, axes, PLANE_FREQUENCIES, plane_basis)
            for axes, plane_basis in zip(_PLANES, basis, strict=True)
        ]
    )


def _build_window_covariance(window: int, axes: Sequence[int], spatial: float, temporal: float) -> Matrix:
    offsets, is_time = list_window_offsets(window, len(axes)), np.equal(axes, _T)
    return build_covariance(offsets[:, ~is_time], spatial) * build_covariance(offsets[:, is_time], temporal)


def _compute_phase_histogram(
    volume: Volume, window: int, axes: Sequence[int], frequencies: Sequence[Sequence[int]], basis: Matrix
) -> Histogram:
    """Each filter is a linear combination of separable products of three kernels: constant, cosine, sine.

    Blocks have the axes (outer, middle, inner). Band matrices apply the kernels along the last two, and one
    matrix product then filters the outer axis and combines the responses.
    """
    bit_count, axis_order = basis.shape[1], (_Y, _T, _X) if _Y in axes else (_T, _Y, _X)
    outer_axis, middle_axis, inner_axis = axis_order
    # The axis that is filtered last varies slowest in the index of the separable responses.
    frequency_columns = [axes.index(axis) for axis in (outer_axis, inner_axis, middle_axis) if axis in axes]
    filters = basis.T @ build_fourier_matrix(window, np.array(frequencies)[:, frequency_columns].tolist())
    inverse_kernels = [np.linalg.pinv(_build_kernels(window))] * (len(axes) - 1)
    outer_filters = filters @ reduce(np.kron, inverse_kernels, np.eye(window))
    response_count = outer_filters.shape[1] // window
    outer_bands = {
        row_count: _build_band_matrices(outer_filters.reshape(bit_count, window, -1), row_count)
        for row_count in (1, _ROWS_PER_PRODUCT)
    }
    pool = BufferPool()

    def encode_block(block: Volume) -> list[Codes]:
        pool.release_buffers()
        responses = pool.acquire_buffer(block.shape)
        responses[...] = block
        if middle_axis in axes:
            bands = _build_kernel_bands(window, block.shape[1])
            responses = _multiply_matrices(bands.reshape(-1, block.shape[1]), responses, pool)
        if inner_axis in axes:
            bands = _build_kernel_bands(window, block.shape[2])
            responses = _multiply_matrices(responses[:, None], bands.mT, pool)
        row_count = 1 if (len(block) - window + 1) % _ROWS_PER_PRODUCT else _ROWS_PER_PRODUCT
        band = outer_bands[row_count].reshape(bit_count * row_count, -1)
        rows = responses.reshape(len(block) * response_count, -1)
        shape = (len(block) - window + 1) // row_count, band.shape[1], rows.shape[1]
        strides = row_count * response_count * rows.strides[0], *rows.strides
        windows = np.ndarray(shape, rows.dtype, rows.data, 0, strides)  # overlapping ranges of `rows`
        outputs = pool.acquire_buffer((len(band), len(windows), rows.shape[1]))
        np.matmul(band, windows, out=outputs.swapaxes(0, 1))
        return [pack_bits((outputs >= -_ZERO_TOLERANCE).reshape(bit_count, 1, -1), bit_count)]

    outer_margin, middle_margin, inner_margin = (window // 2 if axis in axes else 0 for axis in axis_order)
    inner_length = _INNER_BAND_LENGTH if inner_axis in axes else _BLOCK_SECTION_SIZE // _MIDDLE_BAND_LENGTH
    middle_length = _MIDDLE_BAND_LENGTH if middle_axis in axes else _BLOCK_SECTION_SIZE // inner_length
    return compute_block_histograms(
        volume.transpose(axis_order),
        (outer_margin, middle_margin, inner_margin),
        (_BLOCK_SIDE, middle_length, inner_length),
        bit_count,
        encode_block,
    )[0]


def _build_kernels(window: int) -> Matrix:
    return np.vstack([np.ones(window), build_fourier_matrix(window, [[1]])])


@cache
def _build_kernel_bands(window: int, input_length: int) -> Matrix:
    return _build_band_matrices(_build_kernels(window), input_length - window + 1)


def _build_band_matrices(filters: Matrix, output_length: int) -> Matrix:
    """Shift `filters` (count, window, ...) to each position: (count, output_length, input length, ...)."""
    count, window, *channel_shape = filters.shape
    bands = np.zeros((count, output_length, output_length + window - 1, *channel_shape))
    for position in range(output_length):
        bands[:, position, position : position + window] = filters
    return bands


def _multiply_matrices(left: Matrix, right: Matrix, pool: BufferPool) -> Matrix:
    shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    return np.matmul(left, right, out=pool.acquire_buffer(shape))
