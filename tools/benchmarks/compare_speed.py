"""Measure the latency and two-core figures of docs/benchmarks.md on simulated data.

Usage: compare_speed.py [DATASET]

Run it on an idle machine with at least two cores. It needs PyTorch.
DATASET is an output directory of `simulate --subjects 36`; by default a temporary one is generated.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from paper_baseline import disable_multithreading, measure_duration_ms

from raspireader_pad import Client, Detector
from raspireader_pad.datasets.finding import find_samples
from raspireader_pad.simulation import write_dataset

PROGRAM = str(Path(sys.executable).with_name("raspireader-pad"))


def measure_medians_ms(*functions: Callable[[], object], round_count: int) -> list[float]:
    """Return each function's median duration. Calls are interleaved, so that load affects all equally."""
    durations_ms = [[measure_duration_ms(function) for function in functions] for _ in range(round_count)]
    return np.median(durations_ms, axis=0).tolist()


def build_command_runner(*arguments: object) -> Callable[[], object]:
    return partial(subprocess.run, list(map(str, arguments)), capture_output=True, check=False)


def measure_peak_memory_mb(*arguments: object) -> float:
    """Run a command from a small intermediate process, since a child inherits its parent's peak RSS."""
    source = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], capture_output=True, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", source, *map(str, arguments)])) / 1024


def benchmark_detector(dataset: Path) -> None:
    presentations = [sample.load() for sample in find_samples(dataset / "live")[:8]]

    def judge_presentations(detector: Detector) -> None:
        for presentation in presentations:
            detector.judge(presentation)

    for thread_count in (1, 2):
        cv2.setNumThreads(thread_count)
        (batch_ms,) = measure_medians_ms(
            partial(judge_presentations, Detector("demo", thread_count)), round_count=9
        )
        print(f"judge with threads={thread_count}: {batch_ms / len(presentations):.1f} ms")


@contextmanager
def run_daemon(dataset: Path, state_directory: Path) -> Iterator[tuple[int, str]]:
    """Serve `dataset` with the replay reader, and yield the daemon's pid and endpoint."""
    endpoint, events = f"ipc://{state_directory}/request", f"ipc://{state_directory}/events"
    options = ["--endpoint", endpoint, "--events", events, "--state-dir", str(state_directory)]
    command = [PROGRAM, "serve", "--model", "demo", "--reader", f"replay:{dataset}", *options]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            with Client(endpoint, allow_simulated=True, connect_timeout=60) as client:
                client.status()
            yield process.pid, endpoint
        finally:
            process.terminate()


def benchmark_daemon(dataset: Path, state_directory: Path) -> None:
    with (
        run_daemon(dataset, state_directory) as (_, endpoint),
        Client(endpoint, allow_simulated=True) as client,
    ):
        latencies_ms, scoring_times_ms = [], []
        for _ in find_samples(dataset):
            start_time = time.perf_counter()
            timings_ms = client.verify().timings_ms
            # The capture stage only decodes files here, so it is excluded.
            latencies_ms.append(1000 * (time.perf_counter() - start_time) - timings_ms["capture"])
            scoring_times_ms.append(timings_ms["imaging"] + timings_ms["members"])
        latency_ms, scoring_ms = statistics.median(latencies_ms), statistics.median(scoring_times_ms)
        overhead_ms = latency_ms - scoring_ms
        print(f"socket, audit and PNG: {overhead_ms:.1f} ms, or {overhead_ms / scoring_ms:.0%} of scoring")
        tail_ratio = np.percentile(latencies_ms, 99) / latency_ms
        print(f"p99 of {len(latencies_ms)} requests: {tail_ratio:.2f} times the median")


def benchmark_batch_commands(dataset: Path, cores: Sequence[int]) -> None:
    core_lists = [",".join(map(str, cores[:core_count])) for core_count in (1, 2)]
    for name in ("replay", "evaluate"):
        runners = (
            build_command_runner("taskset", "-c", core_list, PROGRAM, name, dataset, "--model", "demo")
            for core_list in core_lists
        )
        one_core_ms, two_core_ms = measure_medians_ms(*runners, round_count=1)
        print(
            f"{name}: {one_core_ms / 1000:.1f} s on one core, speed-up {one_core_ms / two_core_ms:.2f} on two"
        )
    subset_mb, dataset_mb = (
        measure_peak_memory_mb(PROGRAM, "replay", path, "--model", "demo")
        for path in (dataset / "spoof/paper", dataset)
    )
    print(f"replay's peak memory: {subset_mb:.0f} MB for one material, {dataset_mb:.0f} MB for the dataset")


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        dataset = Path(sys.argv[1] if sys.argv[1:] else f"{temporary_directory}/data")
        if not sys.argv[1:]:
            write_dataset(dataset, subjects=36)
        os.sync()
        disable_multithreading()
        benchmark_detector(dataset)
        benchmark_daemon(dataset, Path(temporary_directory))
        benchmark_batch_commands(dataset, sorted(os.sched_getaffinity(0)))


if __name__ == "__main__":
    main()
