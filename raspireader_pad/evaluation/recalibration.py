"""Calibrate a trained model to new captures. The networks are unchanged, so PyTorch is unused.

The model's stored scores are the anchor. New live fingers can only shift it, and are never added to it, so
neither a small or biased sample nor repeated calibration changes the shape of the live distribution.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from raspireader_pad.datasets.finding import Sample
from raspireader_pad.datasets.splits import index_subjects
from raspireader_pad.errors import DataError, ModelError
from raspireader_pad.evaluation.anchoring import Correction, estimate_correction, shift_manifest, shift_trials
from raspireader_pad.evaluation.calibration import calibrate_stills, compute_member_teer, set_error_rates
from raspireader_pad.evaluation.calibration_notes import (
    describe_comparison,
    describe_correction,
    describe_limitations,
)
from raspireader_pad.evaluation.calibration_sample import ScoredSample, score_new_samples
from raspireader_pad.evaluation.press_calibration import calibrate_press
from raspireader_pad.profile import Profile
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.scoring.levels import TrialLabels, measure_operating_point, score_trials
from raspireader_pad.scoring.manifest import FORMAT_VERSION, ErrorComparison, HeldOutScore, Manifest
from raspireader_pad.scoring.model import Model
from raspireader_pad.scoring.reader_identity import (
    describe_build_difference,
    describe_reader_difference,
    is_same_setup,
)
from raspireader_pad.verdict import LEVELS

_MIN_SUBJECTS, _MIN_LIVE_COUNT, _MIN_SPOOF_COUNT = 2, 6, 8
_MIN_AGREEMENT_SUBJECTS = 8  # to show that another reader, or other settings, give the same scores
_MAX_SCORE_SHIFT = 1.5  # in standard deviations; variation between subjects stays below it


def recalibrate_model(
    detector: Detector, samples: Sequence[Sample], target_bpcer: float | None = None
) -> Model:
    """Return the detector's model, calibrated to those of `samples` that it was not trained on."""
    notes: list[str] = []
    scored = score_new_samples(detector, samples, notes)
    return recalibrate_from_scores(detector.model, scored, target_bpcer, notes)


def recalibrate_from_scores(
    model: Model,
    scored: Sequence[ScoredSample],
    target_bpcer: float | None = None,
    exclusion_notes: Sequence[str] = (),
) -> Model:
    """Return `model` with corrected live means, new error rates and calibration notes."""
    original, notes = model.manifest, list(exclusion_notes)
    if all(trial.material for trial in model.held_out):
        raise ModelError("the model has no stored live scores to anchor a calibration to; train it again")
    manifest, trials, sample, is_comparable = original, model.held_out, [], True
    if scored:
        profile, scored = _select_reader(original, scored, notes)
        sample = _build_trials(model.held_out, scored)
        manifest, trials, is_comparable = _correct_scores(model, profile, scored, sample, notes)
    else:
        notes.append("No presentation was new to the model, so its stored held-out scores were used instead.")
    stored_spoofs = [trial for trial in trials if trial.material]

    new_spoofs = _select_new_spoofs(sample, stored_spoofs, notes)
    trials = [*trials, *new_spoofs]
    if manifest.members:
        # After a large shift, only the sample shows how live fingers score.
        live = [trial for trial in [*(trials if is_comparable else []), *sample] if not trial.material]
        manifest = _measure_stills(manifest, [*live, *stored_spoofs, *new_spoofs], is_comparable)
    manifest = _refit_fusion(manifest, trials, new_spoofs, target_bpcer or manifest.target_bpcer, notes)
    manifest = calibrate_press(manifest, _select_press_trials(trials, sample))

    comparison = _compare_models(
        original, manifest, sample, [trial for trial in model.held_out if trial.material], stored_spoofs
    )
    notes = [*describe_comparison(comparison), *notes, *describe_limitations(manifest)]
    manifest = replace(manifest, apcer_notes=[], calibration_notes=notes, calibration_comparison=comparison)
    return dataclasses.replace(
        model, manifest=manifest, held_out=trials, digest="", stored_format=FORMAT_VERSION
    )


