"""The 95% confidence interval of the TEER, from a bootstrap over subjects."""

import math
from collections.abc import Callable

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

from raspireader_pad.evaluation.metrics import FloatArray, equal_error, teer
from raspireader_pad.progress import track_progress
from raspireader_pad.scoring.error_rates import (
    TAIL_PROBABILITY,
    compute_clopper_pearson_interval,
    compute_kish_size,
)

_MIN_RESAMPLES, _MAX_RESAMPLES = 200, 1000
_MAX_RESAMPLED_SCORES = 20_000_000  # over all resamples; a large sample gets fewer resamples


class Interval(Struct, frozen=True):
    low: float
    high: float


def bootstrap_teer_interval(
    scores: FloatArray, is_spoof: NDArray[np.bool_], groups: ArrayLike
) -> Interval | None:
    """Return the TEER's interval from a seeded bootstrap over subjects; None if a class is empty.

    A bootstrap draws only observed subjects, so perfect separation would give a zero-width interval. Each
    side is therefore widened, in quadrature, by the error that unobserved subjects could contribute.
    """
    estimate = teer(scores[~is_spoof], scores[is_spoof])
    if estimate is None:
        return None
    subject_indices = np.unique(np.asarray(groups), return_inverse=True)[1]
    subject_count = int(subject_indices.max()) + 1
    compute_curve = _build_weighted_det_function(scores, is_spoof, subject_indices)
    rng = np.random.default_rng(0)
    resample_count = max(_MIN_RESAMPLES, min(_MAX_RESAMPLES, _MAX_RESAMPLED_SCORES // scores.size))
    resampled_teers = []
    for _ in track_progress(range(resample_count), "Resampling subjects", resample_count):
        curve = None
        while curve is None:  # a resample may lack one class
            resampled_subjects = rng.integers(subject_count, size=subject_count)
            curve = compute_curve(np.bincount(resampled_subjects, minlength=subject_count))
        resampled_teers.append(equal_error(*curve))
    low, high = np.quantile(resampled_teers, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY])

    min_class_size = min(
        compute_kish_size(np.bincount(subject_indices[class_mask])) for class_mask in (is_spoof, ~is_spoof)
    )
    unobserved_fraction = compute_clopper_pearson_interval(0, min_class_size)[1]
    lower_margin = math.hypot(max(estimate - low, 0), unobserved_fraction * estimate)
    upper_margin = math.hypot(max(high - estimate, 0), unobserved_fraction * (1 - estimate))
    return Interval(max(estimate - lower_margin, 0.0), min(estimate + upper_margin, 1.0))


def _build_weighted_det_function(
    scores: FloatArray, is_spoof: NDArray[np.bool_], subject_indices: NDArray[np.intp]
) -> Callable[[NDArray[np.intp]], tuple[FloatArray, FloatArray] | None]:
    """Sort `scores` once, and return a function from subject weights to the (APCER, BPCER) curve."""
    scores = np.where(np.isfinite(scores), scores, np.inf)
    thresholds = np.append(np.unique(scores[np.isfinite(scores)]), np.inf)
    classes = []
    for class_mask in is_spoof, ~is_spoof:
        order = np.argsort(scores[class_mask])
        accepted_counts = np.searchsorted(scores[class_mask][order], thresholds)
        classes.append((subject_indices[class_mask][order], accepted_counts))

    def compute_curve(subject_weights: NDArray[np.intp]) -> tuple[FloatArray, FloatArray] | None:
        (spoof_accepted, spoof_total), (live_accepted, live_total) = (
            ((cumulative := np.append(0, np.cumsum(subject_weights[subjects])))[counts], cumulative[-1])
            for subjects, counts in classes
        )
        if not spoof_total or not live_total:
            return None
        return spoof_accepted / spoof_total, (live_total - live_accepted) / live_total

    return compute_curve
