"""Descriptor features of a dataset's clips, cached on disk to bound memory use and to allow resuming."""

import io
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from raspireader_pad.datasets.deduplication import ProcessedSample, compute_clip_digest, drop_duplicates
from raspireader_pad.datasets.finding import Sample
from raspireader_pad.descriptors import DESCRIPTORS
from raspireader_pad.errors import DataError, UnscorableError
from raspireader_pad.filesystem import write_atomically
from raspireader_pad.imaging.press import compute_frame_period, select_frame_runs
from raspireader_pad.parallel import map_ordered
from raspireader_pad.presentation import Clip, Image
from raspireader_pad.progress import track_progress
from raspireader_pad.scoring.fusion import FloatArray
from raspireader_pad.scoring.press import compute_press_features

log = logging.getLogger(__name__)

CURVE_DESCRIPTOR = "development"  # always computed, for the plot of contact curves
_PERIOD_SAMPLE_COUNT = 9


@dataclass(frozen=True)
class ClipGroup:
    """The clips of one sensor and one scenario. The paper evaluates each such group separately."""

    sensor: str
    scenario: str
    samples: list[Sample]
    cache_paths: list[Path]

    @property
    def name(self) -> str:
        return f"{self.sensor}, {self.scenario}"

    def load_features(self, descriptor: str) -> FloatArray:
        """Return a row for each clip, which is NaN if it is unreadable or too small for `descriptor`."""
        vectors = [_read_cached_array(path, descriptor) for path in self.cache_paths]
        features = np.full((len(vectors), max(1, *map(len, vectors))), np.nan)
        for row, vector in zip(features, vectors, strict=True):
            row[: len(vector)] = vector
        return features


def build_clip_groups(
    samples: Sequence[Sample], descriptor_names: Sequence[str], cache_directory: Path, notes: list[str]
) -> list[ClipGroup]:
    """Cache the features of every clip, and group the distinct clips. Exclusions are added to `notes`."""
    clip_samples = [sample for sample in samples if sample.inspect_contents().has_press]
    if not clip_samples:
        raise DataError(
            f"this experiment needs press clips, but none of {len(samples)} presentations has one"
        )
    if still_count := len(samples) - len(clip_samples):
        notes.append(f"Excluded {still_count} presentations with no clip.")
    samples_by_sensor = defaultdict(list)
    for sample in clip_samples:
        samples_by_sensor[_get_sensor_name(sample)].append(sample)
    periods_ms = {
        sensor: _estimate_frame_period(sensor_samples) for sensor, sensor_samples in samples_by_sensor.items()
    }

    def cache_features(index: int) -> ProcessedSample[Path]:
        sample, path = clip_samples[index], cache_directory / f"{index}.npz"
        if not path.exists():
            content = _encode_features(sample, descriptor_names, periods_ms[_get_sensor_name(sample)])
            write_atomically(path, content, mode=0o600)
        # An unreadable clip has no digest. Its unique file name keeps it in, to be counted as rejected.
        digest = _read_cached_array(path, "digest").tobytes().decode() or path.name
        return ProcessedSample(index, sample, digest, path)

    cached_clips = map_ordered(cache_features, range(len(clip_samples)))
    with threadpool_limits(1):  # clips run in parallel, so threads within BLAS would only compete
        distinct_clips = list(
            drop_duplicates(track_progress(cached_clips, "Extracting clip features", len(clip_samples)))
        )
    if duplicate_count := len(clip_samples) - len(distinct_clips):
        notes.append(f"Excluded {duplicate_count} duplicate clips.")
    groups: dict[tuple[str, str], ClipGroup] = {}
    for clip in distinct_clips:
        key = (_get_sensor_name(clip.sample), clip.sample.meta.scenario or "pressure")
        group = groups.setdefault(key, ClipGroup(*key, [], []))
        group.samples.append(clip.sample)
        group.cache_paths.append(clip.value)
    return [groups[key] for key in sorted(groups)]


def _get_sensor_name(sample: Sample) -> str:
    return sample.meta.sensor or "sensor"


def _load_clip(sample: Sample) -> Clip | None:
    try:
        return sample.load().press
    except UnscorableError as error:
        log.warning("%r cannot be read: %s", str(sample.path), error)
        return None


def _estimate_frame_period(samples: Sequence[Sample]) -> float | None:
    """Return the median frame period of a subsample in milliseconds, or None without timestamps."""
    clips = filter(None, map(_load_clip, samples[:: max(1, len(samples) // _PERIOD_SAMPLE_COUNT)]))
    periods_ms = list(filter(None, map(compute_frame_period, clips)))
    return median(periods_ms) if periods_ms else None


def _encode_features(sample: Sample, descriptor_names: Sequence[str], period_ms: float | None) -> bytes:
    """Return an NPZ archive of the clip's digest and features. As in the paper, frames are not cropped."""
    arrays: dict[str, Any] = {}
    if clip := _load_clip(sample):
        arrays["digest"] = np.frombuffer(compute_clip_digest(clip).encode(), np.uint8)
        runs = [clip.frames]
        if period_ms and clip.times_ms:
            # Consecutive indices become a slice, which avoids copying a large clip.
            runs = [
                clip.frames[indices[0] : indices[-1] + 1]
                if indices[-1] - indices[0] < len(indices)
                else clip.frames[indices]
                for indices in select_frame_runs(list(clip.times_ms), period_ms)
            ]
        features = _compute_features(runs, [*descriptor_names, CURVE_DESCRIPTOR])
        arrays |= {name: values.astype(np.float32) for name, values in features.items()}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def _compute_features(runs: list[Image], descriptor_names: Sequence[str]) -> dict[str, FloatArray]:
    """Return the features of each descriptor that some run is large enough for."""
    features: dict[str, FloatArray] = {}
    for name in dict.fromkeys(descriptor_names):
        descriptor = DESCRIPTORS[name]
        usable_runs = [
            run
            for run in runs
            if len(run) >= descriptor.min_frame_count and min(run.shape[1:]) >= descriptor.min_side
        ]
        if descriptor.derivation and descriptor.derivation[0] in features:
            source_name, merge_bins = descriptor.derivation
            features[name] = merge_bins(features[source_name]).ravel()
        elif usable_runs:
            features[name] = compute_press_features(usable_runs, name, np.zeros(0))
    return features


def _read_cached_array(path: Path, name: str) -> FloatArray:
    with np.load(path) as arrays:
        return arrays.get(name, np.zeros(0))
