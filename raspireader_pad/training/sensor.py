"""Infer a model's input specification (views, resolution, frame size and profile) from its dataset."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from raspireader_pad.datasets.finding import Sample
from raspireader_pad.errors import DataError, UnscorableError
from raspireader_pad.imaging.specs import ViewSpec
from raspireader_pad.imaging.transforms import get_image_size
from raspireader_pad.imaging.validation import estimate_ppi, get_declared_ppi, list_source_views
from raspireader_pad.parallel import map_ordered
from raspireader_pad.profile import PLATEN_PPI, Profile, Size, View, reference_profile

_SUBSAMPLE_SIZE = 48
_PPI_SNAP_RATIO = 1.3  # an estimate within this ratio of PLATEN_PPI is rounded to it


class SensorSpec(NamedTuple):
    inputs: dict[View, ViewSpec]
    profile: Profile | None


class _ViewProperties(NamedTuple):
    colour: bool
    size: Size
    ppi: float
    ppi_estimated: bool


def infer_sensor_spec(samples: Sequence[Sample]) -> SensorSpec:
    """Describe the most common format in a subsample of the live presentations."""
    subsample = subsample_live(samples)
    results = list(map_ordered(_inspect_views, subsample))
    readable = [
        (sample, views) for sample, views in zip(subsample, results, strict=True) if isinstance(views, dict)
    ]
    if not readable:
        raise DataError(f"none of {len(subsample)} sampled live presentations can be read: {results[0]}")
    formats = [
        tuple((view, properties.colour) for view, properties in views.items()) for _, views in readable
    ]
    modal_format = Counter(formats).most_common(1)[0][0]
    matching = [
        entry for entry, view_format in zip(readable, formats, strict=True) if view_format == modal_format
    ]
    inputs = {view: _build_view_spec([views[view] for _, views in matching]) for view, _ in modal_format}
    if inputs.keys() == {"processed"}:
        return SensorSpec(inputs, None)
    profile = next((sample.meta.profile for sample, _ in matching if sample.meta.profile), None)
    reference = reference_profile()
    _, first_views = matching[0]
    if not profile and all(
        view in reference.views and properties.size == reference.views[view].size
        for view, properties in first_views.items()
    ):
        reference_inputs = {
            view: _build_view_spec([_ViewProperties(spec.colour, spec.max_size, reference.ppi, False)])
            for view, spec in inputs.items()
        }
        return SensorSpec(reference_inputs, reference)
    return SensorSpec(inputs, profile)


def subsample_live(samples: Sequence[Sample]) -> list[Sample]:
    """Return evenly spaced live samples, at most `_SUBSAMPLE_SIZE`."""
    live_samples = [sample for sample in samples if sample.meta.label == "live"]
    indices = np.unique(np.linspace(0, len(live_samples) - 1, _SUBSAMPLE_SIZE).astype(int))
    return [live_samples[index] for index in indices]


def _inspect_views(sample: Sample) -> dict[View, _ViewProperties] | UnscorableError:
    try:
        presentation = sample.drop_press().load()
    except UnscorableError as error:
        return error
    views = {}
    for view in list_source_views(presentation):
        image, ppi = presentation.views[view], get_declared_ppi(presentation, view)
        colour = image.ndim == 3 and view != "processed"
        views[view] = _ViewProperties(colour, get_image_size(image), ppi or estimate_ppi(image), ppi is None)
    return views


def _build_view_spec(views: Sequence[_ViewProperties]) -> ViewSpec:
    if declared_ppis := [view.ppi for view in views if not view.ppi_estimated]:
        ppi = Counter(declared_ppis).most_common(1)[0][0]
    else:
        ppi = median(view.ppi for view in views)
        # Most sensors are 500 ppi, and the matcher's image should not be rescaled by an estimation error.
        ppi = PLATEN_PPI if 1 / _PPI_SNAP_RATIO < ppi / PLATEN_PPI < _PPI_SNAP_RATIO else round(ppi, -1)
    # Quantiles, so that an outlier such as a thumbnail does not widen the accepted range.
    min_size, max_size = (
        np.quantile([sorted(view.size) for view in views], [0.1, 0.9], axis=0).round().astype(int).tolist()
    )
    return ViewSpec(
        colour=views[0].colour,
        ppi=float(ppi),
        ppi_estimated=not declared_ppis,
        min_size=(min_size[0], min_size[1]),
        max_size=(max_size[0], max_size[1]),
    )
