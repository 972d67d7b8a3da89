"""Experiments on still presentations: the one-class paper's protocol, and material and subject hold-outs."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from raspireader_pad.datasets.finding import Sample
from raspireader_pad.evaluation import protocols
from raspireader_pad.evaluation.formatting import Table, format_interval, format_percent, format_target_rate
from raspireader_pad.evaluation.protocols import Split, get_material, list_materials
from raspireader_pad.evaluation.results import Evaluation
from raspireader_pad.experiments import plots
from raspireader_pad.experiments.baselines import (
    BINARY_CNN,
    TEXTURE_SVM,
    BaselineComparison,
    ComparisonResult,
    format_recipe_method,
)
from raspireader_pad.experiments.schema import ExperimentConfig, ExperimentReport
from raspireader_pad.training.dataset import Partition


def run_paper_protocol(config: ExperimentConfig) -> ExperimentReport:
    """Reproduce tables 1 to 5 and the figures of the one-class paper."""
    site = protocols.select_held_out_site(config.samples, config.site)
    splits = protocols.build_paper_splits(config.samples, site, config.seed)
    report = ExperimentReport()
    report.notes.append(
        f"The site held out is {site}." if site else "The data has no second site, so subjects are held out."
    )
    report.tables["Table 1: Spoof impressions"] = _build_spoof_count_table(config.samples)
    report.tables["Table 2: Live impressions"] = _build_live_count_table(config.samples)
    report.tables["Table 3: Splits"] = _build_split_count_table(splits, config.seed)
    comparisons = [BaselineComparison(config, split) for split in splits]
    results = [
        _run_comparison(report, split, comparison)
        for split, comparison in zip(splits, comparisons, strict=True)
    ]

    tdr_label = _format_tdr_label(config)
    material_sets = protocols.select_material_sets(config.samples, config.seed)
    for split, result, materials in zip(splits, results, material_sets, strict=True):
        rows = [
            [
                method,
                *(format_percent(_get_tdr(result.evaluations[method], material)) for material in materials),
            ]
            for method in _list_main_methods(config)
        ]
        report.tables[f"Table 4, {split.name}: {tdr_label} on unseen materials"] = Table(
            ["Algorithm", *materials], rows
        )
    first_split_scored = [scored for scored in results[0].scored_samples if scored.scores]
    latencies_ms = comparisons[0].measure_latency_ms([scored.sample for scored in first_split_scored])
    report.tables["Table 5: Speed on one thread of this machine"] = Table(
        ["Algorithm", *latencies_ms],
        [["Time (ms)", *(f"{latency:.1f}" for latency in latencies_ms.values())]],
    )
    summary_title = f"Every method and member: mean {tdr_label} over materials, and TEER"
    report.tables[summary_title] = _build_summary_table(report.results)

    if len(first_split_scored) > 2 and first_split_scored[0].discriminator_features:
        report.figures["figure-9.png"] = plots.plot_feature_embedding(first_split_scored, config)
    else:
        report.notes.append("Figure 9 is omitted, as it needs a model with a discriminator.")
    if config.with_prints and first_split_scored:
        detector = comparisons[0].detector
        examples = [scored.sample for result in results for scored in result.scored_samples if scored.scores]
        report.figures["figure-6.png"] = plots.plot_region_segmentation(detector, examples[0], config)
        report.figures["figures-1-3-7-8.png"] = plots.plot_material_examples(detector, examples, config)
    return report


def run_leave_one_material_out(config: ExperimentConfig) -> ExperimentReport:
    """Test each material, on unseen subjects, with models trained on all other materials."""
    report = ExperimentReport()
    for split in protocols.split_leave_one_material_out(config.samples, config.seed):
        _run_comparison(report, split, BaselineComparison(config, split))
    methods = _list_main_methods(config)
    for metric_label, attribute in ((_format_tdr_label(config), "tdr_at_fdr"), ("TEER", "teer")):
        rows = [
            [material, *(format_percent(getattr(evaluations[method], attribute)) for method in methods)]
            for material, evaluations in report.results.items()
        ]
        report.tables[f"{metric_label} on the material left out"] = Table(["Material", *methods], rows)
    return report


def run_subject_hold_out(config: ExperimentConfig) -> ExperimentReport:
    """Evaluate every member and baseline on a third of the subjects, or on `config.test_samples`."""
    if config.test_samples:
        split = protocols.validate_split(Split("test data", config.samples, config.test_samples))
    else:
        split = protocols.split_subjects(config.samples, config.seed)
    report = ExperimentReport()
    evaluations = _run_comparison(report, split, BaselineComparison(config, split)).evaluations
    columns = ["Method", "TEER", "95% bounds", "BPCER20", _format_tdr_label(config), "APCER", "BPCER"]
    rows = [
        [
            method,
            format_percent(evaluation.teer),
            format_interval(evaluation.bounds.teer),
            *map(
                format_percent,
                (evaluation.bpcer20, evaluation.tdr_at_fdr, evaluation.apcer, evaluation.bpcer),
            ),
        ]
        for method, evaluation in evaluations.items()
    ]
    report.tables[f"Every method and member on {split.name}"] = Table(columns, rows)
    return report


def _run_comparison(
    report: ExperimentReport, split: Split, comparison: BaselineComparison
) -> ComparisonResult:
    """Evaluate `comparison`, and add its evaluations and notes to `report`."""
    result = comparison.evaluate_methods()
    report.results[split.name] = result.evaluations
    unscored_count = sum(not scored.scores for scored in result.scored_samples)
    notes = [
        f"{unscored_count} of {len(split.test)} test presentations were unjudged, and count as rejected.",
        *result.notes,
    ]
    report.notes += [f"{split.name}: {note}" for note in notes]
    return result


def _list_main_methods(config: ExperimentConfig) -> list[str]:
    return [TEXTURE_SVM, BINARY_CNN, format_recipe_method(config)]


def _format_tdr_label(config: ExperimentConfig) -> str:
    return f"TDR at FDR {format_target_rate(config.fdr)}"


def _get_tdr(evaluation: Evaluation, material: str) -> float | None:
    return evaluation.materials[material].tdr_at_fdr if material in evaluation.materials else None


def _build_summary_table(evaluations_by_split: dict[str, dict[str, Evaluation]]) -> Table:
    """Tabulate each method's mean TDR over all materials and splits, and its TEER in each split."""
    rows = []
    methods = dict.fromkeys(method for by_method in evaluations_by_split.values() for method in by_method)
    for method in methods:
        evaluations = [by_method.get(method) for by_method in evaluations_by_split.values()]
        tdrs = [
            material.tdr_at_fdr
            for evaluation in evaluations
            if evaluation
            for material in evaluation.materials.values()
            if material.tdr_at_fdr is not None
        ]
        teers = [evaluation.teer if evaluation else None for evaluation in evaluations]
        rows.append([method, *map(format_percent, [fmean(tdrs) if tdrs else None, *teers])])
    return Table(["Method", "Mean TDR", *(f"TEER, {name}" for name in evaluations_by_split)], rows)


