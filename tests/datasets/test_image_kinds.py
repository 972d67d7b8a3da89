import numpy as np
import pytest
from PIL import Image

from raspireader_pad import load_presentation
from raspireader_pad.errors import UnscorableError
from raspireader_pad.imaging.specs import ViewSpec
from raspireader_pad.imaging.validation import validate_input
from raspireader_pad.verdict import Reason

RIDGES = (130 + 90 * np.sin(np.hypot(*np.mgrid[:96, :96]) * 0.65)).astype(np.uint8)
INPUTS = {"processed": ViewSpec(colour=False, ppi=500, min_size=(96, 96), max_size=(96, 96))}


def find_input_error(path, pixels, **options):
    Image.fromarray(pixels).save(path, **options)
    try:
        validate_input(load_presentation(path), INPUTS, None)
    except UnscorableError as error:
        return error
    return None


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (RIDGES > 127, "1-bit"),
        ((RIDGES >> 6) * 85, "2-bit"),
        ((RIDGES >> 4) * 17, "4-bit"),
        (RIDGES >> 4, "4-bit"),
    ],
)
def test_low_bit_depth_is_wrong_input(tmp_path, pixels, cause):
    error = find_input_error(tmp_path / "a.png", pixels)
    assert error.reason is Reason.WRONG_INPUT
    assert cause in error.detail


def test_faint_or_nearly_blank_image_is_not_low_bit_depth(tmp_path):
    assert find_input_error(tmp_path / "a.png", 200 + RIDGES // 16) is None
    assert (
        find_input_error(tmp_path / "a.png", np.pad(np.zeros((6, 6), np.uint8), 45, constant_values=255))
        is None
    )


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp", ".jpg"])
def test_resolution_tag_must_match_unless_ppi_is_declared(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    for ppi in (72, 96, 300, 500, 508):
        assert find_input_error(path, RIDGES, dpi=(ppi, ppi)) is None
    error = find_input_error(path, RIDGES, dpi=(1000, 1000))
    assert error.reason is Reason.WRONG_INPUT
    assert "tagged 1000 ppi, but the model was made for 500 ppi" in error.detail
    (tmp_path / "meta.json").write_text('{"ppi": 500}')
    assert find_input_error(path, RIDGES, dpi=(1000, 1000)) is None
