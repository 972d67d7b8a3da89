"""Print the speed targets of docs/benchmarks.md as one table, each timed with its baseline in this run.

It needs the `dev` extra and the repository's history.
"""

import argparse
import io
import os
import re
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from compare_speed import PROGRAM, run_daemon
from paper_baseline import build_paper_pipeline, disable_multithreading
from skimage.feature import local_binary_pattern
from threadpoolctl import threadpool_limits

from raspireader_pad import Client, Detector, Presentation
from raspireader_pad.datasets.finding import find_samples
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.descriptors import describe
from raspireader_pad.evaluation.batch import judge_samples
from raspireader_pad.profile import reference_profile
from raspireader_pad.simulation import simulate, write_dataset
from raspireader_pad.simulation.dataset import dataset_plan

REPOSITORY = Path(__file__).parents[2]
RELEASED_REVISION = "076d0f9"
MAX_PRINT_COUNT = 400
BASELINE_RUN_COUNT = 8
ASK_RUN_COUNT = 12


class Row(NamedTuple):
    work: str
    measured: str
    baseline: str
    result: str
    target: str


def build_ratio_row(work: str, measured_ms: float, baseline_ms: float, target: int) -> Row:
    ratio = baseline_ms / measured_ms
    return Row(work, f"{measured_ms:,.1f} ms", f"{baseline_ms:,.0f} ms", f"{ratio:.1f}× faster", f"{target}×")


def measure_cpu_ms(function: Callable[[], object]) -> float:
    """Return the CPU time of one call, including that of the child processes that it waits for."""

    def read_cpu_s() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    start_s = read_cpu_s()
    function()
    return 1000 * (read_cpu_s() - start_s)


def measure_interleaved_ms(*functions: Callable[[], object], round_count: int) -> list[float]:
    """Return each function's median CPU time. Calls alternate, so that load affects all equally."""
    return np.median([list(map(measure_cpu_ms, functions)) for _ in range(round_count)], axis=0).tolist()


def measure_verdicts(
    detector: Detector, presentations: Sequence[Presentation], baseline: Callable[[], object]
) -> tuple[list[float], float]:
    """Return the CPU times of the presentations that get a score, and the baseline's median."""
    # An early rejection is faster than a score, so it would flatter the result.
    scored = [
        presentation for presentation in presentations if detector.judge(presentation).score is not None
    ]
    if not scored:
        sys.exit(f"model {detector.model.digest} scores none of {len(presentations)} presentations")
    verdicts_ms, baselines_ms = [], []
    for offset in range(BASELINE_RUN_COUNT):
        baselines_ms.append(measure_cpu_ms(baseline))
        verdicts_ms += [
            measure_cpu_ms(partial(detector.judge, presentation))
            for presentation in scored[offset::BASELINE_RUN_COUNT]
        ]
    return verdicts_ms, float(np.median(baselines_ms))


