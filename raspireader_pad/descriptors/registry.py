"""The registry of clip descriptors by name, and validation of their input."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raspireader_pad.descriptors import curves, gist
from raspireader_pad.descriptors.filters import Matrix
from raspireader_pad.descriptors.histograms import Histogram, Volume
from raspireader_pad.descriptors.volume_lbp import (
    compute_lbptop,
    compute_vlbp,
    merge_non_uniform_bins,
    merge_rotated_bins,
)
from raspireader_pad.descriptors.volume_lpq import compute_lpqtop, compute_vlpq, lpqtop_basis, vlpq_basis
from raspireader_pad.errors import ConfigError, UnscorableError
from raspireader_pad.verdict import Reason

_LPQ_WINDOWS = (3, 5, 7, 9)


@dataclass(frozen=True)
class Descriptor:
    compute: Callable[..., NDArray[np.float64]]
    min_frame_count: int
    min_side: int
    basis_factory: Callable[[], Matrix] | None = None  # builds the default basis, if `compute` takes one
    # A descriptor that only merges the bins of another: that one's name, and the function that merges them.
    derivation: tuple[str, Callable[[Histogram], Histogram]] | None = None


def _derive_descriptor(
    source_name: str, source: Descriptor, merge: Callable[[Histogram], Histogram]
) -> Descriptor:
    return replace(
        source, compute=lambda volume: merge(source.compute(volume)), derivation=(source_name, merge)
    )


def _generate_descriptors() -> Iterator[tuple[str, Descriptor]]:
    lpq_families = ("vlpq", compute_vlpq, vlpq_basis), ("lpqtop", compute_lpqtop, lpqtop_basis)
    for (family, compute_lpq, build_basis), window in product(lpq_families, _LPQ_WINDOWS):
        compute = partial(compute_lpq, window=window)
        yield f"{family}_{window}", Descriptor(compute, window, window, partial(build_basis, window))
    yield "gist3d", Descriptor(gist.compute_gist3d, gist.MIN_FRAME_COUNT, 8)
    lbp_families: dict[str, tuple[Callable[..., Histogram], Callable[[Histogram], Histogram] | None]] = {
        "vlbp_{}_4_{}": (compute_vlbp, None),
        "vlbp_ri_{}_4_{}": (compute_vlbp, merge_rotated_bins),
        "lbptop_{}_8_{}": (compute_lbptop, None),
        "lbptop_u2_{}_8_{}": (compute_lbptop, merge_non_uniform_bins),
        "lbptop_nearest_{}_8_{}": (partial(compute_lbptop, nearest=True), None),
    }
    for (template, (compute_lbp, merge)), interval, radius in product(lbp_families.items(), (1, 2), (1, 3)):
        name = template.format(interval, radius)
        descriptor = Descriptor(
            partial(compute_lbp, interval=interval, radius=radius), 2 * interval + 1, 2 * radius + 1
        )
        yield (
            name,
            _derive_descriptor(re.sub("_ri|_u2", "", name), descriptor, merge) if merge else descriptor,
        )
    yield "development", Descriptor(curves.compute_resampled_curves, 2, curves.SSIM_WINDOW)


# A classifier needs a length that is independent of the clip. The other descriptors have one value a frame.
FIXED_LENGTH_DESCRIPTORS = dict(_generate_descriptors())
PAPER_DESCRIPTORS = tuple(
    name for name in FIXED_LENGTH_DESCRIPTORS if "nearest" not in name and name != "development"
)
DESCRIPTORS = FIXED_LENGTH_DESCRIPTORS | {
    "ssim": Descriptor(curves.compute_ssim_curve, 2, curves.SSIM_WINDOW),
    "area": Descriptor(lambda volume: curves.compute_contact_curves(volume)[0], 1, 1),
    "intensity": Descriptor(lambda volume: curves.compute_contact_curves(volume)[1], 1, 1),
    "contour": Descriptor(lambda volume: curves.compute_contact_curves(volume)[2], 1, 1),
}


def describe(volume: ArrayLike, name: str, basis: ArrayLike | None = None) -> NDArray[np.float64]:
    """Compute the descriptor `name` of `volume`: integers from 0 to 255 with shape (time, height, width).

    `basis` replaces the default basis of `vlpq_*` or `lpqtop_*`. Store it with any classifier of the output.
    """
    if name not in DESCRIPTORS:
        raise ConfigError(f"unknown descriptor {name!r}; choose from {', '.join(DESCRIPTORS)}")
    descriptor, frames = DESCRIPTORS[name], _convert_volume(np.asarray(volume))
    frame_count, height, width = frames.shape
    if frame_count < descriptor.min_frame_count:
        raise UnscorableError(
            Reason.WRONG_INPUT,
            f"the clip is too short: {name} needs {descriptor.min_frame_count} frames, got {frame_count}",
        )
    if min(height, width) < descriptor.min_side:
        raise UnscorableError(
            Reason.WRONG_INPUT,
            f"the frames are too small: {name} needs {descriptor.min_side} pixels a side,"
            f" got {width}×{height}",
        )
    if descriptor.basis_factory is None:
        if basis is not None:
            raise ConfigError(f"basis must be None for {name}; only vlpq_* and lpqtop_* take one")
        return descriptor.compute(frames)
    if basis is None:
        return descriptor.compute(frames, basis=descriptor.basis_factory())
    basis_array = np.asarray(basis, np.float64)
    expected_shape = (26, 10) if name.startswith("vlpq") else (3, 8, 8)
    if basis_array.shape != expected_shape:
        raise ConfigError(f"basis has shape {basis_array.shape}, but {name} needs {expected_shape}")
    if not np.isfinite(basis_array).all():
        raise ConfigError(f"basis for {name} must be finite, but contains NaN or infinity")
    return descriptor.compute(frames, basis=basis_array)


def _convert_volume(volume: NDArray[np.generic]) -> Volume:
    """Convert `volume` to uint8, or raise `UnscorableError` if that would change a value."""
    if volume.ndim != 3:
        raise UnscorableError(
            Reason.WRONG_INPUT, f"volume has shape {volume.shape}; expected (time, height, width)"
        )
    with np.errstate(invalid="ignore"):
        frames = volume.astype(np.uint8, copy=False)
    if frames is not volume and not np.array_equal(frames, volume):
        raise UnscorableError(
            Reason.WRONG_INPUT,
            f"volume contains the value {volume[frames != volume][0]}; expected integers from 0 to 255",
        )
    return frames
