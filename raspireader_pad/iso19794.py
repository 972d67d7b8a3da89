"""Write and read ISO/IEC 19794-4:2011 finger image records that hold one image."""

import struct
from datetime import UTC, datetime, timedelta
from enum import IntEnum

from msgspec import Struct

from raspireader_pad.errors import DataError

_FORMAT, _VERSION = b"FIR\0", b"020\0"
# Format, version, record length, representation count, certification flag, finger count.
_GENERAL_HEADER = struct.Struct(">4s4sIHBB")
# Length, the seven fields of the capture time, device technology, vendor and type, quality block count.
_REPRESENTATION_HEADER = struct.Struct(">IHBBBBBHBHHB")
_QUALITY_BLOCK = struct.Struct(">BHH")  # score, vendor, algorithm
_CERTIFICATION_BLOCK_SIZE = 3
# Finger position, representation number, scale units, scan rates (2), image rates (2), bit depth,
# compression, impression type, width, height, image length.
_IMAGE_HEADER = struct.Struct(">BBBHHHHBBBHHI")
_PIXELS_PER_INCH, _PIXELS_PER_CM = 1, 2
_UNSPECIFIED = 0
_LIVE_SCAN_PLAIN = 0
_MAX_QUALITY = 100  # a larger score means that its computation failed
_UNKNOWN_TIME_FIELDS = (0xFFFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFFFF)


class Compression(IntEnum):
    NONE = 0
    BIT_PACKED = 1
    WSQ = 2
    JPEG = 3
    JPEG2000_LOSSY = 4
    JPEG2000_LOSSLESS = 5
    PNG = 6


class FingerRecord(Struct, frozen=True, kw_only=True):
    """`image` is encoded as `compression` says. `finger_position` is 0 if unknown."""

    image: bytes
    compression: Compression
    width: int
    height: int
    ppi: int
    bit_depth: int = 8
    finger_position: int = 0
    quality: int | None = None
    captured_at: datetime | None = None

    def __repr__(self) -> str:
        # Omit the image, so that logging a record does not log a fingerprint.
        return f"FingerRecord({self.width}×{self.height}, {self.ppi} ppi, {self.compression.name})"


def encode_record(record: FingerRecord) -> bytes:
    """Encode a plain live scan. The device and the quality algorithm have no registered identifiers."""
    quality_blocks = []
    if record.quality is not None:
        quality_blocks.append(_QUALITY_BLOCK.pack(record.quality, _UNSPECIFIED, _UNSPECIFIED))
    image_header = _IMAGE_HEADER.pack(
        *(record.finger_position, 0, _PIXELS_PER_INCH, *[record.ppi] * 4, record.bit_depth),
        *(record.compression, _LIVE_SCAN_PLAIN, record.width, record.height, len(record.image)),
    )
    body = b"".join([*quality_blocks, image_header, record.image])
    length = _REPRESENTATION_HEADER.size + len(body)
    time_fields: tuple[int, ...] = _UNKNOWN_TIME_FIELDS
    if record.captured_at:
        time = record.captured_at.astimezone(UTC)
        time_fields = (*time.timetuple()[:6], time.microsecond // 1000)
    return (
        _GENERAL_HEADER.pack(_FORMAT, _VERSION, _GENERAL_HEADER.size + length, 1, 0, 1)
        + _REPRESENTATION_HEADER.pack(length, *time_fields, *[_UNSPECIFIED] * 3, len(quality_blocks))
        + body
    )


def parse_record(data: bytes) -> FingerRecord:
    """Parse a record, skipping its certification and extended data. Raises `DataError` if it is invalid."""
    if not data.startswith(_FORMAT + _VERSION):
        raise DataError(
            f"not an ISO/IEC 19794-4:2011 record: it starts with {data[:8]!r},"
            f" expected {_FORMAT + _VERSION!r}"
        )
    try:
        return _parse_fields(data)
    except (struct.error, IndexError):
        raise DataError(f"the ISO/IEC 19794-4 record's headers exceed its {len(data)} bytes") from None
    except ValueError as error:
        raise DataError(f"invalid ISO/IEC 19794-4 record: {error}") from None


def _parse_fields(data: bytes) -> FingerRecord:
    _, _, record_length, representation_count, is_certified, _ = _GENERAL_HEADER.unpack_from(data)
    if record_length != len(data):
        raise ValueError(f"it has {len(data)} bytes, but its header states {record_length}")
    if representation_count != 1:
        raise ValueError(f"it has {representation_count} images, expected 1")
    offset = _GENERAL_HEADER.size
    _, *time_fields, _, _, _, quality_block_count = _REPRESENTATION_HEADER.unpack_from(data, offset)
    offset += _REPRESENTATION_HEADER.size
    scores = data[offset : offset + quality_block_count * _QUALITY_BLOCK.size : _QUALITY_BLOCK.size]
    offset += quality_block_count * _QUALITY_BLOCK.size
    if is_certified:
        offset += 1 + data[offset] * _CERTIFICATION_BLOCK_SIZE
    position, _, units, _, _, x_rate, y_rate, bit_depth, compression, _, width, height, image_length = (
        _IMAGE_HEADER.unpack_from(data, offset)
    )
    offset += _IMAGE_HEADER.size
    if image_length > len(data) - offset:
        raise ValueError(f"its image length is {image_length}, but {len(data) - offset} bytes remain")
    if units not in (_PIXELS_PER_INCH, _PIXELS_PER_CM) or x_rate != y_rate:
        raise ValueError(
            f"its resolution is {x_rate}×{y_rate} in units {units}; expected equal rates in 1 or 2"
        )
    return FingerRecord(
        image=data[offset : offset + image_length],
        compression=Compression(compression),
        width=width,
        height=height,
        ppi=x_rate if units == _PIXELS_PER_INCH else round(x_rate * 2.54),
        bit_depth=bit_depth,
        finger_position=position,
        quality=next((score for score in scores if score <= _MAX_QUALITY), None),
        captured_at=_parse_time(*time_fields),
    )


def _parse_time(*fields: int) -> datetime | None:
    """Return None unless the time is known to the second. An unknown field has all its bits set."""
    year, month, day, hour, minute, second, millisecond = fields
    try:
        time = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
    except ValueError:
        return None
    return time + timedelta(milliseconds=millisecond if millisecond < 1000 else 0)