def benchmark_verdicts(
    presentations: list[Presentation], model: Path | None, prints: Path | None
) -> Iterator[Row]:
    baseline = build_paper_pipeline(presentations[0].views["direct"], presentations[0].views["ftir"])
    verdicts_ms, baseline_ms = measure_verdicts(Detector("demo"), 4 * presentations, baseline)
    yield build_ratio_row("`Detector.judge`, demo model", float(np.median(verdicts_ms)), baseline_ms, 40)
    if model and prints:
        samples = find_samples(prints)
        loaded = [sample.load() for sample in samples[:: 1 + (len(samples) - 1) // MAX_PRINT_COUNT]]
        verdicts_ms, baseline_ms = measure_verdicts(Detector(model), loaded, baseline)
        median_ms, percentile_99_ms = np.percentile(verdicts_ms, [50, 99])
        yield build_ratio_row(f"The same, {len(verdicts_ms)} real prints: median", median_ms, baseline_ms, 40)
        yield build_ratio_row("The same: 99th percentile", percentile_99_ms, baseline_ms, 2)


def benchmark_daemon(dataset: Path, state_directory: Path) -> Iterator[Row]:
    def run_command(*arguments: str) -> None:
        process = subprocess.run(arguments, capture_output=True, check=False)
        if process.returncode > 1:  # `ask` exits with 1 for a spoof
            sys.exit(
                f"{arguments} exited with status {process.returncode}: {process.stdout + process.stderr}"
            )

    with run_daemon(dataset, state_directory) as (pid, endpoint):
        ask_ms, import_ms = measure_interleaved_ms(
            partial(run_command, PROGRAM, "ask", "--endpoint", endpoint, "--allow-simulated"),
            partial(run_command, sys.executable, "-c", "import zmq"),
            round_count=ASK_RUN_COUNT,
        )
        with Client(endpoint, allow_simulated=True) as client:
            for _ in find_samples(dataset)[ASK_RUN_COUNT:]:
                client.verify()
            client.status()
        peak_kb, resident_kb = re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    memory = f"{int(resident_kb) / 1024:.0f} MB (peak {int(peak_kb) / 1024:.0f})"
    yield Row("The daemon's resident memory, replaying", "", "", memory, "125 MB")
    yield Row("`ask`", f"{ask_ms:.1f} ms", f"{import_ms:.0f} ms", f"{ask_ms / import_ms:.1f}× as long", "3×")


def benchmark_lbptop() -> Row:
    clip = simulate(0, subject=0, profile=reference_profile(500), press=True).press
    assert clip is not None

    def compute_baseline() -> None:
        for axis in range(3):
            for plane in np.moveaxis(clip.frames, axis, 0)[1:-1]:
                local_binary_pattern(plane, 8, 1)

    compute_lbptop = partial(describe, clip.frames, "lbptop_1_8_1")
    *lbptop_ms, baseline_ms = measure_interleaved_ms(*[compute_lbptop] * 5, compute_baseline, round_count=3)
    return build_ratio_row("LBP-TOP", float(np.median(lbptop_ms)), baseline_ms, 100)


def benchmark_replay(captures: Path, png_captures: Path) -> Row:
    detector = Detector("demo")

    def replay_dataset(dataset: Path) -> None:
        for item in judge_samples(detector, find_samples(dataset)):
            if item.result.score is None:
                sys.exit(f"{item.sample.path} has no score: {item.result.detail}")

    totals_ms = measure_interleaved_ms(
        partial(replay_dataset, captures), partial(replay_dataset, png_captures), round_count=3
    )
    capture_ms, png_ms = np.divide(totals_ms, len(find_samples(captures)))
    return build_ratio_row("`replay`, for each capture", capture_ms, png_ms, 3)


def benchmark_press_experiment(directory: Path) -> Row:
    archive = subprocess.check_output(
        ["git", "archive", RELEASED_REVISION, "raspireader_pad"], cwd=REPOSITORY
    )
    with tarfile.open(fileobj=io.BytesIO(archive)) as sources:
        sources.extractall(directory / "released", filter="data")
    presentation_count = write_dataset(directory / "presses", subjects=2, ppi=500, press=True)

    def run_experiment(checkout: Path, *options: str) -> None:
        command = [sys.executable, "-m", "raspireader_pad", "experiment", "press", directory / "presses"]
        subprocess.run(
            [*command, "--out", tempfile.mkdtemp(dir=directory), *options],
            cwd=checkout,  # `python -m` imports the package from here
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=True,
        )

    def measure_presentation_ms(checkout: Path) -> float:
        # Every run computes `development`. Alone it gives the start-up cost, which large datasets amortise.
        fixed_ms = measure_cpu_ms(partial(run_experiment, checkout, "--descriptor", "development"))
        return (measure_cpu_ms(partial(run_experiment, checkout)) - fixed_ms) / presentation_count

    current_ms, released_ms = map(measure_presentation_ms, (REPOSITORY, directory / "released"))
    return build_ratio_row("`experiment press`, for each presentation", current_ms, released_ms, 4)


def generate_rows(directory: Path, model: Path | None, prints: Path | None) -> Iterator[Row]:
    presentations = [spec.render(seed=0) for spec in dataset_plan(2)]
    for index, presentation in enumerate(presentations):
        save_presentation(presentation, directory / f"png/{index}")
        save_presentation(presentation, directory / f"captures/{index}", compact=True)  # as the daemon does
    os.sync()
    yield from benchmark_verdicts(presentations, model, prints)
    yield from benchmark_daemon(directory / "captures", directory)
    yield benchmark_lbptop()
    yield benchmark_replay(directory / "captures", directory / "png")
    yield benchmark_press_experiment(directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a model of the default recipe, trained on real prints")
    parser.add_argument("--prints", type=Path, help="real prints that --model was not trained on")
    arguments = parser.parse_args()
    if bool(arguments.model) != bool(arguments.prints):
        parser.error("--model and --prints must be given together")
    disable_multithreading()
    print("| Work | CPU time | Baseline | Result | Target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        for row in generate_rows(Path(directory), arguments.model, arguments.prints):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
