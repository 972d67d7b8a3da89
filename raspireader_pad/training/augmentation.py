"""Random changes to training crops, so that a two-class member does not take them as signs of a label."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import interpolate, pad

_GAMMA_STD, _GAIN_STD = 0.15, 0.06  # of their logarithms
_HAZE_PROBABILITY, _MAX_HAZE = 0.3, 0.15  # the fraction of stray light
_FOCUS_PROBABILITY, _MAX_BLUR, _MAX_SHARPENING = 0.3, 0.7, 1.0  # multiples of the step to a 3×3 blur
_NOISE_PROBABILITY, _MAX_NOISE_STD = 0.4, 6.0  # grey levels
_MOISTURE_PROBABILITY, _MAX_MOISTURE = 0.5, 0.8  # fractions of an erosion or dilation by one pixel
_PRESSURE_PROBABILITY, _PRESSURE_GAMMA_STD = 0.5, 0.3
_TONE_TRANSFER_PROBABILITY = 0.4


def flip_randomly(crops: Tensor, rng: np.random.Generator) -> Tensor:
    """Mirror and transpose each crop. Other rotations would blur the micro-texture by resampling."""
    for transform in lambda x: x.flip(1), lambda x: x.flip(2), lambda x: x.transpose(1, 2):
        crops = torch.where(_to_column(rng.random(len(crops)) < 0.5, crops) > 0, transform(crops), crops)
    return crops


def vary_skin(crops: Tensor, rng: np.random.Generator) -> Tensor:
    """Vary moisture, pressure and tone, so that a few training subjects stand for many."""
    crops = _vary_pressure(_vary_moisture(crops, rng), rng)
    # Colour tells skin from most materials, so it must stay with its label.
    return _transfer_tones(crops, rng) if crops.shape[-1] == 1 else crops


def simulate_drift(crops: Tensor, rng: np.random.Generator, *, same_sensor: bool = False) -> Tensor:
    """Apply what an ageing sensor does: gamma, gain, haze, blur or sharpening, and noise.

    Each crop gets its own amounts, unless `same_sensor` is set. The result is whole grey levels, as floats.
    """
    count = 1 if same_sensor else len(crops)
    gamma, gain = (_to_column(rng.lognormal(0, std, count), crops) for std in (_GAMMA_STD, _GAIN_STD))
    crops = 255 * (crops / 255) ** gamma * gain
    haze = _sample_amounts(crops, count, _HAZE_PROBABILITY, 0, _MAX_HAZE, rng)
    crops = crops.lerp(_to_column(rng.uniform(100, 255, count), crops), haze)
    crops = crops.lerp(
        _blur_crops(crops),
        _sample_amounts(crops, count, _FOCUS_PROBABILITY, -_MAX_SHARPENING, _MAX_BLUR, rng),
    )
    noise_std = _sample_amounts(crops, count, _NOISE_PROBABILITY, 0, _MAX_NOISE_STD, rng)
    noise = _to_tensor(rng.standard_normal(tuple(crops.shape), np.float32), crops)
    return (crops + noise_std * noise).clamp(0, 255).round().contiguous()


def _vary_moisture(crops: Tensor, rng: np.random.Generator) -> Tensor:
    """Widen or narrow the ridges of each crop, as wet or dry skin does."""
    crops = crops.float()
    amount = _sample_amounts(crops, len(crops), _MOISTURE_PROBABILITY, -_MAX_MOISTURE, _MAX_MOISTURE, rng)
    padded = _pad_edges(crops)
    neighbours = torch.stack(
        [crops, padded[:, :-2, 1:-1], padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]]
    )
    return crops.lerp(torch.where(amount > 0, neighbours.amax(0), neighbours.amin(0)), amount.abs())


def _vary_pressure(crops: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply a gamma that varies smoothly across each crop."""
    count, side = len(crops), crops.shape[1]
    is_varied = rng.random((count, 1, 1, 1)) < _PRESSURE_PROBABILITY
    grid = _to_tensor(rng.normal(0, _PRESSURE_GAMMA_STD, (count, 1, 3, 3)) * is_varied, crops)
    return 255 * (crops / 255) ** interpolate(grid, side, mode="bicubic").permute(0, 2, 3, 1).exp()


def _transfer_tones(crops: Tensor, rng: np.random.Generator) -> Tensor:
    """Move each crop's histogram towards that of its counterpart in the other half of the batch."""
    pixels = crops.flatten(1)
    values, order = (
        pixels + _to_tensor(0.01 * rng.random(pixels.shape, np.float32), crops)
    ).sort()  # breaks ties
    matched = torch.empty_like(values).scatter_(1, order, values.flip(0)).reshape(crops.shape)
    return crops.lerp(matched, _sample_amounts(crops, len(crops), _TONE_TRANSFER_PROBABILITY, 0, 1, rng))


def _sample_amounts(
    crops: Tensor, count: int, probability: float, low: float, high: float, rng: np.random.Generator
) -> Tensor:
    """Return `count` values, each uniform from `low` to `high` with `probability`, and otherwise 0."""
    return _to_column(rng.uniform(low, high, count) * (rng.random(count) < probability), crops)


def _to_column(values: ArrayLike, crops: Tensor) -> Tensor:
    return _to_tensor(values, crops)[:, None, None, None]


def _to_tensor(values: ArrayLike, crops: Tensor) -> Tensor:
    return torch.from_numpy(np.asarray(values, np.float32)).to(crops.device, non_blocking=True)


def _pad_edges(crops: Tensor) -> Tensor:
    return pad(crops.permute(0, 3, 1, 2), (1, 1, 1, 1), "replicate").permute(0, 2, 3, 1)


def _blur_crops(crops: Tensor) -> Tensor:
    padded = _pad_edges(crops)
    rows = padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
    return (rows[:, :, :-2] + 2 * rows[:, :, 1:-1] + rows[:, :, 2:]) / 16
