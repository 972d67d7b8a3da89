import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from raspireader_pad import load_presentation
from raspireader_pad.datasets.finding import find_samples
from raspireader_pad.datasets.images import MAX_IMAGE_BYTES
from raspireader_pad.errors import UnscorableError
from raspireader_pad.verdict import Reason

# pytest discards the filters that the package sets.
pytestmark = pytest.mark.filterwarnings("ignore:::PIL.Image", "ignore:::PIL.TiffImagePlugin")

COLOUR = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
GREY = COLOUR[..., 0].copy()


def load_pixels(path):
    return load_presentation(path).views["processed"]


def get_load_error(path):
    with pytest.raises(UnscorableError) as exc_info:
        load_presentation(path)
    assert path.name in exc_info.value.detail
    return exc_info.value


def write_image(path, image):
    path.write_bytes(cv2.imencode(path.suffix, image)[1].tobytes())
    return path


def build_png_chunk(chunk_type, content):
    return (
        struct.pack(">I", len(content))
        + chunk_type
        + content
        + struct.pack(">I", zlib.crc32(chunk_type + content))
    )


def build_orientation_exif(value):
    exif = Image.Exif()
    exif[274] = value
    return exif


@pytest.mark.parametrize("name", ["a.png", "指紋 é.PNG", "a.bmp", "a.tif", "a.TIFF", "a.pnm"])
@pytest.mark.parametrize(
    ("stored_image", "expected"), [(GREY, GREY), (COLOUR, COLOUR), (np.dstack([GREY] * 3), GREY)]
)
def test_lossless_formats_give_the_same_pixels(tmp_path, name, stored_image, expected):
    assert np.array_equal(load_pixels(write_image(tmp_path / name, stored_image)), expected)


def test_jpeg_with_a_thumbnail_is_a_still_image(tmp_path):
    image = Image.fromarray(GREY)
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[image], quality=100)
    assert np.abs(load_pixels(tmp_path / "a.jpg").astype(int) - GREY).max() <= 2


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("factor", [1, 4, 16, 256, 257])
@pytest.mark.parametrize("image", [GREY, COLOUR], ids=["grey", "colour"])
def test_sixteen_bit_images_are_converted_to_eight_bits(tmp_path, suffix, factor, image):
    assert np.array_equal(
        load_pixels(write_image(tmp_path / f"a{suffix}", image.astype(np.uint16) * factor)), image
    )


