"""Measure the single-thread CPU time of the clip descriptors and of a press verdict, on simulated presses.

Usage: bench_press.py descriptors [NAME...] | verdict [MODEL]
"""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from raspireader_pad.descriptors import DESCRIPTORS, describe
from raspireader_pad.presentation import Image
from raspireader_pad.profile import reference_profile
from raspireader_pad.simulation import simulate, touch

# Clip shapes (time, height, width) of the pressure paper's two sensors.
OPTICAL_SHAPE, THERMAL_SHAPE = (100, 900, 900), (7, 128, 90)


def measure_cpu_ms(function: Callable[[], object], run_count: int) -> float:
    """Return the median CPU time of `run_count` calls on one thread."""
    cv2.setNumThreads(1)
    durations_ms = []
    with threadpool_limits(1):
        for _ in range(run_count):
            start_time = time.process_time()
            function()
            durations_ms.append(1000 * (time.process_time() - start_time))
    return statistics.median(durations_ms)


def build_volume(shape: tuple[int, int, int]) -> Image:
    """Tile a simulated press in time and space to fill `shape`."""
    frames = touch(0, subject=0).render_clip(reference_profile(500)).frames
    indices = (np.arange(length) % period for length, period in zip(shape, frames.shape, strict=True))
    return frames[np.ix_(*indices)]


def measure_descriptor(name: str) -> str:
    """Return the Markdown table row of the descriptor `name`."""
    thermal_clip, optical_clip = build_volume(THERMAL_SHAPE), build_volume(OPTICAL_SHAPE)
    thermal_cell = "too short"
    if DESCRIPTORS[name].min_frame_count <= len(thermal_clip):
        thermal_cell = f"{measure_cpu_ms(partial(describe, thermal_clip, name), 5):.1f}"
    optical_s = measure_cpu_ms(partial(describe, optical_clip, name), 1) / 1000
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"| `{name}` | {thermal_cell} | {optical_s:.2f} | {peak_mb:.0f} |"


def benchmark_descriptors(*names: str) -> None:
    print("| Descriptor | 90×128×7, ms | 900×900×100, s | Peak MB |\n|---|---|---|---|")
    # A new process for each descriptor, so that peak memory is measured separately.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
        for row in executor.map(measure_descriptor, names or DESCRIPTORS):
            print(row, flush=True)


def benchmark_verdict(model: str = "demo") -> None:
    from paper_baseline import build_paper_pipeline, disable_multithreading

    from raspireader_pad import Detector

    disable_multithreading()
    detector = Detector(model)
    presentation = simulate(1, subject=0, profile=detector.model.manifest.profile, press=True)
    if (result := detector.judge(presentation)).score is None:
        sys.exit(f"model {model} cannot score the simulated press: {result.detail}")
    views = simulate(1, subject=0).views
    verdict_ms = measure_cpu_ms(partial(detector.judge, presentation), 15)
    baseline_ms = measure_cpu_ms(build_paper_pipeline(views["direct"], views["ftir"]), 9)
    ratio = verdict_ms / baseline_ms
    print(f"press verdict {verdict_ms:.1f} ms, paper baseline {baseline_ms:.1f} ms, ratio {ratio:.2f}")


BENCHMARKS: dict[str, Callable[..., None]] = {
    "descriptors": benchmark_descriptors,
    "verdict": benchmark_verdict,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in BENCHMARKS:
        sys.exit(__doc__)
    BENCHMARKS[sys.argv[1]](*sys.argv[2:])
