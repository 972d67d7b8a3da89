"""Encode a processed view in the formats that matchers take. All of them are lossless."""

import io
import struct
import zlib
from datetime import datetime

from raspireader_pad.imaging.transforms import encode_png, get_image_size
from raspireader_pad.iso19794 import Compression, FingerRecord, encode_record
from raspireader_pad.presentation import Image
from raspireader_pad.profile import PLATEN_PPI

_PNG_HEADER_SIZE = 33  # the signature and the IHDR chunk
_RESOLUTION_CHUNK = struct.pack(">4sIIB", b"pHYs", *[round(PLATEN_PPI / 0.0254)] * 2, 1)  # pixels per metre


def encode_tagged_png(processed_image: Image) -> bytes:
    """Return a PNG with its resolution, which OpenCV cannot write. Pillow takes several times as long."""
    # The image only crosses a local socket, and compression would take as long as a member.
    png = encode_png(processed_image, compression=0)
    length, checksum = (
        value.to_bytes(4) for value in (len(_RESOLUTION_CHUNK) - 4, zlib.crc32(_RESOLUTION_CHUNK))
    )
    return b"".join([png[:_PNG_HEADER_SIZE], length, _RESOLUTION_CHUNK, checksum, png[_PNG_HEADER_SIZE:]])


def encode_jpeg2000(processed_image: Image) -> bytes:
    """Return a JP2 file with the reversible wavelet."""
    import PIL.Image  # a daemon that sends only PNG does not load Pillow

    file = io.BytesIO()
    PIL.Image.fromarray(processed_image).save(file, "JPEG2000", irreversible=False)
    return file.getvalue()


def encode_iso_record(processed_image: Image, quality: int, captured_at: datetime) -> bytes:
    width, height = get_image_size(processed_image)
    record = FingerRecord(
        image=encode_jpeg2000(processed_image),
        compression=Compression.JPEG2000_LOSSLESS,
        width=width,
        height=height,
        ppi=PLATEN_PPI,
        quality=quality,
        captured_at=captured_at,
    )
    return encode_record(record)
