"""Fit the press member and its fusion with the stills to held-out scores, and cross-validate them."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from raspireader_pad.evaluation.metrics import accepted, teer
from raspireader_pad.scoring.fusion import (
    FloatArray,
    combine_press_evidence,
    evidence_to_score,
    fuse_press,
    fuse_scores,
    scores_to_evidence,
)
from raspireader_pad.scoring.levels import (
    BoolArray,
    TrialLabels,
    derive_levels,
    measure_operating_point,
    select_thresholds,
    stack_raw_scores,
)
from raspireader_pad.scoring.manifest import HeldOutScore, Manifest, PressMember
from raspireader_pad.verdict import DEFAULT_LEVEL

_MIN_PRESS_STD = 0.05


def calibrate_press(manifest: Manifest, trials: Sequence[HeldOutScore]) -> Manifest:
    """Fit the press member. Call it after `calibrate_stills`.

    Unless two folds have valid live presses, the parameters are kept and the error rates are cleared.
    """
    if (member := manifest.press) is None:
        return manifest
    press_scores = [trial.press for trial in trials if trial.press]
    trials = [trial for trial in trials if trial.press]
    raw_scores = np.array([score.raw_score for score in press_scores])
    is_valid = np.array([score.checks_passed for score in press_scores], bool)
    labels = TrialLabels.from_trials(trials)
    is_spoof, is_held_out = labels.is_spoof, labels.is_held_out
    if len(set(labels.folds[is_valid & ~is_spoof])) < 2:
        return _replace_press_member(manifest, replace(member, bpcer=None, apcer=None, fused_teer=None), [])
    still_evidence = (
        _compute_still_evidence(manifest, trials, ~is_spoof, is_held_out) if manifest.members else None
    )

    def fit_member(mask: BoolArray) -> PressMember:
        return _fit_press_member(
            member, raw_scores, still_evidence, labels, mask & (is_valid | is_spoof), manifest.target_bpcer
        )

    fitted = fit_member(np.ones(len(trials), bool))
    threshold = (
        manifest.threshold if manifest.members else float(evidence_to_score(fitted.evidence_threshold))
    )
    # Cross-validate: each fold is scored with parameters fitted on the other folds.
    scores = np.full(len(trials), np.nan)
    for fold in np.unique(labels.folds):
        in_fold = (labels.folds == fold) & is_valid
        fold_member = fit_member(labels.folds != fold)
        scores[in_fold] = fuse_press(fold_member, threshold, raw_scores, still_evidence)[in_fold]
    point = measure_operating_point(threshold, accepted(scores, threshold), labels)
    fitted = replace(
        fitted,
        teer=teer(raw_scores[~is_spoof], raw_scores[is_spoof]),
        bpcer=point.bpcer,
        apcer=point.apcer,
        fused_teer=teer(scores[is_held_out & ~is_spoof], scores[is_held_out & is_spoof]),
    )
    return _replace_press_member(replace(manifest, threshold=threshold), fitted, trials)


def _replace_press_member(manifest: Manifest, press: PressMember, trials: Sequence[HeldOutScore]) -> Manifest:
    """Return `manifest` with `press`. A press-only model also takes its error rates and levels from it."""
    if manifest.members:
        return replace(manifest, press=press)
    manifest = replace(
        manifest, press=press, bpcer=press.bpcer, apcer=press.apcer, teer=press.fused_teer, levels={}
    )
    return derive_levels(manifest, trials)


def _compute_still_evidence(
    manifest: Manifest, trials: Sequence[HeldOutScore], is_live: BoolArray, is_held_out: BoolArray
) -> FloatArray:
    raw_scores = stack_raw_scores(manifest, [trial.raw_scores for trial in trials])
    evidence = scores_to_evidence(fuse_scores(manifest, raw_scores)[0])
    # In-sample live scores are biased low; shift them to the held-out mean.
    is_unbiased, is_biased = is_live & is_held_out, is_live & ~is_held_out
    if is_unbiased.any() and is_biased.any():
        evidence[is_biased] += evidence[is_unbiased].mean() - evidence[is_biased].mean()
    return evidence


def _fit_press_member(
    member: PressMember,
    raw_scores: FloatArray,
    still_evidence: FloatArray | None,
    labels: TrialLabels,
    mask: BoolArray,
    target_bpcer: float,
) -> PressMember:
    live_mask, spoof_mask = mask & ~labels.is_spoof, mask & labels.is_spoof
    member = replace(
        member,
        live_mean=float(raw_scores[live_mask].mean()),
        live_std=max(float(raw_scores[live_mask].std()), _MIN_PRESS_STD),
    )
    if still_evidence is not None:
        # Regression would give the press no weight if the stills detect every known spoof, although it
        # exists for unknown ones. Both therefore start with equal weights, each reduced by its own TEER.
        press_weight, still_weight = (
            max(0.05, 1 - 2 * (teer(scores[live_mask], scores[spoof_mask]) or 0))
            for scores in (raw_scores, still_evidence)
        )
        member = replace(
            member,
            weight=press_weight / (press_weight + still_weight) if spoof_mask.any() else member.weight,
            still_mean=float(still_evidence[live_mask].mean()),
            still_std=max(float(still_evidence[live_mask].std()), _MIN_PRESS_STD),
        )
    evidence = combine_press_evidence(member, raw_scores, still_evidence)
    return replace(
        member, evidence_threshold=select_thresholds(evidence, labels, mask, target_bpcer)[DEFAULT_LEVEL]
    )