def _select_reader(
    manifest: Manifest, scored: Sequence[ScoredSample], notes: list[str]
) -> tuple[Profile | None, Sequence[ScoredSample]]:
    """Return the profile of the last live sample and that reader's samples, which must be enough."""
    profiles = [item.profile for item in scored if item.profile and not item.material]
    profile = manifest.profile and (profiles[-1] if profiles else manifest.profile)
    selected = [
        item
        for item in scored
        if not (profile and item.profile and describe_reader_difference(item.profile, profile))
    ]
    if excluded_count := len(scored) - len(selected):
        notes.append(f"Excluded {excluded_count} presentations from another reader than the last live one's.")
    subjects = [item.subject for item in selected if not item.material]
    found = f"{len(subjects)} presentations of {len(set(subjects))} subjects"
    if len(subjects) < _MIN_LIVE_COUNT or len(set(subjects)) < _MIN_SUBJECTS:
        raise DataError(
            f"calibration requires at least {_MIN_LIVE_COUNT} live presentations of {_MIN_SUBJECTS} subjects "
            f"that the model was not trained on, and found {found}. {' '.join(notes)}".strip()
        )
    notes.insert(0, f"The live sample has {found}.")
    return profile, selected


def _build_trials(stored: Sequence[HeldOutScore], scored: Sequence[ScoredSample]) -> list[HeldOutScore]:
    """Number the new subjects after the stored ones, and distribute them over the stored folds."""
    first_subject = max(trial.subject for trial in stored) + 1
    folds = sorted({trial.fold for trial in stored})
    return [
        HeldOutScore(
            subject=first_subject + subject,
            fold=folds[subject % len(folds)],
            material=item.material,
            raw_scores=item.raw_scores,
            press=item.press,
        )
        for item, subject in zip(
            scored, index_subjects(item.subject for item in scored).tolist(), strict=True
        )
    ]


def _correct_scores(
    model: Model,
    profile: Profile | None,
    scored: Sequence[ScoredSample],
    sample: list[HeldOutScore],
    notes: list[str],
) -> tuple[Manifest, list[HeldOutScore], bool]:
    """Return the shifted manifest and stored trials, and whether the stored spoofs still apply."""
    original, live = model.manifest, [item for item in scored if not item.material]
    is_new_setup = bool(original.profile and profile and not is_same_setup(original.profile, profile))
    # A model has rejected nobody on another reader, so that sample cannot be a selection of its errors.
    is_new_reader = bool(
        original.profile and profile and describe_reader_difference(original.profile, profile)
    )
    correction = estimate_correction(original, model.held_out, sample, is_change_known=is_new_reader)
    notes.append(describe_correction(correction, _MAX_SCORE_SHIFT))
    manifest = shift_manifest(original, model.held_out, correction)
    trials = shift_trials(manifest, model.held_out, correction)
    change = _find_invalidating_change(original, profile, live, correction, is_new_setup=is_new_setup)
    if spoof_count := sum(bool(trial.material) for trial in trials):
        notes.append(
            f"The earlier attack error rates are invalidated, because {change}."
            if change
            else f"The model's {spoof_count} stored spoof scores still apply, and count in APCER."
        )
    if change:
        trials = [trial for trial in trials if not trial.material]
    if original.press and correction.press_offset is None and (is_new_setup or correction.applied_size):
        notes.append("With too few valid presses, the press member's error rates are invalidated.")
        trials = [replace(trial, press=None) if trial.material else trial for trial in trials]
    simulated = original.simulated or any(item.simulated for item in scored)
    if correction.applied_size:
        levels = {level: replace(point, unseen_apcer=None) for level, point in manifest.levels.items()}
        manifest = replace(manifest, levels=levels)
    return replace(manifest, profile=profile, simulated=simulated), trials, not change


def _find_invalidating_change(
    manifest: Manifest,
    profile: Profile | None,
    live: list[ScoredSample],
    correction: Correction,
    *,
    is_new_setup: bool,
) -> str | None:
    """Return why the stored spoof scores do not apply to the reader that captured `live`, if they do not."""
    if any(item.simulated != manifest.simulated for item in live):
        return "real and simulated data are not comparable"
    if manifest.profile and profile and (difference := describe_build_difference(manifest.profile, profile)):
        return f"the reader is of another build: {difference}"
    if is_new_setup and (subject_count := len({item.subject for item in live})) < _MIN_AGREEMENT_SUBJECTS:
        return (
            "the captures come from another reader or other settings, and comparing their scores requires "
            f"{_MIN_AGREEMENT_SUBJECTS} subjects, not {subject_count}"
        )
    if (is_new_setup or correction.applied_size) and correction.observed_size > _MAX_SCORE_SHIFT:
        return (
            f"live scores shifted by {correction.observed_size:.1f} standard deviations "
            f"(limit {_MAX_SCORE_SHIFT})"
        )
    return None


