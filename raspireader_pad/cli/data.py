"""Commands that generate and score datasets: `simulate`, `replay` and `evaluate`."""

import json
import math
import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from raspireader_pad.cli.options import FdrOption, JsonFlag, ModelOption, SeedOption, SubjectPatternOption
from raspireader_pad.cli.output import escape_unprintable, format_result, print_json, print_table
from raspireader_pad.filesystem import stage_directory, write_atomically
from raspireader_pad.verdict import DEFAULT_LEVEL, Level

if TYPE_CHECKING:
    from raspireader_pad.evaluation.batch import SampleResult
    from raspireader_pad.evaluation.results import Evaluation
    from raspireader_pad.evaluation.score_files import ScoreSet
    from raspireader_pad.presentation import Presentation
    from raspireader_pad.scoring.detector import Detector

type _ContentByFileName = dict[str, bytes]

_HTML_SUFFIXES = {".html", ".htm"}


def simulate_dataset(
    output_directory: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty directory.")],
    subject_count: Annotated[
        int, typer.Option("--subjects", min=1, help="Each subject has 4 live presentations and 4 spoofs.")
    ] = 12,
    seed: SeedOption = 0,
    ppi: Annotated[float, typer.Option("--ppi", help="The cameras' resolution.")] = 1900,
    press: Annotated[
        bool, typer.Option("--press", help="Add a 2-second press clip to each presentation.")
    ] = False,
) -> None:
    """Write a labelled dataset of simulated fingers and spoofs."""
    from raspireader_pad.simulation import write_dataset

    count = write_dataset(output_directory, subjects=subject_count, seed=seed, ppi=ppi, press=press)
    print(f"Wrote {count} simulated presentations to {escape_unprintable(output_directory)}")


def replay_presentations(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Presentations, or directory trees of them.")
    ],
    model: ModelOption = None,
    as_json: JsonFlag = False,
    explanation_directory: Annotated[
        Path | None,
        typer.Option(
            "--explain",
            metavar="DIR",
            help="Save the region, crops, score maps and member scores. They show the fingerprints.",
        ),
    ] = None,
    comparison_model: Annotated[
        str | None,
        typer.Option(
            "--compare", metavar="MODEL", help="List only the verdicts that differ with this model."
        ),
    ] = None,
    level: Annotated[Level, typer.Option("--level", help="The model's operating point.")] = DEFAULT_LEVEL,
) -> None:
    """Score stored presentations as the daemon would. Labels are ignored."""
    from raspireader_pad.datasets.finding import find_samples
    from raspireader_pad.evaluation.batch import judge_samples
    from raspireader_pad.scoring.detector import Detector

    detector = Detector(model)
    comparison_detector = Detector(comparison_model) if comparison_model else None
    samples = [sample for path in paths for sample in find_samples(path)]
    verdict_counts: Counter[str] = Counter()
    encode_images = partial(_encode_explanation_images, detector) if explanation_directory else None
    staging = stage_directory(explanation_directory, mode=0o700) if explanation_directory else nullcontext()
    with staging as staging_directory:
        sample_results = judge_samples(detector, samples, comparison_detector, encode_images, level)
        for sample_number, sample_result in enumerate(sample_results, 1):
            if sample_result.verdicts_match:
                continue
            path, result = sample_result.sample.path, sample_result.result
            record = {"path": str(path), **result.to_dict()}
            line = f"{escape_unprintable(path)}  {format_result(result)}"
            outcome: str = result.verdict
            if (comparison_result := sample_result.comparison_result) is not None:
                record["compared"] = comparison_result.to_dict()
                line += f"  ->  {format_result(comparison_result)}"
                outcome += f" to {comparison_result.verdict}"
            if staging_directory:
                sample_directory = staging_directory / f"{sample_number:04}-{path.stem[:50]}"
                _write_explanation(detector, sample_result, record, sample_directory)
            verdict_counts[outcome] += 1
            if as_json:
                print_json(record)
            else:
                print(line, flush=True)
    if comparison_detector:
        total = f"{verdict_counts.total()} of {len(samples)} verdicts change"
    else:
        total = f"{len(samples)} replayed"
    breakdown = ", ".join(f"{count} {outcome}" for outcome, count in verdict_counts.most_common())
    print(f"{total}: {breakdown}".removesuffix(": "), file=sys.stderr)


def _encode_explanation_images(
    detector: "Detector", presentation: "Presentation", sample_result: "SampleResult[_ContentByFileName]"
) -> _ContentByFileName:
    from raspireader_pad.imaging.transforms import encode_png
    from raspireader_pad.scoring.explanation import render_explanation_images

    if sample_result.verdicts_match or sample_result.result.score is None:
        return {}
    images = render_explanation_images(detector, presentation)
    return {f"{name}.png": encode_png(image) for name, image in images.items()}


def _write_explanation(
    detector: "Detector",
    sample_result: "SampleResult[_ContentByFileName]",
    record: dict[str, object],
    directory: Path,
) -> None:
    from raspireader_pad.scoring.explanation import summarize_members

    directory.mkdir()
    explanation = {**record, "members": summarize_members(detector, sample_result.result)}
    (directory / "explanation.json").write_text(json.dumps(explanation, indent=2))
    for file_name, content in (sample_result.extracted or {}).items():
        (directory / file_name).write_bytes(content)


