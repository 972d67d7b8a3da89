"""The one-class paper's binary baseline: a MobileNet on the region of interest of each input view."""

from itertools import pairwise

from torch import Tensor, nn

from raspireader_pad.training.dataset import TrainingSet
from raspireader_pad.training.layers import build_conv_block, normalize_crops
from raspireader_pad.training.learner import BinaryLearner, Learner, Plan, Setting

# MobileNet v1, in multiples of the first layer's width, which is 32 in the full network.
_WIDTH_MULTIPLIERS = (1, 2, 4, 4, 8, 8, 16, 16, 16, 16, 16, 16, 32, 32)
_LEARNING_RATE = 2e-3


def build_plans(setting: Setting) -> list[Plan]:
    return [
        Plan(
            name=f"mobilenet_{view}",
            crop=setting.build_region_spec(view),
            learner=_create_learner,
            one_class=False,
        )
        for view in setting.inputs
    ]


class MobileNet(nn.Module):
    def __init__(self, channel_count: int, base_width: int) -> None:
        super().__init__()
        layers = [build_conv_block(channel_count, base_width, 3, 2, padding=1)]
        for in_channels, out_channels in pairwise(base_width * factor for factor in _WIDTH_MULTIPLIERS):
            stride = 2 if out_channels > in_channels > base_width else 1
            layers += [
                build_conv_block(in_channels, in_channels, 3, stride, padding=1, groups=in_channels),
                build_conv_block(in_channels, out_channels, 1, 1),
            ]
        self.backbone = nn.Sequential(*layers)
        self.logit_layer = nn.Linear(base_width * _WIDTH_MULTIPLIERS[-1], 1)

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone(normalize_crops(crops)).mean((2, 3))
        return self.logit_layer(features)[:, 0], features


def _create_learner(training_set: TrainingSet) -> Learner:
    recipe = training_set.recipe
    return BinaryLearner(
        training_set,
        MobileNet(training_set.channel_count, recipe.cnn_width),
        step_count=recipe.count_steps(len(training_set.live_rows) + len(training_set.spoof_rows)),
        batch_size=recipe.batch_size,
        learning_rate=_LEARNING_RATE,
    )
