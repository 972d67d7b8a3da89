"""Decode an image file to upright 8-bit grey or BGR pixels. A partly decodable file is an error."""

import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ExifTags, ImageFile, ImageOps, ImageSequence, TiffImagePlugin

from raspireader_pad.datasets.depth import SampleRange, convert_to_uint8, measure_range, merge_ranges
from raspireader_pad.datasets.files import (
    create_oversized_error,
    create_unreadable_error,
    read_file,
    validate_file,
)
from raspireader_pad.datasets.formats import describe_unidentified_image, list_image_formats
from raspireader_pad.datasets.frame_codec import FRAME_SUFFIX, HEADER_BYTES, decode_frame, parse_frame_header
from raspireader_pad.errors import UnscorableError, is_out_of_memory
from raspireader_pad.presentation import Image
from raspireader_pad.verdict import Reason

MAX_IMAGE_BYTES = 128 * 2**20
MAX_IMAGE_PIXELS = 32_000_000
MAX_IMAGE_SIDE = 8192
MAX_CLIP_FRAMES = 2000
MAX_CLIP_PIXELS = 320_000_000
# Lower resolution tags, such as 72, 96 and 300, are the defaults of editors and cameras.
_MIN_TAGGED_PPI = 400
_MIN_IS_WHITE = 0  # a TIFF's PhotometricInterpretation
_DEPTH_BY_MODE = {
    "1": "1 bit",
    "L": "8-bit grey",
    "P": "a palette",
    "RGB": "8-bit RGB",
    "F": "floating point",
}
_REDUCED_RESOLUTION_BIT = 1  # in a TIFF page's NewSubfileType tag
_SIZE_LIMIT_MESSAGE = f"the limit is {MAX_IMAGE_PIXELS:,} pixels and {MAX_IMAGE_SIDE} a side"

# Oversized and corrupt files raise an error that names them, so Pillow's warnings are redundant.
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")
# Pillow has this entry for little-endian files only.
TiffImagePlugin.OPEN_INFO.setdefault(
    (TiffImagePlugin.MM, _MIN_IS_WHITE, (1,), 1, (16,), ()), ("I;16B", "I;16B")
)


class ImageHeader(NamedTuple):
    width: int
    height: int
    format: str
    depth: str
    ppi: float | None = None  # from a resolution tag that is not a software default


def read_image(path: Path, sample_range: SampleRange | None = None) -> Image:
    """`sample_range` sets the scale of samples of more than 8 bits. The default is the image's own."""
    content = read_file(path, MAX_IMAGE_BYTES)
    with _translate_decoder_errors(path, content):
        if _is_frame_file(path):
            header = parse_frame_header(content)
            validate_image_size(path, header.width, header.height)
            image = decode_frame(content)
            return image[..., 0].copy() if image.ndim == 3 and _is_grey(image) else image
        _validate_still_image(path, _open_image(content))
        return _convert_to_array(_decode_image(content, sample_range))


def read_image_header(path: Path) -> ImageHeader:
    validate_file(path, MAX_IMAGE_BYTES)
    if _is_frame_file(path):
        with _translate_decoder_errors(path), path.open("rb") as file:
            header = parse_frame_header(file.read(HEADER_BYTES))
        depth = _DEPTH_BY_MODE["L" if header.channel_count == 1 else "RGB"]
        return ImageHeader(header.width, header.height, "FRAME", depth)
    with _translate_decoder_errors(path), PIL.Image.open(path, formats=list_image_formats()) as image:
        is_16_bit = image.mode.startswith("I") or _has_16_bit_channels(image)
        depth = "16 bits" if is_16_bit else _DEPTH_BY_MODE.get(image.mode, image.mode)
        ppi = float(min(image.info.get("dpi") or [0]))
        is_plausible = math.isfinite(ppi) and ppi >= _MIN_TAGGED_PPI
        return ImageHeader(*image.size, image.format or "", depth, round(ppi) if is_plausible else None)


def read_frames(paths: Sequence[Path]) -> Iterator[Image]:
    """Yield each file's image. Frames of more than 8 bits share one scale."""
    sample_range = merge_ranges(map(_measure_file_range, paths))
    return (read_image(path, sample_range) for path in paths)


