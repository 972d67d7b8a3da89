"""Binary pattern codes: bit packing, bin mappings, and histograms over images and volumes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.unsignedinteger[Any]]
Histogram = NDArray[np.float64]  # normalised: each row sums to 1
Volume = NDArray[np.uint8]  # (time, height, width)
Offset = tuple[int, int, int]  # along the axes of a Volume


def pack_bits(bit_planes: Iterable[NDArray[np.bool_]], bit_count: int) -> Codes:
    """Pack `bit_count` (at most 16) boolean arrays of one shape into codes, least significant bit first."""
    dtype = np.uint8 if bit_count <= 8 else np.uint16
    planes = iter(bit_planes)
    codes: Codes = next(planes).view(np.uint8).astype(dtype)
    shifted_plane = np.empty_like(codes)
    for bit, plane in zip(range(1, bit_count), planes, strict=True):
        codes += np.multiply(plane.view(np.uint8), dtype(1 << bit), out=shifted_plane)
    return codes


def rotate_bits(codes: NDArray[np.intp], bit_count: int, shift: int) -> NDArray[np.intp]:
    """Rotate codes of `bit_count` bits left by `shift`."""
    return ((codes << shift) | (codes >> (bit_count - shift))) & ((1 << bit_count) - 1)


def build_uniform_mapping(bit_count: int) -> NDArray[np.intp]:
    """Map each code to its u2 bin: from 1 up for at most two circular bit transitions, otherwise 0."""
    codes = np.arange(1 << bit_count)
    transitions = codes ^ rotate_bits(codes, bit_count, 1)
    is_uniform = np.sum([(transitions >> bit) & 1 for bit in range(bit_count)], axis=0) <= 2
    return np.cumsum(is_uniform) * is_uniform


def build_rotation_mapping(bit_count: int) -> NDArray[np.intp]:
    """Map all rotations of a code to one bin, ordered by minimum rotation: 36 bins for 8 bits."""
    codes = np.arange(1 << bit_count)
    min_rotations = np.min([rotate_bits(codes, bit_count, shift) for shift in range(bit_count)], axis=0)
    return np.unique(min_rotations, return_inverse=True)[1]


def compute_histogram(codes: Codes, bit_count: int, mapping: NDArray[np.intp] | None = None) -> Histogram:
    """Return the relative frequency of each code or, given a `mapping` from code to bin, of each bin."""
    histogram = np.bincount(codes.ravel(), minlength=1 << bit_count) / codes.size
    return np.asarray(histogram if mapping is None else np.bincount(mapping, weights=histogram), np.float64)


def compute_block_histograms(
    volume: Volume,
    margins: Offset,
    block_shape: Offset,
    bit_count: int,
    encode_block: Callable[[Volume], list[Codes]],
) -> Histogram:
    """Return one histogram for each code array that `encode_block` returns, accumulated over `volume`.

    `encode_block` receives at most `block_shape` centre voxels, plus `margins` on every side. Blocks keep
    memory use constant and the working set within the CPU cache.
    """

    def count_codes(codes: Codes) -> NDArray[np.float64]:
        rows, bin_count = codes.reshape(-1, codes.shape[-1]), 1 << bit_count
        return cv2.calcHist([rows], [0], None, [bin_count], [0, bin_count]).ravel().astype(np.float64)

    counts = sum(
        np.array([count_codes(codes) for codes in encode_block(block)])
        for block in _iterate_blocks(volume, margins, block_shape)
    )
    return np.asarray(counts / np.sum(counts, axis=1, keepdims=True), np.float64)


def _iterate_blocks(volume: Volume, margins: Offset, block_shape: Offset) -> Iterator[Volume]:
    slices_by_axis = (
        [slice(start, start + step + 2 * margin) for start in range(0, side - 2 * margin, step)]
        for side, margin, step in zip(volume.shape, margins, block_shape, strict=True)
    )
    return (volume[slices] for slices in product(*slices_by_axis))
