"""The pressure paper's experiments: every combination of clip descriptor and classifier, in two protocols."""

import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from shutil import rmtree
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from raspireader_pad.datasets.metadata import normalize_name
from raspireader_pad.datasets.splits import split_by_subject
from raspireader_pad.descriptors.registry import FIXED_LENGTH_DESCRIPTORS, PAPER_DESCRIPTORS
from raspireader_pad.errors import ConfigError, DataError
from raspireader_pad.evaluation.formatting import Table, format_percent
from raspireader_pad.evaluation.metrics import BPCER20_APCER, FloatArray, bpcer_at_apcer, threshold_at_apcer
from raspireader_pad.evaluation.protocols import get_material, list_materials
from raspireader_pad.evaluation.results import Evaluation, Provenance
from raspireader_pad.evaluation.summary import evaluate
from raspireader_pad.evaluation.trials import Trial
from raspireader_pad.experiments import plots
from raspireader_pad.experiments.clip_features import ClipGroup, build_clip_groups
from raspireader_pad.experiments.schema import ExperimentConfig, ExperimentReport, MetricValues
from raspireader_pad.progress import track_progress
from raspireader_pad.scoring.press import standardize_features
from raspireader_pad.training.press import compute_scaling, fit_svm

ClipMask = NDArray[np.bool_]  # one element for each clip of a group

_TEST_FRACTION = 0.45
_BPCER40_APCER = 0.025
_SUMMARY_STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "minimum": min,
    "maximum": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "deviation": statistics.stdev,
}

PAPER_CLASSIFIER = "svm"
_NEIGHBOUR_COUNT = 10
_BALANCED = {"class_weight": "balanced"}
# The alternatives that the paper compares. Each factory takes the seed and the number of training clips.
_CLASSIFIER_FACTORIES: dict[str, Callable[[int, int], Any]] = {
    "svm-linear": lambda seed, count: SVC(kernel="linear", **_BALANCED),
    "svm-cubic": lambda seed, count: SVC(kernel="poly", degree=3, gamma="auto", coef0=1, **_BALANCED),
    "svm-gaussian": lambda seed, count: SVC(**_BALANCED),
    "logistic": lambda seed, count: LogisticRegression(max_iter=2000, **_BALANCED),
    "tree": lambda seed, count: DecisionTreeClassifier(min_samples_leaf=3, random_state=seed, **_BALANCED),
    "neighbours": lambda seed, count: KNeighborsClassifier(min(_NEIGHBOUR_COUNT, count), weights="distance"),
    "ensemble": lambda seed, count: RandomForestClassifier(random_state=seed, **_BALANCED),
}
CLASSIFIERS = (PAPER_CLASSIFIER, *_CLASSIFIER_FACTORIES)


def run_hold_out(config: ExperimentConfig) -> ExperimentReport:
    """Protocol I: train on 55% of the subjects and test on 45%, for each sensor and scenario."""
    report = ExperimentReport()
    groups = _load_groups(config, report)
    # All groups use one split, so that they are compared on the same subjects. It ignores materials,
    # because stratifying by them would change the ratio.
    metas = [replace(sample.meta, material=None) for group in groups for sample in group.samples]
    _, test_rows = split_by_subject(metas, _TEST_FRACTION, config.seed)
    test_subjects = sorted({normalize_name(metas[row].subject or "") for row in test_rows})
    scores_by_group = {}
    for group in groups:
        is_test, is_spoof = np.isin(_get_subjects(group), test_subjects), _get_spoof_mask(group)
        if not _is_valid_split(is_spoof, is_test):
            raise DataError(
                f"{group.name}: too few subjects for both sides of the split to have both labels: "
                f"training has {_describe_subset(group, ~is_test)}, "
                f"testing has {_describe_subset(group, is_test)}"
            )
        scores_by_method = dict(_score_methods(config, group, [is_test], report))
        scores_by_group[group.name] = {
            method: (scores[is_test & ~is_spoof], scores[is_test & is_spoof])
            for method, scores in scores_by_method.items()
        }
        evaluations = report.results[group.name] = {
            method: _evaluate_scores(config, group, is_test, scores[is_test])
            for method, scores in scores_by_method.items()
        }
        report.values[group.name] = {
            method: {
                "bpcer20": evaluation.bpcer,  # the paper pools the materials
                "bpcer40": bpcer_at_apcer(*scores_by_group[group.name][method], _BPCER40_APCER),
                "teer": evaluation.teer,
                "materials_kept_out": sum(not apcer for apcer in evaluation.apcer_by_material.values()),
            }
            for method, evaluation in evaluations.items()
        }
        report.notes.append(
            f"{group.name}: trained on {_describe_subset(group, ~is_test)} "
            f"and tested on {_describe_subset(group, is_test)}."
        )
        _add_hold_out_tables(report, group, is_test)
    _add_comparison_table(report, groups, "bpcer20", "BPCER at 5% APCER")
    _add_comparison_table(report, groups, "materials_kept_out", "Materials wholly kept out at 5% APCER")
    report.figures["det.png"] = plots.plot_det_curves(scores_by_group, config)
    report.figures["scores.png"] = plots.plot_score_distributions(scores_by_group, config)
    report.figures["development.png"] = plots.plot_contact_curves(groups, config)
    rmtree(_get_cache_directory(config))
    return report


