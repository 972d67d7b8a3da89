"""Compute an evaluation's metrics, warnings and notes from trials."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from raspireader_pad.errors import DataError
from raspireader_pad.evaluation.confidence import bootstrap_teer_interval
from raspireader_pad.evaluation.formatting import format_percent, format_target_rate
from raspireader_pad.evaluation.metrics import (
    BPCER20_APCER,
    FloatArray,
    accepted,
    compute_worst_material_bpcer,
    tdr_at_fdr,
    teer,
)
from raspireader_pad.evaluation.results import (
    ConfidenceBounds,
    Evaluation,
    MaterialMetrics,
    MemberMetrics,
    Provenance,
    TrialCounts,
    UnjudgedSummary,
)
from raspireader_pad.evaluation.score_files import ScoreSet, mark_failures
from raspireader_pad.evaluation.trials import (
    Trial,
    build_spoof_mask,
    collect_scores,
    index_trial_subjects,
    orient_scores,
)
from raspireader_pad.presentation import Label
from raspireader_pad.scoring.error_rates import (
    compute_required_trials,
    estimate_error_rate,
    find_worst_materials,
)
from raspireader_pad.scoring.fitness import assess_fitness, is_apcer_acceptable
from raspireader_pad.scoring.manifest import UNSPECIFIED_MATERIAL, ErrorRate, Manifest
from raspireader_pad.verdict import DEFAULT_LEVEL

MAX_MATERIALS = 200
_MIN_RECOMMENDED_SUBJECTS = 10

RowIndices = NDArray[np.intp]


def evaluate(
    trials: Sequence[Trial],
    *,
    threshold: float | None,
    fdr: float,
    weights: Mapping[str, float] | None = None,
    origin: Provenance | None = None,
    manifest: Manifest | None = None,
) -> Evaluation:
    """Compute every metric that `trials` supports.

    `weights` maps member names to fusion weights. `manifest` is that of the model that judged the trials.
    """
    if not trials:
        raise DataError("there are no presentations to evaluate")
    origin = origin or Provenance()
    scores, is_spoof = orient_scores(collect_scores(trials), origin.higher_means), build_spoof_mask(trials)
    subjects = index_trial_subjects(trials)
    live_rows, spoof_rows = np.flatnonzero(~is_spoof), np.flatnonzero(is_spoof)
    live_scores, spoof_scores = scores[live_rows], scores[spoof_rows]
    material_rows = _group_rows_by_material(trials)

    def measure_error_rate(rows: RowIndices) -> ErrorRate | None:
        if threshold is None or not rows.size:
            return None
        # LivDet, bob.pad and pyeer accept a liveness score that equals the threshold.
        limit = threshold if origin.higher_means == "spoof" else math.nextafter(-threshold, math.inf)
        return estimate_error_rate(accepted(scores[rows], limit) == is_spoof[rows], subjects[rows])

    materials = {
        name: MaterialMetrics(
            count=rows.size,
            unjudged=int(np.isnan(scores[rows]).sum()),
            apcer=measure_error_rate(rows),
            teer=teer(live_scores, scores[rows]),
            tdr_at_fdr=tdr_at_fdr(live_scores, scores[rows], fdr),
        )
        for name, rows in material_rows.items()
    }
    materials = dict(sorted(materials.items(), key=lambda item: _rank_material(item[1])))
    material_rows = {name: material_rows[name] for name in materials}
    apcer_by_material = {name: metrics.apcer for name, metrics in materials.items() if metrics.apcer}
    worst_materials, worst_apcer = find_worst_materials(apcer_by_material)
    bounds = ConfidenceBounds(
        teer=bootstrap_teer_interval(scores, is_spoof, subjects),
        apcer=measure_error_rate(spoof_rows),
        apcer_worst=worst_apcer,
        bpcer=measure_error_rate(live_rows),
    )
    counts = TrialCounts(
        live=live_rows.size,
        spoof=spoof_rows.size,
        live_subjects=np.unique(subjects[live_rows]).size,
        spoof_subjects=np.unique(subjects[spoof_rows]).size,
        without_subject=sum(trial.subject is None for trial in trials),
    )
    evaluation = Evaluation(
        **asdict(origin),
        teer=teer(live_scores, spoof_scores),
        bpcer20=_compute_bpcer20(scores, live_rows, material_rows),
        threshold=threshold,
        apcer=bounds.apcer.value if bounds.apcer else None,
        bpcer=bounds.bpcer.value if bounds.bpcer else None,
        apcer_by_material={name: rate.value for name, rate in apcer_by_material.items()},
        worst_material=next(iter(worst_materials), None),
        worst_materials=worst_materials,
        apcer_worst=worst_apcer.value if worst_apcer else None,
        fdr=fdr,
        tdr_at_fdr=tdr_at_fdr(live_scores, spoof_scores, fdr),
        bounds=bounds,
        counts=counts,
        unjudged=_summarize_unjudged(trials, {"live": counts.live, "spoof": counts.spoof}),
        materials=materials,
        members=list(_evaluate_members(trials, weights or {}, live_rows, spoof_rows, material_rows)),
    )
    fit_for_door, summary = _assess_evaluation(evaluation, manifest)
    return replace(
        evaluation,
        summary=summary,
        fit_for_door=fit_for_door,
        warnings=list(_generate_warnings(evaluation)),
        notes=list(_generate_notes(evaluation)),
    )


def evaluate_score_set(
    score_set: ScoreSet,
    *,
    threshold: float | None,
    fdr: float,
    higher_means: Label | None = None,
    failure_scores: Collection[float] | None = None,
) -> tuple[Evaluation, list[Trial]]:
    """`threshold` is on the file's own scale. `failure_scores` is as for `mark_failures`."""
    trials = mark_failures(score_set, failure_scores)
    origin = Provenance(data=score_set.name, higher_means=higher_means or score_set.higher_means)
    evaluation = evaluate(trials, threshold=threshold, fdr=fdr, origin=origin)
    notes = evaluation.notes
    if higher_means is None and score_set.higher_means == "live":
        notes = [
            "Higher scores mean live, as is usual in this format; --higher-means overrides that.",
            *notes,
        ]
    return replace(evaluation, warnings=[*score_set.warnings, *evaluation.warnings], notes=notes), trials


