"""Focus and exposure metrics, and the quality check for collected presentations."""

from functools import reduce
from typing import Literal

import cv2
import numpy as np
from msgspec import Struct

from raspireader_pad.errors import UnscorableError
from raspireader_pad.imaging.preprocessing import preprocess_presentation
from raspireader_pad.imaging.specs import ViewSpec
from raspireader_pad.imaging.transforms import convert_to_grey, get_image_size
from raspireader_pad.imaging.validation import estimate_ppi, get_declared_ppi, list_source_views
from raspireader_pad.presentation import Image, Presentation
from raspireader_pad.profile import Profile
from raspireader_pad.verdict import Reason

_CLIPPING_LEVEL = 254
_MAX_CLIPPED_FRACTION, _MIN_BRIGHTNESS = 0.02, 0.35
_MAX_COLLECTED_CLIPPED_FRACTION = 0.5  # lenient, because glossy spoofs have specular highlights
_MIN_CONTRAST = 8.0  # grey levels; below this, noise dominates the gradient regardless of focus

type Exposure = Literal["dark", "good", "bright"]


class FrameMetrics(Struct, frozen=True, kw_only=True):
    focus: float  # relative: comparable only between frames of the same subject
    brightness: float  # 95th percentile of the brightest channel, from 0 to 1
    clipped_fraction: float  # of pixels with a saturated channel
    exposure: Exposure


def crop_centre(frame: Image) -> Image:
    """Return the central half of `frame`, which contains the finger."""
    height, width = frame.shape[:2]
    return frame[height // 4 : height - height // 4, width // 4 : width - width // 4]


def measure_sharpness(frame: Image) -> float:
    """Return the gradient's strength in the centre. It is comparable only at one exposure and subject."""
    return _compute_gradient_std(_smooth_image(crop_centre(frame)))


def measure_frame(frame: Image) -> FrameMetrics:
    """Measure focus and exposure in the centre of `frame`."""
    centre = crop_centre(frame)
    smoothed = _smooth_image(centre)
    # Ten times faster than max(axis=2), which is slow along a short axis.
    channel_max = reduce(np.maximum, np.moveaxis(np.atleast_3d(centre[::2, ::2]), 2, 0))
    brightness = float(np.percentile(channel_max, 95)) / 255
    clipped_fraction = float(np.mean(channel_max >= _CLIPPING_LEVEL))
    return FrameMetrics(
        focus=round(10 * _compute_gradient_std(smoothed) / max(_compute_std(smoothed), _MIN_CONTRAST), 1),
        brightness=round(brightness, 3),
        clipped_fraction=round(clipped_fraction, 3),
        exposure=_classify_exposure(brightness, clipped_fraction),
    )


def validate_quality(presentation: Presentation, profile: Profile | None) -> None:
    """Raise `UnscorableError` if `presentation` is overexposed, or if training would reject it."""
    input_specs = {}
    for view in list_source_views(presentation):
        image = presentation.views[view]
        # A processed image has a white background, which is not overexposure.
        clipped_fraction = 0.0 if view == "processed" else measure_frame(image).clipped_fraction
        if clipped_fraction > _MAX_COLLECTED_CLIPPED_FRACTION:
            raise UnscorableError(
                Reason.WRONG_INPUT,
                f"the {view} view is overexposed ({clipped_fraction:.0%} of pixels clipped, "
                f"limit {_MAX_COLLECTED_CLIPPED_FRACTION:.0%}); lower its exposure",
            )
        short_side, long_side = sorted(get_image_size(image))
        input_specs[view] = ViewSpec(
            colour=image.ndim == 3,
            ppi=get_declared_ppi(presentation, view) or estimate_ppi(image),
            ppi_estimated=False,
            min_size=(short_side, long_side),
            max_size=(short_side, long_side),
        )
    if input_specs:
        preprocess_presentation(presentation, input_specs, profile)


def _classify_exposure(brightness: float, clipped_fraction: float) -> Exposure:
    if clipped_fraction > _MAX_CLIPPED_FRACTION:
        return "bright"
    return "dark" if brightness < _MIN_BRIGHTNESS else "good"


def _smooth_image(image: Image) -> cv2.typing.MatLike:
    return cv2.GaussianBlur(convert_to_grey(image).astype(np.float32), (0, 0), 1)


def _compute_gradient_std(image: cv2.typing.MatLike) -> float:
    return float(np.hypot(_compute_std(cv2.Sobel(image, -1, 1, 0)), _compute_std(cv2.Sobel(image, -1, 0, 1))))


def _compute_std(image: cv2.typing.MatLike) -> float:
    return float(cv2.meanStdDev(image)[1][0, 0])
