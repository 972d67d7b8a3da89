"""Validate a press clip, resample it at a fixed interval and crop it for the descriptors."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import compress, pairwise
from statistics import median

import cv2
import numpy as np
from numpy.typing import NDArray

from raspireader_pad.errors import UnscorableError
from raspireader_pad.imaging.specs import PressCheck, PressSpec
from raspireader_pad.imaging.transforms import (
    RidgeBand,
    compute_centroid,
    compute_ridge_band,
    downsample_image,
    resize_image,
)
from raspireader_pad.imaging.validation import SIZE_TOLERANCE
from raspireader_pad.presentation import Clip, Image
from raspireader_pad.verdict import Reason

MAX_STEP_INTERVALS = 1.5  # a longer step between sampled frames starts a new run
_MAX_DRIFT_INTERVALS = 0.35  # accumulated timing error that one step may correct
_MIN_LENGTH_FRACTION = 0.4  # of the training clips' median frame count

_CROP_SIDE = 256  # pixels: a whole fingertip at 500 ppi
_THUMBNAIL_SIDE = 64
_BACKGROUND_NOISE = 12  # grey levels of shading and noise on an empty platen

# A frame's darkness is its mean depth below the background level: contact area times contact contrast.
_MIN_DARKNESS = 0.2
_TOUCH_FRACTION, _PRESS_FRACTION = 0.25, 0.8  # of the peak darkness
_MAX_SETTLING_MS, _SETTLING_FRACTION = 250, 1 / 8  # darkness also rises while the finger lands
_MIN_DARKNESS_RATIO = 1.12
_MAX_FRAME_CORRELATION = 0.997  # above this, two frames differ only in brightness

_COMPARISON_SIDE = 160  # pixels: the window in which ridges are correlated
_SEARCH_RADIUS = 6  # pixels, at half resolution
_MIN_RIDGE_CORRELATION = 0.5
_MIN_RIDGE_NORM_FRACTION = 0.2  # of the maximum; fainter frames have no ridges to correlate


@dataclass(frozen=True, repr=False)
class PreprocessedPress:
    runs: list[Image]  # sequences of evenly spaced frames, cropped around the finger
    failures: dict[PressCheck, UnscorableError]


def preprocess_press(
    clip: Clip, spec: PressSpec, min_run_length: int, still_image: Image | None = None
) -> PreprocessedPress:
    """Return the clip's runs of at least `min_run_length` frames, and the checks in `spec` that failed.

    `still_image` is the processed view, if there is one. Raises `UnscorableError` if the clip does not match
    `spec`, shows no finger or is too short.
    """
    _validate_clip(clip, spec)
    times_ms = _get_frame_times(clip, spec)
    interval_ms = (spec.period_ms or 1) * spec.step
    stride = max(1, min(clip.frames.shape[1:]) // _THUMBNAIL_SIDE)
    thumbnails = np.ascontiguousarray(clip.frames[:, ::stride, ::stride])
    darkness_maps = _compute_darkness_maps(thumbnails)
    darkness = darkness_maps.mean(axis=(1, 2))

    start = 0
    end = release_index = len(darkness)
    min_frame_count = min_run_length
    if "pressure" in spec.checks:  # drop the empty frames; frames after the release are checked, not scored
        start, release_index, end = _find_press_bounds(darkness)
        min_frame_count = max(min_run_length, round(_MIN_LENGTH_FRACTION * spec.median_frame_count))
    frames, times_ms, darkness = clip.frames[start:end], times_ms[start:end], darkness[start:end]

    sampled_runs = select_frame_runs(times_ms, interval_ms)
    truncated_runs = (run[: bisect_left(run, release_index - start)] for run in sampled_runs)
    runs = [run for run in truncated_runs if len(run) >= min_run_length]
    if (frame_count := sum(map(len, runs))) < min_frame_count:
        raise UnscorableError(
            Reason.PRESS_TOO_SHORT,
            f"the press has {frame_count} evenly spaced frames (minimum {min_frame_count})",
        )

    frame_shape = frames.shape[1:]
    centre = _find_contact_centre(darkness_maps[start], frame_shape)
    rows, columns = _compute_window_slices(centre, _COMPARISON_SIDE, frame_shape)
    bands = [_extract_ridges(frames[index, rows, columns]) for run in sampled_runs for index in run]
    settling_ms = min(_SETTLING_FRACTION * (times_ms[-1] - times_ms[0]), _MAX_SETTLING_MS)
    settled_index = bisect_left(times_ms, times_ms[0] + settling_ms)
    errors: dict[PressCheck, UnscorableError | None] = {"one_finger": _check_continuity(darkness, bands)}
    if still_image is not None:
        still_window = resize_image(still_image, (frame_shape[1], frame_shape[0]))[rows, columns]
        errors["same_as_still"] = _check_still_match(_extract_ridges(still_window), bands)
    errors["pressure"] = _check_pressure(darkness, thumbnails[start:end], settled_index)

    failures = {check: error for check, error in errors.items() if error and check in spec.checks}
    cropped_frames = frames[:, *_compute_window_slices(centre, _CROP_SIDE, frame_shape)]
    return PreprocessedPress([cropped_frames[run] for run in runs], failures)


def compute_frame_period(clip: Clip) -> float | None:
    """Return the median time between frames in milliseconds, or None with fewer than two timestamps."""
    return float(median(np.diff(clip.times_ms))) if clip.times_ms and len(clip.times_ms) > 1 else None


def select_frame_runs(times: list[float], interval: float) -> list[list[int]]:
    """Return the indices of frames about `interval` apart, split into runs where frames were dropped.

    This makes the temporal step independent of the frame rate. No frame is interpolated or repeated,
    because either would change the temporal texture.
    """
    max_drift = _MAX_DRIFT_INTERVALS * interval
    runs, last_index, target_time = [[0]], 0, times[0] + interval
    while last_index + 1 < len(times) and target_time <= times[-1] + max_drift:
        after = min(bisect_left(times, target_time, last_index + 1), len(times) - 1)
        before = max(after - 1, last_index + 1)
        index = before if target_time - times[before] <= times[after] - target_time else after
        if times[index] - times[last_index] > MAX_STEP_INTERVALS * interval:
            runs.append([])
            target_time = times[index]
        runs[-1].append(index)
        drift = max(-max_drift, min(target_time - times[index], max_drift))
        last_index, target_time = index, times[index] + drift + interval
    return runs


def _validate_clip(clip: Clip, spec: PressSpec) -> None:
    frames, times_ms = clip.frames, clip.times_ms
    if frames.dtype != np.uint8 or frames.ndim != 3 or not frames.size:
        raise _create_clip_error(
            f"has dtype {frames.dtype} and shape {frames.shape}; expected at least one 8-bit grey frame"
        )
    if times_ms is not None and len(times_ms) != len(frames):
        raise _create_clip_error(f"has {len(times_ms)} values in times_ms for {len(frames)} frames")
    if times_ms is not None and not (
        np.isfinite(times_ms).all() and all(earlier < later for earlier, later in pairwise(times_ms))
    ):
        raise _create_clip_error("has times_ms that are not finite and strictly increasing")
    if not all(
        expected_side / SIZE_TOLERANCE <= side <= expected_side * SIZE_TOLERANCE
        for side, expected_side in zip(sorted(frames.shape[1:]), spec.size, strict=True)
    ):
        raise _create_clip_error(
            f"is {frames.shape[2]}×{frames.shape[1]},"
            f" but the model was made for about {spec.size[0]}×{spec.size[1]}"
        )
    if spec.period_ms is not None and (period_ms := compute_frame_period(clip)) is not None:
        interval_ms = spec.period_ms * spec.step
        if period_ms > MAX_STEP_INTERVALS * interval_ms:
            raise _create_clip_error(
                f"has {1000 / period_ms:.2g} frames a second, but the model needs {1000 / interval_ms:.2g}"
            )


def _create_clip_error(predicate: str) -> UnscorableError:
    return UnscorableError(Reason.WRONG_INPUT, f"the press clip {predicate}")


def _get_frame_times(clip: Clip, spec: PressSpec) -> list[float]:
    """Return timestamps in ms. If `clip` or `spec` has no timing, assume that their frame rates are equal."""
    if clip.times_ms is None or spec.period_ms is None:
        return [index * (spec.period_ms or 1) for index in range(len(clip.frames))]
    return list(clip.times_ms)


def _compute_darkness_maps(thumbnails: Image) -> Image:
    """Return each pixel's depth below the background, which is estimated by the clip's 98th percentile."""
    histogram = cv2.calcHist([thumbnails.reshape(len(thumbnails), -1)], [0], None, [256], [0, 256])
    cumulative_counts = histogram.cumsum()
    white_level = int(np.searchsorted(cumulative_counts, 0.98 * cumulative_counts[-1]))
    background_level = np.uint8(max(0, white_level - _BACKGROUND_NOISE))
    return background_level - np.minimum(thumbnails, background_level)


def _find_press_bounds(darkness: NDArray[np.float64]) -> tuple[int, int, int]:
    """Return the index of the first contact frame, and the exclusive ends of the press and of the contact."""
    peak = darkness.max()
    if peak < _MIN_DARKNESS:
        raise UnscorableError(
            Reason.NO_FINGER,
            f"the press clip shows no finger (peak darkness {peak:.2f}, minimum {_MIN_DARKNESS})",
        )
    touch_indices = np.flatnonzero(darkness >= _TOUCH_FRACTION * peak)
    press_indices = np.flatnonzero(darkness >= _PRESS_FRACTION * peak)
    return int(touch_indices[0]), int(press_indices[-1]) + 1, int(touch_indices[-1]) + 1


def _find_contact_centre(darkness_map: Image, frame_shape: tuple[int, ...]) -> tuple[float, float]:
    """Return the centroid of a thumbnail as (y, x) in the full frame; the frame's centre if empty."""
    height, width = frame_shape
    centroid = compute_centroid(darkness_map)
    if centroid is None:
        return height / 2, width / 2
    x, y = centroid
    return y / darkness_map.shape[0] * height, x / darkness_map.shape[1] * width


