"""Subject-disjoint folds and splits, stratified by label and material."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from raspireader_pad.datasets.metadata import normalize_name
from raspireader_pad.errors import ConfigError
from raspireader_pad.presentation import Meta

_LABELS = ("live", "spoof")


def index_subjects(names: Iterable[str | None], *, sort: bool = True) -> NDArray[np.intp]:
    """Map each subject name to an index from 0, in sorted order or else in order of first appearance.

    Names that `normalize_name` makes equal get the same index, and None is treated as "".
    """
    keys = [normalize_name(name or "") for name in names]
    unique_keys = sorted(set(keys)) if sort else dict.fromkeys(keys)
    index_by_key = {key: index for index, key in enumerate(unique_keys)}
    return np.array([index_by_key[key] for key in keys], np.intp)


def assign_subject_folds(metas: Sequence[Meta], fold_count: int, seed: int) -> NDArray[np.int64]:
    """Return each presentation's fold, balancing labels and materials as far as the subjects allow.

    If a label has fewer subjects than there are folds, fold 0 gets one first.
    """
    if fold_count < 1:
        raise ConfigError(f"fold_count must be at least 1, not {fold_count}")
    return _assign_folds(metas, [1 / fold_count] * fold_count, seed)


def split_by_subject(
    metas: Sequence[Meta], test_fraction: float, seed: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the training indices and the test indices. A label with only one subject goes to training."""
    if not 0 < test_fraction < 1:
        raise ConfigError(f"test_fraction must be between 0 and 1, not {test_fraction}")
    folds = _assign_folds(metas, [1 - test_fraction, test_fraction], seed)
    return np.flatnonzero(folds == 0), np.flatnonzero(folds == 1)


def _assign_folds(metas: Sequence[Meta], fold_fractions: Sequence[float], seed: int) -> NDArray[np.int64]:
    """Greedily assign each subject to the fold where it costs least."""
    # A presentation without a subject counts as a subject of its own.
    subjects = [
        normalize_name(meta.subject) if meta.subject else f"\0{index}" for index, meta in enumerate(metas)
    ]
    counts_by_subject: dict[str, Counter[str]] = defaultdict(Counter)
    total_counts: Counter[str] = Counter()
    for subject, meta in zip(subjects, metas, strict=True):
        for stratum in _get_strata(meta):
            counts_by_subject[subject][stratum] += 1
            total_counts[stratum] += 1

    counts_by_fold: list[Counter[str]] = [Counter() for _ in fold_fractions]
    fold_by_subject = {}
    for subject in _order_subjects(counts_by_subject, seed):
        costs = [
            _compute_assignment_cost(counts_by_subject[subject], fold_counts, fraction, total_counts)
            for fold_counts, fraction in zip(counts_by_fold, fold_fractions, strict=True)
        ]
        fold = fold_by_subject[subject] = costs.index(min(costs))
        counts_by_fold[fold].update(counts_by_subject[subject])
    return np.array([fold_by_subject[subject] for subject in subjects], np.int64)


def _get_strata(meta: Meta) -> list[str]:
    label = meta.label or "unlabelled"
    return [label, f"material:{meta.material}"] if meta.material else [label]


def _order_subjects(counts_by_subject: dict[str, Counter[str]], seed: int) -> list[str]:
    """Order subjects with both labels first, then those with spoofs; within each, by jittered size."""
    subjects = sorted(counts_by_subject)
    jitter_factors = np.random.default_rng(seed).uniform(1, 2, len(subjects)).tolist()
    sort_keys = {}
    for subject, factor in zip(subjects, jitter_factors, strict=True):
        counts = counts_by_subject[subject]
        sort_keys[subject] = (not counts["spoof"], not counts["live"], -counts.total() * factor)
    return sorted(subjects, key=sort_keys.__getitem__)


def _compute_assignment_cost(
    subject_counts: Counter[str], fold_counts: Counter[str], fold_fraction: float, total_counts: Counter[str]
) -> tuple[int, float]:
    """Prefer a fold that lacks one of the subject's labels; otherwise minimise the increase in chi-square."""
    new_label_count = sum(label in subject_counts and label not in fold_counts for label in _LABELS)
    if new_label_count:
        return -new_label_count, 0
    increase = sum(
        count * (2 * fold_counts[stratum] + count) / total_counts[stratum]
        for stratum, count in subject_counts.items()
    )
    return 0, increase / fold_fraction
