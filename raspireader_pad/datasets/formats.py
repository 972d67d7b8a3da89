"""The image formats that are decoded, and the error messages for those that are not."""

from functools import cache

import PIL.Image

from raspireader_pad.datasets.frame_codec import FRAME_SUFFIX

# Pillow decodes EPS by running Ghostscript, and has no decoder of its own for the others.
_EXCLUDED_FORMATS = {"EPS", "BUFR", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
# Such a file counts as a presentation, which gets a fault.
_UNSUPPORTED_IMAGE_SUFFIXES = {".wsq", ".heic", ".heif"}
_WSQ_SIGNATURE = b"\xff\xa0\xff"
_WSQ_CAUSE = (
    "is WSQ, which is not read; convert it to PNG with the wsq plugin for Pillow (pip install wsq), "
    "or use the uncompressed original, because WSQ removes fine texture"
)
_CAUSE_BY_SUFFIX = {
    ".wsq": _WSQ_CAUSE,
    **dict.fromkeys((".heic", ".heif"), "is HEIF, which is not read; convert it to PNG with heif-convert"),
    **dict.fromkeys((".raw", ".gray"), "has no header that gives its size; convert it to PNG"),
    **dict.fromkeys(
        (".an2", ".eft"), "is an ANSI/NIST record; extract its images with NBIS and convert them to PNG"
    ),
}


@cache
def list_image_formats() -> tuple[str, ...]:
    PIL.Image.preinit()  # registers the common formats first, so that they are tried first
    PIL.Image.init()
    return tuple(name for name in PIL.Image.ID if name not in _EXCLUDED_FORMATS)


@cache
def get_image_suffixes() -> frozenset[str]:
    formats = (*list_image_formats(), "MPO")
    suffixes = {suffix for suffix, name in PIL.Image.registered_extensions().items() if name in formats}
    return frozenset(suffixes | _UNSUPPORTED_IMAGE_SUFFIXES | {FRAME_SUFFIX})


def describe_unidentified_image(suffix: str, content: bytes) -> str:
    if content.startswith(_WSQ_SIGNATURE):
        return _WSQ_CAUSE
    return _CAUSE_BY_SUFFIX.get(
        suffix.lower(), "is corrupt, or not a PNG, JPEG, BMP, TIFF or other image that Pillow reads"
    )
