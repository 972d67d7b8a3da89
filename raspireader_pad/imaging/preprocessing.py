"""The preprocessing pipeline from still views to crops, shared by scoring and training."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import cv2
import numpy as np

from raspireader_pad.errors import UnscorableError
from raspireader_pad.imaging.minutiae import find_minutiae
from raspireader_pad.imaging.quality import ContactValidator, is_registered, validate_contact_area
from raspireader_pad.imaging.segmentation import Mask, find_region_centre, segment_contact
from raspireader_pad.imaging.specs import REGION_WINDOW_SIDE, CropSpec, ViewSpec
from raspireader_pad.imaging.transforms import (
    Points,
    RectifiedView,
    centre_view,
    convert_to_grey,
    get_image_size,
    invert_and_stretch,
    rectify_view,
    resize_image,
    scale_size,
)
from raspireader_pad.imaging.validation import validate_input
from raspireader_pad.presentation import Image, Presentation
from raspireader_pad.profile import PLATEN_PPI, Profile, Size, View
from raspireader_pad.verdict import Reason

_MAX_PLATEN_PIXELS = 2000 * 2000
# The R2 sequence, based on the plastic number: every prefix covers the unit square evenly.
_LOW_DISCREPANCY_POINTS = (0.5 + np.arange(768)[:, None] / 1.324717957244746 ** np.array([1, 2])) % 1
_MIN_RELATIVE_COVERAGE = 0.75  # of the largest contact area in any candidate window


@dataclass(repr=False)
class PreprocessedPresentation:
    """A presentation's views in platen coordinates, with the finger segmented. Crops are cached."""

    rectified_views: dict[View, RectifiedView]
    processed_image: Image  # grey, 500 ppi; derived from the direct view if there is no other
    contact_mask: Mask
    region_centre: Points
    _crop_cache: dict[CropSpec, Image] = field(default_factory=dict)
    _contact_point_cache: dict[float, Points] = field(default_factory=dict)

    def get_crops(self, spec: CropSpec) -> Image:
        if spec not in self._crop_cache:
            view = self.rectified_views[spec.view]
            self._crop_cache[spec] = extract_crops(view, self.get_crop_centres(spec), spec)
        return self._crop_cache[spec]

    def get_crop_centres(self, spec: CropSpec) -> Points:
        """Return the crops' centres in platen coordinates. A larger `spec.count` only appends points."""
        if spec.placement == "region":
            return self.region_centre[None]
        if spec.placement == "minutiae":
            minutiae = find_minutiae(self.processed_image, self.contact_mask)
            if len(minutiae):
                return np.resize(minutiae, (spec.count, 2)).astype(np.float64)
        window_side = spec.side * PLATEN_PPI / spec.ppi
        if window_side not in self._contact_point_cache:
            self._contact_point_cache[window_side] = sample_contact_points(self.contact_mask, window_side)
        return np.resize(self._contact_point_cache[window_side], (spec.count, 2))


def preprocess_presentation(
    presentation: Presentation, inputs: Mapping[View, ViewSpec], profile: Profile | None
) -> PreprocessedPresentation:
    """Validate, rectify and segment `presentation` for a model's `inputs` and `profile`.

    Raises `UnscorableError` if the input does not match the model or fails a quality check.
    """
    profile = select_profile(presentation, profile)
    validate_input(presentation, inputs, profile)
    return preprocess_valid_presentation(presentation, inputs, profile)


def select_profile(presentation: Presentation, model_profile: Profile | None) -> Profile | None:
    """Prefer the capture's profile, since its geometry is more recent than the model's."""
    return model_profile and (presentation.meta.profile or model_profile)


