"""Validate a presentation's views, pixel format, size and resolution against a model's input specs."""

from collections.abc import Mapping

import cv2
import numpy as np

from raspireader_pad.errors import UnscorableError
from raspireader_pad.imaging.quality import validate_exposure
from raspireader_pad.imaging.specs import ViewSpec
from raspireader_pad.imaging.transforms import convert_to_grey, get_image_size
from raspireader_pad.presentation import Image, Presentation
from raspireader_pad.profile import PLATEN_PPI, PPI_TOLERANCE, Profile, Size, View, is_same_resolution
from raspireader_pad.verdict import Reason

SIZE_TOLERANCE = 1.25  # ratio between a frame's side and the training data's
_ESTIMATED_PPI_TOLERANCE = 1.33  # the ridge period varies by this ratio between subjects
_MIN_DYNAMIC_RANGE = 6  # grey levels
_MAX_LOW_DEPTH_LEVELS = 16  # 4 bits
_MAX_BACKGROUND_FRACTION = 0.95

_RIDGES_PER_INCH = 54  # an adult's ridge period is about 0.47 mm
_CANDIDATE_PERIODS = np.geomspace(3.5, 72, 80)  # pixels: about 200 to 3,900 ppi
_BAND_RATIO = 1.15  # of a frequency band's upper edge to its centre


def list_source_views(presentation: Presentation) -> list[View]:
    """List the views to score. With an FTIR view, the processed view is recomputed and so is omitted."""
    views = presentation.views
    return sorted(view for view in views if view != "processed" or "ftir" not in views)


def get_declared_ppi(presentation: Presentation, view: View) -> float | None:
    """Return the resolution of `view` according to the metadata, or None if it declares none."""
    meta = presentation.meta
    if view == "processed" and (len(presentation.views) > 1 or meta.profile):
        return PLATEN_PPI
    return meta.profile.ppi if meta.profile else meta.ppi