def _build_spoof_count_table(samples: Sequence[Sample]) -> Table:
    counts = Counter(map(get_material, samples))
    rows = [[material, f"{counts[material]:,}"] for material in list_materials(samples)]
    return Table(["Material", "Impressions"], rows)


def _build_live_count_table(samples: Sequence[Sample]) -> Table:
    live_metas = [sample.meta for sample in samples if sample.meta.label == "live"]
    site_metas = [
        (site or "unknown", [meta for meta in live_metas if meta.site == site])
        for site in dict.fromkeys(meta.site for meta in live_metas)
    ]
    rows = [
        [site, f"{len({meta.subject for meta in metas}):,}", f"{len(metas):,}"]
        for site, metas in [*site_metas, ("Total", live_metas)]
    ]
    return Table(["Site", "Subjects", "Impressions"], rows)


def _build_split_count_table(splits: Sequence[Split], seed: int) -> Table:
    rows = []
    for split in splits:
        partition = Partition([sample.meta for sample in split.train], seed, cross_fitted=False)
        for label, label_mask in (("live", ~partition.is_spoof), ("spoof", partition.is_spoof)):
            validation_count = int((label_mask & (partition.folds == 0)).sum())
            test_count = sum(sample.meta.label == label for sample in split.test)
            counts = label_mask.sum() - validation_count, validation_count, test_count
            rows.append([f"{split.name}, {label}", *(f"{count:,}" for count in counts)])
    return Table(["Impressions", "Training", "Validation", "Testing"], rows)
