"""The one-class paper's variational autoencoder. The reconstruction error is the spoof score."""

import numpy as np
import torch
from torch import Tensor, nn

from raspireader_pad.training.dataset import TrainingSet
from raspireader_pad.training.layers import (
    STAGE_COUNT,
    build_decoder,
    build_encoder,
    compute_stage_widths,
    normalize_crops,
)
from raspireader_pad.training.learner import Learner, Plan, Setting
from raspireader_pad.training.optimizers import step_optimizers

_LATENT_SIZE = 16
_LEARNING_RATE = 1e-3
_LAPLACE_SCALE = 0.2  # of the pixel likelihood; it sets the relative weight of the KL term
_GENERATED_IMAGE_COUNT = 16


def build_plans(setting: Setting) -> list[Plan]:
    view = setting.select_view("vae", "direct", "ftir", "processed")
    return [Plan(name="vae", crop=setting.build_region_spec(view), learner=VaeLearner, one_class=True)]


class Autoencoder(nn.Module):
    def __init__(self, channel_count: int, base_width: int, side: int) -> None:
        super().__init__()
        encoded_size = compute_stage_widths(base_width)[-1] * (side >> STAGE_COUNT) ** 2
        posterior_layer = nn.Linear(encoded_size, 2 * _LATENT_SIZE)
        self.encoder = nn.Sequential(build_encoder(channel_count, base_width), nn.Flatten(), posterior_layer)
        self.decoder = build_decoder(_LATENT_SIZE, base_width, side, channel_count)

    def forward(self, crops: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the logit of the mean absolute error (0 to 1), and the posterior's mean and log variance."""
        images = normalize_crops(crops)
        posterior = self.encoder(images)
        mean, log_variance = posterior[:, :_LATENT_SIZE], posterior[:, _LATENT_SIZE:]
        latent = mean if noise is None else mean + noise * (log_variance / 2).exp()
        error = (self.decoder(latent) - images).abs().mean((1, 2, 3)) / 2
        return (error / (1 - error)).log(), posterior


class VaeLearner(Learner):
    def __init__(self, training_set: TrainingSet) -> None:
        recipe, group = training_set.recipe, training_set.process_group
        self._training_set = training_set
        self._network = Autoencoder(training_set.channel_count, recipe.vae_width, training_set.crop_spec.side)
        self.scorer = self._network.to(group.device).to(memory_format=torch.channels_last)
        self._distributed_scorer = group.wrap_network(self.scorer)
        self._optimizer = torch.optim.Adam(self.scorer.parameters(), _LEARNING_RATE)
        self.step_count = recipe.count_steps(len(training_set.live_rows))
        self.checkpoint_components = [self._optimizer]

    def run_step(self, step: int, rng: np.random.Generator) -> None:
        training_set = self._training_set
        crops = training_set.sample_batch(training_set.live_rows, training_set.recipe.batch_size, rng)
        logits, posterior = self._distributed_scorer(
            crops, training_set.sample_noise(crops, _LATENT_SIZE, rng)
        )
        mean, log_variance = posterior.chunk(2, dim=1)
        kl_divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum(1) / 2
        loss_per_pixel = 2 * logits.sigmoid() / _LAPLACE_SCALE + kl_divergence / crops[0].numel()
        step_optimizers(loss_per_pixel.mean(), self._optimizer)

    def generate_images(self) -> Tensor:
        latent = np.random.default_rng(0).standard_normal((_GENERATED_IMAGE_COUNT, _LATENT_SIZE), np.float32)
        return self._network.decoder.eval()(self._training_set.process_group.create_tensor(latent))