def _compute_window_slices(
    centre: tuple[float, float], side: int, frame_shape: tuple[int, ...]
) -> tuple[slice, slice]:
    """Return the rows and columns of a square around `centre`, shifted or truncated to fit the frame."""
    top, left = (
        max(0, min(round(coordinate - side / 2), extent - side))
        for coordinate, extent in zip(centre, frame_shape, strict=True)
    )
    return slice(top, top + side), slice(left, left + side)


def _check_pressure(
    darkness: NDArray[np.float64], thumbnails: Image, settled_index: int
) -> UnscorableError | None:
    """Pressure increases both the area and the contrast of the contact, so the darkness must rise."""
    sustained_darkness = np.minimum(darkness, np.roll(darkness, 1))[settled_index:]  # ignores 1-frame spikes
    peak_index = settled_index + int(sustained_darkness.argmax())
    ratio = sustained_darkness.max() / max(darkness[settled_index], _MIN_DARKNESS)
    if ratio < _MIN_DARKNESS_RATIO:
        cause = f"the contact grew by {max(ratio - 1, 0):.0%} (minimum {_MIN_DARKNESS_RATIO - 1:.0%})"
    else:
        first_frame, peak_frame = thumbnails[settled_index], thumbnails[peak_index]
        correlation = cv2.matchTemplate(first_frame, peak_frame, cv2.TM_CCOEFF_NORMED).item()
        if correlation > _MAX_FRAME_CORRELATION:
            cause = (
                "the image darkened but the ridges did not deform"
                f" (correlation {correlation:.4f}, maximum {_MAX_FRAME_CORRELATION})"
            )
        else:
            return None
    return UnscorableError(Reason.PRESS_TOO_LIGHT, f"the finger did not press harder: {cause}")