def run_leave_one_subject_out(config: ExperimentConfig) -> ExperimentReport:
    """Protocol II: test each subject with a classifier trained on all other subjects."""
    report = ExperimentReport()
    groups = _load_groups(config, report)
    for group in groups:
        subjects, is_spoof = _get_subjects(group), _get_spoof_mask(group)
        subject_masks = [subjects == subject for subject in np.unique(subjects)]
        test_masks = [mask for mask in subject_masks if _is_valid_split(is_spoof, mask)]
        if len(test_masks) < 2:
            raise DataError(
                f"{group.name}: this experiment needs at least 2 subjects with both live and spoof clips; "
                f"{len(test_masks)} of {len(subject_masks)} can be tested"
            )
        report.notes.append(
            f"{group.name}: {len(test_masks)} of {len(subject_masks)} subjects have both labels, "
            "and are tested."
        )
        metrics_by_method = report.values[group.name] = {}
        for method, scores in _score_methods(config, group, test_masks, report):
            bpcers = [
                bpcer_at_apcer(scores[is_test & ~is_spoof], scores[is_test & is_spoof], BPCER20_APCER) or 0.0
                for is_test in test_masks
            ]
            metrics_by_method[method] = {
                name: statistic(bpcers) for name, statistic in _SUMMARY_STATISTICS.items()
            }
        report.tables[f"{group.name}: BPCER at 5% APCER over {len(test_masks)} subjects"] = Table(
            ["Method", *map(str.title, _SUMMARY_STATISTICS)],
            [
                [method, *map(format_percent, metrics.values())]
                for method, metrics in metrics_by_method.items()
            ],
        )
    _add_comparison_table(report, groups, "mean", "Mean BPCER at 5% APCER")
    rmtree(_get_cache_directory(config))
    return report


def _load_groups(config: ExperimentConfig, report: ExperimentReport) -> list[ClipGroup]:
    for option, requested_names, valid_names in (
        ("descriptor", config.descriptors, FIXED_LENGTH_DESCRIPTORS),
        ("classifier", config.classifiers, CLASSIFIERS),
    ):
        if unknown_names := [name for name in requested_names if name not in valid_names]:
            raise ConfigError(f"unknown {option} {unknown_names[0]!r}; choose from {', '.join(valid_names)}")
    descriptors = config.descriptors or PAPER_DESCRIPTORS
    return build_clip_groups(config.samples, descriptors, _get_cache_directory(config), report.notes)


def _get_cache_directory(config: ExperimentConfig) -> Path:
    return config.work_directory / "descriptors"


def _score_methods(
    config: ExperimentConfig, group: ClipGroup, test_masks: list[ClipMask], report: ExperimentReport
) -> Iterator[tuple[str, FloatArray]]:
    """Yield each method's name and clip scores, which are NaN for clips that are not scored.

    The clips of each test mask are scored by a classifier trained on the clips outside that mask.
    """
    is_spoof, descriptors = _get_spoof_mask(group), config.descriptors or PAPER_DESCRIPTORS
    skipped_descriptors = []
    for descriptor in track_progress(descriptors, f"Classifying {group.name}", len(descriptors)):
        features = group.load_features(descriptor)
        has_features = np.isfinite(features).all(axis=1)
        if not all(
            _has_both_labels(is_spoof[has_features & ~is_test]) and (has_features & is_test).any()
            for is_test in test_masks
        ):
            skipped_descriptors.append(descriptor)
            continue
        if missing_count := (~has_features).sum():
            report.notes.append(
                f"{group.name}: {descriptor} cannot describe {missing_count} clips; they count as rejected."
            )
        for classifier in config.classifiers or [PAPER_CLASSIFIER]:
            scores = np.full(len(is_spoof), np.nan)
            for is_test in test_masks:
                is_training, is_scored = has_features & ~is_test, has_features & is_test
                scores[is_scored] = _fit_and_score(
                    classifier, features[is_training], is_spoof[is_training], features[is_scored], config.seed
                )
            yield (f"{descriptor}, {classifier}" if config.classifiers else descriptor), scores
    if skipped_descriptors:
        message = (
            f"{group.name}: the clips are too short, small or damaged for {', '.join(skipped_descriptors)}"
        )
        if len(skipped_descriptors) == len(descriptors):
            raise DataError(message)
        report.notes.append(f"{message}.")


