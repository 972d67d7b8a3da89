import struct
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raspireader_pad.errors import DataError
from raspireader_pad.iso19794 import Compression, FingerRecord, encode_record, parse_record

RECORD = FingerRecord(
    image=b"image",
    compression=Compression.JPEG2000_LOSSLESS,
    width=290,
    height=267,
    ppi=500,
    quality=57,
    captured_at=datetime(2027, 1, 2, 9, 30, 15, 123000, UTC),
)
# Assembled from the standard's layout, without the encoder.
RECORD_BYTES = bytes.fromhex(
    "46495200 30323000 00000043 0001 00 01"
    "00000033 07eb 01 02 09 1e 0f 007b 00 0000 0000 01 39 0000 0000"
    "00 00 01 01f4 01f4 01f4 01f4 08 05 00 0122 010b 00000005 696d616765"
)
RECORDS = st.builds(
    FingerRecord,
    image=st.binary(),
    compression=st.sampled_from(Compression),
    width=st.integers(1, 65535),
    height=st.integers(1, 65535),
    ppi=st.integers(1, 65535),
    finger_position=st.integers(0, 10),
    quality=st.none() | st.integers(0, 100),
    captured_at=st.none()
    | st.datetimes(timezones=st.just(UTC)).map(
        lambda time: time.replace(microsecond=time.microsecond // 1000 * 1000)
    ),
)


def test_encoding_follows_the_layout():
    assert encode_record(RECORD) == RECORD_BYTES
    assert "image" not in repr(RECORD)


@given(RECORDS)
def test_record_round_trips(record):
    assert parse_record(encode_record(record)) == record


def test_certification_blocks_and_extended_data_are_skipped():
    data = bytearray(RECORD_BYTES[:40] + bytes.fromhex("02 004002 004002") + RECORD_BYTES[40:] + b"extended")
    struct.pack_into(">IHB", data, 8, len(data), 1, 1)
    assert parse_record(bytes(data)) == RECORD


@pytest.mark.parametrize(
    ("offset", "value", "expected_error"),
    [
        (5, ord("1"), "not an ISO/IEC 19794-4:2011 record"),
        (11, 0, "header states 0"),
        (13, 2, "2 images"),
        (34, 200, "headers exceed"),
        (42, 3, "units 3"),
        (52, 9, "Compression"),
        (61, 6, "image length is 6"),
    ],
)
def test_invalid_record_is_refused(offset, value, expected_error):
    with pytest.raises(DataError, match=expected_error):
        parse_record(RECORD_BYTES[:offset] + bytes([value]) + RECORD_BYTES[offset + 1 :])


def test_every_truncation_is_refused():
    for length in range(len(RECORD_BYTES)):
        with pytest.raises(DataError):
            parse_record(RECORD_BYTES[:length])
