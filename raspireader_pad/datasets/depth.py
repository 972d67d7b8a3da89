"""Scale samples of more than 8 bits to 8 bits."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raspireader_pad.presentation import Image


class SampleRange(NamedTuple):
    """What determines the scale. All frames of a clip share one, which preserves changes in brightness."""

    max_value: float
    is_widened: bool  # 8-bit data multiplied by 256 or 257


def measure_range(samples: NDArray[Any]) -> SampleRange:
    """Raise ValueError for values outside 16 bits. Alpha is excluded."""
    samples = samples[..., :3] if samples.ndim == 3 else samples
    if not 0 <= samples.min() <= samples.max() <= 0xFFFF:
        raise ValueError(
            f"its pixel values range from {samples.min()} to {samples.max()}, expected 0 to 65535"
        )
    words = _round_to_uint16(samples)
    high_bytes, low_bytes = words >> 8, words & 0xFF
    return SampleRange(float(samples.max()), not low_bytes.any() or np.array_equal(high_bytes, low_bytes))


def merge_ranges(ranges: Iterable[SampleRange | None]) -> SampleRange | None:
    """None stands for an 8-bit frame."""
    measured = list(filter(None, ranges))
    if not measured:
        return None
    return SampleRange(max(item.max_value for item in measured), all(item.is_widened for item in measured))


def convert_to_uint8(samples: NDArray[Any], sample_range: SampleRange | None = None) -> Image:
    """Infer the bit depth from the values, because cameras store 10, 12 or 14 bits unscaled in 16."""
    if samples.ndim == 3 and samples.shape[2] == 4:  # alpha is scaled independently
        return np.dstack(
            [convert_to_uint8(samples[..., :3], sample_range), convert_to_uint8(samples[..., 3])]
        )
    max_value, is_widened = sample_range or measure_range(samples)
    if samples.dtype.kind == "f" and max_value <= 1:
        return (samples * 255).round().astype(np.uint8)
    bit_depth = 16 if is_widened else max(round(max_value).bit_length(), 8)
    return (_round_to_uint16(samples) >> (bit_depth + bit_depth % 2 - 8)).astype(np.uint8)


def _round_to_uint16(samples: NDArray[Any]) -> NDArray[np.uint16]:
    return (samples.round() if samples.dtype.kind == "f" else samples).astype(np.uint16)
