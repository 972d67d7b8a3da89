"""Train the press member, an SVM on clip descriptors, with still members or as a model of its own."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from sklearn.svm import SVC

from raspireader_pad.datasets.deduplication import compute_clip_digest, process_samples
from raspireader_pad.datasets.finding import Sample
from raspireader_pad.descriptors import DESCRIPTORS
from raspireader_pad.errors import DataError, UnscorableError
from raspireader_pad.evaluation.press_calibration import calibrate_press
from raspireader_pad.imaging.preprocessing import preprocess_presentation
from raspireader_pad.imaging.press import PreprocessedPress, compute_frame_period
from raspireader_pad.imaging.specs import PRESS_CHECKS, PressCheck, PressSpec
from raspireader_pad.parallel import map_ordered
from raspireader_pad.presentation import Presentation
from raspireader_pad.scoring.fusion import FloatArray
from raspireader_pad.scoring.manifest import FORMAT_VERSION, HeldOutScore, Manifest, PressMember, PressScore
from raspireader_pad.scoring.model import Model
from raspireader_pad.scoring.press import (
    PolynomialSvm,
    compute_press_features,
    compute_press_test_score,
    preprocess_clip,
    standardize_features,
)
from raspireader_pad.training.dataset import Partition, SampleFailure, check_failure_rate
from raspireader_pad.training.recipes import Recipe
from raspireader_pad.training.sensor import SensorSpec, subsample_live

log = logging.getLogger(__name__)

# The paper's interval: two frames at 20 frames a second. Any camera with at least 10 can provide it.
_TARGET_FRAME_INTERVAL_MS = 100
_MIN_SUBSAMPLED_FRAME_COUNT = 10  # so that a short clip keeps every frame
_MAX_CHECK_FAILURE_FRACTION = 0.2
_EMPTY_BASIS = np.zeros(0)


class _ClipFeatures(NamedTuple):
    features: FloatArray
    checks_passed: bool


class TrainedPress(NamedTuple):
    member: PressMember  # uncalibrated
    svm: PolynomialSvm
    scores: dict[int, PressScore]  # out-of-fold, by row
    digests: frozenset[str]
    notes: list[str]


class PressDataset:
    """The descriptor features of the usable clips in `samples`. `rows` holds their indices in `samples`."""

    def __init__(self, samples: Sequence[Sample], sensor: SensorSpec | None, descriptor: str) -> None:
        self._sensor = sensor
        self._notes: list[str] = []
        basis_factory = DESCRIPTORS[descriptor].basis_factory
        self._basis = basis_factory() if basis_factory else _EMPTY_BASIS
        candidate_rows = self._select_clip_rows(samples)
        candidates = [samples[row] for row in candidate_rows]
        self._member = self._configure_member(candidates, descriptor)
        failures: list[SampleFailure] = []

        def record_failure(sample: Sample, error: UnscorableError) -> None:
            log.warning("Skipped the press clip of %r: %s", str(sample.path), error)
            failures.append((sample, error))

        clips = list(
            process_samples(
                candidates,
                self._extract_features,
                description="Extracting press features",
                on_error=record_failure,
            )
        )
        check_failure_rate(candidates, failures, "press clips")
        if excluded_count := len(candidates) - len(clips):
            self._notes.append(f"Training excluded duplicate or unusable press clips: {excluded_count}.")
        self.rows = [candidate_rows[clip.index] for clip in clips]
        self._digests = frozenset(clip.digest for clip in clips)
        self._clips = [clip.value for clip in clips]

    def train_member(self, folds: NDArray[np.int64], is_spoof: NDArray[np.bool_]) -> TrainedPress:
        """Fit the SVM and compute out-of-fold scores. `folds` and `is_spoof` are aligned with `rows`."""
        features = np.array([clip.features for clip in self._clips])
        # A live clip that fails the press checks does not represent a live press.
        is_eligible = is_spoof | [clip.checks_passed for clip in self._clips]
        if (live_fold_count := len(set(folds[is_eligible & ~is_spoof]))) < 2:
            raise DataError(
                "the press member needs valid live presses from more subjects: they cover "
                f"{live_fold_count} folds, expected at least 2; "
                "to train without it, set press = false in a recipe"
            )
        if one_class := len(set(folds[is_spoof])) < 2:
            self._notes.append(
                "The press member is one-class, as two-class training needs spoofs of at least 2 subjects."
            )
            is_eligible &= ~is_spoof
        raw_scores = np.zeros(len(folds))
        for fold in np.unique(folds):
            is_training = is_eligible & (folds != fold)
            fold_svm = fit_svm(features[is_training], is_spoof[is_training])
            raw_scores[folds == fold] = fold_svm.compute_decision(features[folds == fold])
        svm = fit_svm(features[is_eligible], is_spoof[is_eligible], self._basis)
        member = replace(
            self._member,
            one_class=one_class,
            test_score=compute_press_test_score(svm, self._member.descriptor),
            multiply_adds=svm.support_vectors.size,
        )
        scores = {
            row: PressScore(raw_score=round(raw_score, 5), checks_passed=clip.checks_passed)
            for row, raw_score, clip in zip(self.rows, raw_scores.tolist(), self._clips, strict=True)
        }
        return TrainedPress(member, svm, scores, self._digests, self._notes)

    def _select_clip_rows(self, samples: Sequence[Sample]) -> list[int]:
        """Return the rows with a clip, without the scenario "ordinary" if live clips remain."""
        clip_rows = [row for row, sample in enumerate(samples) if sample.inspect_contents().has_press]
        pressure_rows = [row for row in clip_rows if samples[row].meta.scenario != "ordinary"]
        ordinary_count = len(clip_rows) - len(pressure_rows)
        if ordinary_count and has_live_presses([samples[row] for row in pressure_rows]):
            self._notes.append(f"The press member excluded ordinary touches: {ordinary_count}.")
            return pressure_rows
        return clip_rows

    def _configure_member(self, samples: list[Sample], descriptor: str) -> PressMember:
        """Infer the frame size, frame rate, clip length and applicable checks from the live clips."""
        subsample = subsample_live(samples)
        sizes, periods_ms, frame_counts = zip(*_map_usable_clips(_measure_clip, subsample), strict=True)
        period_ms = median(known_periods) if (known_periods := list(filter(None, periods_ms))) else None
        target_step = round(_TARGET_FRAME_INTERVAL_MS / period_ms) if period_ms else 1
        step = max(1, min(target_step, int(median(frame_counts)) // _MIN_SUBSAMPLED_FRAME_COUNT))
        size = Counter(sizes).most_common(1)[0][0]
        spec = PressSpec(size=size, period_ms=period_ms, step=step, median_frame_count=1, checks=PRESS_CHECKS)
        ppi = None if self._sensor else Counter(sample.meta.ppi for sample in subsample).most_common(1)[0][0]
        member = PressMember(
            descriptor=descriptor, clip_spec=spec, ppi=ppi, weight=0.5 if self._sensor else 1
        )

        check_results = _map_usable_clips(partial(self._run_checks, member), subsample)
        frame_counts, failed_checks = zip(*check_results, strict=True)
        spec = replace(
            spec,
            median_frame_count=max(1, int(median(frame_counts))),
            checks=self._select_checks(failed_checks),
        )
        return replace(member, clip_spec=spec)

    def _run_checks(self, member: PressMember, presentation: Presentation) -> tuple[int, list[PressCheck]]:
        """Return the frame count after preprocessing, and the checks that the clip fails."""
        try:
            press = self._preprocess_clip(presentation, member)
        except UnscorableError:
            return 0, list(PRESS_CHECKS)
        return sum(map(len, press.runs)), list(press.failures)

    def _select_checks(self, failed_checks: Sequence[list[PressCheck]]) -> tuple[PressCheck, ...]:
        """Disable the checks that many live clips fail. `failed_checks` has one list for each clip."""
        # A profiled reader keeps every check. Another sensor's clips may not show presses at all.
        if self._sensor and self._sensor.profile:
            return PRESS_CHECKS
        checks = PRESS_CHECKS if self._sensor else PRESS_CHECKS[:2]
        failure_counts = Counter(check for clip_failures in failed_checks for check in clip_failures)
        max_failure_count = _MAX_CHECK_FAILURE_FRACTION * len(failed_checks)
        disabled_checks = [check for check in checks if failure_counts[check] > max_failure_count]
        self._notes += [
            f"The press check '{check}' is disabled, as {failure_counts[check]} of "
            f"{len(failed_checks)} sampled live clips fail it."
            for check in disabled_checks
        ]
        return tuple(check for check in checks if check not in disabled_checks)

    def _extract_features(self, sample: Sample) -> tuple[str, _ClipFeatures]:
        presentation = sample.load()
        press = self._preprocess_clip(presentation, self._member)
        assert presentation.press is not None
        features = compute_press_features(press.runs, self._member.descriptor, self._basis)
        return compute_clip_digest(presentation.press), _ClipFeatures(features, not press.failures)

    def _preprocess_clip(self, presentation: Presentation, member: PressMember) -> PreprocessedPress:
        still_image = None
        if self._sensor:
            still_image = preprocess_presentation(presentation, *self._sensor).processed_image
        return preprocess_clip(presentation, member, still_image)


def _map_usable_clips[T](function: Callable[[Presentation], T], samples: Sequence[Sample]) -> list[T]:
    """Apply `function` to each live sample, skipping unscorable ones. Raise `DataError` if none is left."""

    def process_sample(sample: Sample) -> T | UnscorableError:
        try:
            return function(sample.load())
        except UnscorableError as error:
            return UnscorableError(error.reason, error.detail)  # the traceback would retain the frames

    results = list(map_ordered(process_sample, samples))
    if not (values := [result for result in results if not isinstance(result, UnscorableError)]):
        raise DataError(f"none of {len(samples)} sampled live press clips is usable: {results[0]}")
    return values


def _measure_clip(presentation: Presentation) -> tuple[tuple[int, ...], float | None, int]:
    """Return the sorted frame size, the frame period in milliseconds and the frame count."""
    assert presentation.press is not None
    frames = presentation.press.frames
    return tuple(sorted(frames.shape[1:])), compute_frame_period(presentation.press), len(frames)


def compute_scaling(features: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean and scale for `standardize_features`. The scale is regularised for rare codes."""
    square_roots = standardize_features(features, np.zeros(1), np.ones(1))
    std = square_roots.std(axis=0)
    return square_roots.mean(axis=0), std + 0.1 * std.mean() + 1e-9


