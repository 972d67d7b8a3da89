"""Fit the still members' normalisation, fusion and thresholds to held-out scores, and cross-validate them."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from raspireader_pad.evaluation.member_weights import fit_two_class_weights, select_live_only_weights
from raspireader_pad.evaluation.metrics import teer
from raspireader_pad.scoring.fusion import (
    FloatArray,
    compute_live_only_evidence,
    compute_z_scores,
    fuse_scores,
    get_evidence_scale,
)
from raspireader_pad.scoring.levels import (
    BoolArray,
    TrialLabels,
    estimate_upper_quantile,
    measure_operating_point,
    select_thresholds,
    stack_raw_scores,
)
from raspireader_pad.scoring.manifest import HeldOutScore, Manifest, OperatingPoint
from raspireader_pad.verdict import DEFAULT_LEVEL, LEVELS, Level

_MIN_MEMBER_STD = 1e-3
_MIN_VETO_Z_SCORE = 4.0
_VETO_MARGIN = 0.5  # added to the highest live z-score
_LIVE_ONLY_BPCER_FRACTION = 0.5  # of the target BPCER: what the live-only evidence may add to it


def compute_member_teer(name: str, trials: Sequence[HeldOutScore]) -> float | None:
    """Return the TEER of the member `name` on the trials that it was not fitted on."""
    held_out = [trial for trial in trials if name not in trial.in_sample_members]
    live_scores = np.array([trial.raw_scores[name] for trial in held_out if trial.material is None])
    spoof_scores = np.array([trial.raw_scores[name] for trial in held_out if trial.material is not None])
    return teer(live_scores, spoof_scores)


def calibrate_stills(manifest: Manifest, trials: Sequence[HeldOutScore]) -> Manifest:
    """Fit the still members and the levels, and measure each fold with a fit to the other folds."""
    labels = TrialLabels.from_trials(trials)
    manifest, raw_scores = _standardize_members(manifest, trials, ~labels.is_spoof)
    unseen_raw_scores = _stack_unseen_raw_scores(manifest, trials, labels, raw_scores)

    scores = np.zeros(len(trials))
    unseen_scores, thresholds = scores.copy(), {level: scores.copy() for level in LEVELS}
    for fold in np.unique(labels.folds):
        in_fold = labels.folds == fold
        fitted = _fit_fusion(manifest, raw_scores, unseen_raw_scores, labels, ~in_fold)
        scores[in_fold] = fuse_scores(fitted, raw_scores[in_fold])[0]
        if unseen_raw_scores is not None:
            unseen_scores[in_fold] = fuse_scores(fitted, unseen_raw_scores[in_fold])[0]
        for level in LEVELS:
            thresholds[level][in_fold] = fitted.get_threshold(level)

    fitted = _fit_fusion(manifest, raw_scores, unseen_raw_scores, labels, np.ones(len(trials), bool))
    levels = {
        level: measure_operating_point(
            fitted.get_threshold(level),
            scores < thresholds[level],
            labels,
            None if unseen_raw_scores is None else unseen_scores < thresholds[level],
        )
        for level in LEVELS
    }
    return set_error_rates(fitted, levels, scores, labels)


def set_error_rates(
    manifest: Manifest, levels: dict[Level, OperatingPoint], scores: FloatArray, labels: TrialLabels
) -> Manifest:
    """Return `manifest` with `levels`, the default level's rates, and the TEER of the held-out `scores`."""
    default = levels[DEFAULT_LEVEL]
    return replace(
        manifest,
        levels=levels,
        bpcer=default.bpcer,
        apcer=default.apcer,
        unseen_apcer=default.unseen_apcer,
        teer=teer(
            scores[labels.is_held_out & ~labels.is_spoof], scores[labels.is_held_out & labels.is_spoof]
        ),
    )


def _standardize_members(
    manifest: Manifest, trials: Sequence[HeldOutScore], is_live: BoolArray
) -> tuple[Manifest, FloatArray]:
    """Return the manifest with each member's live mean, deviation and TEER, and unbiased raw scores."""
    raw_scores, members = stack_raw_scores(manifest, [trial.raw_scores for trial in trials]), []
    for member, column in zip(manifest.members, raw_scores.T, strict=True):
        is_in_sample = np.array([member.name in trial.in_sample_members for trial in trials])
        mean = float(column[is_live & ~is_in_sample].mean())
        # All live scores are used here, because a few held-out ones may underestimate the variance.
        std = max(float(np.sqrt(np.mean((column[is_live] - mean) ** 2))), _MIN_MEMBER_STD)
        members.append(
            replace(member, live_mean=mean, live_std=std, teer=compute_member_teer(member.name, trials))
        )
        # In-sample live scores are biased low; shift them to the held-out mean to fit the threshold.
        if (is_biased := is_in_sample & is_live).any():
            column[is_biased] += mean - column[is_biased].mean()
    return replace(manifest, members=members), raw_scores


