"""One-class members: the Mahalanobis distance of colour and texture features from the live distribution.

They need no spoofs and few subjects, and the distance is unbounded, so they detect unseen materials.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, max_pool2d

from raspireader_pad.profile import View
from raspireader_pad.training.dataset import TrainingSet
from raspireader_pad.training.layers import compute_contrast, filter_patches, sum_channels
from raspireader_pad.training.learner import (
    ClosedFormLearner,
    ClosedFormScorer,
    Plan,
    Setting,
    average_buffers,
    compute_covariance,
)
from raspireader_pad.training.patterns import CurvatureHistogram

ExtractorFactory = Callable[[TrainingSet], nn.Module]  # the module returns one vector for a presentation

_OCTAVE_COUNT = 3
_RIDGE_BLOCK_SIDE = 12
_BASE_SHRINKAGE = 0.002
_EPSILON = 1e-3
_KERNEL_GAIN = 4  # gives the kernels integer weights
_MAX_RESPONSE = 8  # of a kernel, or of both gradient kernels together, to pixels from 0 to 1
_MIN_FEATURE_STD = 0.002  # for a feature that is constant in the training data


def build_plans(setting: Setting) -> list[Plan]:
    def build_plan(
        name: str, view: View, extractor_factory: ExtractorFactory, *, use_shrinkage: bool, weight: float
    ) -> Plan:
        return Plan(
            name=name,
            crop=setting.build_patch_spec(view),
            learner=partial(ClosedFormLearner, partial(MahalanobisScorer, extractor_factory, use_shrinkage)),
            one_class=True,
            merge=average_buffers,
            weight=weight,
        )

    plans = [
        build_plan(f"texture_{view}", view, TextureStatistics, use_shrinkage=True, weight=1)
        for view in setting.inputs
    ]
    if not any(spec.colour for spec in setting.inputs.values()):
        # Without colour, local curvature is the strongest cue. On an ordinary sensor its weight is twice
        # that of a `casts` member.
        view = max(setting.inputs)
        weight = 8 if view == "processed" else 1
        plans.append(
            build_plan("texture_curvature", view, CurvatureHistogram, use_shrinkage=False, weight=weight)
        )
    return plans


class TextureStatistics(nn.Module):
    """Orientation-invariant statistics averaged over the patches, and the variance of their orientation."""

    kernels: Tensor

    def __init__(self, _: TrainingSet) -> None:
        super().__init__()
        smoothing, first_derivative, second_derivative = torch.tensor([[1.0, 2, 1], [-1, 0, 1], [1, -2, 1]])
        dx, dxx = torch.outer(smoothing, first_derivative), torch.outer(smoothing, second_derivative)
        high_pass = torch.outer(second_derivative, second_derivative)
        self.register_buffer("kernels", torch.stack([dx, dx.T, dxx + dxx.T, high_pass]))

    def forward(self, crops: Tensor) -> Tensor:
        """Pixels keep their integer values, and their means are normalised, which takes fewer passes."""
        channels, grey = crops.permute(0, 3, 1, 2).short().float(), sum_channels(crops).float()
        white_level = 255 * crops.shape[3]
        channel_deviations = (channels - channels.mean((2, 3), keepdim=True)).abs()
        features = [
            _subtract_first_channel(_compute_safe_log(values / 255))
            for values in _compute_means(channels, channel_deviations)
        ]
        extrema = max_pool2d(grey, _RIDGE_BLOCK_SIDE), -max_pool2d(-grey, _RIDGE_BLOCK_SIDE)
        features += [_compute_safe_log(values / white_level) for values in _compute_means(*extrema)]
        centred = grey - grey.mean((2, 3), keepdim=True)
        squared = centred * centred
        variance, third_moment, mean_deviation = _compute_means(squared, squared * centred, centred.abs())
        contrast = variance.sqrt() + _EPSILON * white_level
        features += [third_moment / (contrast * contrast * contrast), mean_deviation / contrast]
        for octave in range(_OCTAVE_COUNT):
            dx, dy, laplacian, high_pass = filter_patches(grey, self.kernels)
            features += _compute_ridge_features(dx, dy, laplacian, high_pass, _KERNEL_GAIN * contrast)
            if octave == 0:  # in grey levels, since sensor noise does not scale with the print's contrast
                features += _compute_noise_features(high_pass.abs(), white_level)
                features += _compute_noise_features(dx.abs() + dy.abs(), white_level)
            grey = avg_pool2d(grey, 2)
        return torch.cat(features, 1).mean(0, keepdim=True)


def _compute_means(*images: Tensor) -> list[Tensor]:
    return [values.mean((2, 3)) for values in images]


def _compute_ridge_features(
    dx: Tensor, dy: Tensor, laplacian: Tensor, high_pass: Tensor, scale: Tensor
) -> list[Tensor]:
    """Return statistics of the filter responses, each divided by its patch's `scale`."""
    magnitude = laplacian.abs()
    products = dx * dx, dy * dy, dx * dy, laplacian * laplacian, laplacian * magnitude
    energies = torch.cat(_compute_means(*products), 1) / (scale * scale)
    xx, yy, xy, laplacian_energy, signed_energy = energies.split(1, dim=1)
    laplacian_mean, high_pass_mean = (mean / scale for mean in _compute_means(magnitude, high_pass.abs()))
    gradient_energy = xx + yy + _EPSILON
    orientation = torch.cat([xx - yy, 2 * xy], 1) / gradient_energy
    coherence = (orientation * orientation).sum(1, keepdim=True)
    deviation = orientation - orientation.mean(0, keepdim=True)
    orientation_variance = (
        (deviation * deviation).sum(1, keepdim=True).mean(0, keepdim=True).expand_as(coherence)
    )
    positive_features = (
        gradient_energy,
        laplacian_mean,
        laplacian_energy,
        high_pass_mean,
        orientation_variance,
    )
    skew = signed_energy / (laplacian_energy + _EPSILON)
    return [_compute_safe_log(torch.cat(positive_features, 1)), skew, coherence]


