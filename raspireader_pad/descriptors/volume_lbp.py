"""Local binary patterns of a volume: VLBP and LBP-TOP (Zhao and Pietikäinen, 2007)."""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raspireader_pad.descriptors.buffers import BufferPool
from raspireader_pad.descriptors.histograms import (
    Codes,
    Histogram,
    Offset,
    Volume,
    build_uniform_mapping,
    compute_block_histograms,
    pack_bits,
    rotate_bits,
)

Taps = tuple[tuple[Offset, int], ...]  # the offsets and weights that interpolate one neighbour
_FlatTaps = tuple[tuple[int, int], ...]  # the same, with ascending indices into a flat block

_BLOCK_SIZE = 80_000
_MIN_BLOCK_DEPTH = 6  # frames of centres for each frame of one margin
# Weights are integers, so that a neighbour equal to the centre compares exactly equal.
_UINT16_WEIGHT_SUM, _INT32_WEIGHT_SUM = 257, 1 << 22
_MAX_WEIGHT_ERROR = 5e-5
_CENTRE = (0, 0, 0)


class _FlatBlock:
    """A block of a volume as one flat array, in which each neighbour offset is a contiguous slice.

    The range from the first centre to the last also includes margin voxels, whose codes are discarded.
    """

    def __init__(self, block: Volume, margins: Offset) -> None:
        self.samples = block.ravel()
        self.strides = (block.shape[1] * block.shape[2], block.shape[2], 1)
        self.inner_shape = tuple(side - 2 * margin for side, margin in zip(block.shape, margins, strict=True))
        self.start = self.flatten_offset(margins)
        self.length = self.samples.size - 2 * self.start

    def flatten_offset(self, offset: Offset) -> int:
        return offset[0] * self.strides[0] + offset[1] * self.strides[1] + offset[2]

    def get_neighbours(self, offset: Offset) -> NDArray[np.uint8]:
        """Return each centre's neighbour at `offset`."""
        start = self.start + self.flatten_offset(offset)
        return self.samples[start : start + self.length]

    def strip_margins(self, codes: Codes) -> Codes:
        """Return a 3-D view of `codes` without the margin voxels."""
        strides = tuple(stride * codes.itemsize for stride in self.strides)
        return np.ndarray(self.inner_shape, codes.dtype, codes.data, 0, strides)


def compute_vlbp(volume: Volume, interval: int, radius: int) -> Histogram:
    """Return 16,384 bins."""
    ring = ((0, radius), (-radius, 0), (0, -radius), (radius, 0))
    ring_offsets = [(t, y, x) for t in (-interval, 0, interval) for y, x in ring]
    offsets = [(-interval, 0, 0), *ring_offsets, (interval, 0, 0)]

    def encode_block(block: Volume) -> list[Codes]:
        flat_block = _FlatBlock(block, (interval, radius, radius))
        centres = flat_block.get_neighbours(_CENTRE)
        bit_planes = (flat_block.get_neighbours(offset) >= centres for offset in offsets)
        return [flat_block.strip_margins(pack_bits(bit_planes, len(offsets)))]

    return _compute_histograms(volume, interval, radius, len(offsets), encode_block)[0]


def merge_rotated_bins(histogram: Histogram) -> Histogram:
    """Count each VLBP code under its minimum rotation."""
    return _merge_bins(histogram, _build_vlbp_rotation_mapping(), len(histogram))


def compute_lbptop(volume: Volume, interval: int, radius: int, *, nearest: bool = False) -> Histogram:
    """Return a row of 256 bins for each of the planes XY, XT and YT."""
    rings, pool = _build_ring_taps(interval, radius, nearest), BufferPool()

    @cache
    def get_encoder(shape: tuple[int, ...]) -> _RingEncoder:
        return _RingEncoder(rings, shape, (interval, radius, radius), pool)

    return _compute_histograms(
        volume, interval, radius, 8, lambda block: get_encoder(block.shape).encode_block(block)
    )