@pytest.mark.parametrize("factor", [256, 257])
def test_dark_image_scaled_to_sixteen_bits_is_not_brightened(tmp_path, factor):
    assert np.array_equal(
        load_pixels(write_image(tmp_path / "a.png", (GREY // 32).astype(np.uint16) * factor)), GREY // 32
    )


@pytest.mark.parametrize("max_value", [255, 1023, 4095])
def test_pgm_is_scaled_by_its_declared_maximum(tmp_path, max_value):
    values = (GREY // 8 / 255 * max_value).round().astype(">u2" if max_value > 255 else "u1")
    (tmp_path / "a.pgm").write_bytes(b"P5\n# sensor\n56 40\n%d\n" % max_value + values.tobytes())
    assert np.array_equal(load_pixels(tmp_path / "a.pgm"), GREY // 8)


def test_float_tiff_is_scaled_and_nan_is_rejected(tmp_path):
    assert np.array_equal(load_pixels(write_image(tmp_path / "a.tif", GREY / np.float32(255))), GREY)
    assert (
        get_load_error(write_image(tmp_path / "b.tif", GREY * np.float32("nan"))).reason
        is Reason.UNREADABLE_INPUT
    )


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
def test_palette_is_applied(tmp_path, suffix):
    image = Image.fromarray(255 - GREY)
    image.putpalette([255 - index for index in range(256) for _ in range(3)])
    image.save(tmp_path / f"a{suffix}")
    assert np.array_equal(load_pixels(tmp_path / f"a{suffix}"), GREY)


@pytest.mark.parametrize("alpha", [0, 255])
@pytest.mark.parametrize("factor", [np.uint8(1), np.uint16(257)])
def test_constant_alpha_is_ignored(tmp_path, alpha, factor):
    image = np.dstack([COLOUR, np.full_like(GREY, alpha)]).astype(factor.dtype) * factor
    assert np.array_equal(load_pixels(write_image(tmp_path / "a.png", image)), COLOUR)


def test_varying_alpha_is_composited_over_white(tmp_path):
    Image.fromarray(np.dstack([np.zeros_like(GREY), 255 - GREY])).save(tmp_path / "a.png")
    assert np.array_equal(load_pixels(tmp_path / "a.png"), GREY)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
@pytest.mark.parametrize(("tag", "quarter_turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_orientation_is_applied(tmp_path, suffix, tag, quarter_turns):
    options = {"quality": 100} if suffix == ".jpg" else {}
    Image.fromarray(np.rot90(GREY, quarter_turns)).save(
        tmp_path / f"a{suffix}", exif=build_orientation_exif(tag), **options
    )
    assert np.abs(load_pixels(tmp_path / f"a{suffix}").astype(int) - GREY).max() <= 2


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_exif_orientation_is_applied_to_sixteen_bit_grey(tmp_path, suffix):
    Image.fromarray(np.rot90(GREY).astype(np.uint16) * 257).save(
        tmp_path / f"a{suffix}", exif=build_orientation_exif(6)
    )
    assert np.array_equal(load_pixels(tmp_path / f"a{suffix}"), GREY)


def test_exif_orientation_is_applied_to_sixteen_bit_colour(tmp_path):
    path = write_image(tmp_path / "a.png", np.rot90(COLOUR).astype(np.uint16) * 257)
    content = path.read_bytes()
    path.write_bytes(
        content[:33] + build_png_chunk(b"eXIf", build_orientation_exif(6).tobytes()[6:]) + content[33:]
    )
    assert np.array_equal(load_pixels(path), COLOUR)


def test_dpi_tag_does_not_set_the_metadata(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.png", dpi=(300, 300))
    assert load_presentation(str(tmp_path / "a.png")).meta.ppi is None


@pytest.mark.parametrize(
    ("suffix", "image"),
    [(suffix, GREY) for suffix in (".png", ".jpg", ".bmp", ".tif", ".pgm")]
    + [(suffix, COLOUR.astype(np.uint16) * 257) for suffix in (".png", ".tif", ".ppm")],
)
@given(kept_fraction=st.floats(0, 0.97))
def test_truncated_file_is_rejected(tmp_path_factory, suffix, image, kept_fraction):
    path = write_image(tmp_path_factory.getbasetemp() / f"truncated{suffix}", image)
    os.truncate(path, int(path.stat().st_size * kept_fraction))
    assert get_load_error(path).reason is Reason.UNREADABLE_INPUT


@given(relative_offset=st.floats(0, 0.98))
def test_corrupt_byte_in_a_png_is_detected(tmp_path_factory, relative_offset):
    path = write_image(tmp_path_factory.getbasetemp() / "changed.png", GREY)
    content = bytearray(path.read_bytes())
    content[int(relative_offset * len(content))] ^= 4
    path.write_bytes(content)
    assert get_load_error(path).reason is Reason.UNREADABLE_INPUT


@pytest.mark.parametrize("size", [(6000, 6000), (10_000, 10_000), (60_000, 60_000), (9000, 10)])
def test_oversized_dimensions_are_rejected_from_the_header(tmp_path, size):
    header = build_png_chunk(b"IHDR", struct.pack(">IIBBBBB", *size, 8, 0, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + build_png_chunk(b"IDAT", b""))
    assert get_load_error(tmp_path / "a.png").reason is Reason.OVERSIZED_INPUT


def test_oversized_file_is_rejected(tmp_path):
    os.truncate(write_image(tmp_path / "a.png", GREY), MAX_IMAGE_BYTES + 1)
    assert get_load_error(tmp_path / "a.png").reason is Reason.OVERSIZED_INPUT


def test_error_for_a_non_image_names_the_cause(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.png").write_text("hello")
    (tmp_path / "loop.png").symlink_to("loop.png")
    message_by_stem = {
        "pipe": "regular file",
        "empty": "is empty",
        "text": "not a PNG",
        "loop": "links",
        "missing": "No such",
    }
    for stem, message in message_by_stem.items():
        assert message in get_load_error(tmp_path / f"{stem}.png").detail


def test_multipage_view_is_rejected(tmp_path):
    page = Image.fromarray(GREY)
    page.save(tmp_path / "ftir.tif", save_all=True, append_images=[page, page])
    error = get_load_error(tmp_path)
    assert error.reason is Reason.WRONG_INPUT
    assert "must be named press" in error.detail


@pytest.mark.parametrize("suffix", [".jp2", ".j2k", ".jpx", ".webp", ".dib", ".gif", ".tga", ".pcx"])
def test_other_pillow_formats_are_found_and_read(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(GREY).save(path, lossless=True)
    [sample] = find_samples(tmp_path)
    assert np.array_equal(sample.load().views["processed"], GREY)
    os.truncate(path, path.stat().st_size // 2)
    assert get_load_error(path).reason is Reason.UNREADABLE_INPUT


def test_sixteen_bit_jpeg_2000_is_converted_to_eight_bits(tmp_path):
    Image.fromarray(GREY.astype(np.uint16) * 16).save(tmp_path / "a.jp2")
    assert np.array_equal(load_pixels(tmp_path / "a.jp2"), GREY)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.wsq", b"\xff\xa0\xff\xa8" + bytes(99), "is WSQ"),
        ("a.png", b"\xff\xa0\xff\xa8" + bytes(99), "is WSQ"),
        ("a.raw", bytes([200]) * 99, "no header"),
        ("a.an2", b"1.001:99", "ANSI/NIST"),
    ],
)
def test_unsupported_format_is_named_with_a_conversion(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    detail = get_load_error(tmp_path / name).detail
    assert message in detail
    assert "to PNG" in detail


@pytest.mark.parametrize(("byte_order", "signature"), [("<", b"II"), (">", b"MM")])
@pytest.mark.parametrize(("bit_count", "factor"), [(8, 1), (16, 257), (16, 16)])
def test_min_is_white_tiff_is_inverted(tmp_path, byte_order, signature, bit_count, factor):
    samples = ((255 - GREY.astype(np.uint16)) * factor).astype(f"{byte_order}u{bit_count // 8}")
    tags = {256: 56, 257: 40, 258: bit_count, 262: 0, 273: 8, 278: 40, 279: samples.nbytes}
    (tmp_path / "a.tif").write_bytes(
        signature
        + struct.pack(f"{byte_order}HI", 42, 8 + samples.nbytes)
        + samples.tobytes()
        + struct.pack(f"{byte_order}H", len(tags))
        + b"".join(struct.pack(f"{byte_order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
        + bytes(4)
    )
    assert np.array_equal(load_pixels(tmp_path / "a.tif"), GREY)


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")])
def test_failed_allocation_is_not_reported_as_corruption(tmp_path, monkeypatch, error):
    def fail_to_load(_):
        raise error

    path = write_image(tmp_path / "a.png", GREY)
    monkeypatch.setattr(ImageFile.ImageFile, "load", fail_to_load)
    with pytest.raises(MemoryError, match=r"a\.png"):
        load_presentation(path)