def _group_rows_by_material(trials: Sequence[Trial]) -> dict[str, RowIndices]:
    rows = defaultdict(list)
    for row, trial in enumerate(trials):
        if trial.label == "spoof":
            rows[trial.material or UNSPECIFIED_MATERIAL].append(row)
    if len(rows) > MAX_MATERIALS:
        raise DataError(
            f"the attacks have {len(rows):,} distinct materials, and the limit is {MAX_MATERIALS}; "
            "a material is a type of attack, such as latex, not the name of one sample"
        )
    return {name: np.array(rows[name]) for name in sorted(rows)}


def _rank_material(metrics: MaterialMetrics) -> tuple[float, float]:
    return -(metrics.apcer.value if metrics.apcer else 0), -(metrics.teer or 0)


def _assess_evaluation(evaluation: Evaluation, manifest: Manifest | None) -> tuple[bool | None, str]:
    """Apply the daemon's gate to the measured rates, and also to those that `manifest` stores."""
    bounds, defect = evaluation.bounds, None
    if manifest:
        stored_apcer = manifest.get_operating_point(evaluation.level or DEFAULT_LEVEL).apcer
        if not is_apcer_acceptable(stored_apcer):
            stored_text = format_percent(stored_apcer.value) if stored_apcer else "unmeasured"
            defect = f"the daemon refuses this model, because its stored APCER is {stored_text}"
    if bounds.apcer_worst is None and not (defect or evaluation.simulated):
        missing = "a threshold" if evaluation.threshold is None else "spoofs"
        return None, f"Fitness for a door cannot be assessed without {missing}."
    return assess_fitness(
        bounds.apcer_worst,
        bounds.bpcer,
        evaluation.worst_materials,
        simulated=bool(evaluation.simulated),
        other_defect=defect,
    )


def _compute_bpcer20(
    scores: FloatArray, live_rows: RowIndices, material_rows: dict[str, RowIndices]
) -> float | None:
    spoofs_by_material = (scores[rows] for rows in material_rows.values())
    return compute_worst_material_bpcer(scores[live_rows], spoofs_by_material, BPCER20_APCER)