def merge_non_uniform_bins(histograms: Histogram) -> Histogram:
    """Reduce LBP-TOP histograms, which may be flattened, to a row of 59 bins for each plane."""
    mapping = build_uniform_mapping(8)
    return np.array([_merge_bins(row, mapping, 59) for row in histograms.reshape(-1, len(mapping))])


def _compute_histograms(
    volume: Volume,
    interval: int,
    radius: int,
    bit_count: int,
    encode_block: Callable[[Volume], list[Codes]],
) -> Histogram:
    margins, (depth, height, width) = (interval, radius, radius), volume.shape
    frame_count = min(depth - 2 * interval, max(_MIN_BLOCK_DEPTH * interval, _BLOCK_SIZE // (height * width)))
    row_count = max(8 * radius, _BLOCK_SIZE // (frame_count * width))
    return compute_block_histograms(volume, margins, (frame_count, row_count, width), bit_count, encode_block)


class _RingEncoder:
    """Computes each ring's codes in blocks of one shape, evaluating shared sums and comparisons once.

    The operations are bound to their operands in advance. Blocks that fit the CPU cache are so small that
    slicing the operands again would take as long as the arithmetic.
    """

    def __init__(
        self, rings: list[list[Taps]], shape: tuple[int, ...], margins: Offset, pool: BufferPool
    ) -> None:
        pool.release_buffers()
        self._pool, self._input = pool, pool.acquire_buffer(shape, np.uint8)
        self._block = block = _FlatBlock(self._input, margins)
        max_weight_sum = max(_sum_weights(taps) for ring in rings for taps in ring)
        self._dtype = np.uint16 if max_weight_sum <= _UINT16_WEIGHT_SUM else np.int32
        self._operations: list[Callable[[], object]] = []
        self._sums: dict[_FlatTaps, NDArray[Any]] = {}
        self._axial_bits: dict[Offset, NDArray[np.bool_]] = {}
        self._bit_plane = pool.acquire_buffer((block.length,), np.bool_)
        self._accumulator = pool.acquire_buffer((block.length,), self._dtype)
        self._codes = [block.strip_margins(self._bind_ring(ring)) for ring in rings]

    def encode_block(self, block: Volume) -> list[Codes]:
        self._input[...] = block
        for operation in self._operations:
            operation()
        return self._codes

    def _bind_operation(self, ufunc: np.ufunc, first: Any, second: Any, output: NDArray[Any]) -> NDArray[Any]:
        self._operations.append(partial(ufunc, first, second, output))
        return output

    def _bind_ring(self, ring: list[Taps]) -> Codes:
        output = self._pool.acquire_buffer((self._block.length,), np.uint8)
        bit_planes = (self._bind_comparison(taps).view(np.uint8) for taps in reversed(ring))
        codes = next(bit_planes)
        for _ in ring[1:]:
            codes = self._bind_operation(np.add, codes, codes, output)
            self._bind_operation(np.add, codes, next(bit_planes), output)
        return codes

    def _bind_comparison(self, taps: Taps) -> NDArray[np.bool_]:
        """Compare the neighbour that `taps` interpolates with the centre."""
        block = self._block
        if len(taps) == 1:
            [(offset, _)] = taps
            if offset not in self._axial_bits:
                self._axial_bits[offset] = self._bind_operation(
                    np.greater_equal,
                    block.get_neighbours(offset),
                    block.get_neighbours(_CENTRE),
                    self._pool.acquire_buffer((block.length,), np.bool_),
                )
            return self._axial_bits[offset]
        flat_taps = tuple((block.start + block.flatten_offset(offset), weight) for offset, weight in taps)
        # Only a sum that includes the centre is shared. Storing the others would overflow the CPU cache.
        groups = [flat_taps] if _CENTRE in dict(taps) else [(tap,) for tap in flat_taps]
        neighbours, *terms = (self._bind_sum(group)[: block.length] for group in groups)
        for term in terms:
            neighbours = self._bind_operation(np.add, neighbours, term, self._accumulator)
        centres = self._bind_sum(((block.start, _sum_weights(taps)),))[: block.length]
        return self._bind_operation(np.greater_equal, neighbours, centres, self._bit_plane)

    def _bind_sum(self, taps: _FlatTaps) -> NDArray[Any]:
        """Return the weighted sum of `taps` at each position. Taps that differ by a shift share one array."""
        start, weight = taps[0]
        key = tuple((index - start, weight) for index, weight in taps)
        if key not in self._sums:
            length = len(self._block.samples) - key[-1][0]
            output = self._sums[key] = self._pool.acquire_buffer((length,), self._dtype)
            if len(key) > 1:
                halves = key[: len(key) // 2], key[len(key) // 2 :]
                first, second = (self._bind_sum(half)[:length] for half in halves)
                self._bind_operation(np.add, first, second, output)
            elif weight > 1:
                self._bind_operation(np.multiply, self._bind_sum(((0, 1),)), self._dtype(weight), output)
            else:
                self._operations.append(partial(np.copyto, output, self._block.samples))
        return self._sums[key][start:]


def _sum_weights(taps: Taps) -> int:
    return sum(weight for _, weight in taps)


@cache
def _build_ring_taps(interval: int, radius: int, nearest: bool) -> list[list[Taps]]:
    directions = [(math.cos(index * math.pi / 4), math.sin(index * math.pi / 4)) for index in range(8)]
    rings = (
        [(0, -radius * sin, radius * cos) for cos, sin in directions],
        [(interval * sin, 0, radius * cos) for cos, sin in directions],
        [(interval * cos, -radius * sin, 0) for cos, sin in directions],
    )
    return [[_compute_taps(point, nearest) for point in ring] for ring in rings]


def _compute_taps(point: tuple[float, float, float], nearest: bool) -> Taps:
    """Return integer bilinear weights. The centre's weight cancels in the comparison, so it is arbitrary."""
    position = [round(coordinate, 0 if nearest else 12) for coordinate in point]
    corners = product(*(sorted({math.floor(coordinate), math.ceil(coordinate)}) for coordinate in position))
    offsets = [(t, y, x) for t, y, x in corners if (t, y, x) != _CENTRE]
    weights = np.prod(1 - np.abs(np.subtract(offsets, position)), axis=1)
    weights /= weights.sum()
    # 16-bit sums are twice as fast, so use the smallest scale whose quantisation error is acceptable.
    scales = np.arange(1, _UINT16_WEIGHT_SUM + 1)[:, None]
    errors = np.abs((weights * scales).round() / scales - weights).max(axis=1)
    valid_scales = scales[errors < _MAX_WEIGHT_ERROR]
    scale = valid_scales[0] if len(valid_scales) else _INT32_WEIGHT_SUM
    taps = list(zip(offsets, (weights * scale).round().astype(int).tolist(), strict=True))
    if len(taps) == 3:
        # With the weight of its opposite corner, the sum is symmetric, and both corners share it.
        taps.append((_CENTRE, max(weight for _, weight in taps)))
    return tuple(sorted(taps))


@cache
def _build_vlbp_rotation_mapping() -> NDArray[np.intp]:
    """Map each 14-bit code to its minimum over the simultaneous rotations of its three 4-bit rings."""
    codes = np.arange(1 << 14)
    axial_bits = codes & (1 | 1 << 13)
    rotations = [
        axial_bits + sum(rotate_bits((codes >> low_bit) & 15, 4, shift) << low_bit for low_bit in (1, 5, 9))
        for shift in range(4)
    ]
    return np.min(rotations, axis=0)


def _merge_bins(histogram: Histogram, mapping: NDArray[np.intp], bin_count: int) -> Histogram:
    return np.asarray(np.bincount(mapping, histogram, bin_count), np.float64)