def is_multipage_tiff(path: Path) -> bool:
    """Whether `path` is a TIFF with several full-size pages. A corrupt one is reported when it is decoded."""
    if path.suffix.lower() in (".tif", ".tiff") and path.is_file():
        with (
            suppress(UnscorableError),
            _translate_decoder_errors(path),
            PIL.Image.open(path, formats=["TIFF"]) as image,
        ):
            return _has_multiple_frames(image)
    return False


def read_pages(path: Path) -> Iterator[Image]:
    """Yield each page. Pages of more than 8 bits share one scale."""
    with _translate_decoder_errors(path), PIL.Image.open(path, formats=list_image_formats()) as image:
        if not image.mode.startswith(("I", "F")) and not _has_16_bit_channels(image):
            yield from map(_convert_to_array, _iterate_pages(path, image))
            return
        is_colour = len(image.getbands()) > 1

        def decode_page(page: PIL.Image.Image) -> NDArray[Any]:
            if not is_colour:
                return np.asarray(page)
            _, pages = cv2.imreadmulti(str(path), page.tell(), 1, flags=cv2.IMREAD_UNCHANGED)
            return _swap_red_and_blue(pages[0] if pages else None)

        sample_range = merge_ranges(measure_range(decode_page(page)) for page in _iterate_pages(path, image))
        for page in _iterate_pages(path, image):
            yield _convert_to_array(_scale_samples(page, decode_page(page), sample_range))


def validate_image_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
        raise create_oversized_error(path, f"{width}×{height} pixels; {_SIZE_LIMIT_MESSAGE}")


def validate_clip_size(path: Path, frame_count: int, pixel_count: int) -> None:
    if frame_count > MAX_CLIP_FRAMES:
        raise create_oversized_error(
            path, f"at least {frame_count} frames; the limit for a clip is {MAX_CLIP_FRAMES}"
        )
    if pixel_count > MAX_CLIP_PIXELS:
        raise create_oversized_error(
            path, f"at least {pixel_count:,} pixels; the limit for a clip is {MAX_CLIP_PIXELS:,}"
        )


def _is_frame_file(path: Path) -> bool:
    return path.suffix.lower() == FRAME_SUFFIX


def _iterate_pages(path: Path, image: PIL.Image.Image) -> Iterator[PIL.Image.Image]:
    pixel_count = 0
    for page_count, page in enumerate(ImageSequence.Iterator(image), 1):
        pixel_count += page.width * page.height
        validate_image_size(path, *page.size)
        validate_clip_size(path, page_count, pixel_count)
        if not _is_thumbnail(page):
            yield page


@contextmanager
def _translate_decoder_errors(path: Path, content: bytes = b"") -> Iterator[None]:
    try:
        yield
    except UnscorableError:
        raise
    except PIL.Image.DecompressionBombError:
        raise create_oversized_error(path, _SIZE_LIMIT_MESSAGE) from None
    except PIL.UnidentifiedImageError:
        raise create_unreadable_error(path, describe_unidentified_image(path.suffix, content)) from None
    except Exception as error:  # decoders raise many different types for corrupt input
        if is_out_of_memory(error):
            raise MemoryError(f"cannot decode {path}") from None
        raise create_unreadable_error(
            path, f"is corrupt or truncated: {' '.join(str(error).split())}"
        ) from None


def _open_image(content: bytes) -> ImageFile.ImageFile:
    return PIL.Image.open(io.BytesIO(content), formats=list_image_formats())


def _validate_still_image(path: Path, image: ImageFile.ImageFile) -> None:
    """Check the size, frame count and checksums without decoding pixels."""
    validate_image_size(path, *image.size)
    if (
        image.format == "TIFF" and ExifTags.Base.DNGVersion in image.getexif()
    ):  # Pillow would read its preview
        raise create_unreadable_error(path, "is a DNG file of raw sensor data; convert it to PNG")
    if _has_multiple_frames(image):
        raise UnscorableError(
            Reason.WRONG_INPUT, f"{path} has several frames; a press clip must be named press"
        )
    image.verify()  # decoding alone skips a PNG's checksums


def _has_multiple_frames(image: PIL.Image.Image) -> bool:
    """A JPEG's additional images, a PSD's layers and a TIFF's reduced-resolution pages are not frames."""
    if not getattr(image, "is_animated", False) or image.format in ("MPO", "PSD"):
        return False
    image.seek(1)
    return not _is_thumbnail(image)