def _summarize_unjudged(trials: Sequence[Trial], totals: dict[Label, int]) -> UnjudgedSummary:
    unjudged = [trial for trial in trials if not trial.judged]
    label_counts = Counter(trial.label for trial in unjudged)
    return UnjudgedSummary(
        fraction=len(unjudged) / len(trials),
        count=len(unjudged),
        by_label={label: label_counts[label] for label in totals},
        fraction_by_label={
            label: label_counts[label] / total if total else None for label, total in totals.items()
        },
        by_reason=dict(sorted(Counter(trial.reason for trial in unjudged).items())),
    )


def _evaluate_members(
    trials: Sequence[Trial],
    weights: Mapping[str, float],
    live_rows: RowIndices,
    spoof_rows: RowIndices,
    material_rows: dict[str, RowIndices],
) -> Iterator[MemberMetrics]:
    total_weight = sum(weights.values())
    for name, weight in weights.items():
        scores = collect_scores(trials, name)
        yield MemberMetrics(
            name=name,
            weight_fraction=weight / total_weight if total_weight else None,
            teer=teer(scores[live_rows], scores[spoof_rows]),
            bpcer20=_compute_bpcer20(scores, live_rows, material_rows),
            teer_by_material={
                material: teer(scores[live_rows], scores[rows]) for material, rows in material_rows.items()
            },
        )


def _generate_warnings(evaluation: Evaluation) -> Iterator[str]:
    """Yield the conditions that may invalidate the metrics."""
    total_count, unjudged = evaluation.counts.live + evaluation.counts.spoof, evaluation.unjudged
    if evaluation.overlap:
        yield (
            f"The data overlaps the model's training data in {evaluation.overlap:,} of {total_count:,} "
            "presentations, so the error rates may be too low. Evaluate on other fingers."
        )
    if unjudged.count:
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in unjudged.by_reason.items())
        yield (
            f"Unjudged: {unjudged.count:,} of {total_count:,} presentations ({reasons}). They count as "
            "rejected: an error if live, and a detection if an attack."
        )
    if evaluation.teer is not None and evaluation.teer > 0.5:
        yield (
            f"A TEER of {format_percent(evaluation.teer)} is worse than chance. "
            f"Check the labels, and that higher scores mean {evaluation.higher_means}"
            + ("." if evaluation.model else " (see --higher-means).")
        )


def _generate_notes(evaluation: Evaluation) -> Iterator[str]:
    """Yield the reasons for missing metrics, and the limitations of the sample."""
    counts = evaluation.counts
    if not counts.live:
        yield "There are no live presentations, so only APCER can be measured."
    if not counts.spoof:
        yield "There are no attacks, so only BPCER can be measured."
    if evaluation.threshold is None:
        yield "APCER and BPCER require a threshold: pass --threshold."
    if counts.live and counts.spoof:
        yield from _generate_operating_point_notes(evaluation)
    if counts.without_subject:
        yield (
            f"The subject is missing for {counts.without_subject:,} of the presentations. The bounds treat "
            "those as independent, and are too narrow if any are of the same finger."
        )
    for label, subject_count in ("live", counts.live_subjects), ("spoof", counts.spoof_subjects):
        if 0 < subject_count < _MIN_RECOMMENDED_SUBJECTS:
            yield f"Too few {label} subjects ({subject_count}) to generalise; use the confidence bounds."
    if evaluation.duplicates:
        yield (
            f"Exact duplicates of an earlier presentation: {evaluation.duplicates:,}. "
            "Every copy is counted in the rates."
        )


def _generate_operating_point_notes(evaluation: Evaluation) -> Iterator[str]:
    counts, fdr_text = evaluation.counts, format_target_rate(evaluation.fdr)
    if evaluation.tdr_at_fdr is None:
        yield (
            f"No threshold reaches an FDR of {fdr_text}, because a larger fraction of the live "
            "presentations is unjudged."
        )
    if counts.live < (required_count := compute_required_trials(evaluation.fdr)):
        yield (
            f"The sample is too small for an FDR of {fdr_text}: "
            f"that requires about {required_count:,} live presentations, and it has {counts.live:,}."
        )
    min_material_count = min(material.count for material in evaluation.materials.values())
    if min_material_count < (required_count := compute_required_trials(BPCER20_APCER)):
        yield (
            f"The sample is too small for BPCER20: an APCER of {format_target_rate(BPCER20_APCER)} "
            f"requires about {required_count:,} attacks of each material, and one has {min_material_count:,}."
        )
