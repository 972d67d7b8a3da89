"""A linear discriminant on local pattern histograms and texture statistics of the ridges.

The regularised closed-form fit is stable with as few as four spoofed fingers.
"""

from functools import partial

import torch
from torch import Tensor, nn

from raspireader_pad.training.dataset import TrainingSet
from raspireader_pad.training.learner import (
    ClosedFormLearner,
    ClosedFormScorer,
    Plan,
    Setting,
    average_buffers,
    compute_covariance,
)
from raspireader_pad.training.members.texture import TextureStatistics
from raspireader_pad.training.patterns import GradientRunHistogram, RelativeCurvatureHistogram

_SHRINKAGE = 0.05
_MIN_FEATURE_STD = 0.01  # limits the weight of rare patterns, whose frequencies hardly vary


def build_plans(setting: Setting) -> list[Plan]:
    crop_spec = setting.build_patch_spec(setting.select_view("shapes", "processed", "direct"))
    learner = partial(ClosedFormLearner, ShapeDiscriminant, add_drift=True)
    return [Plan(name="shapes", crop=crop_spec, learner=learner, one_class=False, merge=average_buffers)]


class ShapeDiscriminant(ClosedFormScorer):
    weights: Tensor
    bias: Tensor

    def __init__(self, training_set: TrainingSet) -> None:
        super().__init__()
        self.extractors = nn.ModuleList(
            [
                GradientRunHistogram(training_set),
                RelativeCurvatureHistogram(),
                TextureStatistics(training_set),
            ]
        )
        dummy_features = self.compute_features(torch.zeros(1, *training_set.store.crop_shape))
        self.register_buffer("weights", torch.zeros_like(dummy_features[0]))
        self.register_buffer("bias", torch.zeros(1))

    def score_features(self, features: Tensor) -> Tensor:
        return features @ self.weights + self.bias

    def compute_features(self, crops: Tensor) -> Tensor:
        return torch.cat([extractor(crops) for extractor in self.extractors], 1)

    def fit_buffers(self, live_features: Tensor, spoof_features: Tensor) -> None:
        """Fit Fisher's discriminant, scaled so that live scores have mean 0 and a variance of about 1."""
        live_features, spoof_features = live_features[:, 0], spoof_features[:, 0]
        live_covariance = compute_covariance(live_features)
        pooled_covariance = (live_covariance + compute_covariance(spoof_features)) / 2
        covariance = pooled_covariance + torch.diag(
            _SHRINKAGE * (live_covariance.diag() + _MIN_FEATURE_STD**2)
        )
        direction = torch.linalg.solve(covariance, spoof_features.mean(0) - live_features.mean(0))
        self.weights.copy_(direction / (direction @ covariance @ direction).sqrt())
        self.bias.copy_(-live_features.mean(0) @ self.weights.double())
