import cv2
import pytest

from raspireader_pad.profile import reference_profile
from raspireader_pad.setup.image_quality import measure_frame
from raspireader_pad.simulation import simulate


@pytest.fixture(scope="module", params=["direct", "ftir"])
def frame(request):
    return simulate(0, subject=0, profile=reference_profile(1000)).views[request.param]


def test_focus_decreases_with_blur(frame):
    images = [frame, *(cv2.GaussianBlur(frame, (0, 0), sigma) for sigma in (2, 4, 8))]
    focus_values = [measure_frame(image).focus for image in images]
    assert focus_values == sorted(set(focus_values), reverse=True)


def test_exposure_is_classified_by_brightness(frame):
    exposures = [measure_frame(cv2.convertScaleAbs(frame, alpha=gain)).exposure for gain in (0.25, 0.9, 3)]
    assert exposures == ["dark", "good", "bright"]
