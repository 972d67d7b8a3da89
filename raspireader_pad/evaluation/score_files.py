"""Read another detector's scores: one labelled CSV file, or a headerless file for each label."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from raspireader_pad.datasets.columns import LIVENESS_SCORE_COLUMNS
from raspireader_pad.datasets.metadata import normalize_material
from raspireader_pad.datasets.tables import Row, parse_numbers, read_table, read_text
from raspireader_pad.errors import DataError
from raspireader_pad.evaluation.trials import Trial
from raspireader_pad.presentation import Label

_MIN_SENTINEL_RATIO = 5  # of its magnitude to the largest among the other scores
_MAX_SENTINEL_COUNT = 3
_SCALE_LIMITS = (1, 100)  # a detector's scores may saturate at these
_MIN_SCORE_COUNT_FOR_MINUS_ONE = 5


@dataclass(frozen=True)
class ScoreSet:
    """`trials` are on the file's own scale, and `higher_means` is the convention of its format."""

    name: str
    trials: list[Trial]
    higher_means: Label
    warnings: list[str] = field(default_factory=list)


def read_score_table(path: Path) -> ScoreSet:
    """Read a CSV file with a header. A row without a subject is grouped by its finger."""
    table = read_table(path, required=("score", "label"), optional=("material", "subject", "finger"))
    if not table.rows:
        raise DataError(f"{path} has no rows after its header")
    trials = []
    for row, score in zip(table.rows, parse_numbers(table.rows, "score"), strict=True):
        label = row.parse_label()
        if label is None:
            raise row.create_error("label is empty; write live or spoof, or remove the row")
        material = normalize_material(label, row.get_text("material"))
        trials.append(Trial(score, label, material, row.get_text("subject") or row.get_text("finger")))
    score_key, label_key = table.column_keys["score"], table.column_keys["label"]
    is_bob_pad = (score_key, label_key) == ("score", "isbonafide")
    higher_means: Label = "live" if is_bob_pad or score_key in LIVENESS_SCORE_COLUMNS else "spoof"
    return ScoreSet(path.name, trials, higher_means, table.warnings)


def read_score_pair(live_path: Path, spoof_path: Path) -> ScoreSet:
    """Read pyeer's genuine and impostor files."""
    trials = [Trial(score, "live") for score in _read_last_column(live_path)]
    trials += [Trial(score, "spoof") for score in _read_last_column(spoof_path)]
    return ScoreSet(f"{live_path.name} and {spoof_path.name}", trials, "live")


def mark_failures(score_set: ScoreSet, failure_scores: Collection[float] | None) -> list[Trial]:
    """Make trials with one of `failure_scores` unjudged, and raise DataError for an undeclared sentinel.

    An empty collection declares that there is no sentinel, and None declares nothing.
    """
    trials = [
        replace(trial, score=None, reason="failure_score") if trial.score in (failure_scores or ()) else trial
        for trial in score_set.trials
    ]
    if (failure_scores is None or failure_scores) and (sentinels := _find_sentinels(trials)):
        scores = [trial.score for trial in trials if trial.score is not None]
        others = [score for score in scores if score not in sentinels]
        texts = [repr(sentinel).removesuffix(".0") for sentinel in sentinels]
        raise DataError(
            f"{score_set.name}: the score {' or '.join(texts)} ({len(scores) - len(others):,} of "
            f"{len(scores):,} scores) is far outside the others ({min(others):g} to {max(others):g}); "
            f"if it marks a failure, pass {' '.join(f'--failure-score {text}' for text in texts)}, "
            "and if every value is a score, pass --failure-score none"
        )
    return trials


def _find_sentinels(trials: Sequence[Trial]) -> list[float]:
    """Return the few integers that are far outside the other scores, or -1 if it is the only negative."""
    values = sorted({trial.score for trial in trials if trial.score is not None}, key=abs, reverse=True)
    for count in range(min(_MAX_SENTINEL_COUNT, len(values) - 2), 0, -1):
        candidates = values[:count]
        if (
            all(value.is_integer() and value not in _SCALE_LIMITS for value in candidates)
            and abs(candidates[-1]) > _MIN_SENTINEL_RATIO * abs(values[count])
            and not _is_whole_class(trials, candidates)
        ):
            return candidates
    negatives = [value for value in values if value < 0]
    is_sentinel = negatives == [-1] and len(values) > _MIN_SCORE_COUNT_FOR_MINUS_ONE
    return negatives if is_sentinel and not _is_whole_class(trials, negatives) else []


def _is_whole_class(trials: Sequence[Trial], values: list[float]) -> bool:
    """Whether `values` are all the scores of one label and none of the other: a perfect separation."""
    judged = [trial for trial in trials if trial.judged]
    inside = {trial.label for trial in judged if trial.score in values}
    return inside.isdisjoint(trial.label for trial in judged if trial.score not in values)


def _read_last_column(path: Path) -> list[float | None]:
    rows = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if (text := line.strip()) and not text.startswith("#"):
            # A comma is not split on, because it may be a decimal separator.
            rows.append(Row(path, line_number, " ", {"score": re.split(r"[\s;]+", text)[-1].strip('"')}))
    if not rows:
        raise DataError(f"{path} has no scores; expected one on each line, in the last column")
    return parse_numbers(rows, "score")
