"""Format an evaluation as text and tables, for both the terminal and the HTML report."""

from typing import NamedTuple

from raspireader_pad.evaluation.confidence import Interval
from raspireader_pad.evaluation.results import Evaluation
from raspireader_pad.scoring.fitness import format_materials
from raspireader_pad.scoring.manifest import ErrorRate


class Table(NamedTuple):
    """The first cell of each row is the row's header."""

    columns: list[str]
    rows: list[list[str]]


def format_percent(rate: float | None) -> str:
    if rate is None:
        return "n/a"
    text = f"{rate:.2%}"
    # A non-zero error rate must not be rounded to zero.
    return {"0.00%": "<0.01%", "100.00%": ">99.99%"}.get(text, text) if 0 < rate < 1 else text


def format_target_rate(rate: float) -> str:
    """Format a configured rate as a percentage without trailing zeros."""
    return f"{100 * rate:g}%"


def format_interval(bounds: Interval | ErrorRate | None) -> str:
    return "" if bounds is None else f"{format_percent(bounds.low)} to {format_percent(bounds.high)}"


def describe_provenance(evaluation: Evaluation) -> str:
    if evaluation.simulated is None:
        return "Origin unknown: scores alone do not say whether their data is real or simulated."
    if evaluation.simulated:
        return "The data or the model is simulated, so these figures say nothing about real fingers."
    return "Neither the data nor the model is marked as simulated."


def build_sample_table(evaluation: Evaluation) -> Table:
    counts, unjudged = evaluation.counts, evaluation.unjudged
    rows = [
        [
            label,
            f"{count:,}",
            "unknown" if counts.without_subject else f"{subject_count:,}",
            f"{unjudged.by_label[label]:,}",
            format_percent(unjudged_fraction),
        ]
        for (label, unjudged_fraction), count, subject_count in zip(
            unjudged.fraction_by_label.items(),
            (counts.live, counts.spoof),
            (counts.live_subjects, counts.spoof_subjects),
            strict=True,
        )
    ]
    return Table(["Class", "Count", "Subjects", "Unjudged", "Fraction"], rows)


def build_rate_table(evaluation: Evaluation) -> Table:
    bounds = evaluation.bounds
    rates: list[tuple[str, float | None, Interval | ErrorRate | None]] = [
        ("APCER, pooled", evaluation.apcer, bounds.apcer),
        ("BPCER", evaluation.bpcer, bounds.bpcer),
        ("TEER", evaluation.teer, bounds.teer),
        ("BPCER20", evaluation.bpcer20, None),
        (f"TDR at FDR {format_target_rate(evaluation.fdr)}", evaluation.tdr_at_fdr, None),
        ("Unjudged", evaluation.unjudged.fraction, None),
    ]
    if bounds.apcer_worst:
        tie_prefix = "tie: " if len(evaluation.worst_materials) > 1 else ""
        names = format_materials(evaluation.worst_materials) or "none accepted"
        rates.insert(0, (f"APCER, worst ({tie_prefix}{names})", evaluation.apcer_worst, bounds.apcer_worst))
    rows = [[name, format_percent(rate), format_interval(interval)] for name, rate, interval in rates]
    return Table(["Rate", "Value", "95% bounds"], rows)


def build_material_table(evaluation: Evaluation) -> Table:
    rows = [
        [
            name,
            format_percent(evaluation.apcer_by_material.get(name)),
            format_interval(metrics.apcer),
            f"{metrics.apcer.errors:,}" if metrics.apcer else "n/a",
            f"{metrics.count:,}",
            f"{metrics.unjudged:,}",
            format_percent(metrics.teer),
        ]
        for name, metrics in evaluation.materials.items()
    ]
    return Table(["Material", "APCER", "95% bounds", "Accepted", "Count", "Unjudged", "TEER"], rows)


def build_member_table(evaluation: Evaluation) -> Table:
    rows = [
        [member.name, *map(format_percent, (member.weight_fraction, member.teer, member.bpcer20))]
        for member in evaluation.members
    ]
    return Table(["Member", "Weight", "TEER alone", "BPCER20 alone"], rows)


def build_member_material_table(evaluation: Evaluation) -> Table:
    rows = [
        [member.name, *map(format_percent, member.teer_by_material.values())] for member in evaluation.members
    ]
    return Table(["Member", *evaluation.materials], rows)