def _select_new_spoofs(
    sample: list[HeldOutScore], stored_spoofs: list[HeldOutScore], notes: list[str]
) -> list[HeldOutScore]:
    """Return the spoofs of `sample` that are not stored yet, or none if they are too few for an APCER."""
    stored_keys = {(*trial.raw_scores.values(), trial.press) for trial in stored_spoofs}
    spoofs = [
        trial
        for trial in sample
        if trial.material and (*trial.raw_scores.values(), trial.press) not in stored_keys
    ]
    if not stored_spoofs and 0 < len(spoofs) < _MIN_SPOOF_COUNT:
        notes.append(f"APCER requires at least {_MIN_SPOOF_COUNT} spoofs, and the sample has {len(spoofs)}.")
        return []
    return spoofs


def _select_press_trials(trials: list[HeldOutScore], sample: list[HeldOutScore]) -> list[HeldOutScore]:
    """Drop spoofs that are too few for an APCER. With no trials, the press member keeps its parameters."""
    if sum(bool(trial.material and trial.press) for trial in trials) >= _MIN_SPOOF_COUNT:
        return trials
    if sample and not any(trial.press for trial in sample):
        return []
    return [trial for trial in trials if not trial.material]


def _measure_stills(manifest: Manifest, trials: list[HeldOutScore], is_comparable: bool) -> Manifest:
    """Return `manifest` with the error rates of `trials` at its thresholds."""
    labels, scores, levels = TrialLabels.from_trials(trials), score_trials(manifest, trials), {}
    for level in LEVELS:
        threshold, stored = manifest.get_threshold(level), manifest.get_operating_point(level)
        point = measure_operating_point(threshold, scores < threshold, labels)
        if is_comparable and point.apcer and stored.apcer:
            # The thresholds were fitted to the stored spoofs, so only their stored rate is cross-validated.
            worse = stored if stored.apcer.value > point.apcer.value else point
            point = replace(worse, threshold=threshold, bpcer=point.bpcer, unseen_apcer=stored.unseen_apcer)
        levels[level] = point
    members = [replace(member, teer=compute_member_teer(member.name, trials)) for member in manifest.members]
    return set_error_rates(replace(manifest, members=members), levels, scores, labels)


def _refit_fusion(
    manifest: Manifest,
    trials: list[HeldOutScore],
    new_spoofs: list[HeldOutScore],
    target_bpcer: float,
    notes: list[str],
) -> Manifest:
    """Fit the weights and thresholds again for a new target, or if that rejects more of `new_spoofs`."""
    retargeted = replace(manifest, target_bpcer=target_bpcer)
    if not manifest.members:
        return retargeted
    if target_bpcer != manifest.target_bpcer:
        notes.append("The weights and thresholds were fitted again, for the new target BPCER.")
        return calibrate_stills(retargeted, trials)
    if not _count_errors(manifest, new_spoofs):
        return manifest
    refitted, spoofs = calibrate_stills(manifest, trials), [trial for trial in trials if trial.material]
    if any(
        _count_errors(refitted, group) >= _count_errors(manifest, group) for group in (new_spoofs, spoofs)
    ):
        return manifest
    notes.append("The weights and thresholds were fitted again, to reject more of the sample's spoofs.")
    return refitted


def _count_errors(manifest: Manifest, trials: Sequence[HeldOutScore]) -> int:
    is_accepted = score_trials(manifest, trials) < manifest.threshold
    return int(np.sum(is_accepted == [bool(trial.material) for trial in trials]))


def _compare_models(
    before: Manifest,
    after: Manifest,
    sample: list[HeldOutScore],
    stored_spoofs: list[HeldOutScore],
    shifted_spoofs: list[HeldOutScore],
) -> dict[str, ErrorComparison]:
    """Count both models' errors on the same presentations. `shifted_spoofs` is empty if invalidated."""
    live = [trial for trial in sample if not trial.material]
    spoofs = [trial for trial in sample if trial.material]
    groups = {
        "sample_live": (live, live),
        "sample_spoofs": (spoofs, spoofs),
        "stored_spoofs": (stored_spoofs, shifted_spoofs),
    }
    return {
        name: ErrorComparison(
            count=len(new_trials),
            errors_before=_count_errors(before, old_trials),
            errors_after=_count_errors(after, new_trials),
        )
        for name, (old_trials, new_trials) in groups.items()
        if new_trials
    }
