import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raspireader_pad import load_presentation
from raspireader_pad.datasets.frame_codec import HEADER_BYTES, decode_frame, encode_frame, parse_frame_header
from raspireader_pad.datasets.images import read_image, read_image_header
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.errors import UnscorableError
from raspireader_pad.simulation import simulate
from raspireader_pad.verdict import Reason

NOISE = np.random.default_rng(0).integers(0, 40, (70, 50, 3), np.uint8)


@given(
    st.integers(1, 140), st.integers(1, 40), st.sampled_from([(), (3,)]), st.integers(1, 256), st.booleans()
)
def test_round_trip_is_lossless(height, width, channels, level_count, is_correlated):
    image = np.random.default_rng(height).integers(0, level_count, (height, width, *channels), np.uint8)
    if is_correlated:
        image = image.cumsum(0).cumsum(1).astype(np.uint8)
    assert np.array_equal(decode_frame(encode_frame(image)), image)


def test_predictor_follows_the_noise():
    correlated = NOISE.cumsum(0).cumsum(1).astype(np.uint8)
    assert [parse_frame_header(encode_frame(image)).subtracts_left for image in (NOISE, correlated)] == [
        False,
        True,
    ]


def test_compact_presentation_is_smaller_and_identical(tmp_path):
    presentation = simulate(7, subject=0)
    save_presentation(presentation, tmp_path / "png")
    save_presentation(presentation, tmp_path / "compact", compact=True)
    loaded = load_presentation(tmp_path / "compact")
    assert loaded.meta == presentation.meta
    for view, image in presentation.views.items():
        path = tmp_path / f"compact/{view}.frame"
        assert np.array_equal(loaded.views[view], image)
        assert read_image_header(path)[:2] == image.shape[1::-1]
    frame_bytes, png_bytes = (
        sum(path.stat().st_size for path in tmp_path.rglob(pattern)) for pattern in ("*.frame", "*.png")
    )
    assert frame_bytes < 0.75 * png_bytes


@given(st.data())
def test_corrupt_file_gives_a_fault_or_the_original_pixels(tmp_path_factory, data):
    content, path = bytearray(encode_frame(NOISE)), tmp_path_factory.getbasetemp() / "corrupt.frame"
    index = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[index:]
    else:
        content[index] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    try:
        assert np.array_equal(read_image(path), NOISE)
    except UnscorableError as error:
        assert str(path) in error.detail


def test_oversized_header_is_rejected_before_decoding(tmp_path):
    content = encode_frame(NOISE)
    (tmp_path / "ftir.frame").write_bytes(content[:7] + b"\xff" * 4 + content[11:HEADER_BYTES])
    with pytest.raises(UnscorableError) as raised:
        read_image(tmp_path / "ftir.frame")
    assert raised.value.reason is Reason.OVERSIZED_INPUT
