"""Error rates with 95% confidence bounds that treat subjects, not impressions, as independent.

The beta distribution is implemented here, because the device install has no scipy.
"""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raspireader_pad.scoring.manifest import ErrorRate

TAIL_PROBABILITY = 0.025  # on each side of a 95% interval


def estimate_error_rate(errors: ArrayLike, groups: ArrayLike) -> ErrorRate:
    """Return the fraction of `errors` that are true. `groups` identifies the subject of each element.

    The bounds are the Clopper-Pearson interval for the effective sample size. For an empty sample, the
    value is 0 and the bounds are 0 and 1.
    """
    is_error = np.asarray(errors, np.bool_)
    if not is_error.size:
        return ErrorRate(value=0.0, low=0.0, high=1.0, errors=0, count=0, groups=0)
    subject_indices = np.unique(np.asarray(groups), return_inverse=True)[1]
    trial_counts, error_counts = np.bincount(subject_indices), np.bincount(subject_indices, is_error)
    rate = float(is_error.mean())
    low, high = compute_clopper_pearson_interval(rate, _compute_effective_size(error_counts, trial_counts))
    return ErrorRate(
        value=rate,
        low=low,
        high=high,
        errors=int(is_error.sum()),
        count=is_error.size,
        groups=trial_counts.size,
    )


def find_worst_materials(apcer_by_material: Mapping[str, ErrorRate]) -> tuple[list[str], ErrorRate | None]:
    """Return the materials that tie for the highest APCER, and the first one's rate.

    The highest upper bound comes first. No material is named if no spoof is accepted.
    """
    ranked = sorted(apcer_by_material.items(), key=lambda item: (-item[1].value, -item[1].high))
    if not ranked:
        return [], None
    worst = ranked[0][1]
    return [name for name, rate in ranked if rate.errors and rate.value == worst.value], worst


def compute_required_trials(rate: float) -> int:
    """Return the number of error-free trials that bound an error rate below `rate` (the rule of three)."""
    return math.ceil(round(3 / rate, 6))


def compute_clopper_pearson_interval(rate: float, trial_count: float) -> tuple[float, float]:
    """Return the 95% interval of `rate` in `trial_count` independent trials, which may be fractional."""
    errors, successes = rate * trial_count, (1 - rate) * trial_count
    low = _compute_beta_quantile(TAIL_PROBABILITY, errors, successes + 1) if errors > 0 else 0.0
    high = _compute_beta_quantile(1 - TAIL_PROBABILITY, errors + 1, successes) if successes > 0 else 1.0
    return low, high


def compute_kish_size(trial_counts: NDArray[np.intp]) -> float:
    """Return Kish's effective sample size, for perfectly correlated impressions of each subject."""
    return float(trial_counts.sum()) ** 2 / float(np.sum(trial_counts**2))


def _compute_effective_size(error_counts: NDArray[np.generic], trial_counts: NDArray[np.intp]) -> float:
    """Return the sample size divided by the design effect. Both arrays have one element per subject."""
    # Few errors give a poor estimate of clustering, so add a conservative prior: one pseudo-subject
    # with only errors, and one with none.
    total_count, kish_size = int(trial_counts.sum()), compute_kish_size(trial_counts)
    prior_count = total_count / kish_size
    errors, trials = np.append(error_counts, [prior_count, 0]), np.append(trial_counts, [prior_count] * 2)
    rate = errors.sum() / trials.sum()
    variance = np.sum((errors - rate * trials) ** 2) * trials.size / (trials.size - 1)
    design_effect = variance / (trials.sum() * rate * (1 - rate))
    return float(np.clip(total_count / max(design_effect, 1), kish_size, total_count))


def _compute_beta_quantile(probability: float, a: float, b: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(44):
        midpoint = (low + high) / 2
        low, high = (midpoint, high) if _compute_beta_cdf(midpoint, a, b) < probability else (low, midpoint)
    return (low + high) / 2


def _compute_beta_cdf(x: float, a: float, b: float) -> float:
    # The continued fraction converges quickly only below the mean.
    if x < (a + 1) / (a + b + 2):
        return _compute_incomplete_beta(x, a, b)
    return 1 - _compute_incomplete_beta(1 - x, b, a)


def _compute_incomplete_beta(x: float, a: float, b: float) -> float:
    """Evaluate the continued fraction of the regularised incomplete beta function by Lentz's method."""
    fraction, numerator_ratio, denominator_ratio = 1.0, 1.0, 0.0
    for m in range(100_000):
        odd_term = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        even_term = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        previous_fraction = fraction
        for term in odd_term, even_term:
            denominator_ratio = 1 / (1 + term * denominator_ratio)
            numerator_ratio = 1 + term / numerator_ratio
            fraction *= numerator_ratio * denominator_ratio
        if math.isclose(fraction, previous_fraction, rel_tol=1e-12):
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta) / (a * fraction)