def _fit_and_score(
    classifier: str, training_features: FloatArray, is_spoof: ClipMask, test_features: FloatArray, seed: int
) -> FloatArray:
    """Return spoof scores for `test_features`. The paper's classifier is the implementation that ships."""
    if classifier == PAPER_CLASSIFIER:
        return fit_svm(training_features, is_spoof).compute_decision(test_features)
    mean, scale = compute_scaling(training_features)
    estimator = _CLASSIFIER_FACTORIES[classifier](seed, len(training_features))
    estimator.fit(standardize_features(training_features, mean, scale), is_spoof)
    standardized_test = standardize_features(test_features, mean, scale)
    if hasattr(estimator, "decision_function"):
        return estimator.decision_function(standardized_test)
    return estimator.predict_proba(standardized_test)[:, 1]


def _evaluate_scores(
    config: ExperimentConfig, group: ClipGroup, is_test: ClipMask, test_scores: FloatArray
) -> Evaluation:
    """Evaluate at the threshold with an APCER of 5% over all materials."""
    samples = [group.samples[row] for row in np.flatnonzero(is_test)]
    trials = [
        Trial(score, "spoof" if get_material(sample) else "live", get_material(sample), sample.meta.subject)
        for sample, score in zip(samples, test_scores.tolist(), strict=True)
    ]
    threshold = threshold_at_apcer(test_scores[_get_spoof_mask(group)[is_test]], BPCER20_APCER)
    if threshold == math.inf:  # almost no spoof has a score
        threshold = float(np.nanmax(test_scores)) + 1
    return evaluate(
        trials, threshold=threshold, fdr=config.fdr, origin=Provenance(simulated=config.simulated)
    )


def _add_hold_out_tables(report: ExperimentReport, group: ClipGroup, is_test: ClipMask) -> None:
    report.tables[f"{group.name}: error rates"] = Table(
        ["Method", "BPCER at 5% APCER", "BPCER at 2.5% APCER", "TEER", "Materials kept out"],
        [
            [method, *(_format_metric(metrics, name) for name in metrics)]
            for method, metrics in report.values[group.name].items()
        ],
    )
    materials = list_materials([group.samples[row] for row in np.flatnonzero(is_test)])
    report.tables[f"{group.name}: APCER by material, at 5% of all attacks"] = Table(
        ["Method", *materials],
        [
            [method, *(format_percent(evaluation.apcer_by_material[material]) for material in materials)]
            for method, evaluation in report.results[group.name].items()
        ],
    )


def _add_comparison_table(
    report: ExperimentReport, groups: list[ClipGroup], metric_name: str, title: str
) -> None:
    """Add a table of one metric with a column for each group, if there are several groups."""
    if len(groups) > 1:
        columns = [report.values[group.name] for group in groups]
        methods = dict.fromkeys(method for column in columns for method in column)
        report.tables[f"{title}, by sensor and scenario"] = Table(
            ["Method", *(group.name for group in groups)],
            [
                [method, *(_format_metric(column.get(method, {}), metric_name) for column in columns)]
                for method in methods
            ],
        )


def _format_metric(metrics: MetricValues, name: str) -> str:
    return (
        str(metrics[name]) if name == "materials_kept_out" and metrics else format_percent(metrics.get(name))
    )


def _describe_subset(group: ClipGroup, mask: ClipMask) -> str:
    subject_count, is_spoof = len(set(_get_subjects(group)[mask])), _get_spoof_mask(group)[mask]
    return f"{subject_count} subjects ({(~is_spoof).sum()} live, {is_spoof.sum()} spoofs)"


def _get_subjects(group: ClipGroup) -> NDArray[np.str_]:
    return np.array([normalize_name(sample.meta.subject or "") for sample in group.samples])


def _get_spoof_mask(group: ClipGroup) -> ClipMask:
    return np.array([sample.meta.label == "spoof" for sample in group.samples])


def _is_valid_split(is_spoof: ClipMask, is_test: ClipMask) -> bool:
    return _has_both_labels(is_spoof[is_test]) and _has_both_labels(is_spoof[~is_test])


def _has_both_labels(is_spoof: ClipMask) -> bool:
    return bool(is_spoof.any() and not is_spoof.all())
