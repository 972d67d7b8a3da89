"""A small two-class CNN on full-resolution patches, which resolve the micro-texture of skin."""

import math

import torch
from torch import Tensor, nn

from raspireader_pad.training.dataset import TrainingSet
from raspireader_pad.training.layers import (
    ShardedEnsemble,
    build_conv_block,
    compute_contrast,
    normalize_crops,
)
from raspireader_pad.training.learner import BinaryLearner, Learner, Plan, Setting

_BATCH_SIZE = 64
_LEARNING_RATE = 4e-3
# `Recipe.patch_steps` applies to this many live presentations, and scales with the square root of the count.
_REFERENCE_LIVE_COUNT = 150


def build_plans(setting: Setting) -> list[Plan]:
    return [
        Plan(
            name=f"patches_{view}",
            crop=setting.build_patch_spec(view),
            learner=_create_learner,
            one_class=False,
            merge=ShardedEnsemble,
        )
        for view in setting.inputs
    ]


class PatchNetwork(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            build_conv_block(2 * channel_count, 16, 4, 2),
            build_conv_block(16, 32, 3, 1),
            build_conv_block(32, 48, 3, 2),
            build_conv_block(48, 64, 3, 1),
        )
        self.logit_layer = nn.Linear(64, 1)

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        # Two copies of the input: a standardised one for texture, and the original for colour and intensity.
        images = normalize_crops(crops)
        standardized = (images - images.mean((2, 3), keepdim=True)) / (compute_contrast(images) + 0.02)
        features = self.backbone(torch.cat([standardized, 2.5 * images], 1)).mean((2, 3))
        return self.logit_layer(features)[:, 0], features


def _create_learner(training_set: TrainingSet) -> Learner:
    step_factor = math.sqrt(len(training_set.live_rows) / _REFERENCE_LIVE_COUNT)
    return BinaryLearner(
        training_set,
        PatchNetwork(training_set.channel_count),
        step_count=math.ceil(training_set.recipe.patch_steps * step_factor),
        batch_size=_BATCH_SIZE,
        learning_rate=_LEARNING_RATE,
    )
