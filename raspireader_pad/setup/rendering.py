"""The JSON forms of previews and explained verdicts on the setup page."""

import base64

import cv2

from raspireader_pad.errors import UnscorableError
from raspireader_pad.imaging.transforms import get_image_size, resize_image, scale_size
from raspireader_pad.presentation import Image, Meta, Presentation
from raspireader_pad.profile import Profile, View
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.scoring.explanation import rank_members, render_explanation_images
from raspireader_pad.setup.geometry import compute_platen_outline
from raspireader_pad.setup.image_quality import measure_frame, validate_quality
from raspireader_pad.verdict import Level, Reason

type JsonObject = dict[str, object]

_MAX_PREVIEW_SIDE = 640
_GUIDANCE_BY_REASON = {
    Reason.NO_FINGER: "Place a finger in the middle of the platen.",
    Reason.PARTIAL_FINGER: "Lay the finger flatter, and press a little harder.",
}


def render_view(view: View, frame: Image, profile: Profile | None) -> JsonObject:
    frame_size, platen_outline = get_image_size(frame), None
    if profile and view in profile.views and profile.views[view].size == frame_size:
        platen_outline = compute_platen_outline(profile, view).round(1).tolist()
    return {
        "image": encode_data_url(frame),
        "size": frame_size,
        "metrics": measure_frame(frame),
        "platen_outline": platen_outline,
    }


def select_guidance(frames: dict[View, Image], profile: Profile | None) -> str:
    if profile and not profile.views:
        return "Lay the wet target on the platen, and set focus and exposure."
    if not frames:
        return "Nothing has been captured yet."
    contact_view = max(frames)  # "ftir" sorts after "direct"
    try:
        validate_quality(Presentation({contact_view: frames[contact_view]}, Meta(profile=profile)), profile)
    except UnscorableError as error:
        return _GUIDANCE_BY_REASON.get(error.reason, error.detail)
    return "Good contact."


def render_verdict(
    detector: Detector, presentation: Presentation | UnscorableError, level: Level
) -> JsonObject:
    """Judge and explain `presentation`, which is an error if it could not be captured or loaded."""
    images = {}
    if isinstance(presentation, UnscorableError):
        result = detector.build_error_result(presentation, level=level)
    elif (result := detector.judge(presentation, level)).score is not None:
        images = render_explanation_images(detector, presentation)
    return {
        **result.to_dict(),
        "members": rank_members(detector, result),
        "images": {name: encode_data_url(image) for name, image in images.items()},
    }


def encode_data_url(image: Image) -> str:
    scale = min(1, _MAX_PREVIEW_SIDE / max(image.shape[:2]))
    downscaled = resize_image(image, scale_size(get_image_size(image), scale))
    content = cv2.imencode(".jpg", downscaled, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
    return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"
