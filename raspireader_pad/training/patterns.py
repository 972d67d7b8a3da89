"""Histograms of quantised local patterns over all patches of a presentation.

Each module returns one feature vector: the square roots of the normalised bin counts. Pixel values are
integers and thresholds lie midway between multiples of 0.25, so rounding errors cannot change a count.
Arithmetic uses the narrowest integer type that fits, because memory traffic dominates the time.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from raspireader_pad.training.dataset import TrainingSet
from raspireader_pad.training.layers import compute_contrast, sum_channels

_SENSOR_THRESHOLD_FACTORS = (0.5, 1.5)  # times the sensor's median absolute difference of adjacent pixels
_CONTRAST_THRESHOLD_FACTORS = (0.2, 0.6)  # times the standard deviation of the patch
_INTENSITY_Z_THRESHOLDS = (-0.8, 0, 0.8)  # separate ridge, dark flank, bright flank and valley
_LEVEL_COUNT = 5  # strongly negative, weakly negative, zero, weakly positive, strongly positive
_RUN_LENGTH = 4
_MAX_THRESHOLD_SAMPLE_COUNT = 300
_MAX_JOINT_BIN_COUNT = 2**15  # joint codes are int16


class GradientRunHistogram(nn.Module):
    """Counts runs of four quantised pixel differences, which describe the profile of ridge edges."""

    def __init__(self, training_set: TrainingSet) -> None:
        super().__init__()
        self._thresholds = _estimate_sensor_thresholds(training_set)

    def forward(self, crops: Tensor) -> Tensor:
        pixels = sum_channels(crops).squeeze(1)
        # Vertical differences of each patch and its transpose, because whole rows are fast to slice.
        pixels = torch.cat([pixels, pixels.transpose(1, 2)])
        levels = _quantize_values(pixels[:, 1:] - pixels[:, :-1], _mirror_thresholds(self._thresholds))
        pair_codes = (_LEVEL_COUNT * levels[:, :-1] + levels[:, 1:]).short()
        # A joint code holds two overlapping runs, which requires an even side.
        run_codes = _LEVEL_COUNT**2 * pair_codes[:, :-2:2] + pair_codes[:, 2::2]
        joint_codes = _LEVEL_COUNT * run_codes + levels[:, _RUN_LENGTH::2]
        bin_count = _LEVEL_COUNT**_RUN_LENGTH
        histogram = _compute_marginal(joint_codes, _LEVEL_COUNT * bin_count, bin_count)
        # Read backwards, a run has its steps in the opposite order and of the opposite sign.
        axes = list(range(_RUN_LENGTH))
        backwards = histogram.reshape([_LEVEL_COUNT] * _RUN_LENGTH).permute(axes[::-1]).flip(axes).flatten()
        return ((histogram + backwards) / 2).sqrt()[None]


class CurvatureHistogram(nn.Module):
    """Counts pixels by intensity and principal curvatures, with curvature thresholds fixed for the sensor."""

    def __init__(self, training_set: TrainingSet) -> None:
        super().__init__()
        self._thresholds = _estimate_sensor_thresholds(training_set)

    def forward(self, crops: Tensor) -> Tensor:
        codes, code_count = _compute_curvature_codes(sum_channels(crops), self._thresholds)
        return _compute_histogram(codes, code_count).sqrt()[None]


class RelativeCurvatureHistogram(nn.Module):
    """Counts pixels by intensity, curvatures and gradient magnitude, relative to each patch's contrast."""

    def forward(self, crops: Tensor) -> Tensor:
        pixels = sum_channels(crops)
        contrast = compute_contrast(pixels.float())
        thresholds = [_snap_threshold(factor * contrast) for factor in _CONTRAST_THRESHOLD_FACTORS]
        codes, code_count = _compute_curvature_codes(pixels, thresholds)
        dx = (pixels[..., 1:-1, 2:] - pixels[..., 1:-1, :-2]).int()
        dy = (pixels[..., 2:, 1:-1] - pixels[..., :-2, 1:-1]).int()
        gradient_levels = _quantize_values(
            dx * dx + dy * dy, (4 * threshold * threshold for threshold in thresholds)
        )
        bin_count = code_count * (len(thresholds) + 1)
        return _compute_histogram(codes + code_count * gradient_levels.short(), bin_count).sqrt()[None]