def _check_continuity(darkness: NDArray[np.float64], bands: list[RidgeBand]) -> UnscorableError | None:
    """Check that one finger stays on the platen throughout the clip."""
    peak_before = np.maximum.accumulate(darkness)
    peak_after = np.maximum.accumulate(darkness[::-1])[::-1]
    if (darkness < 0.5 * np.minimum(peak_before, peak_after)).any():
        return UnscorableError(Reason.FINGER_MOVED, "the finger left the platen during the press")
    norms = np.array([cv2.norm(band) for band in bands])
    # Pressure may flatten the ridges, but a frame adjacent to one with ridges must still correlate with it.
    has_ridges = np.pad(norms >= _MIN_RIDGE_NORM_FRACTION * norms.max(), 1)
    compared_bands = compress(bands, has_ridges[:-2] | has_ridges[1:-1] | has_ridges[2:])
    if not all(_is_ridge_match(*pair) for pair in pairwise(compared_bands)):
        return UnscorableError(
            Reason.FINGER_MOVED,
            "the ridges moved or changed during the press"
            f" (correlation between frames at most {_MIN_RIDGE_CORRELATION})",
        )
    return None


def _check_still_match(still_band: RidgeBand, bands: list[RidgeBand]) -> UnscorableError | None:
    """Otherwise a live finger could supply the press for a spoof whose image goes to the matcher."""
    if any(_is_ridge_match(still_band, band) for band in bands):
        return None
    return UnscorableError(
        Reason.FINGER_MOVED,
        "the finger in the press clip does not match the still views"
        f" (ridge correlation at most {_MIN_RIDGE_CORRELATION})",
    )


def _extract_ridges(image: Image) -> RidgeBand:
    return compute_ridge_band(downsample_image(image))


def _is_ridge_match(first: RidgeBand, second: RidgeBand) -> bool:
    """Whether the bands correlate at some shift within `_SEARCH_RADIUS`. Zero shift is the fast path."""
    if float(np.vdot(first, second)) > _MIN_RIDGE_CORRELATION * cv2.norm(first) * cv2.norm(second):
        return True
    margin = min(_SEARCH_RADIUS, min(first.shape) // 4)
    template = first[margin : first.shape[0] - margin, margin : first.shape[1] - margin]
    return bool(cv2.matchTemplate(second, template, cv2.TM_CCORR_NORMED).max() > _MIN_RIDGE_CORRELATION)
