"""The one-class paper's baselines, and their comparison with a recipe on a train/test split."""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import quote

import cv2
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM
from threadpoolctl import threadpool_limits

from raspireader_pad.datasets.deduplication import compute_content_digest
from raspireader_pad.datasets.finding import Sample
from raspireader_pad.descriptors.still import TEXTURES, describe_still, learn_bsif_filters
from raspireader_pad.errors import DataError, UnscorableError
from raspireader_pad.evaluation.metrics import FloatArray, teer
from raspireader_pad.evaluation.protocols import Split
from raspireader_pad.evaluation.results import Evaluation, Provenance
from raspireader_pad.evaluation.summary import evaluate
from raspireader_pad.evaluation.trials import Trial
from raspireader_pad.experiments.schema import ExperimentConfig
from raspireader_pad.imaging.preprocessing import PreprocessedPresentation
from raspireader_pad.imaging.specs import build_region_crop_spec
from raspireader_pad.parallel import map_ordered
from raspireader_pad.presentation import Image, Presentation
from raspireader_pad.profile import View
from raspireader_pad.progress import track_progress
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.training.dataset import Partition
from raspireader_pad.training.pipeline import train_model
from raspireader_pad.training.recipes import Recipe

log = logging.getLogger(__name__)

# By feature name: the vector of one presentation, or a matrix with a row for each presentation.
FeatureSet = Mapping[str, NDArray[np.float32]]
FeatureExtractor = Callable[[PreprocessedPresentation], FeatureSet]
CandidateFactory = Callable[[FloatArray], list[Any]]  # unfitted estimators for a matrix of live features

TEXTURE_SVM = "Texture + OCSVM"
BINARY_CNN = "Binary CNN"
GAN_FEATURE_SVM = "GAN features + OCSVM"
GAN_FEATURE_GMM = "GAN features + GMM"

_BSIF_TRAINING_COUNT = 24  # presentations
_LATENCY_SAMPLE_COUNT = 15


def build_texture_extractor(presentations: Sequence[PreprocessedPresentation], seed: int) -> FeatureExtractor:
    """Build an extractor of five texture descriptors for each view, learning BSIF from `presentations`."""

    def get_region(preprocessed: PreprocessedPresentation, view: View) -> Image:
        return preprocessed.get_crops(build_region_crop_spec(view)).squeeze()

    bsif_filters = {
        view: learn_bsif_filters([get_region(preprocessed, view) for preprocessed in presentations], seed)
        for view in presentations[0].rectified_views
    }
    return lambda preprocessed: {
        f"{name}_{view}": describe_still(get_region(preprocessed, view), name, filters=filters).astype(
            np.float32
        )
        for view, filters in bsif_filters.items()
        for name in TEXTURES
    }


def build_discriminator_extractor(detector: Detector) -> FeatureExtractor:
    """Build an extractor of the 128 features of each view's discriminator."""
    members = [
        member for member in detector.model.manifest.members if member.name == f"gan_{member.crop.view}"
    ]
    return lambda preprocessed: {
        member.name: detector.networks[member.name].compute_features(preprocessed.get_crops(member.crop))[0]
        for member in members
    }


def build_svm_candidates(live_features: FloatArray) -> list[Any]:
    gammas = np.array([0.1, 1, 4]) / live_features.shape[1]
    return [
        make_pipeline(StandardScaler(), OneClassSVM(nu=nu, gamma=gamma))
        for nu in (0.05, 0.3)
        for gamma in gammas
    ]


