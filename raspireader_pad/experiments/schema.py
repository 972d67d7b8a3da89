"""The input and output types of an experiment, and the JSON form of its report."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from raspireader_pad.datasets.finding import Sample
from raspireader_pad.evaluation.formatting import Table
from raspireader_pad.evaluation.results import Evaluation
from raspireader_pad.training.recipes import Recipe

MetricValues = dict[str, float | None]  # by metric name


@dataclass(frozen=True, kw_only=True)
class ExperimentConfig:
    samples: list[Sample]
    test_samples: list[Sample] | None  # a separate test dataset
    recipe: Recipe
    recipe_name: str
    seed: int
    site: str | None  # to hold out
    fdr: float
    with_prints: bool  # also render the figures that show fingerprints
    work_directory: Path  # for trained models and cached features
    descriptors: tuple[str, ...] = ()  # of clips; empty selects the paper's
    classifiers: tuple[str, ...] = ()  # likewise

    @property
    def simulated(self) -> bool:
        return any(sample.meta.simulated for sample in (*self.samples, *(self.test_samples or ())))

    @property
    def provenance(self) -> str:
        return "simulated data" if self.simulated else "real data"


@dataclass
class ExperimentReport:
    tables: dict[str, Table] = field(default_factory=dict)  # by title
    figures: dict[str, bytes] = field(default_factory=dict)  # PNG, by file name
    results: dict[str, dict[str, Evaluation]] = field(default_factory=dict)  # by split, then method
    values: dict[str, dict[str, MetricValues]] = field(default_factory=dict)  # further metrics, likewise
    notes: list[str] = field(default_factory=list)


def serialize_report(name: str, config: ExperimentConfig, report: ExperimentReport) -> dict[str, object]:
    """Return the content of `results.json` for the experiment `name`."""
    return {
        "experiment": name,
        "simulated": config.simulated,
        "recipe": config.recipe_name,
        "seed": config.seed,
        "tables": {title: table._asdict() for title, table in report.tables.items()},
        "figures": list(report.figures),
        "results": msgspec.to_builtins(report.results),
        "values": report.values,
        "notes": report.notes,
    }
