"""Judge stored presentations in parallel, and evaluate a model on a dataset."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from raspireader_pad.datasets.deduplication import compute_content_digest
from raspireader_pad.datasets.finding import Sample, find_labelled_dataset
from raspireader_pad.datasets.leaks import find_label_leaks
from raspireader_pad.errors import UnscorableError
from raspireader_pad.evaluation.results import Evaluation, Provenance
from raspireader_pad.evaluation.summary import evaluate
from raspireader_pad.evaluation.trials import Trial
from raspireader_pad.parallel import map_ordered
from raspireader_pad.presentation import Presentation
from raspireader_pad.progress import track_progress
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.scoring.manifest import Manifest
from raspireader_pad.verdict import DEFAULT_LEVEL, Level, Result

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SampleResult[T]:
    sample: Sample
    result: Result  # without its image
    comparison_result: Result | None = None  # from the comparison detector
    extracted: T | None = None  # the return value of `extract`; None if the sample failed to load

    @property
    def verdicts_match(self) -> bool:
        """Whether there is a comparison result with the same verdict."""
        return self.comparison_result is not None and self.comparison_result.verdict == self.result.verdict


def judge_samples[T](
    detector: Detector,
    samples: Sequence[Sample],
    comparison_detector: Detector | None = None,
    extract: Callable[[Presentation, SampleResult[T]], T] | None = None,
    level: Level = DEFAULT_LEVEL,
) -> Iterator[SampleResult[T]]:
    """Yield one result per sample, in order. A sample that fails to load gets a `fault`.

    Decoding is slower than scoring, so `extract` is called while the decoded presentation is in memory.
    """

    def build_result(sample: Sample, get_result: Callable[[Detector], Result]) -> SampleResult[T]:
        result = get_result(detector)
        return SampleResult(sample, result, get_result(comparison_detector) if comparison_detector else None)

    def judge_sample(sample: Sample) -> SampleResult[T]:
        try:
            presentation = sample.load()
        except UnscorableError as error:
            return build_result(
                sample,
                partial(
                    Detector.build_error_result, error=error, simulated=sample.meta.simulated, level=level
                ),
            )
        sample_result = build_result(
            sample, lambda scorer: replace(scorer.judge(presentation, level), image=None)
        )
        if extract is None:
            return sample_result
        return dataclasses.replace(sample_result, extracted=extract(presentation, sample_result))

    return track_progress(map_ordered(judge_sample, samples), "Judging", len(samples))


def evaluate_model(
    detector: Detector,
    dataset_path: Path,
    *,
    threshold: float | None,
    fdr: float,
    level: Level = DEFAULT_LEVEL,
    subject_pattern: str | None = None,
) -> tuple[Evaluation, list[Trial]]:
    """Judge every presentation in `dataset_path`. If `threshold` is None, the model's at `level` is used."""
    model, manifest = detector.model, detector.model.manifest
    dataset = find_labelled_dataset(dataset_path, subject_pattern)
    log.info("%s", dataset.subject_summary)
    samples = dataset.samples
    results = list(
        judge_samples(detector, samples, extract=lambda presentation, _: compute_content_digest(presentation))
    )
    digests = [item.extracted for item in results if item.extracted is not None]
    provenance = Provenance(
        data=dataset_path.resolve().name,
        model=model.digest,
        level=level if threshold is None else None,
        simulated=any(item.result.simulated or item.sample.meta.simulated for item in results),
        duplicates=len(digests) - len(set(digests)),
        overlap=sum(digest in model.training_digests for digest in digests),
    )
    trials = [_build_trial(item) for item in results]
    evaluation = evaluate(
        trials,
        threshold=manifest.get_threshold(level) if threshold is None else threshold,
        fdr=fdr,
        weights=_compute_member_weights(manifest, trials),
        origin=provenance,
        manifest=manifest,
    )
    notes = [*evaluation.notes, *_describe_unjudged_examples(results)]
    if threshold not in (None, manifest.threshold) and any(
        member.veto_z_score for member in manifest.members
    ):
        notes.append(
            "Vetoes are scaled to the model's own threshold, so a model calibrated to this one "
            "may judge a few presentations differently."
        )
    warnings = [*evaluation.warnings, *find_label_leaks(samples), *dataset.warnings]
    return replace(evaluation, warnings=warnings, notes=notes), trials


def _build_trial(sample_result: SampleResult[str]) -> Trial:
    meta, result = sample_result.sample.meta, sample_result.result
    assert meta.label is not None
    subject = meta.subject or meta.finger
    return Trial(result.score, meta.label, meta.material, subject, result.scores, result.reason.value)


def _compute_member_weights(manifest: Manifest, trials: Sequence[Trial]) -> dict[str, float]:
    """Return the fusion weights by member, including the press member if it scored any trial."""
    weights = {
        member.name: 1.0 if manifest.fusion == "mean" else member.weight for member in manifest.members
    }
    if (press := manifest.press) and any(press.name in trial.scores for trial in trials):
        still_scale = (1 - press.weight) / (sum(weights.values()) or 1)
        return {name: weight * still_scale for name, weight in weights.items()} | {press.name: press.weight}
    return weights


def _describe_unjudged_examples(results: list[SampleResult[str]]) -> list[str]:
    first_by_reason = {item.result.reason: item for item in reversed(results) if item.result.score is None}
    return [
        f"An example of {reason} is {item.sample.path.name}: {item.result.detail}"
        for reason, item in sorted(first_by_reason.items())
    ]
