"""Score the presentations given to `calibrate`, and select those that are new to the model."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from raspireader_pad.datasets.deduplication import (
    compute_clip_digest,
    compute_content_digest,
    drop_duplicates,
    process_samples,
)
from raspireader_pad.datasets.finding import Sample
from raspireader_pad.datasets.metadata import normalize_name
from raspireader_pad.errors import DataError, UnscorableError
from raspireader_pad.evaluation.protocols import get_material
from raspireader_pad.presentation import Presentation
from raspireader_pad.profile import Profile
from raspireader_pad.scoring.detector import Detector, require_finite_scores
from raspireader_pad.scoring.manifest import PRESS_MEMBER_NAME, PressScore
from raspireader_pad.verdict import Reason


class ScoredSample(Struct, frozen=True, kw_only=True):
    subject: str
    material: str | None  # None for a live finger
    raw_scores: dict[str, float]
    press: PressScore | None = None
    profile: Profile | None = None
    simulated: bool = False
    in_training_data: bool = False


def score_new_samples(detector: Detector, samples: Sequence[Sample], notes: list[str]) -> list[ScoredSample]:
    """Score `samples`, without duplicates and training subjects. Append each exclusion to `notes`."""
    failures: list[tuple[Sample, UnscorableError]] = []
    scored = list(
        process_samples(
            samples,
            lambda sample: _load_and_score(detector, sample),
            description="Scoring",
            on_error=lambda sample, error: failures.append((sample, error)),
            keep_duplicates=True,
        )
    )
    if failures:
        sample, error = failures[0]
        if not scored:
            raise DataError(
                f"the model can score none of the {len(samples)} presentations; {sample.path.name}: {error}"
            )
        notes.append(f"Excluded {len(failures)} presentations that could not be scored ({error.reason}).")

    # The scores of a training subject are biased even on new images.
    training_subjects = {item.value.subject for item in scored if item.value.in_training_data}
    held_out = [item for item in scored if item.value.subject not in training_subjects]
    if training_subjects:
        excluded_count = len(scored) - len(held_out)
        notes.append(f"Excluded {excluded_count} presentations of subjects in the training data.")
    distinct = [item.value for item in drop_duplicates(held_out)]
    if duplicate_count := len(held_out) - len(distinct):
        notes.append(f"Excluded {duplicate_count} duplicate presentations.")
    return distinct


def score_presentation(detector: Detector, sample: Sample, presentation: Presentation) -> ScoredSample:
    """Score `presentation`, which has the metadata of `sample`. Raises `UnscorableError`."""
    has_stills = bool(detector.model.manifest.members)
    raw_scores = detector.compute_raw_scores(detector.preprocess(presentation)) if has_stills else {}
    press = compute_press_score(detector, presentation)
    if not has_stills and not (press and press.checks_passed):
        raise UnscorableError(
            Reason.WRONG_INPUT, "the model scores press clips only, and the presentation has no valid clip"
        )
    if press:
        require_finite_scores({PRESS_MEMBER_NAME: press.raw_score})
    return ScoredSample(
        subject=normalize_name(sample.meta.subject or ""),
        material=get_material(sample),
        raw_scores=raw_scores,
        press=press,
        profile=sample.meta.profile,
        simulated=sample.meta.simulated,
    )


def compute_press_score(detector: Detector, presentation: Presentation) -> PressScore | None:
    """Return the value of `HeldOutScore.press`; None without a press member or a scorable clip."""
    if detector.model.manifest.press is None or presentation.press is None:
        return None
    try:
        preprocessed = detector.preprocess(presentation) if detector.model.manifest.members else None
        raw_score, failures = detector.score_press(presentation, preprocessed)
    except UnscorableError:
        return None
    return PressScore(raw_score=raw_score, checks_passed=not failures)


def _load_and_score(detector: Detector, sample: Sample) -> tuple[str, ScoredSample]:
    """Return the sample's content digest and scores. Raises `UnscorableError`."""
    presentation, training_digests = sample.load(), detector.model.training_digests
    scored, digest = score_presentation(detector, sample, presentation), compute_content_digest(presentation)
    in_training_data = digest in training_digests or bool(
        presentation.press and compute_clip_digest(presentation.press) in training_digests
    )
    return digest, replace(scored, in_training_data=in_training_data)
