"""Diagnostic files of a training run: generated images and validation curves."""

import io
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from raspireader_pad.filesystem import write_atomically
from raspireader_pad.imaging.transforms import build_mosaic, encode_png
from raspireader_pad.training.trainer import Trainer


@torch.no_grad()
def save_diagnostics(trainers: Sequence[Trainer], directory: Path, *, keep_samples: bool) -> None:
    """Write the validation curves and, with `keep_samples`, images that can resemble the training prints."""
    for stale_path in directory.glob("samples-*.png"):  # of an earlier run with the same output directory
        stale_path.unlink()
    for trainer in trainers if keep_samples else ():
        if (images := trainer.learner.generate_images()) is not None:
            write_atomically(directory / f"samples-{trainer.plan.name}.png", _encode_image_grid(images))
    if validated_trainers := [trainer for trainer in trainers if trainer.state.validation_history]:
        write_atomically(directory / "validation.png", _plot_validation_curves(validated_trainers))
        write_atomically(directory / "validation.csv", _format_validation_csv(validated_trainers).encode())


def encode_figure(figure: Figure) -> bytes:
    """Render `figure` as PNG."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def _plot_validation_curves(trainers: Sequence[Trainer]) -> bytes:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="Step", ylabel="Validation TEER", ylim=(-0.02, 1), title="A dot marks the selected step")
    for trainer in trainers:
        steps, teers = zip(*trainer.state.validation_history, strict=True)
        best_index = steps.index(trainer.state.best_step)
        axes.plot(steps, teers, "o-", markevery=[best_index], label=trainer.plan.name)
    axes.legend()
    return encode_figure(figure)


def _format_validation_csv(trainers: Sequence[Trainer]) -> str:
    return "member,step,teer,kept\n" + "".join(
        f"{trainer.plan.name},{step},{teer:.4f},{step == trainer.state.best_step}\n"
        for trainer in trainers
        for step, teer in trainer.state.validation_history
    )


def _encode_image_grid(images: Tensor) -> bytes:
    pixels = ((images + 1) * 127.5).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    return encode_png(build_mosaic(pixels))