def build_gmm_candidates(live_features: FloatArray, seed: int) -> list[Any]:
    pca_dimension = max(1, min(32, len(live_features) // 4))
    return [
        make_pipeline(
            StandardScaler(),
            PCA(pca_dimension, svd_solver="full"),
            GaussianMixture(component_count, reg_covar=1e-2, random_state=seed),
        )
        for component_count in (1, 2, 4)
        if component_count <= len(live_features)
    ]


class OneClassEnsemble:
    """For each feature, the candidate with the lowest validation TEER. The score is their mean z-score."""

    def __init__(
        self,
        candidate_factory: CandidateFactory,
        training_live: FeatureSet,
        validation_live: FeatureSet,
        validation_spoof: FeatureSet,
    ) -> None:
        self._estimators = {}
        for name, features in training_live.items():
            candidates = [
                candidate.fit(features.astype(np.float64))
                for candidate in candidate_factory(features.astype(np.float64))
            ]
            live_scores = [
                _compute_anomaly_score(candidate, validation_live[name]) for candidate in candidates
            ]
            teers = [
                teer(scores, _compute_anomaly_score(candidate, validation_spoof[name])) or 0
                for candidate, scores in zip(candidates, live_scores, strict=True)
            ]
            best_index = int(np.argmin(teers))
            best_scores = live_scores[best_index]
            self._estimators[name] = candidates[best_index], best_scores.mean(), best_scores.std() or 1

    def compute_score(self, features: FeatureSet) -> float:
        z_scores = [
            (_compute_anomaly_score(estimator, features[name]) - live_mean) / live_std
            for name, (estimator, live_mean, live_std) in self._estimators.items()
        ]
        return float(np.mean(z_scores))


def _compute_anomaly_score(estimator: Any, features: NDArray[np.float32]) -> FloatArray:
    return -estimator.score_samples(np.atleast_2d(features).astype(np.float64))


class ScoredSample(NamedTuple):
    sample: Sample
    scores: dict[str, float | None]  # by method and by member of the recipe; empty if unscorable
    discriminator_features: FeatureSet
    in_training_data: bool
    reason: str


@dataclass(frozen=True)
class ComparisonResult:
    evaluations: dict[str, Evaluation]  # by method and by member of the recipe
    scored_samples: list[ScoredSample]
    notes: list[str]


def format_recipe_method(config: ExperimentConfig) -> str:
    """Return the method name of the recipe under test."""
    return f"Recipe {config.recipe_name}"


class BaselineComparison:
    """The recipe and every baseline, which the constructor trains on `split.train`."""

    def __init__(self, config: ExperimentConfig, split: Split) -> None:
        self._config, self._split = config, split
        self._recipe_method = format_recipe_method(config)
        self.detector = self._train_detector("recipe", config.recipe)
        cnn_recipe = replace(config.recipe, members=("mobilenet",), fusion="mean")
        self._cnn_detector = self._train_detector("cnn", cnn_recipe)

        partition = Partition([sample.meta for sample in split.train], config.seed, cross_fitted=False)
        validation_rows = partition.sample_validation_rows()
        assert validation_rows is not None  # every split has training spoofs, and fold 0 is assigned first
        training_live_rows, _ = partition.get_training_rows(0)
        # Training live, validation live and validation spoof: the arguments of `OneClassEnsemble`.
        subsets = [[split.train[row] for row in rows] for rows in (training_live_rows, *validation_rows)]

        training_live = self._map_preprocessed(lambda preprocessed: preprocessed, subsets[0])
        bsif_presentations = list(islice(training_live, _BSIF_TRAINING_COUNT))
        self._extract_textures = build_texture_extractor(bsif_presentations, config.seed)
        self._texture_ensemble = OneClassEnsemble(
            build_svm_candidates,
            *(self._stack_features(subset, self._extract_textures) for subset in subsets),
        )

        self._extract_gan_features = build_discriminator_extractor(self.detector)
        gan_features = [self._stack_features(subset, self._extract_gan_features) for subset in subsets]
        candidate_factories: dict[str, CandidateFactory] = {
            GAN_FEATURE_SVM: build_svm_candidates,
            GAN_FEATURE_GMM: partial(build_gmm_candidates, seed=config.seed),
        }
        self._gan_feature_ensembles = {
            method: OneClassEnsemble(factory, *gan_features)
            for method, factory in candidate_factories.items()
            if gan_features[0]  # empty if the recipe has no discriminator
        }

    def evaluate_methods(self) -> ComparisonResult:
        """Evaluate every method, and every member of the recipe, on `split.test`."""
        test_samples, manifest = self._split.test, self.detector.model.manifest
        pending_scores = map_ordered(self._score_sample, test_samples)
        scored_samples = list(
            track_progress(pending_scores, f"Testing {self._split.name}", len(test_samples))
        )
        thresholds = {
            self._recipe_method: manifest.threshold,
            BINARY_CNN: self._cnn_detector.model.manifest.threshold,
        }
        methods = [TEXTURE_SVM, BINARY_CNN, self._recipe_method, *self._gan_feature_ensembles]
        overlap_count = sum(scored.in_training_data for scored in scored_samples)
        provenance = Provenance(simulated=self._config.simulated, overlap=overlap_count)
        evaluations = {
            method: evaluate(
                [_build_trial(scored, method) for scored in scored_samples],
                threshold=thresholds.get(method),
                fdr=self._config.fdr,
                origin=provenance,
            )
            for method in methods + [member.name for member in manifest.members]
        }
        recipe_evaluation = evaluations[self._recipe_method]
        notes = [*recipe_evaluation.warnings, *recipe_evaluation.notes, *manifest.notes]
        return ComparisonResult(evaluations, scored_samples, notes)

    def measure_latency_ms(self, scorable_samples: Sequence[Sample]) -> dict[str, float]:
        """Return each main method's median time from decoded frames to a score, on one thread."""
        methods: dict[str, Callable[[Presentation], object]] = {
            TEXTURE_SVM: lambda presentation: self._score_textures(self.detector.preprocess(presentation)),
            BINARY_CNN: self._cnn_detector.judge,
            self._recipe_method: self.detector.judge,
        }
        latencies_ms, previous_thread_count = defaultdict(list), cv2.getNumThreads()
        cv2.setNumThreads(1)
        with threadpool_limits(1):
            for presentation in (sample.load() for sample in scorable_samples[:_LATENCY_SAMPLE_COUNT]):
                for method, score_presentation in methods.items():
                    start_time = time.perf_counter()
                    score_presentation(presentation)
                    latencies_ms[method].append(1000 * (time.perf_counter() - start_time))
        cv2.setNumThreads(previous_thread_count)
        return {method: statistics.median(values) for method, values in latencies_ms.items()}

    def _train_detector(self, suffix: str, recipe: Recipe) -> Detector:
        config, split = self._config, self._split
        prefix = quote(split.name.replace(" ", "-"), safe="", errors="surrogateescape")
        model_directory = config.work_directory / f"{prefix}-{suffix}"
        if not model_directory.exists():  # a resumed experiment reuses its completed models
            log.info("%r: training the %s model", split.name, suffix)
            train_model(
                split.train, model_directory, recipe, recipe_name=config.recipe_name, seed=config.seed
            )
        return Detector(model_directory)

    def _map_preprocessed[T](
        self, function: Callable[[PreprocessedPresentation], T], samples: Sequence[Sample]
    ) -> Iterator[T]:
        """Preprocess each sample and apply `function`, skipping unscorable samples."""

        def process_sample(sample: Sample) -> T | None:
            try:
                return function(self.detector.preprocess(sample.load()))
            except UnscorableError:
                return None  # training has already logged it

        values = track_progress(map_ordered(process_sample, samples), "Fitting the baselines", len(samples))
        return (value for value in values if value is not None)

    def _stack_features(self, samples: Sequence[Sample], extractor: FeatureExtractor) -> FeatureSet:
        feature_sets = list(self._map_preprocessed(extractor, samples))
        if not feature_sets:
            raise DataError(
                f"{self._split.name}: all {len(samples)} presentations of a training or validation subset "
                "are unscorable"
            )
        return {name: np.stack([features[name] for features in feature_sets]) for name in feature_sets[0]}

    def _score_textures(self, preprocessed: PreprocessedPresentation) -> float:
        return self._texture_ensemble.compute_score(self._extract_textures(preprocessed))

    def _score_sample(self, sample: Sample) -> ScoredSample:
        try:
            presentation = sample.load()
            preprocessed = self.detector.preprocess(presentation)
        except UnscorableError as error:
            return ScoredSample(sample, {}, {}, False, error.reason.value)
        result, gan_features = self.detector.judge(presentation), self._extract_gan_features(preprocessed)
        scores = {
            TEXTURE_SVM: self._score_textures(preprocessed),
            BINARY_CNN: self._cnn_detector.judge(presentation).score,
            self._recipe_method: result.score,
            **{
                method: ensemble.compute_score(gan_features)
                for method, ensemble in self._gan_feature_ensembles.items()
            },
            **result.scores,
        }
        in_training_data = compute_content_digest(presentation) in self.detector.model.training_digests
        return ScoredSample(sample, scores, gan_features, in_training_data, result.reason.value)


def _build_trial(scored: ScoredSample, method: str) -> Trial:
    meta = scored.sample.meta
    assert meta.label is not None
    return Trial(scored.scores.get(method), meta.label, meta.material, meta.subject, reason=scored.reason)
