"""Network building blocks and input conversions that several members use."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

STAGE_COUNT = 5  # of the encoder and the decoder; each stage changes the side by a factor of 2
_MAX_NORM_GROUPS = 8


def normalize_crops(crops: Tensor) -> Tensor:
    """Convert uint8 (count, side, side, channels) to floats from -1 to 1 (count, channels, side, side)."""
    return crops.permute(0, 3, 1, 2).float() / 127.5 - 1


def sum_channels(crops: Tensor) -> Tensor:
    """Convert whole grey levels (count, side, side, channels) to int16 sums (count, 1, side, side)."""
    channels = crops.permute(0, 3, 1, 2).short()
    if channels.shape[1] == 1:
        return channels
    # ONNX Runtime reduces a short axis several times slower than it adds slices.
    first_channel, *other_channels = channels.split(1, dim=1)
    return sum(other_channels, first_channel)


def average_channels(crops: Tensor) -> Tensor:
    """Convert uint8 (count, side, side, channels) to grey levels (count, 1, side, side)."""
    return sum_channels(crops).float() / crops.shape[3]


def filter_patches(patches: Tensor, kernels: Tensor) -> list[Tensor]:
    """Correlate `patches` (count, 1, height, width) with each of `kernels`, without padding.

    Patches become the channels of a depthwise convolution: ONNX Runtime pads other convolutions to a
    multiple of 8 or 16 channels, and then takes several times as long.
    """
    count = patches.shape[0]
    channels = patches.reshape(1, count, *patches.shape[2:])
    responses = (conv2d(channels, kernel.expand(count, 1, -1, -1), groups=count) for kernel in kernels)
    return [response.reshape(count, 1, *response.shape[2:]) for response in responses]


def compute_contrast(images: Tensor) -> Tensor:
    """Return the standard deviation of each image, shaped (count, 1, 1, 1)."""
    centred = images - images.mean((2, 3), keepdim=True)
    return (centred * centred).mean((1, 2, 3), keepdim=True).sqrt()


def compute_stage_widths(base_width: int) -> list[int]:
    return [base_width << stage for stage in range(STAGE_COUNT)]


def build_encoder(channel_count: int, base_width: int) -> nn.Sequential:
    """Build the paper's five 5×5 convolutions of stride 2, with group normalisation after the last four."""
    layers: list[nn.Module] = [nn.Conv2d(channel_count, base_width, 5, 2, 2), nn.LeakyReLU(0.2)]
    for width in compute_stage_widths(base_width)[1:]:
        group_count = next(count for count in (_MAX_NORM_GROUPS, 4) if width % count == 0)
        layers += [nn.Conv2d(width // 2, width, 5, 2, 2), nn.GroupNorm(group_count, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers)


def build_decoder(latent_size: int, base_width: int, side: int, channel_count: int) -> nn.Sequential:
    """Build DCGAN's generator, which maps a latent vector to an image with values from -1 to 1."""
    widths, initial_side = compute_stage_widths(base_width), side >> STAGE_COUNT
    layers: list[nn.Module] = [
        nn.Linear(latent_size, widths[-1] * initial_side**2),
        nn.Unflatten(1, (widths[-1], initial_side, initial_side)),
    ]
    for width in reversed(widths):
        output_width = width // 2 if width > base_width else channel_count
        layers += [nn.BatchNorm2d(width), nn.ReLU(), nn.ConvTranspose2d(width, output_width, 4, 2, 1)]
    return nn.Sequential(*layers, nn.Tanh())


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int, stride: int, *, padding: int = 0, groups: int = 1
) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class ShardedEnsemble(nn.Module):
    """Each fold's network scores one shard of the patches, so the ensemble costs the same as one network."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        crop_count, shard_count = int(crops.shape[0]), len(self.networks)
        outputs = [
            network(crops[crop_count * index // shard_count : crop_count * (index + 1) // shard_count])
            for index, network in enumerate(self.networks)
        ]
        logits, features = zip(*outputs, strict=True)
        return torch.cat(logits), torch.cat(features)
