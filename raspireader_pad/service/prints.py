"""Apply a request's `min_quality` and `image_format` to the print that accompanies `live`."""

import hashlib
from datetime import datetime

import cv2
import numpy as np
from msgspec.structs import replace

from raspireader_pad.errors import UnscorableError
from raspireader_pad.imaging.print_formats import encode_iso_record, encode_jpeg2000
from raspireader_pad.imaging.ridge_clarity import compute_print_quality
from raspireader_pad.imaging.transforms import get_image_size
from raspireader_pad.presentation import Presentation
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.service.messages import ImageInfo
from raspireader_pad.service.state import PrintOptions
from raspireader_pad.verdict import Reason, Result


def is_below_quality(presentation: Presentation, detector: Detector, min_quality: int) -> bool:
    """Measure the still views without scoring them, so that coaching gives a spoof no extra attempt."""
    try:
        return compute_print_quality(detector.preprocess(presentation).processed_image) < min_quality
    except UnscorableError:
        return False  # `Detector.judge` reports the more specific reason


def prepare_print(
    result: Result, options: PrintOptions, captured_at: datetime
) -> tuple[Result, ImageInfo | None]:
    """Return `result` with its PNG in the requested format, or as `low_quality` with no image."""
    if not (image := result.image):
        return result, None
    pixels = np.asarray(cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_GRAYSCALE), np.uint8)
    quality = compute_print_quality(pixels)
    if quality < options.min_quality:
        detail = f"the print's quality is {quality} (min_quality {options.min_quality})"
        return replace(result, reason=Reason.LOW_QUALITY, detail=detail, image=None), None
    if options.image_format == "jpeg2000":
        image = encode_jpeg2000(pixels)
    elif options.image_format == "iso19794-4":
        image = encode_iso_record(pixels, quality, captured_at)
    (width, height), digest = get_image_size(pixels), hashlib.sha256(image).hexdigest()
    info = ImageInfo(sha256=digest, width=width, height=height, format=options.image_format, quality=quality)
    return replace(result, image=image), info
