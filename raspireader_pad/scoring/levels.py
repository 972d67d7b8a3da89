"""Select each level's threshold from held-out evidence, and measure its error rates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from raspireader_pad.scoring.error_rates import estimate_error_rate, find_worst_materials
from raspireader_pad.scoring.fusion import (
    FloatArray,
    apply_logistic,
    fuse_press,
    fuse_scores,
    get_evidence_scale,
)
from raspireader_pad.scoring.manifest import ErrorRate, HeldOutScore, Manifest, OperatingPoint
from raspireader_pad.verdict import DEFAULT_LEVEL, LEVELS, Level

BoolArray = NDArray[np.bool_]

_MIN_TAIL_COUNT = 20
_MAX_TAIL_FRACTION = 0.3
_MAX_TARGET_BPCER = 0.5
_CANDIDATE_COUNT = 200
_MAX_SMOOTHED_COUNT = 5000  # bounds time and memory
_SMOOTHING = 0.25  # of the median absolute deviation of the live evidence


class _ErrorTargets(NamedTuple):
    bpcer_factor: float  # multiplies the model's `target_bpcer`
    bpcer_cost: float  # of a rejected live finger, where an accepted spoof costs 1
    max_bpcer: float  # the most that missing or hard spoofs can cost


_TARGETS: dict[Level, _ErrorTargets] = {
    "convenient": _ErrorTargets(0.25, 3, 0.04),
    "balanced": _ErrorTargets(1, 1, 0.10),
    "strict": _ErrorTargets(2.5, 0.25, 0.20),
}


@dataclass(frozen=True)
class TrialLabels:
    """The labels of held-out scores, as parallel arrays."""

    materials: NDArray[np.str_]  # empty for a live finger
    subjects: NDArray[np.intp]
    folds: NDArray[np.intp]
    is_held_out: BoolArray  # no member was fitted on it

    @classmethod
    def from_trials(cls, trials: Sequence[HeldOutScore]) -> Self:
        return cls(
            np.array([trial.material or "" for trial in trials], np.str_),
            np.array([trial.subject for trial in trials], np.intp),
            np.array([trial.fold for trial in trials], np.intp),
            np.array([not trial.in_sample_members for trial in trials], bool),
        )

    @property
    def is_spoof(self) -> BoolArray:
        return self.materials != ""

    def build_material_masks(self, mask: BoolArray) -> dict[str, BoolArray]:
        """Split the spoofs within `mask` by material."""
        names = np.unique(self.materials[mask & self.is_spoof]).tolist()
        return {name: mask & (self.materials == name) for name in names}


def select_thresholds(
    evidence: FloatArray, labels: TrialLabels, mask: BoolArray, target_bpcer: float
) -> dict[Level, float]:
    """Return each level's threshold on the scale of `evidence`, from the trials within `mask`.

    A threshold starts at the level's target BPCER, and the spoofs can only lower it. Without spoofs it is
    at the level's maximum BPCER, so a lack of data makes a model stricter.
    """
    live, spoof_mask = evidence[mask & ~labels.is_spoof], mask & labels.is_spoof
    # New spoofs score closer to live fingers than those of a few subjects suggest.
    subject_count, median = len(set(labels.subjects[spoof_mask])), np.median(live)
    discounted = np.minimum(evidence, median + (evidence - median) * subject_count / (subject_count + 1))
    materials = [discounted[rows] for rows in labels.build_material_masks(mask).values()]
    pooled_limit = _find_best_trade_off(live, [evidence[spoof_mask]], 1) if materials else np.inf
    thresholds = []
    for targets in _TARGETS.values():
        bpcer = min(_MAX_TARGET_BPCER, target_bpcer * targets.bpcer_factor)
        spoof_limit = _find_best_trade_off(live, materials, targets.bpcer_cost) if materials else -np.inf
        # One material that overlaps the live fingers must not lock everyone out; the gate refuses that model.
        floor = min(estimate_upper_quantile(live, targets.max_bpcer), pooled_limit)
        thresholds.append(min(estimate_upper_quantile(live, bpcer), max(spoof_limit, floor)))
    return dict(zip(LEVELS, np.minimum.accumulate(thresholds).tolist(), strict=True))


def estimate_upper_quantile(values: FloatArray, exceedance: float) -> float:
    """Estimate the value that a new draw exceeds with probability `exceedance`.

    A small sample has no empirical 99th percentile, so an exponential tail is fitted to its largest values.
    """
    tail_fraction = min(_MAX_TAIL_FRACTION, max(exceedance, _MIN_TAIL_COUNT / len(values)))
    tail_start = float(np.quantile(values, 1 - max(tail_fraction, exceedance)))
    if exceedance >= tail_fraction:
        return tail_start
    excess = values[values >= tail_start] - tail_start
    return float(tail_start + max(excess.mean(), 1e-9) * np.log(tail_fraction / exceedance))


def measure_operating_point(
    threshold: float, is_accepted: BoolArray, labels: TrialLabels, is_unseen_accepted: BoolArray | None = None
) -> OperatingPoint:
    """Measure the error rates of the held-out trials. `is_unseen_accepted` is leave-one-material-out."""
    live_mask = labels.is_held_out & ~labels.is_spoof
    bpcer = (
        estimate_error_rate(~is_accepted[live_mask], labels.subjects[live_mask]) if live_mask.any() else None
    )
    materials, apcer = _measure_worst_materials(is_accepted, labels)
    return OperatingPoint(
        threshold=threshold,
        bpcer=bpcer,
        apcer=apcer,
        worst_material=next(iter(materials), None),
        worst_materials=materials,
        unseen_apcer=None
        if is_unseen_accepted is None
        else _measure_worst_materials(is_unseen_accepted, labels)[1],
    )


def derive_levels(manifest: Manifest, trials: Sequence[HeldOutScore]) -> Manifest:
    """Add levels around the existing threshold, which becomes `balanced`. No score changes."""
    if not manifest.members:
        trials = [trial for trial in trials if trial.press and trial.press.checks_passed]
    labels = TrialLabels.from_trials(trials)
    if labels.is_spoof.all():
        return manifest
    scores = score_trials(manifest, trials)
    scale = get_evidence_scale(manifest)
    selected = select_thresholds(
        scale.to_evidence(scores), labels, np.ones(len(trials), bool), manifest.target_bpcer
    )
    unordered = replace(
        manifest,
        levels={level: OperatingPoint(threshold=scale.to_score(selected[level])) for level in LEVELS},
    )
    thresholds = {level: unordered.get_threshold(level) for level in LEVELS}
    levels = {
        level: measure_operating_point(threshold, scores < threshold, labels)
        for level, threshold in thresholds.items()
    }
    # The stored rates are cross-validated, so they stay unless one material is worse than the pooled rate.
    balanced = levels[DEFAULT_LEVEL]
    apcer = manifest.apcer and max(
        manifest.apcer, balanced.apcer or manifest.apcer, key=lambda rate: rate.value
    )
    levels[DEFAULT_LEVEL] = replace(balanced, bpcer=manifest.bpcer, apcer=apcer)
    return replace(manifest, levels=levels)


def score_trials(manifest: Manifest, trials: Sequence[HeldOutScore]) -> FloatArray:
    """Return the scores of the stills or, for a press-only model, of the presses; 1 for an invalid press."""
    if manifest.members:
        return fuse_scores(manifest, stack_raw_scores(manifest, [trial.raw_scores for trial in trials]))[0]
    assert manifest.press is not None
    presses = [trial.press if trial.press and trial.press.checks_passed else None for trial in trials]
    raw_scores = [press.raw_score if press else 0 for press in presses]
    scores = fuse_press(manifest.press, manifest.threshold, raw_scores, None)
    return np.where([press is None for press in presses], 1, scores)


def stack_raw_scores(manifest: Manifest, raw_scores: Sequence[Mapping[str, float]]) -> FloatArray:
    """Return an array with a row for each mapping and a column for each still member."""
    rows = [[scores[member.name] for member in manifest.members] for scores in raw_scores]
    return np.array(rows, float).reshape(len(rows), len(manifest.members))


def _find_best_trade_off(live: FloatArray, materials: list[FloatArray], bpcer_cost: float) -> float:
    """Return the threshold that minimises the worst material's APCER plus `bpcer_cost` times the BPCER.

    The APCER is never the larger term. Rates are smoothed, so that between two classes that do not
    overlap, the threshold is in the middle.
    """
    pooled = np.concatenate([live, *materials])
    steps = np.linspace(0, 1, _CANDIDATE_COUNT)
    bandwidth = max(_SMOOTHING * np.median(np.abs(live - np.median(live))), 1e-6)
    # Quantiles are dense where the scores are, and even steps cover the gaps between them.
    candidates = np.union1d(np.quantile(pooled, steps), np.interp(steps, [0, 1], [live.min(), pooled.max()]))

    def measure_rate_below(scores: FloatArray, thresholds: FloatArray) -> FloatArray:
        sample = np.sort(scores)[:: 1 + len(scores) // _MAX_SMOOTHED_COUNT]
        return apply_logistic((thresholds[:, None] - sample) / bandwidth).mean(axis=1)

    bpcer_term = bpcer_cost * measure_rate_below(-live, -candidates)
    apcer = np.max([measure_rate_below(scores, candidates) for scores in materials], axis=0)
    return float(candidates[np.where(apcer <= bpcer_term, apcer + bpcer_term, np.inf).argmin()])


def _measure_worst_materials(
    is_accepted: BoolArray, labels: TrialLabels
) -> tuple[list[str], ErrorRate | None]:
    masks = labels.build_material_masks(labels.is_held_out)
    return find_worst_materials(
        {name: estimate_error_rate(is_accepted[mask], labels.subjects[mask]) for name, mask in masks.items()}
    )