def run_evaluation(
    dataset_path: Annotated[Path | None, typer.Argument(metavar="DATA", help="A labelled dataset.")] = None,
    model: ModelOption = None,
    score_file: Annotated[
        Path | None,
        typer.Option(
            "--scores", metavar="CSV", help="A score file instead of DATA: score, label, [material, subject]."
        ),
    ] = None,
    live_score_file: Annotated[
        Path | None,
        typer.Option("--live-scores", metavar="FILE", help="pyeer's genuine file: one score on each line."),
    ] = None,
    spoof_score_file: Annotated[
        Path | None, typer.Option("--spoof-scores", metavar="FILE", help="pyeer's impostor file.")
    ] = None,
    higher_means: Annotated[
        Literal["live", "spoof"] | None,
        typer.Option(
            "--higher-means", help="For score files. Default: live for bob.pad and pyeer, otherwise spoof."
        ),
    ] = None,
    failure_score_texts: Annotated[
        list[str] | None,
        typer.Option(
            "--failure-score",
            metavar="N",
            help="A score that marks a failure, such as LivDet's -1000; or 'none'. May be repeated.",
        ),
    ] = None,
    subject_pattern: SubjectPatternOption = None,
    threshold: Annotated[
        float | None,
        typer.Option("--threshold", help="On the scale of the scores. Default: the model's."),
    ] = None,
    level: Annotated[
        Level | None, typer.Option("--level", help=f"The model's operating point. Default: {DEFAULT_LEVEL}.")
    ] = None,
    fdr: FdrOption = 0.002,
    as_json: JsonFlag = False,
    report_path: Annotated[
        Path | None, typer.Option("--report", metavar="F.html", help="Write an HTML report with plots.")
    ] = None,
) -> None:
    """Measure error rates as defined by ISO/IEC 30107-3."""
    if threshold is not None and not math.isfinite(threshold):
        raise typer.BadParameter(f"expected a finite number, got {threshold}", param_hint="--threshold")
    has_scores = any((score_file, live_score_file, spoof_score_file))
    if not has_scores and (higher_means or failure_score_texts):
        raise typer.BadParameter("--higher-means and --failure-score apply only to score files")
    if has_scores and subject_pattern is not None:
        raise typer.BadParameter("it applies only to DATA", param_hint="--subject-pattern")
    if level and (threshold is not None or has_scores):
        raise typer.BadParameter(
            "it selects one of a model's thresholds, so it excludes --threshold and --scores",
            param_hint="--level",
        )
    if report_path is not None:
        _validate_report_path(report_path)

    if has_scores and dataset_path is None and model is None:
        from raspireader_pad.evaluation.summary import evaluate_score_set

        evaluation, trials = evaluate_score_set(
            _read_score_set(score_file, live_score_file, spoof_score_file),
            threshold=threshold,
            fdr=fdr,
            higher_means=higher_means,
            failure_scores=_parse_failure_scores(failure_score_texts),
        )
    elif dataset_path is not None and not has_scores:
        if threshold is not None and not 0 <= threshold <= 1:
            raise typer.BadParameter(
                f"expected a model score from 0 to 1, got {threshold}", param_hint="--threshold"
            )
        from raspireader_pad.evaluation.batch import evaluate_model
        from raspireader_pad.scoring.detector import Detector

        evaluation, trials = evaluate_model(
            Detector(model),
            dataset_path,
            threshold=threshold,
            fdr=fdr,
            level=level or DEFAULT_LEVEL,
            subject_pattern=subject_pattern,
        )
    else:
        raise typer.BadParameter("specify either DATA [--model MODEL] or --scores CSV")

    if as_json:
        print_json(evaluation)
    else:
        _print_evaluation(evaluation)
    for warning in evaluation.warnings:
        print(f"warning: {escape_unprintable(warning)}", file=sys.stderr)
    if report_path is not None:
        from raspireader_pad.evaluation.report import render_report

        write_atomically(report_path, render_report(evaluation, trials))
        print(f"Wrote {escape_unprintable(report_path)}", file=sys.stderr)


def _read_score_set(table_path: Path | None, live_path: Path | None, spoof_path: Path | None) -> "ScoreSet":
    from raspireader_pad.evaluation.score_files import read_score_pair, read_score_table

    if table_path and not live_path and not spoof_path:
        return read_score_table(table_path)
    if live_path and spoof_path and not table_path:
        return read_score_pair(live_path, spoof_path)
    raise typer.BadParameter("specify either --scores CSV, or both --live-scores and --spoof-scores")


def _parse_failure_scores(texts: list[str] | None) -> list[float] | None:
    if not texts:
        return None
    try:
        return [] if texts == ["none"] else [float(text) for text in texts]
    except ValueError:
        raise typer.BadParameter(
            f"expected numbers, or 'none' alone, got {', '.join(map(repr, texts))}",
            param_hint="--failure-score",
        ) from None


def _validate_report_path(path: Path) -> None:
    """Reject a `path` at which the report would overwrite anything but an HTML file."""
    if path.is_dir() or (path.is_file() and path.suffix.lower() not in _HTML_SUFFIXES):
        raise typer.BadParameter(
            f"{escape_unprintable(path)} exists and is not an .html file", param_hint="--report"
        )


def _print_evaluation(evaluation: "Evaluation") -> None:
    from raspireader_pad.evaluation import formatting

    print(escape_unprintable(evaluation.summary))
    print(formatting.describe_provenance(evaluation))
    if evaluation.threshold is not None:
        qualifier = "this score or higher is live" if evaluation.higher_means == "live" else evaluation.level
        print(f"Threshold: {evaluation.threshold:g}" + (f" ({qualifier})" if qualifier else ""))
    print_table(formatting.build_sample_table(evaluation))
    print_table(formatting.build_rate_table(evaluation))
    print_table(formatting.build_material_table(evaluation))
    print_table(formatting.build_member_table(evaluation))
    if evaluation.notes:
        print("", *(f"note: {escape_unprintable(note)}" for note in evaluation.notes), sep="\n")
