"""The one-class paper's DCGANs. Each is trained on live crops only, and its discriminator is the scorer."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from raspireader_pad.imaging.specs import CropSpec, list_crop_views
from raspireader_pad.profile import VIEWS
from raspireader_pad.training.dataset import TrainingSet
from raspireader_pad.training.layers import (
    build_decoder,
    build_encoder,
    compute_stage_widths,
    normalize_crops,
)
from raspireader_pad.training.learner import Learner, Plan, Setting
from raspireader_pad.training.optimizers import step_optimizers

_LATENT_SIZE = 100
_FEATURE_COUNT = 128
_LEARNING_RATE = 2e-4
_ADAM_BETAS = (0.5, 0.999)  # DCGAN's; the paper specifies only the learning rate
_MINUTIA_PATCH_SIDE = 64
_GENERATED_IMAGE_COUNT = 16


def build_region_plans(setting: Setting) -> list[Plan]:
    available_views = list_crop_views(setting.inputs)
    setting.notes += [
        f"gan_{view} is excluded, as the data has no {view} view."
        for view in VIEWS
        if view not in available_views
    ]
    return [
        Plan(name=f"gan_{view}", crop=setting.build_region_spec(view), learner=GanLearner, one_class=True)
        for view in available_views
    ]


def build_minutiae_plans(setting: Setting) -> list[Plan]:
    view = setting.select_view("gan_minutiae", "ftir", "processed", "direct")
    crop_spec = CropSpec(
        view=view,
        placement="minutiae",
        side=_MINUTIA_PATCH_SIDE,
        ppi=setting.get_max_ppi(view),
        count=setting.recipe.minutiae,
    )
    return [Plan(name="gan_minutiae", crop=crop_spec, learner=GanLearner, one_class=True)]


class Discriminator(nn.Module):
    """The logit is high for generated images, which serves as the spoof score."""

    def __init__(self, channel_count: int, base_width: int) -> None:
        super().__init__()
        self.encoder = build_encoder(channel_count, base_width)
        self.feature_layer = nn.Linear(compute_stage_widths(base_width)[-1], _FEATURE_COUNT)
        self.logit_layer = nn.Linear(_FEATURE_COUNT, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.feature_layer(self.encoder(images).mean((2, 3)))
        return self.logit_layer(features)[:, 0], features


class _NormalizingWrapper(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        return self.network(normalize_crops(crops))


class GanLearner(Learner):
    def __init__(self, training_set: TrainingSet) -> None:
        recipe, group = training_set.recipe, training_set.process_group
        self._training_set = training_set
        self._discriminator = Discriminator(training_set.channel_count, recipe.gan_width)
        self._generator = build_decoder(
            _LATENT_SIZE, recipe.gan_width, training_set.crop_spec.side, training_set.channel_count
        )
        networks = self._discriminator, self._generator
        for network in networks:
            network.apply(_initialize_weights).to(group.device).to(memory_format=torch.channels_last)
        self._distributed_discriminator, self._distributed_generator = map(group.wrap_network, networks)
        self._discriminator_optimizer, self._generator_optimizer = (
            torch.optim.Adam(network.parameters(), _LEARNING_RATE, _ADAM_BETAS) for network in networks
        )
        self.scorer = _NormalizingWrapper(self._discriminator)
        self.step_count = recipe.count_steps(len(training_set.live_rows))
        self.checkpoint_components = [
            self._generator,
            self._discriminator_optimizer,
            self._generator_optimizer,
        ]

    def run_step(self, step: int, rng: np.random.Generator) -> None:
        training_set = self._training_set
        crops = training_set.sample_batch(training_set.live_rows, training_set.recipe.batch_size, rng)
        real_images = normalize_crops(crops)
        fake_images = self._distributed_generator(training_set.sample_noise(real_images, _LATENT_SIZE, rng))
        logits, _ = self._distributed_discriminator(torch.cat([real_images, fake_images.detach()]))
        real_logits, fake_logits = logits.chunk(2)
        discriminator_loss = softplus(real_logits).mean() + softplus(-fake_logits).mean()
        step_optimizers(discriminator_loss, self._discriminator_optimizer)
        self._discriminator.requires_grad_(False)
        step_optimizers(softplus(self._discriminator(fake_images)[0]).mean(), self._generator_optimizer)
        self._discriminator.requires_grad_(True)

    def generate_images(self) -> Tensor:
        latent = np.random.default_rng(0).standard_normal((_GENERATED_IMAGE_COUNT, _LATENT_SIZE), np.float32)
        return self._generator.eval()(self._training_set.process_group.create_tensor(latent))


def _initialize_weights(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(layer.weight, std=0.02)
