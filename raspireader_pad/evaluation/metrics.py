"""Error rates by ISO/IEC 30107-3, as fractions.

Higher scores indicate a spoof, and only a finite score strictly below the threshold is accepted
as live. NaN represents an unjudged presentation, which every threshold rejects.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]

BPCER20_APCER = 0.05

# Rates are ratios of counts, so rounding must not put 3/60 above a target of 1 - 0.95.
_ROUNDING_TOLERANCE = 1e-12


class DetCurve(NamedTuple):
    """Every operating point, from rejecting all presentations to accepting all judged ones."""

    thresholds: FloatArray
    apcer: FloatArray
    bpcer: FloatArray


def accepted(scores: ArrayLike, threshold: float) -> NDArray[np.bool_]:
    """Return a mask of the scores that are accepted as live."""
    values = np.asarray(scores, np.float64)
    return np.isfinite(values) & (values < threshold)


def det_curve(live: ArrayLike, spoof: ArrayLike) -> DetCurve | None:
    """Return the trade-off between APCER and BPCER; None if a class is empty."""
    live_count, spoof_count = np.size(live), np.size(spoof)
    if not live_count or not spoof_count:
        return None
    live_scores, spoof_scores = _sort_finite_scores(live), _sort_finite_scores(spoof)
    scores = np.union1d(live_scores, spoof_scores)
    thresholds = np.append(scores, np.nextafter(scores[-1], np.inf) if scores.size else np.inf)
    return DetCurve(
        thresholds,
        np.searchsorted(spoof_scores, thresholds) / spoof_count,
        (live_count - np.searchsorted(live_scores, thresholds)) / live_count,
    )


def teer(live: ArrayLike, spoof: ArrayLike) -> float | None:
    """Return the trade-off equal error rate, where APCER equals BPCER; None if a class is empty."""
    curve = det_curve(live, spoof)
    return None if curve is None else equal_error(curve.apcer, curve.bpcer)


def equal_error(apcer: FloatArray, bpcer: FloatArray) -> float:
    """Apply the FVC2000 rule: the lower mean of the two rates, of the points on each side of the crossing.

    Unjudged live presentations can keep BPCER above APCER throughout; the last point is then used.
    """
    after_index = min(int(np.count_nonzero(apcer < bpcer)), len(apcer) - 1)
    before_index = after_index - 1 if apcer[after_index] > bpcer[after_index] else after_index
    return float(min(apcer[before_index] + bpcer[before_index], apcer[after_index] + bpcer[after_index]) / 2)


def threshold_at_apcer(spoof: ArrayLike, apcer: float) -> float | None:
    """Return the highest threshold whose APCER is at most `apcer`; None without attacks."""
    count, finite_scores = np.size(spoof), _sort_finite_scores(spoof)
    if not count:
        return None
    max_errors = _count_allowed_errors(apcer, count)
    return float(finite_scores[max_errors]) if max_errors < finite_scores.size else np.inf


def threshold_at_bpcer(live: ArrayLike, bpcer: float) -> float | None:
    """Return the lowest threshold whose BPCER is at most `bpcer`.

    Return None if no live presentation was judged, or if the unjudged fraction exceeds `bpcer`.
    """
    count, finite_scores = np.size(live), _sort_finite_scores(live)
    min_accepted_count = count - _count_allowed_errors(bpcer, count)
    if not finite_scores.size or min_accepted_count > finite_scores.size:
        return None
    return (
        float(np.nextafter(finite_scores[min_accepted_count - 1], np.inf))
        if min_accepted_count > 0
        else -np.inf
    )


def bpcer_at_apcer(live: ArrayLike, spoof: ArrayLike, apcer: float) -> float | None:
    """Return the lowest BPCER whose APCER is at most `apcer` (0.05 for BPCER20); None if a class is empty."""
    threshold = threshold_at_apcer(spoof, apcer)
    return None if threshold is None else _compute_rejection_rate(live, threshold)


def compute_worst_material_bpcer(
    live: ArrayLike, spoofs_by_material: Iterable[ArrayLike], apcer: float
) -> float | None:
    """Return the lowest BPCER at which every material's APCER is within `apcer`; None if a class is empty."""
    rates = (bpcer_at_apcer(live, spoof, apcer) for spoof in spoofs_by_material)
    return max((rate for rate in rates if rate is not None), default=None)


def tdr_at_fdr(live: ArrayLike, spoof: ArrayLike, fdr: float) -> float | None:
    """Return the largest fraction of attacks detected while rejecting at most `fdr` of live presentations.

    Return None if a class is empty, or if no threshold reaches `fdr`.
    """
    threshold = threshold_at_bpcer(live, fdr)
    return None if threshold is None else _compute_rejection_rate(spoof, threshold)


def _sort_finite_scores(scores: ArrayLike) -> FloatArray:
    values = np.asarray(scores, np.float64)
    return np.sort(values[np.isfinite(values)])


def _count_allowed_errors(rate: float, count: int) -> int:
    return int((rate + _ROUNDING_TOLERANCE) * count)


def _compute_rejection_rate(scores: ArrayLike, threshold: float) -> float | None:
    return float(np.mean(~accepted(scores, threshold))) if np.size(scores) else None
