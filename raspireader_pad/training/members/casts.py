"""One-class members for three artefacts of cast spoofs on an optical sensor.

A cast wets the glass more fully than skin, so its ridges are darker. Its surface is rougher, so they have
more bright specks. It lies less evenly, so its tone is mottled. Moisture and pressure affect all three, and
are removed by regression on live patches.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from raspireader_pad.training.dataset import TrainingSet
from raspireader_pad.training.layers import average_channels, compute_contrast, filter_patches
from raspireader_pad.training.learner import (
    ClosedFormLearner,
    ClosedFormScorer,
    Plan,
    Setting,
    average_buffers,
)

_RIDGE_BLOCK_SIDE = 12  # pixels; large enough to contain a ridge
_SPECK_SIGMA = 0.7
_MOTTLE_SIGMA = 4.0  # pixels; removes the ridges


def build_plans(setting: Setting) -> list[Plan]:
    if "processed" not in setting.inputs:
        return []  # a view derived from FTIR is contrast-stretched, which removes the darkness cue
    scorer_classes = {
        "cast_darkness": DarknessScorer,
        "cast_specks": SpeckScorer,
        "cast_mottling": MottleScorer,
    }
    return [
        Plan(
            name=name,
            crop=setting.build_patch_spec("processed"),
            learner=partial(ClosedFormLearner, scorer_class),
            one_class=True,
            merge=average_buffers,
            weight=4,
        )
        for name, scorer_class in scorer_classes.items()
    ]


class ResidualScorer(ClosedFormScorer):
    """Scores a patch by the residual of its first feature, regressed on the others (the covariates)."""

    coefficients: Tensor

    def __init__(self, covariate_count: int) -> None:
        super().__init__()
        self.register_buffer("coefficients", torch.zeros(1 + 2 * covariate_count))

    def score_features(self, features: Tensor) -> Tensor:
        return features[:, 0] - _build_design_matrix(features[:, 1:]) @ self.coefficients

    def fit_buffers(self, live_features: Tensor, spoof_features: Tensor) -> None:
        patch_features = live_features.flatten(0, 1)
        design = _build_design_matrix(patch_features[:, 1:])
        regularizer = 1e-6 * torch.eye(design.shape[1], device=design.device)
        gram_matrix = design.T @ design / len(design) + regularizer
        self.coefficients.copy_(
            torch.linalg.solve(gram_matrix, design.T @ patch_features[:, 0] / len(design))
        )


class DarknessScorer(ResidualScorer):
    """Ridge darkness, given the mean intensity of the patch."""

    def __init__(self, _: TrainingSet) -> None:
        super().__init__(covariate_count=1)

    def compute_features(self, crops: Tensor) -> Tensor:
        grey = average_channels(crops)
        block_minima = -max_pool2d(-grey, _RIDGE_BLOCK_SIDE)
        return torch.cat([-_compute_log_mean(block_minima), _compute_log_mean(grey)], 1)


class SpeckScorer(ResidualScorer):
    """The response to bright specks, given the mean intensity and contrast of the patch."""

    blur_kernel: Tensor
    hessian_kernels: Tensor

    def __init__(self, _: TrainingSet) -> None:
        super().__init__(covariate_count=2)
        gaussian = torch.exp(-(torch.arange(-2.0, 3) ** 2) / (2 * _SPECK_SIGMA**2))
        self.register_buffer("blur_kernel", torch.outer(gaussian, gaussian)[None] / gaussian.sum() ** 2)
        smoothing, first_derivative, second_derivative = torch.tensor([[1.0, 2, 1], [-1, 0, 1], [1, -2, 1]])
        dxx, dyy = torch.outer(smoothing, second_derivative), torch.outer(second_derivative, smoothing)
        dxy = torch.outer(first_derivative, first_derivative)
        self.register_buffer("hessian_kernels", torch.stack([(dxx + dyy) / 2, (dxx - dyy) / 2, dxy]))

    def compute_features(self, crops: Tensor) -> Tensor:
        grey = average_channels(crops)
        contrast = compute_contrast(grey) + 1
        [blurred] = filter_patches(grey, self.blur_kernel)
        half_trace, half_difference, dxy = filter_patches(blurred, self.hessian_kernels)
        # Both Hessian eigenvalues are negative at a speck, but only one is along a valley.
        response = (-half_trace - (half_difference * half_difference + dxy * dxy).sqrt()).relu()
        log_response = (response.mean((2, 3)) / contrast[:, 0, 0] + 1e-3).log()
        return torch.cat([log_response, _compute_log_mean(grey), _compute_log_mean(contrast)], 1)


class MottleScorer(ResidualScorer):
    """The variation of tone above the scale of the ridges, given the mean intensity and contrast."""

    blur_matrix: Tensor

    def __init__(self, training_set: TrainingSet) -> None:
        super().__init__(covariate_count=2)
        positions = torch.arange(float(training_set.crop_spec.side))
        gaussians = torch.exp(-((positions - positions[:, None]) ** 2) / (2 * _MOTTLE_SIGMA**2))
        self.register_buffer("blur_matrix", gaussians / gaussians.sum(1, keepdim=True))

    def compute_features(self, crops: Tensor) -> Tensor:
        grey = average_channels(crops)
        contrast = compute_contrast(grey) + 1
        mottling = compute_contrast(self.blur_matrix @ grey @ self.blur_matrix.T) / contrast
        log_mottling = (mottling.mean((2, 3)) + 0.01).log()
        return torch.cat([log_mottling, _compute_log_mean(grey), _compute_log_mean(contrast)], 1)


def _compute_log_mean(images: Tensor) -> Tensor:
    return ((images.mean((2, 3)) + 2) / 64).log()


def _build_design_matrix(covariates: Tensor) -> Tensor:
    """Return the intercept, linear and quadratic terms."""
    return torch.cat([torch.ones_like(covariates[:, :1]), covariates, covariates * covariates], 1)
