"""The `.frame` format: a lossless encoding of camera frames, smaller and faster to decode than PNG.

After the header comes one Zstandard frame with a checksum, which holds strips of `_STRIP_HEIGHT` rows.
A sample's residual is its difference from the sample above, optionally minus that difference to its left,
plus 8, modulo 256. Samples outside the image are 0. A strip holds the residuals' low nibbles, then their high
nibbles; each byte packs a nibble of the strip's upper half (low) with one of its lower half. Packing halves
the symbols to decode, since most high nibbles are zero.
"""

import struct
from typing import NamedTuple

import cv2
import numpy as np
import zstandard

from raspireader_pad.presentation import Image

FRAME_SUFFIX = ".frame"

_HEADER_STRUCT = struct.Struct("<7sHHB?")
HEADER_BYTES = _HEADER_STRUCT.size
_SIGNATURE = b"PADFRM1"
_STRIP_HEIGHT = 32  # even, and small enough for a strip to stay in the CPU cache
_RESIDUAL_OFFSET = 8
# Short matches in sensor noise save nothing, and slow the decoder.
_COMPRESSION_PARAMETERS = zstandard.ZstdCompressionParameters(
    compression_level=1, window_log=17, min_match=7, hash_log=6, write_checksum=1
)


class FrameHeader(NamedTuple):
    signature: bytes
    width: int
    height: int
    channel_count: int
    subtracts_left: bool


def encode_frame(image: Image) -> bytes:
    samples = np.atleast_3d(image)
    height, width, channel_count = samples.shape
    # Subtracting the left difference helps with correlated noise, and amplifies white noise.
    middle_rows = samples[height // 2 :][: 2 * _STRIP_HEIGHT]
    subtracts_left = len(_compress_samples(middle_rows, True)) < len(_compress_samples(middle_rows, False))
    header = _HEADER_STRUCT.pack(_SIGNATURE, width, height, channel_count, subtracts_left)
    return header + _compress_samples(samples, subtracts_left)


def parse_frame_header(content: bytes) -> FrameHeader:
    """Raises ValueError if `content` does not start with a valid header."""
    if len(content) < HEADER_BYTES or not content.startswith(_SIGNATURE):
        raise ValueError(f"it does not start with a {FRAME_SUFFIX} header")
    header = FrameHeader(*_HEADER_STRUCT.unpack_from(content))
    if not (header.width and header.height and header.channel_count in (1, 3)):
        raise ValueError(
            f"it declares {header.width}×{header.height} pixels of {header.channel_count} channels"
        )
    return header


def decode_frame(content: bytes) -> Image:
    """Raises ValueError or `zstandard.ZstdError` if `content` is corrupt."""
    _, width, height, channel_count, subtracts_left = parse_frame_header(content)
    image = np.empty((height + height % 2, width, channel_count), np.uint8)
    stream = zstandard.ZstdDecompressor().stream_reader(memoryview(content)[HEADER_BYTES:])
    for top in range(0, height, _STRIP_HEIGHT):
        strip = image[top : top + _STRIP_HEIGHT]
        if stream.readinto(strip.data.cast("B")) < strip.size:
            raise ValueError(f"its data ends near row {top} of {height}")
        _transpose_nibbles(strip)
        strip -= _RESIDUAL_OFFSET
        if subtracts_left:
            # The integral image inverts both differences, and the assignment reduces it modulo 256.
            strip[:] = cv2.integral(strip)[1:, 1:].reshape(strip.shape)
        else:
            for row_index in range(1, len(strip)):  # several times faster than np.cumsum
                strip[row_index] += strip[row_index - 1]
        if top:
            strip += image[top - 1]
    if stream.read(1):  # reading to the end verifies the checksum
        raise ValueError(f"its data exceeds the declared {width}×{height} pixels")
    return image[:height] if channel_count > 1 else image[:height, :, 0]


def _compress_samples(samples: Image, subtracts_left: bool) -> bytes:
    padded = np.pad(samples, ((1, len(samples) % 2), (int(subtracts_left), 0), (0, 0)))
    residuals = np.diff(np.diff(padded, axis=0), n=int(subtracts_left), axis=1) + _RESIDUAL_OFFSET
    compressor = zstandard.ZstdCompressor(compression_params=_COMPRESSION_PARAMETERS).compressobj()
    chunks = []
    for top in range(0, len(residuals), _STRIP_HEIGHT):
        strip = residuals[top : top + _STRIP_HEIGHT]
        _transpose_nibbles(strip)
        for plane in np.split(strip, 2):  # each gets its own block, and therefore its own Huffman table
            chunks += [
                compressor.compress(plane.tobytes()),
                compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK),
            ]
    return b"".join([*chunks, compressor.flush()])


def _transpose_nibbles(strip: Image) -> None:
    """Exchange the high nibbles of the upper half with the low nibbles of the lower half, in place."""
    upper, lower = strip[: len(strip) // 2], strip[len(strip) // 2 :]
    difference = upper >> 4
    difference ^= lower
    difference &= 15
    lower ^= difference
    difference *= 16
    upper ^= difference
