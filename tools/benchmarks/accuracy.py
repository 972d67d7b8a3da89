"""Train and test a recipe on real prints of three sensors, and print the tables of docs/accuracy.md.

Finished runs are kept in WORK, so the same command resumes. WORK holds real prints: delete it afterwards.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from accuracy_protocols import (
    PROTOCOLS,
    link_training_set,
    list_livdet_images,
    list_optical_images,
    write_direction,
)
from numpy.typing import NDArray

from raspireader_pad.evaluation.confidence import bootstrap_teer_interval
from raspireader_pad.evaluation.metrics import teer
from raspireader_pad.scoring.error_rates import estimate_error_rate

DIRECTIONS = (0, 1)
COLUMNS = ("Data", "Runs", "TEER known", "TEER unseen", "BPCER", "APCER known", "APCER unseen", "Grain")
SPOOF_KINDS = ("known", "unseen")

type Record = dict[str, Any]  # one line of `replay --json`


class Run(NamedTuple):
    seed: int
    protocol: str
    direction: int

    @property
    def name(self) -> str:
        return f"{self.protocol}-{self.direction}-{self.seed}"

    @property
    def data_name(self) -> str:
        return f"{PROTOCOLS[self.protocol].sensor}-{self.direction}"


class Results(NamedTuple):
    """The output of `replay` on one directory, as parallel arrays."""

    kinds: NDArray[np.str_]  # live, known or unseen
    subjects: NDArray[np.str_]
    scores: NDArray[np.float64]  # NaN if unjudged, which counts as rejected
    is_accepted: NDArray[np.bool_]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("livdet", type=Path, help="the directory with GreenBit/ and CrossMatch/")
    parser.add_argument("optical", type=Path, help="the directory with training/ and testing/")
    parser.add_argument("work", type=Path)
    parser.add_argument("--name", default="default", help="of this set of runs within WORK")
    parser.add_argument("--train-options", type=shlex.split, default=[], help="such as '--recipe paper'")
    parser.add_argument(
        "--program",
        type=shlex.split,
        default=[sys.executable, "-m", "raspireader_pad"],
        help="to measure another release",
    )
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    parser.add_argument("--directions", nargs="+", type=int, choices=DIRECTIONS, default=DIRECTIONS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--table-only", action="store_true", help="print the finished runs, and start none")
    return parser.parse_args()


def prepare_data(arguments: argparse.Namespace, sensor: str, direction: int) -> None:
    directory = arguments.work / "data" / f"{sensor}-{direction}"
    if not directory.exists():
        is_optical = sensor == "optical"
        images = (
            list_optical_images(arguments.optical)
            if is_optical
            else list_livdet_images(arguments.livdet / sensor)
        )
        if not images:
            sys.exit(f"found no {sensor} prints in {arguments.optical if is_optical else arguments.livdet}")
        write_direction(images, direction, directory.with_suffix(".partial"))
        directory.with_suffix(".partial").rename(directory)


def execute_run(arguments: argparse.Namespace, run: Run) -> None:
    directory, data_directory = (
        arguments.work / arguments.name / run.name,
        arguments.work / "data" / run.data_name,
    )
    if (directory / "test.jsonl").exists():
        return
    shutil.rmtree(directory / "train", ignore_errors=True)
    link_training_set(data_directory / "train", PROTOCOLS[run.protocol], run.seed, directory / "train")
    with (directory / "log.txt").open("a") as log:

        def run_program(*words: object) -> bytes:
            command = [*arguments.program, *map(str, words)]
            return subprocess.run(command, stdout=subprocess.PIPE, stderr=log, check=True).stdout

        model = directory / "model"
        if not model.exists():
            run_program(
                "train", directory / "train", "--out", model, "--seed", run.seed, *arguments.train_options
            )
        for part in "grain", "test":
            output = run_program("replay", data_directory / part, "--model", model, "--json")
            (directory / f"{part}.jsonl").write_bytes(output)
    print(f"finished {run.name}", file=sys.stderr)


def read_records(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def get_kind(record: Record) -> str:
    return Path(record["path"]).parent.name.split("-")[0]


def read_results(path: Path) -> Results:
    records = read_records(path)
    return Results(
        np.array([get_kind(record) for record in records]),
        np.array([Path(record["path"]).name.split("_")[0] for record in records]),
        np.array([record["score"] for record in records], float),
        np.array([record["verdict"] == "live" for record in records]),
    )


def read_member_teers(path: Path) -> dict[tuple[str, str], float]:
    """Return the TEER of each member and kind of spoof, on the judged prints."""
    scores = defaultdict(list)
    for record in read_records(path):
        for member, score in record["scores"].items():
            scores[member, get_kind(record)].append(score)
    return {
        (member, kind): teer(np.array(scores[member, "live"]), np.array(spoof_scores)) or 0
        for (member, kind), spoof_scores in scores.items()
        if kind != "live"
    }


def format_teer(runs: list[Results], kind: str) -> str:
    """The mean over runs, and the mean of their upper bounds."""
    values, bounds = [], []
    for run in runs:
        mask = np.isin(run.kinds, ["live", kind])
        scores, is_spoof = run.scores[mask], run.kinds[mask] == kind
        if interval := bootstrap_teer_interval(scores, is_spoof, run.subjects[mask]):
            values.append(teer(scores[~is_spoof], scores[is_spoof]) or 0)
            bounds.append(interval.high)
    return f"{fmean(values):.1%} ({fmean(bounds):.0%})" if values else ""


def format_error_rate(pooled: Results, kind: str) -> str:
    """Over all runs. A person's errors under every seed count as one cluster."""
    mask = pooled.kinds == kind
    rate = estimate_error_rate(pooled.is_accepted[mask] != (kind == "live"), pooled.subjects[mask])
    return f"{rate.value:.1%} ({rate.high:.0%})" if rate.count else ""


