"""Fuse the members' raw scores into one score between 0 and 1.

A z-score is a raw score standardized by the mean and standard deviation of held-out live fingers.
Evidence is a weighted sum of z-scores, and maps monotonically to a score. The two-class evidence uses
the weights fitted on known spoofs, and the live-only evidence uses the one-class members alone.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raspireader_pad.scoring.manifest import Manifest, Member, PressMember

FloatArray = NDArray[np.float64]

# Still evidence within this margin of the threshold is doubtful. A press cannot lower it by more.
DOUBT_MARGIN = 1.5

# Evidence 0, which is a typical live finger, gives a score of 0.2.
_EVIDENCE_MIDPOINT, _EVIDENCE_SCALE = 3.0, 2.0
_VETO_SLOPE = 4.0  # steep, so that a member well below its veto does not affect the ranking of scores
# Limits how far one low z-score can offset a high one, in the press and live-only evidence.
_MIN_Z_SCORE = -1.5


class EvidenceScale(NamedTuple):
    """Conversions between scores and an unbounded scale, on which thresholds are selected."""

    to_evidence: Callable[[ArrayLike], FloatArray]
    to_score: Callable[[float], float]


def evidence_to_score(evidence: ArrayLike) -> FloatArray:
    """Apply the softsign function. Unlike the logistic, it does not saturate, so extremes stay ordered."""
    scaled = (np.asarray(evidence, np.float64) - _EVIDENCE_MIDPOINT) / _EVIDENCE_SCALE
    return 0.5 + 0.5 * scaled / (1 + np.abs(scaled))


def score_to_evidence(score: float) -> float:
    """Invert `evidence_to_score`. `score` must be strictly between 0 and 1."""
    centred = 2 * score - 1
    return _EVIDENCE_MIDPOINT + _EVIDENCE_SCALE * centred / (1 - abs(centred))


def scores_to_evidence(scores: ArrayLike) -> FloatArray:
    """Apply `score_to_evidence` elementwise, with `scores` clipped so that 0 and 1 stay finite."""
    return np.vectorize(score_to_evidence, otypes=[np.float64])(np.clip(scores, 1e-12, 1 - 1e-12))


def apply_logistic(logits: ArrayLike) -> FloatArray:
    return np.exp(-np.logaddexp(0, -np.asarray(logits, np.float64)))


def compute_z_scores(members: Sequence[Member], raw_scores: FloatArray) -> FloatArray:
    return (raw_scores - [member.live_mean for member in members]) / [member.live_std for member in members]


def get_evidence_scale(manifest: Manifest) -> EvidenceScale:
    if manifest.fusion == "mean" and manifest.members:
        return EvidenceScale(_compute_logits, lambda logit: float(apply_logistic(np.clip(logit, -30, 30))))
    return EvidenceScale(scores_to_evidence, lambda evidence: float(evidence_to_score(evidence)))


def _compute_logits(scores: ArrayLike) -> FloatArray:
    clipped = np.clip(np.asarray(scores, np.float64), 1e-12, 1 - 1e-12)
    return np.log(clipped / (1 - clipped))


def compute_live_only_evidence(weights: ArrayLike, z_scores: FloatArray) -> FloatArray:
    return np.maximum(z_scores, _MIN_Z_SCORE) @ np.asarray(weights, np.float64)


def _fuse_weighted(manifest: Manifest, z_scores: FloatArray) -> FloatArray:
    """Return a score that reaches the threshold if either evidence does, or any member's veto."""
    members = manifest.members
    excess = _VETO_SLOPE * (z_scores - [member.veto_z_score or np.inf for member in members]).max(axis=-1)
    excess = np.maximum(excess, _compute_live_only_excess(manifest, z_scores))
    evidence = z_scores @ [member.weight for member in members]
    return evidence_to_score(np.maximum(evidence, score_to_evidence(manifest.threshold) + excess))


def _compute_live_only_excess(manifest: Manifest, z_scores: FloatArray) -> FloatArray:
    if manifest.live_only_limit is None:
        return np.full(z_scores.shape[:-1], -np.inf)
    weights = [member.live_only_weight for member in manifest.members]
    return compute_live_only_evidence(weights, z_scores) - manifest.live_only_limit


def find_vetoes(manifest: Manifest, raw_scores: FloatArray) -> list[str]:
    """Name what rejects one presentation regardless of the two-class evidence."""
    z_scores = compute_z_scores(manifest.members, raw_scores)
    names = [
        member.name
        for member, z_score in zip(manifest.members, z_scores, strict=True)
        if member.veto_z_score and z_score >= member.veto_z_score
    ]
    return names or (["the live-only evidence"] if _compute_live_only_excess(manifest, z_scores) >= 0 else [])


def fuse_scores(manifest: Manifest, raw_scores: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the fused score and the per-member scores. The last axis of `raw_scores` indexes members."""
    if manifest.fusion == "mean":
        member_scores = apply_logistic(raw_scores)
        return member_scores.mean(axis=-1), member_scores
    z_scores = compute_z_scores(manifest.members, raw_scores)
    return _fuse_weighted(manifest, z_scores), evidence_to_score(z_scores)


def combine_press_evidence(
    member: PressMember, raw_scores: ArrayLike, still_evidence: FloatArray | None
) -> FloatArray:
    """Return the weighted sum of the press and still z-scores, or the press z-score without stills."""
    press_z_scores = (np.asarray(raw_scores) - member.live_mean) / member.live_std
    if still_evidence is None:
        return press_z_scores
    still_z_scores = (still_evidence - member.still_mean) / member.still_std
    press_term = member.weight * np.maximum(press_z_scores, _MIN_Z_SCORE)
    return press_term + (1 - member.weight) * np.maximum(still_z_scores, _MIN_Z_SCORE)


def fuse_press(
    member: PressMember, threshold: float, raw_scores: ArrayLike, still_evidence: FloatArray | None
) -> FloatArray:
    """Return the fused score, shifted so that the same `threshold` applies with and without a press."""
    combined = combine_press_evidence(member, raw_scores, still_evidence)
    evidence = combined - member.evidence_threshold + score_to_evidence(threshold)
    if still_evidence is not None:
        evidence = np.maximum(evidence, still_evidence - DOUBT_MARGIN)
    return evidence_to_score(evidence)