def fit_svm(
    features: FloatArray, is_spoof: NDArray[np.bool_], basis: FloatArray = _EMPTY_BASIS
) -> PolynomialSvm:
    """Fit the pressure paper's quadratic SVM. Without spoofs, the result has no support vectors."""
    mean, scale = compute_scaling(features)
    if not is_spoof.any():
        no_support_vectors = np.zeros((0, len(mean)), np.float32)
        return PolynomialSvm(mean, scale, no_support_vectors, np.zeros(0), np.zeros(()), basis)
    standardized = standardize_features(features, mean, scale)
    # One matrix product is far faster than libsvm's own kernel on thousands of features.
    kernel_matrix = (1 + standardized @ standardized.T / len(mean)) ** 2
    svc = SVC(kernel="precomputed", class_weight="balanced").fit(kernel_matrix, is_spoof)
    support_vectors = standardized[svc.support_].astype(np.float32)
    return PolynomialSvm(
        mean, scale, support_vectors, svc.dual_coef_[0], np.asarray(svc.intercept_[0]), basis
    )


def has_live_presses(samples: Sequence[Sample]) -> bool:
    return any(sample.meta.label == "live" and sample.inspect_contents().has_press for sample in samples)


def is_clip_dataset(samples: Sequence[Sample]) -> bool:
    """Return whether more than half of the live samples have a clip and no still view."""
    live_contents = [sample.inspect_contents() for sample in samples if sample.meta.label == "live"]
    clip_only_count = sum(contents.has_press and not contents.has_views for contents in live_contents)
    return 2 * clip_only_count > len(live_contents)