def _stack_unseen_raw_scores(
    manifest: Manifest, trials: Sequence[HeldOutScore], labels: TrialLabels, raw_scores: FloatArray
) -> FloatArray | None:
    """Return the scores of members that never saw each spoof's material; None unless all are known."""
    two_class_names = {member.name for member in manifest.members if not member.one_class}
    spoofs = [trial for trial in trials if trial.material]
    if len(set(labels.materials[labels.is_spoof])) < 2 or not all(
        two_class_names <= trial.unseen_raw_scores.keys() for trial in spoofs
    ):
        return None
    unseen_raw_scores = raw_scores.copy()
    unseen_raw_scores[labels.is_spoof] = stack_raw_scores(
        manifest, [trial.raw_scores | trial.unseen_raw_scores for trial in spoofs]
    )
    return unseen_raw_scores


def _fit_fusion(
    manifest: Manifest,
    raw_scores: FloatArray,
    unseen_raw_scores: FloatArray | None,
    labels: TrialLabels,
    mask: BoolArray,
) -> Manifest:
    """Return `manifest` with the weights, vetoes and thresholds that fit the trials within `mask`."""
    members, scale = manifest.members, get_evidence_scale(manifest)
    if manifest.fusion == "mean":
        weight = 1 / len(members)
        manifest = replace(
            manifest,
            members=[
                replace(member, weight=weight, live_only_weight=0, veto_z_score=None) for member in members
            ],
        )
        evidence = scale.to_evidence(fuse_scores(manifest, raw_scores)[0])
    else:
        z_scores, spoof_mask = compute_z_scores(members, raw_scores), mask & labels.is_spoof
        live, spoof = z_scores[mask & ~labels.is_spoof], z_scores[spoof_mask]
        if unseen_raw_scores is not None:
            spoof = np.concatenate([spoof, compute_z_scores(members, unseen_raw_scores[spoof_mask])])
        weights = fit_two_class_weights(members, live, spoof)
        weights /= max((live @ weights).std(), 0.1)
        evidence = z_scores @ weights
        weighted = [
            replace(member, weight=float(weight)) for member, weight in zip(members, weights, strict=True)
        ]
        manifest = _fit_live_only_evidence(replace(manifest, members=weighted), z_scores, labels, mask)
    thresholds = select_thresholds(evidence, labels, mask, manifest.target_bpcer)
    levels = {level: OperatingPoint(threshold=scale.to_score(thresholds[level])) for level in LEVELS}
    return replace(manifest, threshold=levels[DEFAULT_LEVEL].threshold, levels=levels)


def _fit_live_only_evidence(
    manifest: Manifest, z_scores: FloatArray, labels: TrialLabels, mask: BoolArray
) -> Manifest:
    """Return `manifest` with the live-only weights and limit, and the one-class members' vetoes."""
    live_mask = mask & ~labels.is_spoof
    material_masks = list(labels.build_material_masks(mask).values())
    weights = select_live_only_weights(manifest.members, z_scores, live_mask, material_masks)
    # A sample of few subjects underestimates the variance of the population.
    live, inflation, limit = z_scores[live_mask], 1 + 2 / len(set(labels.subjects[live_mask])), None
    if weights.any():
        weights /= max(compute_live_only_evidence(weights, live).std(), 0.1 * weights.sum())
        evidence = compute_live_only_evidence(weights, live)
        median = float(np.median(evidence))
        quantile = estimate_upper_quantile(evidence, _LIVE_ONLY_BPCER_FRACTION * manifest.target_bpcer)
        limit = median + inflation * (quantile - median)
    # A sum dilutes one extreme member, so each can also reject on its own.
    vetoes = np.maximum(_MIN_VETO_Z_SCORE, inflation * live.max(axis=0) + _VETO_MARGIN)
    members = [
        replace(
            member,
            live_only_weight=float(weight),
            veto_z_score=float(veto) if member.one_class and member.may_veto else None,
        )
        for member, weight, veto in zip(manifest.members, weights, vetoes, strict=True)
    ]
    return replace(manifest, members=members, live_only_limit=limit)