def _compute_curvature_codes(pixels: Tensor, thresholds: list[Tensor]) -> tuple[Tensor, int]:
    """Encode each interior pixel's intensity and Hessian eigenvalues. Return the codes and their range."""
    interior = pixels[..., 1:-1, 1:-1]
    x_neighbour_sum = pixels[..., 1:-1, 2:] + pixels[..., 1:-1, :-2]
    y_neighbour_sum = pixels[..., 2:, 1:-1] + pixels[..., :-2, 1:-1]
    dy = pixels[..., 2:, :] - pixels[..., :-2, :]
    # The Hessian is multiplied by 4. Its thresholds are then half-integers, so rounding crosses none.
    half_difference = (2 * (x_neighbour_sum - y_neighbour_sum)).float()
    dxy = (dy[..., 2:] - dy[..., :-2]).float()
    half_trace = 2 * (x_neighbour_sum + y_neighbour_sum) - 8 * interior
    eigenvalue_offset = ((half_difference * half_difference + dxy * dxy).sqrt() + 0.5).short()
    eigenvalue_thresholds = _mirror_thresholds([4 * threshold for threshold in thresholds])
    mean, contrast = pixels.float().mean((2, 3), keepdim=True), compute_contrast(pixels.float())
    codes = _quantize_values(
        interior, (_snap_threshold(mean + z_score * contrast) for z_score in _INTENSITY_Z_THRESHOLDS)
    )
    for eigenvalue in (half_trace + eigenvalue_offset, half_trace - eigenvalue_offset):
        codes = _LEVEL_COUNT * codes + _quantize_values(eigenvalue, eigenvalue_thresholds)
    return codes, (len(_INTENSITY_Z_THRESHOLDS) + 1) * _LEVEL_COUNT**2


def _estimate_sensor_thresholds(training_set: TrainingSet) -> list[Tensor]:
    stride = 1 + len(training_set.all_live_rows) // _MAX_THRESHOLD_SAMPLE_COUNT
    crops = training_set.store.read_crops(training_set.all_live_rows[::stride], 0)
    median_difference = sum_channels(torch.from_numpy(crops)).float().diff().abs().median()
    return [_snap_threshold(factor * median_difference) for factor in _SENSOR_THRESHOLD_FACTORS]


def _snap_threshold(threshold: Tensor) -> Tensor:
    return threshold.floor() + 0.625


def _mirror_thresholds(thresholds: list[Tensor]) -> list[Tensor]:
    return [*thresholds, *(-threshold for threshold in thresholds)]


def _quantize_values(values: Tensor, thresholds: Iterable[Tensor]) -> Tensor:
    """Return the number of thresholds that each of the integer `values` exceeds, as uint8."""
    first_mask, *other_masks = (
        (values > threshold.floor().to(values.dtype)).byte() for threshold in thresholds
    )
    return sum(other_masks, first_mask)


def _compute_histogram(codes: Tensor, bin_count: int) -> Tensor:
    codes = codes.flatten()
    if bin_count**2 <= _MAX_JOINT_BIN_COUNT and len(codes) % 2 == 0:
        first_half, second_half = codes.short().chunk(2)
        return _compute_marginal(bin_count * first_half + second_half, bin_count**2, bin_count)
    ones = torch.ones(codes.shape, device=codes.device)
    return ones.new_zeros(bin_count).scatter_add(0, codes.long(), ones) / len(codes)


def _compute_marginal(joint_codes: Tensor, joint_bin_count: int, bin_count: int) -> Tensor:
    """Return the histogram of codes that are stored in pairs, in the leading and trailing digits.

    Counting is the slowest step, and pairs halve it.
    """
    joint = _compute_histogram(joint_codes, joint_bin_count)
    return (joint.reshape(bin_count, -1).sum(1) + joint.reshape(-1, bin_count).sum(0)) / 2
