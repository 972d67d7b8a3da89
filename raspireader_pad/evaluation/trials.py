"""Labelled scores, which are the input of an evaluation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from raspireader_pad.datasets.splits import index_subjects
from raspireader_pad.evaluation.metrics import FloatArray
from raspireader_pad.presentation import Label


@dataclass(frozen=True, slots=True)
class Trial:
    """One labelled presentation and its score, which is None if it was not judged."""

    score: float | None
    label: Label
    material: str | None = None
    subject: str | None = None
    scores: Mapping[str, float] = field(default_factory=dict)  # by member
    reason: str = "no_score"  # used only if the presentation was not judged

    @property
    def judged(self) -> bool:
        return self.score is not None and math.isfinite(self.score)


def collect_scores(trials: Sequence[Trial], member_name: str | None = None) -> FloatArray:
    """Return the fused scores, or those of the member `member_name`, with NaN for missing scores."""
    if member_name is None:
        return np.array([trial.score if trial.judged else None for trial in trials], np.float64)
    return np.array([trial.scores.get(member_name) if trial.judged else None for trial in trials], np.float64)


def orient_scores(scores: FloatArray, higher_means: Label) -> FloatArray:
    """Return scores on which higher means spoof, as the metrics require."""
    return -scores if higher_means == "live" else scores


def build_spoof_mask(trials: Sequence[Trial]) -> NDArray[np.bool_]:
    return np.array([trial.label == "spoof" for trial in trials], np.bool_)


def index_trial_subjects(trials: Sequence[Trial]) -> NDArray[np.intp]:
    """Return subject indices that do not depend on trial order. A trial without a subject gets its own."""
    has_subject = np.array([trial.subject is not None for trial in trials], np.bool_)
    indices = np.full(len(trials), -1, np.intp)
    indices[has_subject] = index_subjects(trial.subject for trial in trials if trial.subject is not None)
    unnamed_rows = np.flatnonzero(~has_subject)
    order = np.lexsort((collect_scores(trials)[unnamed_rows], build_spoof_mask(trials)[unnamed_rows]))
    indices[unnamed_rows[order]] = indices.max(initial=-1) + 1 + np.arange(unnamed_rows.size)
    return indices