def build_row(title: str, directories: list[Path]) -> list[str]:
    runs = [read_results(directory / "test.jsonl") for directory in directories]
    pooled = Results(*map(np.concatenate, zip(*runs, strict=True)))
    grain = np.concatenate([read_results(directory / "grain.jsonl").is_accepted for directory in directories])
    grain_change = grain.mean() - pooled.is_accepted[pooled.kinds != "live"].mean()
    return [
        title,
        str(len(runs)),
        *(format_teer(runs, kind) for kind in SPOOF_KINDS),
        *(format_error_rate(pooled, kind) for kind in ("live", *SPOOF_KINDS)),
        f"{100 * grain_change:+.1f}",
    ]


def build_member_rows(directories_by_title: dict[str, list[Path]]) -> list[list[str]]:
    """Each cell has a member's mean TEER on each kind of spoof, over the runs that kept the member."""
    columns = [
        [read_member_teers(directory / "test.jsonl") for directory in directories]
        for directories in directories_by_title.values()
    ]

    def format_cell(runs: list[dict[tuple[str, str], float]], member: str) -> str:
        teers = [[run[member, kind] for run in runs if (member, kind) in run] for kind in SPOOF_KINDS]
        text = ", ".join(f"{fmean(values):.1%}" for values in teers if values)
        return f"{text} ({len(teers[0])})" if 0 < len(teers[0]) < len(runs) else text

    members = sorted({member for runs in columns for run in runs for member, _ in run})
    return [[f"`{member}`", *(format_cell(runs, member) for runs in columns)] for member in members]


def print_table(header: Sequence[str], rows: list[list[str]]) -> None:
    for row in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(row)} |")
    print()


def main() -> None:
    arguments = parse_arguments()
    runs = [Run(*values) for values in product(arguments.seeds, arguments.protocols, arguments.directions)]
    if not arguments.table_only:
        with ThreadPoolExecutor(arguments.jobs) as pool:
            splits = {(PROTOCOLS[run.protocol].sensor, run.direction) for run in runs}
            list(pool.map(lambda split: prepare_data(arguments, *split), splits))
            for future in [pool.submit(execute_run, arguments, run) for run in runs]:
                if error := future.exception():  # a failed run must not cancel the others
                    print(f"{error} Its log.txt has the cause.", file=sys.stderr)
    finished: dict[str, list[Path]] = defaultdict(list)
    for run in runs:
        if ((directory := arguments.work / arguments.name / run.name) / "test.jsonl").exists():
            finished[PROTOCOLS[run.protocol].title].append(directory)
    print_table(COLUMNS, [build_row(title, directories) for title, directories in finished.items()])
    print_table(["Member", *finished], build_member_rows(finished))
    sys.exit(sum(map(len, finished.values())) < len(runs))


if __name__ == "__main__":
    main()
