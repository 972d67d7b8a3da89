"""Estimate a correction of a model's live means, and apply it to the model and its stored scores."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from raspireader_pad.evaluation.score_shift import LiveScores, ScoreShift, estimate_score_shift
from raspireader_pad.scoring.fusion import compute_z_scores, get_evidence_scale
from raspireader_pad.scoring.levels import score_trials, stack_raw_scores
from raspireader_pad.scoring.manifest import HeldOutScore, Manifest, PressMember

_MAX_MEMBER_SHIFT_RATIO = 2.0  # one member's shift counts for the whole model, divided by this
_MIN_PRESS_COUNT, _MIN_PRESS_SUBJECTS = 6, 2


class Correction(NamedTuple):
    """Offsets are in raw score units, and sizes are in standard deviations."""

    offsets: dict[str, float]  # by still member
    press_offset: float | None  # None without a press member, or with too few valid presses
    observed_size: float
    applied_size: float


def estimate_correction(
    manifest: Manifest,
    stored: Sequence[HeldOutScore],
    sample: Sequence[HeldOutScore],
    *,
    is_change_known: bool,
) -> Correction:
    """Compare the live trials of `sample` with those of `stored`."""
    groups = [[trial for trial in trials if not trial.material] for trials in (stored, sample)]
    rejected_fraction = float(np.mean(score_trials(manifest, groups[1]) >= manifest.threshold))
    offsets, press_offset, sizes = {}, None, [(0.0, 0.0)]
    if members := manifest.members:
        weights = np.array([(member.weight, member.live_only_weight) for member in members], float).T
        stored_scores, sample_scores = (_collect_still_scores(manifest, trials) for trials in groups)
        shift = estimate_score_shift(
            stored_scores,
            sample_scores,
            weights,
            rejected_fraction=rejected_fraction,
            is_change_known=is_change_known,
        )
        offsets = {
            member.name: member.live_std * float(z_score)
            for member, z_score in zip(members, shift.correction, strict=True)
        }
        sizes.append(_measure_shift(shift, weights[0].tolist()))
    if press := manifest.press:
        stored_presses, sample_presses = (_collect_press_scores(press, trials) for trials in groups)
        if stored_presses and sample_presses:
            shift = estimate_score_shift(
                stored_presses,
                sample_presses,
                np.ones((1, 1)),
                rejected_fraction=rejected_fraction,
                is_change_known=is_change_known or any(offsets.values()),
            )
            press_offset = press.live_std * float(shift.correction[0])
            sizes.append(_measure_shift(shift, [1]))
    observed_size, applied_size = np.max(sizes, axis=0).tolist()
    return Correction(offsets, press_offset, observed_size, applied_size)


def shift_manifest(manifest: Manifest, stored: Sequence[HeldOutScore], correction: Correction) -> Manifest:
    """Move the live means. The weights, deviations and vetoes stay: a small sample cannot fit them."""
    members = [
        replace(member, live_mean=member.live_mean + correction.offsets[member.name])
        for member in manifest.members
    ]
    press = manifest.press and replace(
        manifest.press, live_mean=manifest.press.live_mean + (correction.press_offset or 0)
    )
    shifted = replace(manifest, members=members, press=press)
    if manifest.fusion != "mean" or not any(correction.offsets.values()):
        return shifted
    # Mean fusion ignores the live means, so its thresholds follow the live scores instead.
    scale, live = get_evidence_scale(manifest), [trial for trial in stored if not trial.material]
    (old_median, old_tail), (new_median, new_tail) = (
        np.quantile(scale.to_evidence(score_trials(manifest, trials)), [0.5, 0.95])
        for trials in (live, [_shift_trial(trial, correction) for trial in live])
    )
    # The members' scores saturate, so a shift also changes the width of the distribution.
    width_ratio = (new_tail - new_median) / max(old_tail - old_median, 1e-9)

    def shift_threshold(threshold: float) -> float:
        return scale.to_score(float(new_median + width_ratio * (scale.to_evidence(threshold) - old_median)))

    levels = {
        level: replace(point, threshold=shift_threshold(point.threshold))
        for level, point in manifest.levels.items()
    }
    return replace(shifted, threshold=shift_threshold(manifest.threshold), levels=levels)


def shift_trials(
    manifest: Manifest, stored: Sequence[HeldOutScore], correction: Correction
) -> list[HeldOutScore]:
    """Return `stored` as the changed reader would score it. `manifest` is the result of `shift_manifest`.

    Live fingers do not show whether spoofs moved with them, so each spoof takes the case that scores lower.
    """
    shifted = [_shift_trial(trial, correction) for trial in stored]
    is_lower = score_trials(manifest, shifted) <= score_trials(manifest, stored)
    return [
        replace(
            moved if lower else trial,
            press=moved.press if (correction.press_offset or 0) < 0 else trial.press,
        )
        if trial.material
        else moved
        for trial, moved, lower in zip(stored, shifted, is_lower, strict=True)
    ]


def _shift_trial(trial: HeldOutScore, correction: Correction) -> HeldOutScore:
    def add_offsets(raw_scores: Mapping[str, float]) -> dict[str, float]:
        return {name: score + correction.offsets.get(name, 0) for name, score in raw_scores.items()}

    return replace(
        trial,
        raw_scores=add_offsets(trial.raw_scores),
        unseen_raw_scores=add_offsets(trial.unseen_raw_scores),
        press=trial.press
        and replace(trial.press, raw_score=trial.press.raw_score + (correction.press_offset or 0)),
    )


def _collect_still_scores(manifest: Manifest, trials: Sequence[HeldOutScore]) -> LiveScores:
    raw_scores = stack_raw_scores(manifest, [trial.raw_scores for trial in trials])
    return LiveScores(compute_z_scores(manifest.members, raw_scores), [trial.subject for trial in trials])


def _collect_press_scores(member: PressMember, trials: Sequence[HeldOutScore]) -> LiveScores | None:
    """Return the scores of the valid presses, or None if they are too few."""
    valid = [
        (trial.press.raw_score, trial.subject)
        for trial in trials
        if trial.press and trial.press.checks_passed
    ]
    subjects = [subject for _, subject in valid]
    if len(valid) < _MIN_PRESS_COUNT or len(set(subjects)) < _MIN_PRESS_SUBJECTS:
        return None
    return LiveScores(
        (np.array([[score] for score, _ in valid]) - member.live_mean) / member.live_std, subjects
    )


def _measure_shift(shift: ScoreShift, weights: list[float]) -> tuple[float, float]:
    """Return the sizes of the observed shift and of the correction."""
    observed, applied = (
        float(max(np.average(magnitudes, weights=weights), magnitudes.max() / _MAX_MEMBER_SHIFT_RATIO))
        for magnitudes in np.abs(shift)
    )
    return observed, applied
