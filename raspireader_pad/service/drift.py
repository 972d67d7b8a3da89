"""Measure the drift of scores, image quality and rejection rates. The samples survive restarts."""

import logging
import threading
from contextlib import suppress
from pathlib import Path

import cv2
import msgspec
import numpy as np

from raspireader_pad.filesystem import read_bounded, write_atomically
from raspireader_pad.presentation import Presentation
from raspireader_pad.scoring.fusion import fuse_scores
from raspireader_pad.scoring.model import Model
from raspireader_pad.verdict import Reason, Verdict

log = logging.getLogger(__name__)

# These two values are a stored format.
BASELINE_FILE_NAME = "quality-baseline.json"
SAMPLES_FILE_NAME = "drift.json"

WINDOW_SIZE = 200
RATE_WINDOW_SIZE = 50
MIN_SAMPLE_COUNT = 20  # a median or a rate of fewer samples is too noisy
_PATCH_SIDE = 256
_MAX_FILE_BYTES = 1 << 20
# These say nothing about a finger or the reader, so they are excluded from the rates.
_UNCOUNTED_REASONS = {Reason.TIMEOUT, Reason.CANCELLED, Reason.BUSY, Reason.LOCKED_OUT}

type ImageQuality = dict[str, float]  # keyed by "view/measure"


class _Baseline(msgspec.Struct):
    quality: ImageQuality = {}


class _Samples(msgspec.Struct):
    model_digest: str | None = None  # of `scores`
    scores: list[float] = []
    quality: dict[str, list[float]] = {}
    verdicts: list[Verdict] = []


class DriftMonitor:
    """Tracks medians over the most recent scored touches; a median is robust to occasional attacks.

    A model stores its calibration scores but no image statistics. The medians of the reader's first
    `MIN_SAMPLE_COUNT` touches are therefore the image quality baseline, for every model. Thread-safe.
    """

    def __init__(self, state_dir: Path) -> None:
        self._baseline_path, self._samples_path = (
            state_dir / BASELINE_FILE_NAME,
            state_dir / SAMPLES_FILE_NAME,
        )
        self._baseline = _load_json(self._baseline_path, _Baseline)
        self._samples = _load_json(self._samples_path, _Samples)
        if not self._baseline_path.exists():  # deleting the baseline starts it again, from new touches
            self._samples.quality = {}
        self._calibration_scores: list[float] = []
        self._unsaved_files: dict[Path, _Baseline | _Samples] = {}
        self._lock = threading.RLock()
        self._save_lock = threading.Lock()

    def set_model(self, model: Model) -> None:
        calibration_scores = _compute_held_out_live_scores(model)
        with self._lock:
            self._calibration_scores = calibration_scores
            if self._samples.model_digest != model.digest:
                self._samples.model_digest, self._samples.scores = model.digest, []

    def add_verdict(self, reason: Reason) -> None:
        if reason.verdict is not Verdict.FAULT and reason not in _UNCOUNTED_REASONS:
            with self._lock:
                _append_sample(self._samples.verdicts, reason.verdict, RATE_WINDOW_SIZE)
                self._unsaved_files[self._samples_path] = self._samples

    def add_sample(self, quality: ImageQuality, score: float, model_digest: str | None) -> None:
        with self._lock:
            if model_digest == self._samples.model_digest:
                _append_sample(self._samples.scores, score, WINDOW_SIZE)
            for name, value in quality.items():
                _append_sample(self._samples.quality.setdefault(name, []), value, WINDOW_SIZE)
            self._unsaved_files[self._samples_path] = self._samples
            if quality.keys() - self._baseline.quality.keys():
                self._baseline.quality = self.compute_quality_medians() | self._baseline.quality
                self._unsaved_files[self._baseline_path] = self._baseline

    def save_samples(self) -> None:
        """Write whatever has changed since the last call."""
        with self._save_lock:
            with self._lock:
                contents = {path: msgspec.json.encode(value) for path, value in self._unsaved_files.items()}
                self._unsaved_files.clear()
            for path, content in contents.items():
                try:
                    write_atomically(path, content, mode=0o600)
                except OSError as error:
                    log.warning("%s cannot be updated: %s", path, error.strerror)

    def compute_score_shift(self) -> float | None:
        """Return the recent median minus the calibration median, in robust standard deviations."""
        with self._lock:
            if len(self._samples.scores) < MIN_SAMPLE_COUNT or len(self._calibration_scores) < 2:
                return None
            lower, median, upper = np.percentile(self._calibration_scores, [16, 50, 84])
            return float((np.median(self._samples.scores) - median) / max((upper - lower) / 2, 1e-6))

    def compute_verdict_rate(self, verdict: Verdict) -> float | None:
        """Return the fraction of the recent presentations that got `verdict`."""
        with self._lock:
            verdicts = self._samples.verdicts
            return verdicts.count(verdict) / len(verdicts) if len(verdicts) >= MIN_SAMPLE_COUNT else None

    def compute_quality_medians(self) -> ImageQuality:
        with self._lock:
            return {
                name: float(np.median(window))
                for name, window in self._samples.quality.items()
                if len(window) >= MIN_SAMPLE_COUNT
            }

    def compute_quality_ratios(self) -> ImageQuality:
        """Return each recent median divided by its baseline value."""
        baseline = self._baseline.quality
        return {
            name: median / baseline[name]
            for name, median in self.compute_quality_medians().items()
            if baseline.get(name)
        }


def _append_sample[T](window: list[T], sample: T, max_length: int) -> None:
    window.append(sample)
    del window[:-max_length]


def _load_json[T](path: Path, schema: type[T]) -> T:
    """Decode the file, or return the schema's defaults if it is missing or damaged."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode(read_bounded(path, _MAX_FILE_BYTES, regular_only=True), type=schema)
    return schema()


def measure_image_quality(presentation: Presentation) -> ImageQuality:
    """Measure the central patch of each view, to detect dimming LEDs, a dirty prism or a defocused lens."""
    quality = {}
    for view, image in presentation.views.items():
        top, left = (max(0, (side - _PATCH_SIDE) // 2) for side in image.shape[:2])
        patch = image[top : top + _PATCH_SIDE, left : left + _PATCH_SIDE]
        grey_patch = cv2.cvtColor(patch, cv2.COLOR_BGR2GRAY) if patch.ndim == 3 else patch
        mean, std = (value.item() for value in cv2.meanStdDev(grey_patch))
        laplacian_std = cv2.meanStdDev(cv2.Laplacian(grey_patch, cv2.CV_16S))[1].item()
        quality[f"{view}/brightness"] = mean
        quality[f"{view}/contrast"] = std
        quality[f"{view}/sharpness"] = laplacian_std / max(std, 1.0)
    return quality


def _compute_held_out_live_scores(model: Model) -> list[float]:
    member_names = [member.name for member in model.manifest.members]
    live_rows = [
        [row.raw_scores[name] for name in member_names]
        for row in model.held_out
        if row.material is None and row.raw_scores.keys() >= set(member_names)
    ]
    raw_scores = np.array(live_rows).reshape(-1, len(member_names))
    return fuse_scores(model.manifest, raw_scores)[0].tolist()
