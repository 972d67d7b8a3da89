"""Calibrate a model on many small samples of real prints, and print the table of docs/calibration.md.

Each print is scored once for each gain. WORK keeps the scores, so the same command resumes.
"""

import argparse
import dataclasses
import random
from collections.abc import Callable
from itertools import batched, groupby
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np
from msgspec.structs import replace

from raspireader_pad.datasets.finding import Sample, find_labelled_samples
from raspireader_pad.errors import UnscorableError
from raspireader_pad.evaluation.calibration_sample import ScoredSample, score_presentation
from raspireader_pad.evaluation.recalibration import recalibrate_from_scores
from raspireader_pad.parallel import map_ordered
from raspireader_pad.profile import reference_profile
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.scoring.fusion import compute_z_scores, fuse_scores
from raspireader_pad.scoring.levels import stack_raw_scores
from raspireader_pad.scoring.manifest import Manifest
from raspireader_pad.scoring.model import Model

DRAW_COUNT, FINGER_COUNT, PRINTS_PER_FINGER, REJECTED_COUNT = 20, 10, 5, 6
COLUMNS = (
    "Sample",
    "BPCER before",
    "BPCER after",
    "APCER before",
    "APCER after",
    "Largest rise",
    "Offset before",
    "Offset after",
    "Invalidated",
)

type Draw = Callable[[random.Random], list[ScoredSample]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path, help="live prints and spoofs that the model was not trained on")
    parser.add_argument("work", type=Path)
    parser.add_argument("--gains", nargs="*", type=float, default=[0.85], help="to multiply all prints by")
    return parser.parse_args()


def load_scores(detector: Detector, arguments: argparse.Namespace, gain: float) -> list[ScoredSample]:
    """Return the scores of the prints multiplied by `gain`, without those that cannot be scored."""

    def score_sample(sample: Sample) -> ScoredSample | None:
        try:
            presentation = sample.load()
            views = {
                view: np.rint(image * gain).astype(np.uint8) for view, image in presentation.views.items()
            }
            return score_presentation(detector, sample, dataclasses.replace(presentation, views=views))
        except UnscorableError:
            return None

    path = arguments.work / f"{detector.model.digest}-{gain:g}.json"
    if not path.exists():
        scored = filter(None, map_ordered(score_sample, find_labelled_samples(arguments.data)))
        path.write_bytes(msgspec.json.encode(list(scored)))
    return msgspec.json.decode(path.read_bytes(), type=list[ScoredSample])


def compute_scores(manifest: Manifest, scored: list[ScoredSample]) -> np.ndarray:
    return fuse_scores(manifest, stack_raw_scores(manifest, [item.raw_scores for item in scored]))[0]


def measure_model(manifest: Manifest, scored: list[ScoredSample]) -> tuple[float, float, float]:
    """Return the BPCER, the pooled APCER, and the largest mean z-score of any member on the live prints."""
    is_accepted = compute_scores(manifest, scored) < manifest.threshold
    is_spoof = np.array([bool(item.material) for item in scored])
    raw_scores = stack_raw_scores(manifest, [item.raw_scores for item in scored if not item.material])
    offset = np.abs(compute_z_scores(manifest.members, raw_scores).mean(axis=0)).max()
    return 1 - is_accepted[~is_spoof].mean(), is_accepted[is_spoof].mean(), offset


def list_fingers(scored: list[ScoredSample]) -> list[list[ScoredSample]]:
    """Take consecutive live prints of one subject as a finger, since not every set names the fingers."""
    live = sorted((item for item in scored if not item.material), key=lambda item: item.subject)
    return [
        list(finger)
        for _, prints in groupby(live, lambda item: item.subject)
        for finger in batched(prints, PRINTS_PER_FINGER, strict=False)
    ]


def build_finger_draw(fingers: list[list[ScoredSample]], count: int) -> Draw:
    return lambda rng: [item for finger in rng.sample(fingers, count) for item in finger]


def print_row(title: str, model: Model, scored: list[ScoredSample], draw: Draw) -> None:
    """Measure each calibration on the prints outside its sample, and the original model on the same."""
    before, after, invalidated_count, rng = [], [], 0, random.Random(0)
    while len(after) < DRAW_COUNT:
        sample = draw(rng)
        if len({item.subject for item in sample}) < 2:
            continue
        manifest = recalibrate_from_scores(model, sample).manifest
        sampled_scores = [item.raw_scores for item in sample]
        others = [item for item in scored if item.raw_scores not in sampled_scores]
        before.append(measure_model(model.manifest, others))
        after.append(measure_model(manifest, others))
        invalidated_count += manifest.apcer is None and model.manifest.apcer is not None
    old, new = np.array(before), np.array(after)
    cells = [
        title,
        *(f"{rates[:, column].mean():.1%}" for column in (0, 1) for rates in (old, new)),
        f"{100 * (new - old)[:, 1].max():.1f}",
        *(f"{rates[:, 2].mean():.1f}" for rates in (old, new)),
        str(invalidated_count),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    detector = Detector(arguments.model)
    model, scored = detector.model, load_scores(detector, arguments, 1)
    fingers = list_fingers(scored)
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    print_row("Ten fingers", model, scored, build_finger_draw(fingers, FINGER_COUNT))

    prints = [[item] for finger in fingers for item in finger]
    for title, groups in ("Six of the worst prints", prints), ("Six of the worst fingers", fingers):
        ranked = sorted(groups, key=lambda group: -fmean(compute_scores(model.manifest, group)))
        print_row(title, model, scored, build_finger_draw(ranked[: 2 * REJECTED_COUNT], REJECTED_COUNT))

    first, second = (replace(reference_profile(), name=name) for name in ("first", "second"))
    relabelled = list_fingers([replace(item, profile=second) for item in scored])
    first_model = dataclasses.replace(model, manifest=replace(model.manifest, profile=first))
    print_row(
        "Ten fingers, as a second reader", first_model, scored, build_finger_draw(relabelled, FINGER_COUNT)
    )

    for gain in arguments.gains:
        darker = load_scores(detector, arguments, gain)
        draw = build_finger_draw(list_fingers(darker), FINGER_COUNT)
        print_row(f"Ten fingers, {1 - gain:.0%} darker", model, darker, draw)


if __name__ == "__main__":
    main()
