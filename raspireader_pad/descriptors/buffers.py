"""Scratch arrays for descriptors that process a volume in blocks."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class BufferPool:
    """Reuses the previous block's arrays, because page faults would cost more than the arithmetic.

    Every block must request its arrays in the same order, and the first block must be the largest.
    """

    def __init__(self) -> None:
        self._buffers: list[NDArray[Any]] = []
        self._used_count = 0

    def release_buffers(self) -> None:
        self._used_count = 0

    def acquire_buffer(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> NDArray[Any]:
        size = math.prod(shape)
        if self._used_count == len(self._buffers):
            self._buffers.append(np.empty(size, dtype))
        self._used_count += 1
        return self._buffers[self._used_count - 1][:size].reshape(shape)
