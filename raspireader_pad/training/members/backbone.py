"""The early stages of a pretrained timm network, fine-tuned on patches and their fine detail."""

import copy
import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn.functional import pad, softsign

from raspireader_pad.errors import ConfigError
from raspireader_pad.training.dataset import TrainingSet
from raspireader_pad.training.layers import ShardedEnsemble, normalize_crops
from raspireader_pad.training.learner import BinaryLearner, Learner, Plan, Setting

_MAX_STRIDE = 16  # later stages describe objects, and cost more than they add
_MAX_PATCH_COUNT = 16
_PROBE_SIDE = 32  # of the blank crop that reveals the feature count
_BATCH_SIZE = 32
_LEARNING_RATE, _FILTER_LEARNING_RATE = 3e-3, 0.015
_DETAIL_GAIN = 15  # micro-texture spans only a few grey levels
_DETAIL_WEIGHT_SCALE = 0.3  # of the new input weights, relative to the pretrained ones
# `Recipe.backbone_steps` applies to this many presentations, and scales with the square root of the count.
_REFERENCE_PRESENTATION_COUNT = 750


def build_plans(setting: Setting) -> list[Plan]:
    # Weights are loaded on first use: data without spoofs never trains this member.
    load_once = cache(partial(load_pretrained_network, setting.recipe.backbone))
    learner = partial(_create_learner, load_once, len(setting.inputs))
    crop_specs = (setting.build_patch_spec(view) for view in setting.inputs)
    return [
        Plan(
            name=f"backbone_{spec.view}",
            crop=replace(spec, count=min(spec.count, _MAX_PATCH_COUNT)),
            learner=learner,
            one_class=False,
            merge=ShardedEnsemble,
        )
        for spec in crop_specs
    ]


def load_pretrained_network(source: str, channel_count: int) -> nn.Module:
    """Load the timm model `source`: a local directory, a hub repository, or a name in timm's registry."""
    import timm  # slow to import, and only this member needs it

    path = Path(source).expanduser()
    if path.exists() or source.startswith(("/", ".", "~")):
        name = f"local-dir:{path.parent if path.is_file() else path}"
    else:
        name = f"hf-hub:{source}" if "/" in source and ":" not in source else source
    try:
        return timm.create_model(name, pretrained=True, in_chans=channel_count)
    except Exception as error:  # the hub client, safetensors and timm have no common base class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConfigError(
            f"the pretrained weights of backbone {source!r} cannot be loaded: {cause.rstrip('.')}. "
            "Give --backbone a timm model's hub name, or a directory with its config.json and "
            "model.safetensors. To train without pretrained weights, use a recipe with "
            'members = ["patches", "shapes", "casts", "texture"]'
        ) from error


class BackboneClassifier(nn.Module):
    """A linear classifier on the mean features of the first stage with a stride of `_MAX_STRIDE`."""

    def __init__(self, network: Any, source: str) -> None:
        super().__init__()
        stages = [
            stage for stage in getattr(network, "feature_info", ()) if stage["reduction"] <= _MAX_STRIDE
        ]
        if not stages or not hasattr(network, "prune_intermediate_layers") or hasattr(network, "patch_embed"):
            raise ConfigError(
                f"backbone {source!r} is a {type(network).__name__}, expected a convolutional network "
                "that timm can truncate, such as a MobileNet, an EfficientNet or a ResNet"
            )
        self._stage_indices = [len(stages) - 1]
        network.prune_intermediate_layers(self._stage_indices)
        _remove_trailing_stages(network)
        stem, *layers = _list_convolutions(network)
        crops = torch.zeros(1, _PROBE_SIDE, _PROBE_SIDE, stem.in_channels)
        _adapt_stem(stem)
        for layer in layers:
            # On a CPU, the gradients of depthwise filters take longer than all others together.
            if layer.groups > 1:
                layer.requires_grad_(False)
        self.network = network.eval()  # the blank crop must not change the normalisation statistics
        self.logit_layer = nn.Linear(self._compute_features(crops).shape[1], 1)
        self.train()

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        features = self._compute_features(crops)
        return self.logit_layer(features)[:, 0], features

    def _compute_features(self, crops: Tensor) -> Tensor:
        # Pretrained weights expect R, G, B order, and a standard deviation near 1.
        images = 2 * normalize_crops(crops).flip(1)
        inputs = torch.cat([images, _extract_detail(images)], 1)
        [feature_map] = self.network.forward_intermediates(
            inputs, indices=self._stage_indices, stop_early=True, intermediates_only=True
        )
        return feature_map.mean((2, 3))


def _extract_detail(images: Tensor) -> Tensor:
    """Return the amplified Laplacian. In the pixels themselves, the ridges mask the micro-texture."""
    neighbour_sum = (
        images[..., :-2, 1:-1] + images[..., 2:, 1:-1] + images[..., 1:-1, :-2] + images[..., 1:-1, 2:]
    )
    laplacian = neighbour_sum / 4 - images[..., 1:-1, 1:-1]
    return pad(2 * softsign(_DETAIL_GAIN * laplacian), (1, 1, 1, 1))


def _adapt_stem(stem: nn.Conv2d) -> None:
    """Add inputs for the detail, and halve the stride, which would discard the micro-texture."""
    weight = stem.weight.detach()
    detail_weight = _DETAIL_WEIGHT_SCALE * weight.std() * torch.randn_like(weight)
    stem.weight = nn.Parameter(torch.cat([weight, detail_weight], 1))
    stem.in_channels *= 2
    stem.stride = tuple(math.ceil(stride / 2) for stride in stem.stride)


def _remove_trailing_stages(network: nn.Module) -> None:
    """MobileNets and EfficientNets repeat their last stride in further stages, which add only cost."""
    stages: Any = getattr(network, "blocks", [])
    for index in reversed(range(len(stages))):
        if any(layer.stride != (1, 1) for layer in _list_convolutions(stages[index])):
            return
        stages[index] = nn.Identity()


def _list_convolutions(module: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]


def _create_learner(
    load_network: Callable[[int], nn.Module], view_count: int, training_set: TrainingSet
) -> Learner:
    recipe, row_count = training_set.recipe, len(training_set.live_rows) + len(training_set.spoof_rows)
    # The views divide the training time between them.
    step_factor = math.sqrt(row_count / _REFERENCE_PRESENTATION_COUNT) / view_count
    return BinaryLearner(
        training_set,
        BackboneClassifier(copy.deepcopy(load_network(training_set.channel_count)), recipe.backbone),
        step_count=math.ceil(recipe.backbone_steps * step_factor),
        batch_size=_BATCH_SIZE,
        learning_rate=_LEARNING_RATE,
        filter_learning_rate=_FILTER_LEARNING_RATE,
    )