def _is_thumbnail(page: PIL.Image.Image) -> bool:
    return bool(page.getexif().get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_RESOLUTION_BIT)


def _measure_file_range(path: Path) -> SampleRange | None:
    if _is_frame_file(path):
        return None
    content = read_file(path, MAX_IMAGE_BYTES)
    with _translate_decoder_errors(path, content):
        image = _open_image(content)
        validate_image_size(path, *image.size)
        samples = _decode_high_depth_samples(image, content)
        return None if samples is None or samples.dtype == np.uint8 else measure_range(samples)


def _scale_samples(
    source: PIL.Image.Image, samples: NDArray[Any], sample_range: SampleRange | None
) -> PIL.Image.Image:
    pixels = samples if samples.dtype == np.uint8 else convert_to_uint8(samples, sample_range)
    # Pillow inverts a min-is-white TIFF only at 8 bits or fewer.
    is_inverted = (
        isinstance(source, TiffImagePlugin.TiffImageFile)
        and source.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == _MIN_IS_WHITE
    )
    return PIL.Image.fromarray(255 - pixels if is_inverted else pixels)


def _decode_image(content: bytes, sample_range: SampleRange | None) -> PIL.Image.Image:
    """Return the image with its EXIF orientation applied and at most 8 bits per channel."""
    image = _open_image(content)
    samples = _decode_high_depth_samples(image, content)
    if samples is None:
        ImageOps.exif_transpose(image, in_place=True)
        return image
    converted = _scale_samples(image, samples, sample_range)
    if image.format == "PNG":  # Pillow and OpenCV both apply a TIFF's orientation while decoding
        converted.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
        ImageOps.exif_transpose(converted, in_place=True)
    return converted


def _decode_high_depth_samples(image: ImageFile.ImageFile, content: bytes) -> NDArray[Any] | None:
    """Return grey, RGB or RGBA samples, or None for a standard 8-bit image, which needs no conversion."""
    decoder, _, offset, decoder_arguments = image.tile[0] if image.tile else ("", None, 0, None)
    if decoder == "ppm" and isinstance(decoder_arguments, tuple):  # Pillow would rescale in a Python loop
        max_value, shape = decoder_arguments[-1], (image.height, image.width, len(image.getbands()))
        values = np.frombuffer(content, ">u2" if max_value > 255 else "u1", int(np.prod(shape)), offset)
        if max_value < 0xFFFF:  # writers declare 65535 at any bit depth, so only a lower maximum is reliable
            values = np.minimum(values * np.float32(255 / max_value), 255).round().astype(np.uint8)
        return values.reshape(shape if shape[2] > 1 else shape[:2])
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    if _has_16_bit_channels(image):  # Pillow would keep only the high byte
        return _swap_red_and_blue(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED))
    return None


def _has_16_bit_channels(image: ImageFile.ImageFile) -> bool:
    if image.format not in ("PNG", "TIFF") or image.mode == "CMYK" or not image.tile:
        return False
    return bool(re.search(r";16[BLN]", str(image.tile[0].args)))


def _swap_red_and_blue(samples: NDArray[Any] | None) -> NDArray[Any]:
    if samples is None:
        raise ValueError("its 16-bit pixels cannot be decoded")
    return samples[..., [2, 1, 0, 3][: samples.shape[2]]]


def _convert_to_array(image: PIL.Image.Image) -> Image:
    if image.has_transparency_data:
        image = image.convert("RGBA")
        min_alpha, max_alpha = image.getchannel("A").getextrema()
        if min_alpha != max_alpha:  # constant alpha is padding; otherwise composite over a white platen
            image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image)
    if image.mode in ("1", "L"):
        return np.array(image.convert("L"))
    rgb = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if _is_grey(rgb):
        return rgb[..., 0].copy()
    return np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), np.uint8)


def _is_grey(rgb: Image) -> bool:
    """Test a subsample first, which decides most colour images."""
    return all(
        np.array_equal(pixels[..., 0], pixels[..., channel])
        for pixels in (rgb[::16, ::16], rgb)
        for channel in (1, 2)
    )
