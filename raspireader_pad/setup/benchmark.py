"""Per-stage latency and peak memory of a verdict."""

import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from msgspec import Struct, field

from raspireader_pad.errors import ConfigError
from raspireader_pad.imaging.transforms import (
    convert_to_grey,
    invert_and_stretch,
    rectify_view,
    resize_image,
    scale_size,
)
from raspireader_pad.presentation import Meta, Presentation
from raspireader_pad.profile import PLATEN_PPI, reference_profile
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.scoring.manifest import Manifest
from raspireader_pad.simulation import simulate


class StageTiming(Struct, frozen=True):
    """One stage in the output of `bench --json`."""

    name: str
    median_ms: float
    max_ms: float = field(name="slowest_ms")
    multiply_adds: int | None
    peak_mb: float  # resident memory of the whole process during this stage


def simulate_benchmark_input(manifest: Manifest, *, press: bool = False) -> Presentation:
    """Simulate a presentation that matches the model's inputs. Its verdict is useful only for timing."""
    if manifest.profile:
        return simulate(0, subject=0, profile=manifest.profile, press=press)
    if not manifest.inputs or press:
        raise ConfigError(
            "cannot simulate a press for a model without a profile; pass the path of a presentation to time"
        )
    ppi = max(spec.ppi for spec in manifest.inputs.values())
    profile = reference_profile(ppi)
    views = simulate(0, subject=0, profile=profile).views
    rectified = rectify_view(views["ftir"], profile.views["ftir"], ppi, profile.platen_size).image
    views["ftir"] = resize_image(rectified, scale_size(profile.platen_size, ppi / PLATEN_PPI))
    processed_source = rectified if len(manifest.inputs) > 1 else views["ftir"]
    views["processed"] = invert_and_stretch(convert_to_grey(processed_source))
    input_views = {
        view: views[view] if spec.colour else convert_to_grey(views[view])
        for view, spec in manifest.inputs.items()
    }
    return Presentation(input_views, Meta(ppi=ppi, simulated=True))


def time_verdict(detector: Detector, presentation: Presentation, run_count: int) -> StageTiming:
    """Time `Detector.judge`, from decoded frames to a result."""
    profiler = _StageProfiler()
    for _ in range(run_count):
        with profiler.measure_stage("verdict"):
            result = detector.judge(presentation)
    if result.score is None:
        raise ConfigError(f"cannot time a presentation that is rejected before scoring: {result.detail}")
    multiply_adds = sum(member.multiply_adds for member in detector.model.manifest.members)
    return profiler.summarize_stage("verdict", multiply_adds)


def time_stages(detector: Detector, presentation: Presentation, run_count: int) -> list[StageTiming]:
    """Return the timing of each stage, followed by that of the whole verdict.

    Stages run in the same order as in `Detector.judge`, so that the processor's cache state is realistic.
    """
    members, profiler = detector.model.manifest.members, _StageProfiler()
    verdict_input = replace(presentation, press=None) if members else presentation
    verdict_timing = time_verdict(detector, verdict_input, run_count)
    for _ in range(run_count):
        preprocessed = None
        if members:
            with profiler.measure_stage("find the finger"):
                preprocessed = detector.preprocess(presentation)
            with profiler.measure_stage("cut crops"):
                crop_batches = [preprocessed.get_crops(member.crop) for member in members]
            for member, crops in zip(members, crop_batches, strict=True):
                with profiler.measure_stage(member.name):
                    detector.networks[member.name].compute_raw_score(crops)
        if presentation.press:
            with profiler.measure_stage("press (extra)"):
                detector.score_press(presentation, preprocessed)
    multiply_adds = {member.name: member.multiply_adds for member in members}
    timings = [profiler.summarize_stage(name, multiply_adds.get(name)) for name in profiler.durations_ms]
    return [*timings, verdict_timing]


class _StageProfiler:
    """Records the duration of every run of a stage, and the peak memory of its first run."""

    def __init__(self) -> None:
        self.durations_ms: dict[str, list[float]] = defaultdict(list)
        self._peak_memory_mb: dict[str, float] = {}

    @contextmanager
    def measure_stage(self, name: str) -> Iterator[None]:
        is_first_run = name not in self._peak_memory_mb
        if is_first_run:
            Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak resident set size
        start_time = time.perf_counter()
        yield
        self.durations_ms[name].append(1000 * (time.perf_counter() - start_time))
        if is_first_run:
            peak_kb = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
            self._peak_memory_mb[name] = peak_kb / 1024

    def summarize_stage(self, name: str, multiply_adds: int | None) -> StageTiming:
        durations_ms = self.durations_ms[name]
        return StageTiming(
            name=name,
            median_ms=round(statistics.median(durations_ms), 2),
            max_ms=round(max(durations_ms), 2),
            multiply_adds=multiply_adds,
            peak_mb=round(self._peak_memory_mb[name]),
        )
