"""Estimate how far a reader's scores have moved, from a small and possibly biased sample of live fingers.

Selecting rejected fingers moves the mean z-scores only along the regression on the evidence that rejects
them. A change of the reader also moves members against each other, and that part identifies it.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from raspireader_pad.scoring.error_rates import compute_kish_size
from raspireader_pad.scoring.fusion import FloatArray

# Distances and shifts are in standard deviations of the stored live scores.
_OUTLIER_LIMIT = 3.0  # from the sample's median
_MAX_SELECTION_SHIFT = 4.0  # of one evidence: rejected live fingers lie just past the threshold
_MIN_CHANGE_DISTANCE = 1.0
_MIN_REJECTED_CHANGE_DISTANCE = 3.5  # for a mostly rejected sample, because the tails are not Gaussian
_MAX_REJECTED_FRACTION = 2 / 3
_DEAD_ZONE_STANDARD_ERRORS = 2.0


class LiveScores(NamedTuple):
    z_scores: FloatArray  # a row for each presentation, and a column for each member
    subjects: ArrayLike

    @property
    def effective_size(self) -> float:
        return compute_kish_size(np.unique(self.subjects, return_counts=True)[1])


class ScoreShift(NamedTuple):
    """Both arrays have a z-score for each member."""

    observed: FloatArray  # the sample's mean
    correction: FloatArray  # all zeros unless the reader has changed


def estimate_score_shift(
    stored: LiveScores,
    sample: LiveScores,
    evidence_weights: FloatArray,
    *,
    rejected_fraction: float,
    is_change_known: bool,
) -> ScoreShift:
    """`evidence_weights` has a row for each weighted sum of members that can reject a presentation.

    `rejected_fraction` is that of `sample` before calibration. `is_change_known` skips the test for a change.
    """
    median = np.median(sample.z_scores, axis=0)
    observed = np.clip(sample.z_scores, median - _OUTLIER_LIMIT, median + _OUTLIER_LIMIT).mean(axis=0)
    covariance = _estimate_covariance(stored.z_scores)
    weights = evidence_weights[evidence_weights.any(axis=1)]
    weights = weights / np.sqrt(np.diag(weights @ covariance @ weights.T))[:, None]
    directions = weights @ covariance  # the change of each member's mean, for a unit change of the evidence
    standard_error = math.sqrt(1 / sample.effective_size + 1 / stored.effective_size)

    # Three standard deviations above the mean of a chi-squared distribution.
    sampling_limit = standard_error * math.sqrt(len(observed) + 3 * math.sqrt(2 * len(observed)))
    is_mostly_rejected = rejected_fraction > _MAX_REJECTED_FRACTION
    limit = max(sampling_limit, _MIN_REJECTED_CHANGE_DISTANCE if is_mostly_rejected else _MIN_CHANGE_DISTANCE)
    if not is_change_known and _compute_unexplained_distance(observed, directions, covariance) <= limit:
        return ScoreShift(observed, np.zeros_like(observed))

    # The non-negative garrote removes a shift within the dead zone, and keeps nearly all of a large one.
    evidence_shift, dead_zone = weights @ observed, _DEAD_ZONE_STANDARD_ERRORS * standard_error
    excess = evidence_shift * (dead_zone / np.maximum(np.abs(evidence_shift), dead_zone)) ** 2
    coefficients = np.linalg.lstsq(weights @ directions.T, excess, rcond=0.05)[0]
    return ScoreShift(observed, observed - coefficients @ directions)


def _estimate_covariance(z_scores: FloatArray) -> FloatArray:
    """Shrink towards the identity, so that the result is invertible even with few rows."""
    row_count, member_count = z_scores.shape
    centred, shrinkage = z_scores - z_scores.mean(axis=0), member_count / (member_count + row_count)
    return (1 - shrinkage) * centred.T @ centred / row_count + shrinkage * np.eye(member_count)


def _compute_unexplained_distance(shift: FloatArray, directions: FloatArray, covariance: FloatArray) -> float:
    """Return the Mahalanobis distance from `shift` to the nearest one that selection can produce."""
    coefficients = np.array(list(product(np.linspace(0, _MAX_SELECTION_SHIFT, 41), repeat=len(directions))))
    residuals = shift - coefficients @ directions
    return math.sqrt(np.sum(residuals @ np.linalg.inv(covariance) * residuals, axis=1).min())