def train_press_only_model(
    samples: Sequence[Sample], recipe: Recipe, *, recipe_name: str, seed: int
) -> Model:
    """Train and calibrate a model whose only member is the press member."""
    clips = PressDataset(samples, None, recipe.press_descriptor)
    metas = [samples[row].meta for row in clips.rows]
    partition = Partition(metas, seed, cross_fitted=True)
    press = clips.train_member(partition.folds, partition.is_spoof)
    subjects, folds = partition.subject_indices.tolist(), partition.folds.tolist()
    held_out = [
        HeldOutScore(subject=subject, fold=fold, material=material, raw_scores={}, press=press.scores[row])
        for row, subject, fold, material in zip(clips.rows, subjects, folds, partition.materials, strict=True)
    ]
    notes = list(press.notes)
    if still_count := sum(not sample.inspect_contents().has_press for sample in samples):
        notes.append(f"Training excluded presentations with no clip: {still_count}.")
    uncalibrated_manifest = Manifest(
        format=FORMAT_VERSION,
        simulated=any(meta.simulated for meta in metas),
        recipe=recipe_name,
        seed=seed,
        inputs={},
        profile=None,
        members=[],
        press=press.member,
        fusion="weighted",
        target_bpcer=recipe.target_bpcer,
        training_data=partition.summary,
        training_notes=notes,
    )
    return Model(calibrate_press(uncalibrated_manifest, held_out), {}, held_out, press.digests, press.svm)
