"""The interface of a kind of member (`Setting`, `Plan`, `Learner`), and two general-purpose learners."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from raspireader_pad.imaging.specs import CropSpec, ViewSpec, build_region_crop_spec, list_crop_views
from raspireader_pad.imaging.transforms import limit_ppi
from raspireader_pad.profile import PLATEN_PPI, View
from raspireader_pad.training.augmentation import flip_randomly, simulate_drift, vary_skin
from raspireader_pad.training.dataset import RowIndices, TrainingSet
from raspireader_pad.training.optimizers import create_optimizers, step_optimizers, update_learning_rate
from raspireader_pad.training.recipes import Recipe

_PATCH_SIDE = 48
# Patches for each view. The views divide the latency budget of a verdict between them.
_PATCH_COUNT_BY_VIEW_COUNT = {1: 48, 2: 12}
_MAX_CLOSED_FORM_ROWS = 2000  # for each label; enough to estimate a few dozen statistics


@dataclass
class Setting:
    """The input of a planning function, which records any fallback or exclusion in `notes`."""

    inputs: dict[View, ViewSpec]
    recipe: Recipe
    notes: list[str] = field(default_factory=list)

    def select_view(self, member_name: str, *preferred_views: View) -> View:
        """Return the first available view of `preferred_views`, with a note if it is a fallback."""
        view = next(view for view in preferred_views if view in list_crop_views(self.inputs))
        if view != preferred_views[0]:
            self.notes.append(
                f"{member_name} uses the {view} view, as the data has no {preferred_views[0]} view."
            )
        return view

    def get_max_ppi(self, view: View) -> float:
        return limit_ppi(self.inputs[view].ppi) if view in self.inputs else PLATEN_PPI

    def build_region_spec(self, view: View) -> CropSpec:
        return build_region_crop_spec(view, self.recipe.region_side)

    def build_patch_spec(self, view: View) -> CropSpec:
        """Specify small patches from the whole contact area, at the highest available resolution."""
        count = _PATCH_COUNT_BY_VIEW_COUNT[len(self.inputs)]
        return CropSpec(
            view=view, placement="contact", side=_PATCH_SIDE, ppi=self.get_max_ppi(view), count=count
        )


class Learner(ABC):
    """Trains one network in `step_count` steps.

    `scorer` takes uint8 crops shaped (count, side, side, channels). For each crop it returns a logit,
    higher for a spoof, and a feature vector. `checkpoint_components` lists all other state that a
    checkpoint must restore.
    """

    scorer: nn.Module
    step_count: int
    checkpoint_components: Sequence[nn.Module | torch.optim.Optimizer] = ()

    @abstractmethod
    def run_step(self, step: int, rng: np.random.Generator) -> None:
        """Train on one batch. All randomness must come from `rng`."""

    def compute_logits(self, scorer: nn.Module, training_set: TrainingSet, row: int) -> Tensor:
        """Return the logits of one presentation from `scorer`, which is this learner's or a copy of it."""
        return scorer(training_set.read_scoring_crops(row))[0]

    def generate_images(self) -> Tensor | None:
        """Return example outputs of a generative member, with values from -1 to 1."""
        return None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The specification of one member to train.

    With `merge`, the member is cross-fitted: one network is trained with each fold held out, and `merge`
    combines them. Otherwise one network is trained, with fold 0 held out for early stopping. `weight` is
    a one-class member's relative weight in the live-only evidence, and in the whole fusion without spoofs.
    """

    name: str
    crop: CropSpec
    learner: Callable[[TrainingSet], Learner]
    one_class: bool
    merge: Callable[[Sequence[nn.Module]], nn.Module] | None = None
    weight: float = 0.0


class BinaryLearner(Learner):
    """Trains a live/spoof classifier on class-balanced, augmented batches."""

    def __init__(
        self,
        training_set: TrainingSet,
        scorer: nn.Module,
        *,
        step_count: int,
        batch_size: int,
        learning_rate: float,
        filter_learning_rate: float | None = None,
    ) -> None:
        group = training_set.process_group
        self.scorer = scorer.to(group.device).to(memory_format=torch.channels_last)
        self.step_count = math.ceil(step_count * training_set.step_fraction)
        self._training_set, self._crops_per_label = training_set, batch_size // 2
        self._distributed_scorer = group.wrap_network(self.scorer)
        self._optimizers = create_optimizers(self.scorer, learning_rate, filter_learning_rate)
        self.checkpoint_components = self._optimizers

    def run_step(self, step: int, rng: np.random.Generator) -> None:
        training_set = self._training_set
        live_crops = training_set.sample_batch(training_set.live_rows, self._crops_per_label, rng)
        spoof_crops = training_set.sample_batch(training_set.spoof_rows, self._crops_per_label, rng)
        logits, _ = self._distributed_scorer(self._augment_batch(torch.cat([live_crops, spoof_crops]), rng))
        targets = (torch.arange(len(logits), device=logits.device) >= len(live_crops)).float()
        for optimizer in self._optimizers:
            update_learning_rate(optimizer, step / self.step_count)
        step_optimizers(binary_cross_entropy_with_logits(logits, targets), *self._optimizers)

    def _augment_batch(self, crops: Tensor, rng: np.random.Generator) -> Tensor:
        rank_rng = self._training_set.create_rank_rng(rng)
        return simulate_drift(vary_skin(flip_randomly(crops, rank_rng), rank_rng), rank_rng)


class ClosedFormScorer(nn.Module):
    """A scorer whose fitted parameters are buffers, so that `average_buffers` can merge the folds."""

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        features = self.compute_features(crops)
        return self.score_features(features).expand(crops.shape[0]), features.expand(crops.shape[0], -1)

    @abstractmethod
    def compute_features(self, crops: Tensor) -> Tensor:
        """Return one feature vector for the crops of one presentation, or one for each crop."""

    @abstractmethod
    def score_features(self, features: Tensor) -> Tensor:
        """Return a logit for each feature vector."""

    @abstractmethod
    def fit_buffers(self, live_features: Tensor, spoof_features: Tensor) -> None:
        """Set the buffers from features shaped (presentations, vectors, dimension)."""


class ClosedFormLearner(Learner):
    """Fits a `ClosedFormScorer` in one step, on the crops that scoring would use.

    With `add_drift`, each presentation is also used with simulated sensor drift. That suits two-class
    members only: a one-class member would learn to accept noisy spoofs.
    """

    step_count = 1

    def __init__(
        self,
        scorer_factory: Callable[[TrainingSet], ClosedFormScorer],
        training_set: TrainingSet,
        *,
        add_drift: bool = False,
    ) -> None:
        self._drift_options = (False, True) if add_drift else (False,)
        self._training_set = training_set
        self._closed_form_scorer = scorer_factory(training_set).to(training_set.process_group.device)
        self.scorer = self._closed_form_scorer

    @torch.no_grad()
    def run_step(self, step: int, rng: np.random.Generator) -> None:
        live_rows, spoof_rows = self._training_set.live_rows, self._training_set.spoof_rows
        live_features = self._sample_features(live_rows, rng)
        spoof_features = self._sample_features(spoof_rows, rng) if len(spoof_rows) else live_features[:0]
        self._closed_form_scorer.fit_buffers(live_features, spoof_features)

    def compute_logits(self, scorer: nn.Module, training_set: TrainingSet, row: int) -> Tensor:
        # Features cost far more than the logit. Adding them to the cache would let memory grow with the data.
        features = training_set.feature_cache.get((row, False))
        if features is None:
            return super().compute_logits(scorer, training_set, row)
        return self._closed_form_scorer.score_features(features)

    def _sample_features(self, rows: RowIndices, rng: np.random.Generator) -> Tensor:
        features = [
            self._get_features(row, has_drift)
            for row in rng.permutation(rows)[:_MAX_CLOSED_FORM_ROWS].tolist()
            for has_drift in self._drift_options
        ]
        return torch.stack(features).double()

    def _get_features(self, row: int, has_drift: bool) -> Tensor:
        cache = self._training_set.feature_cache
        if (row, has_drift) not in cache:
            crops = self._training_set.read_scoring_crops(row)
            if has_drift:  # seeded by the row, so that it does not matter which fold computes it
                crops = simulate_drift(crops, np.random.default_rng(row), same_sensor=True)
            cache[row, has_drift] = self._closed_form_scorer.compute_features(crops)
        return cache[row, has_drift]


def average_buffers(scorers: Sequence[nn.Module]) -> nn.Module:
    """Return a copy of the first scorer in which each buffer is the mean over `scorers`."""
    merged = copy.deepcopy(scorers[0])
    for name, buffer in merged.named_buffers():
        buffer.copy_(torch.stack([scorer.get_buffer(name) for scorer in scorers]).mean(0))
    return merged


def compute_covariance(observations: Tensor) -> Tensor:
    centred = observations - observations.mean(0)
    return centred.T @ centred / len(observations)