def _compute_noise_features(magnitudes: Tensor, white_level: int) -> list[Tensor]:
    """The log scale emphasises the smallest responses, which reveal smoothing and quantisation.

    `magnitudes` are whole numbers, so a lookup table replaces the much slower logarithm.
    """
    levels = torch.arange(_MAX_RESPONSE * white_level + 1.0, device=magnitudes.device)
    log_table = _compute_safe_log(levels / (_KERNEL_GAIN * white_level))
    log_magnitudes = log_table.gather(0, magnitudes.flatten().short().long()).reshape(magnitudes.shape)
    return [log_magnitudes.mean((2, 3)), compute_contrast(log_magnitudes)[:, 0, 0]]


class MahalanobisScorer(ClosedFormScorer):
    """The logarithm of the squared Mahalanobis distance from the live feature distribution.

    `use_shrinkage` shrinks the covariance towards its diagonal, more strongly with fewer presentations.
    Pattern histograms perform better without it, because their signal lies in the correlations.
    """

    live_mean: Tensor
    precision: Tensor

    def __init__(
        self, extractor_factory: ExtractorFactory, use_shrinkage: bool, training_set: TrainingSet
    ) -> None:
        super().__init__()
        self._use_shrinkage = use_shrinkage
        self.extractor = extractor_factory(training_set)
        feature_count = self.extractor(torch.zeros(1, *training_set.store.crop_shape)).shape[1]
        self.register_buffer("live_mean", torch.zeros(1, feature_count))
        self.register_buffer("precision", torch.eye(feature_count))

    def score_features(self, features: Tensor) -> Tensor:
        centred = features - self.live_mean
        return _compute_safe_log((centred @ self.precision * centred).sum(1))

    def compute_features(self, crops: Tensor) -> Tensor:
        return self.extractor(crops)

    def fit_buffers(self, live_features: Tensor, spoof_features: Tensor) -> None:
        covariance = compute_covariance(live_features[:, 0])
        features_per_presentation = len(covariance) / len(live_features)
        shrinkage = _BASE_SHRINKAGE + 0.1 * features_per_presentation**2 if self._use_shrinkage else 0
        regularizer = torch.diag(shrinkage * covariance.diag() + _MIN_FEATURE_STD**2)
        self.live_mean.copy_(live_features.mean(0))
        self.precision.copy_(torch.linalg.inv(covariance + regularizer))


def _compute_safe_log(values: Tensor) -> Tensor:
    return (values + _EPSILON).log()


def _subtract_first_channel(log_channels: Tensor) -> Tensor:
    """Keep the first channel, and replace the others by their exposure-invariant difference from it."""
    if log_channels.shape[1] == 1:
        return log_channels
    return torch.cat([log_channels[:, :1], log_channels[:, 1:] - log_channels[:, :1]], 1)