def preprocess_valid_presentation(
    presentation: Presentation, inputs: Mapping[View, ViewSpec], profile: Profile | None
) -> PreprocessedPresentation:
    """Rectify and segment a presentation that passed `validate_input`. Raises `UnscorableError`."""
    frames = {view: presentation.views[view] for view in inputs}
    if "processed" in frames:
        frames["processed"] = convert_to_grey(frames["processed"])
    contact_view, region_view = max(frames), min(frames)  # sorted as direct, ftir, processed
    platen_size = _compute_platen_size(frames[contact_view], inputs[contact_view].ppi, profile)
    geometries = {view: profile.views[view] for view in frames if profile and view != "processed"}

    def rectify_frame(view: View, origin: Points) -> RectifiedView:
        frame, ppi = frames[view], inputs[view].ppi
        if view in geometries:
            return rectify_view(frame, geometries[view], ppi, platen_size, (origin[0], origin[1]))
        return centre_view(frame, ppi, platen_size)

    rectified_views = {contact_view: rectify_frame(contact_view, np.zeros(2))}
    processed_image = resize_image(convert_to_grey(rectified_views[contact_view].image), platen_size)
    if contact_view != "processed":
        processed_image = invert_and_stretch(processed_image)
    if contact_view == "ftir":
        rectified_views["processed"] = RectifiedView(processed_image, PLATEN_PPI)

    contact_mask = segment_contact(processed_image)
    validate_contact_area(contact_mask)
    validator = ContactValidator(processed_image, contact_mask)
    if contact_view == "ftir":
        validator.validate_illumination(rectified_views["ftir"])
    if contact_view != "direct":
        validator.validate_shape()
        validator.validate_sharpness()

    if region_view == contact_view:
        centre = _require_region_centre(processed_image, PLATEN_PPI, contact_view)
        return PreprocessedPresentation(rectified_views, processed_image, contact_mask, centre)

    centre = _require_region_centre(frames["direct"], inputs["direct"].ppi, "direct")
    if "direct" in geometries:
        centre = geometries["direct"].map_to_platen(centre)
    else:
        frame_centre = np.array(get_image_size(frames["direct"])) / 2
        centre = (centre - frame_centre) * PLATEN_PPI / inputs["direct"].ppi + np.array(platen_size) / 2
    # The direct camera covers more than the platen, so shift its view to include the whole region window.
    half_side = REGION_WINDOW_SIDE / 2
    direct_origin = np.rint(centre - np.clip(centre, half_side, np.array(platen_size) - half_side))
    rectified_views["direct"] = rectify_frame("direct", direct_origin)
    registered = contact_view == "ftir" and is_registered(profile, presentation.meta)
    validator.validate_direct_view(rectified_views["direct"], registered=registered)
    return PreprocessedPresentation(rectified_views, processed_image, contact_mask, centre)


def sample_contact_points(contact_mask: Mask, window_side: float) -> Points:
    """Return the centres of windows that lie mostly within `contact_mask`. Every prefix covers it evenly."""
    mask = contact_mask.view(np.uint8)
    left, top, width, height = cv2.boundingRect(mask)
    points = (_LOW_DISCREPANCY_POINTS * (width, height) + (left, top)).astype(np.intp)
    integral = cv2.integral(mask)
    (x0, y0), (x1, y1) = (
        np.clip(points + sign * round(window_side / 2), 0, get_image_size(mask)).T for sign in (-1, 1)
    )
    coverage = integral[y1, x1] - integral[y0, x1] - integral[y1, x0] + integral[y0, x0]
    return points[coverage >= _MIN_RELATIVE_COVERAGE * coverage.max()].astype(np.float64)


def extract_crops(view: RectifiedView, centres: Points, spec: CropSpec) -> Image:
    """Return square crops around the platen points `centres`, with shape (count, side, side, channels).

    Crops start at integer coordinates, because interpolation would blur the micro-texture of spoofs.
    """
    source_side = round(spec.side * view.ppi / spec.ppi)
    image = view.image
    if min(get_image_size(image)) < source_side:
        right, bottom = (max(0, source_side - side) for side in get_image_size(image))
        image = np.asarray(cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_REFLECT), np.uint8)
    corners = np.rint(view.map_platen_points(centres) - (source_side - 1) / 2).astype(np.intp)
    corners = np.clip(corners, 0, np.array(get_image_size(image)) - source_side)
    size = spec.side, spec.side
    crops = [image[y : y + source_side, x : x + source_side] for x, y in corners.tolist()]
    if source_side != spec.side:
        crops = [resize_image(crop, size) for crop in crops]
    return np.array(crops).reshape(len(crops), *size, -1)


def _compute_platen_size(frame: Image, ppi: float, profile: Profile | None) -> Size:
    width, height = profile.platen_size if profile else scale_size(get_image_size(frame), PLATEN_PPI / ppi)
    if width * height > _MAX_PLATEN_PIXELS:
        raise UnscorableError(
            Reason.OVERSIZED_INPUT,
            f"the view covers {width / PLATEN_PPI:.1f}×{height / PLATEN_PPI:.1f} inches;"
            f" the limit is {_MAX_PLATEN_PIXELS / PLATEN_PPI**2:g} square inches",
        )
    return width, height


def _require_region_centre(image: Image, ppi: float, view: View) -> Points:
    centre = find_region_centre(image, ppi)
    if centre is None:
        raise UnscorableError(Reason.NO_FINGER, f"the {view} view shows no finger")
    return centre
