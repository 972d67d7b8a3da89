#!/usr/bin/env python3
"""Time the one-class paper's pipeline, implemented without optimisation, as the speed baseline.

Usage: paper_baseline.py DIRECT_IMAGE FTIR_IMAGE      (needs torch and OpenCV)

It prints the median milliseconds from two decoded frames to one fused score, on one thread.
Weights are random: this measures cost, not accuracy. The paper gives no layer widths, patch
size or VAE shape, so DCGAN's usual width of 64, 32 patches of 64 px and a VAE of half that
width are assumed. Minutiae extraction is omitted, which favours the baseline.
"""

import statistics
import sys
import time
from collections.abc import Callable

import cv2
import numpy as np
import torch
from torch import nn

WINDOW_SIDE, CROP_SIDE, PATCH_COUNT, PATCH_SIDE = 768, 256, 32, 64


def build_encoder_layers(channels: int, width: int, depth: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Conv2d(channels, width, 5, 2, 2), nn.LeakyReLU(0.2)]
    for layer_width in (width << index for index in range(depth - 1)):
        layers += [
            nn.Conv2d(layer_width, 2 * layer_width, 5, 2, 2),
            nn.GroupNorm(8, 2 * layer_width),
            nn.LeakyReLU(0.2),
        ]
    return layers


def build_discriminator(channels: int, depth: int = 5) -> nn.Module:
    pooling_layers = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    head = [nn.Linear(64 << (depth - 1), 128), nn.Linear(128, 1), nn.Sigmoid()]
    return nn.Sequential(*build_encoder_layers(channels, 64, depth), *pooling_layers, *head).eval()


def build_autoencoder() -> nn.Module:
    decoder_layers: list[nn.Module] = []
    for layer_width in (512, 256, 128, 64):
        decoder_layers += [nn.ConvTranspose2d(layer_width, layer_width // 2, 4, 2, 1), nn.ReLU()]
    return nn.Sequential(
        *build_encoder_layers(3, 32, 5), *decoder_layers, nn.ConvTranspose2d(32, 3, 4, 2, 1)
    ).eval()


def find_finger_centre(direct: np.ndarray) -> tuple[float, float]:
    grey = cv2.equalizeHist(cv2.cvtColor(direct, cv2.COLOR_BGR2GRAY))
    gradient = cv2.convertScaleAbs(cv2.Laplacian(grey, cv2.CV_16S, ksize=3))
    _, mask = cv2.threshold(cv2.GaussianBlur(gradient, (31, 31), 0), 75, 255, cv2.THRESH_BINARY)
    mask = cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((9, 9), np.uint8))
    component_count, _, stats, centres = cv2.connectedComponentsWithStats(mask)
    x, y = centres[1 + stats[1:, cv2.CC_STAT_AREA].argmax() if component_count > 1 else 0]
    return float(x), float(y)


def crop_window(image: np.ndarray, centre: tuple[float, float]) -> torch.Tensor:
    crop = cv2.getRectSubPix(image, (WINDOW_SIDE, WINDOW_SIDE), centre)
    resized = cv2.resize(crop, (CROP_SIDE, CROP_SIDE), interpolation=cv2.INTER_AREA).reshape(
        CROP_SIDE, CROP_SIDE, -1
    )
    return torch.from_numpy(resized).permute(2, 0, 1)[None].float() / 127.5 - 1


def build_paper_pipeline(direct: np.ndarray, ftir: np.ndarray) -> Callable[[], float]:
    """Build the five networks, and return a function that scores the frames `direct` and `ftir`."""
    view_networks = [build_discriminator(3), build_discriminator(3), build_discriminator(1)]
    patch_network, vae = build_discriminator(3, depth=4), build_autoencoder()

    @torch.inference_mode()
    def score_presentation() -> float:
        centre = find_finger_centre(direct)
        processed = 255 - cv2.equalizeHist(cv2.cvtColor(ftir, cv2.COLOR_BGR2GRAY))
        crops = [crop_window(image, centre) for image in (direct, ftir, processed)]
        offsets = np.linspace(0, CROP_SIDE - PATCH_SIDE, PATCH_COUNT).astype(int)
        patches = torch.cat(
            [crops[1][..., offset : offset + PATCH_SIDE, offset : offset + PATCH_SIDE] for offset in offsets]
        )
        scores = [network(crop).item() for network, crop in zip(view_networks, crops, strict=True)]
        scores += [patch_network(patches).mean().item(), (vae(crops[0]) - crops[0]).abs().mean().item()]
        return statistics.fmean(scores)

    return score_presentation


def measure_duration_ms(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start_time)


def measure_median_ms(function: Callable[[], object], run_count: int = 9) -> float:
    function()  # warm-decoder_layers
    return statistics.median(measure_duration_ms(function) for _ in range(run_count))


def disable_multithreading() -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)


if __name__ == "__main__":
    frames = [frame for path in sys.argv[1:] if (frame := cv2.imread(path)) is not None]
    if len(sys.argv) != 3 or len(frames) != 2:
        sys.exit(__doc__)
    disable_multithreading()
    print(f"{measure_median_ms(build_paper_pipeline(*frames)):.1f}")