def estimate_ppi(image: Image) -> float:
    """Estimate the resolution from the ridge period. The error is about 25%, so use a median of many."""
    side = min(*image.shape[:2], 1024)
    top, left = ((extent - side) // 2 for extent in image.shape[:2])
    square = convert_to_grey(image)[top : top + side, left : left + side].astype(np.float64)
    power = np.abs(np.fft.rfft2((square - square.mean()) * np.outer(np.hanning(side), np.hanning(side)))) ** 2
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    radial_power = np.bincount(np.rint(frequency * side).astype(np.intp).ravel(), power.ravel())
    cumulative_power = np.concatenate([[0], radial_power.cumsum()])
    # Shading has about equal power in every octave and noise has most in the highest, so the ridge
    # frequency is in the band that most exceeds both adjacent bands.
    band_edges = side / _CANDIDATE_PERIODS * _BAND_RATIO ** np.array([-3, -1, 1, 3])[:, None]
    power_at_edges = np.interp(band_edges + 0.5, np.arange(len(cumulative_power)), cumulative_power)
    lower_power, band_power, upper_power = np.diff(power_at_edges, axis=0)
    prominence = band_power - np.maximum(lower_power, upper_power)
    return float(_CANDIDATE_PERIODS[np.argmax(prominence)]) * _RIDGES_PER_INCH


def validate_input(
    presentation: Presentation, inputs: Mapping[View, ViewSpec], profile: Profile | None
) -> None:
    """Raise `UnscorableError` unless `presentation` matches `inputs`, and `profile` if one is given."""
    source_views = list_source_views(presentation)
    if not inputs.keys() <= set(source_views):
        expected_views, actual_views = " and ".join(inputs), " and ".join(source_views) or "none"
        raise UnscorableError(
            Reason.WRONG_INPUT,
            f"the model needs these views: {expected_views}; the presentation has {actual_views}",
        )
    for view, spec in inputs.items():
        image = presentation.views[view]
        _validate_pixels(view, image)
        if view != "processed" and (image.ndim == 3) != spec.colour:
            actual, expected = ("grey", "colour") if spec.colour else ("colour", "grey")
            raise UnscorableError(
                Reason.WRONG_INPUT, f"the {view} view is {actual}, but the model was made for {expected}"
            )
        declared_ppi = get_declared_ppi(presentation, view)
        if view == "processed" and not declared_ppi:
            _validate_tagged_ppi(presentation.tagged_ppi, spec)
        _validate_scale(view, get_image_size(image), declared_ppi, spec, profile)


def _validate_pixels(view: View, image: Image) -> None:
    if image.dtype != "uint8" or image.ndim < 2 or image.shape[2:] not in {(), (3,)} or not image.size:
        raise UnscorableError(
            Reason.WRONG_INPUT,
            f"the {view} view has dtype {image.dtype} and shape {image.shape};"
            " expected a non-empty 8-bit image, grey or three-channel",
        )
    samples = cv2.resize(image, (40, 40), interpolation=cv2.INTER_NEAREST).reshape(40 * 40, -1).T.copy()
    dynamic_range = (samples.max(axis=1) - samples.min(axis=1)).max()
    if dynamic_range < _MIN_DYNAMIC_RANGE:
        if view != "processed":  # an empty platen is white in the processed view
            validate_exposure(samples.min(axis=0, keepdims=True).astype("uint8"))
        raise UnscorableError(
            Reason.NO_FINGER,
            f"the {view} view is blank (range {dynamic_range} grey levels, minimum {_MIN_DYNAMIC_RANGE})",
        )
    _validate_bit_depth(view, image, np.asarray(samples, np.uint8))


def _validate_bit_depth(view: View, image: Image, samples: Image) -> None:
    """Count grey levels, because a 1-bit or 4-bit image is often stored with 8 bits."""
    sample_counts = np.bincount(samples.ravel())
    is_nearly_blank = sample_counts.max() > _MAX_BACKGROUND_FRACTION * samples.size
    if np.count_nonzero(sample_counts) > _MAX_LOW_DEPTH_LEVELS or is_nearly_blank:
        return
    levels = np.unique(image).tolist()
    # Adjacent levels are a faint 8-bit image, unless they are the unscaled values of a 4-bit one.
    is_sparse = levels[-1] - levels[0] >= 2 * len(levels)
    is_unscaled = view == "processed" and levels[-1] < _MAX_LOW_DEPTH_LEVELS
    if len(levels) <= _MAX_LOW_DEPTH_LEVELS and (is_sparse or is_unscaled):
        bit_depth = next(depth for depth in (1, 2, 4) if len(levels) <= 2**depth)
        raise UnscorableError(
            Reason.WRONG_INPUT,
            f"the {view} view has {len(levels)} grey levels ({bit_depth}-bit depth),"
            " but the model needs the sensor's 8-bit image",
        )


def _validate_tagged_ppi(tagged_ppi: float | None, spec: ViewSpec) -> None:
    if tagged_ppi and not _matches_resolution(tagged_ppi, spec):
        raise UnscorableError(
            Reason.WRONG_INPUT,
            f"the image is tagged {tagged_ppi:g} ppi, but the model was made for {spec.ppi:g} ppi;"
            " if the tag is wrong, state ppi in meta.json or a manifest",
        )


def _matches_resolution(ppi: float, spec: ViewSpec) -> bool:
    return is_same_resolution(
        ppi, spec.ppi, _ESTIMATED_PPI_TOLERANCE if spec.ppi_estimated else PPI_TOLERANCE
    )


def _validate_scale(
    view: View, size: Size, ppi: float | None, spec: ViewSpec, profile: Profile | None
) -> None:
    if ppi and not _matches_resolution(ppi, spec):
        raise UnscorableError(
            Reason.WRONG_INPUT,
            f"the {view} view is at {ppi:g} ppi, but the model was made for {spec.ppi:g} ppi",
        )
    if profile and view != "processed":
        if view not in profile.views:
            raise UnscorableError(
                Reason.WRONG_INPUT, f"the profile {profile.name} has no geometry for the {view} view"
            )
        if size != (expected_size := profile.views[view].size):
            raise UnscorableError(
                Reason.WRONG_INPUT,
                f"the {view} view is {size[0]}×{size[1]},"
                f" but the profile {profile.name} is for {expected_size[0]}×{expected_size[1]}",
            )
    # With no declared resolution, only the frame size can identify a different sensor.
    elif not ppi and not all(
        min_side / SIZE_TOLERANCE <= side <= max_side * SIZE_TOLERANCE
        for side, min_side, max_side in zip(sorted(size), spec.min_size, spec.max_size, strict=True)
    ):
        raise UnscorableError(
            Reason.WRONG_INPUT,
            f"the {view} view is {size[0]}×{size[1]},"
            f" but the model was made for a sensor of about {spec.max_size[0]}×{spec.max_size[1]}",
        )
