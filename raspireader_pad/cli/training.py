"""Commands that fit models: `train`, `calibrate` and `experiment`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from raspireader_pad.cli.model import print_model_summary
from raspireader_pad.cli.options import FdrOption, JsonFlag, ModelOption, SeedOption, SubjectPatternOption
from raspireader_pad.cli.output import escape_unprintable, print_json, print_table
from raspireader_pad.filesystem import require_empty_directory
from raspireader_pad.progress import show_spinner

if TYPE_CHECKING:
    from raspireader_pad.datasets.finding import Sample
    from raspireader_pad.scoring.manifest import Manifest


class ExperimentName(StrEnum):
    PAPER = "paper"
    LEAVE_MATERIAL_OUT = "leave-material-out"
    SUBJECTS = "subjects"
    PRESS = "press"
    PRESS_SUBJECTS = "press-subjects"


_PRESS_EXPERIMENTS = [ExperimentName.PRESS, ExperimentName.PRESS_SUBJECTS]
_STILL_EXPERIMENTS = [name for name in ExperimentName if name not in _PRESS_EXPERIMENTS]
_MIN_BPCER = 0.0001
_MAX_BPCER = 0.5

_OutputModelOption = Annotated[Path, typer.Option("--out", metavar="DIR", help="The new model directory.")]


def _find_and_describe_samples(dataset_path: Path, subject_pattern: str | None) -> list["Sample"]:
    """Print the subjects and any warnings first, so that the user can interrupt a long run."""
    from raspireader_pad.datasets.finding import find_labelled_dataset
    from raspireader_pad.datasets.leaks import find_label_leaks

    dataset = find_labelled_dataset(dataset_path, subject_pattern)
    print(escape_unprintable(dataset.subject_summary), file=sys.stderr)
    for warning in (*dataset.warnings, *find_label_leaks(dataset.samples)):
        print(f"warning: {escape_unprintable(warning)}", file=sys.stderr)
    return dataset.samples


def run_training(
    dataset_path: Annotated[
        Path, typer.Argument(metavar="DATA", help="A dataset of live fingers and, optionally, spoofs.")
    ],
    output_directory: _OutputModelOption,
    recipe_source: Annotated[
        str, typer.Option("--recipe", metavar="NAME", help="'default', 'paper', or a TOML file of settings.")
    ] = "default",
    backbone: Annotated[
        str | None,
        typer.Option(
            "--backbone",
            metavar="NAME",
            help="The pretrained network to fine-tune: a timm model's hub name, or a local copy of it.",
        ),
    ] = None,
    seed: SeedOption = 0,
    keep_samples: Annotated[
        bool,
        typer.Option(
            "--keep-samples",
            help="Save the generators' images in OUT.training. They can resemble the training prints.",
        ),
    ] = False,
    subject_pattern: SubjectPatternOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a model on the views and labels that DATA has.

    An interrupted run resumes when the same command is run again.
    """
    from raspireader_pad.training.recipes import load_recipe

    # Importing PyTorch is slow, so errors in the arguments are reported first.
    recipe, samples = load_recipe(recipe_source), _find_and_describe_samples(dataset_path, subject_pattern)
    if backbone is not None:
        recipe = replace(recipe, backbone=backbone)

    with show_spinner("Loading PyTorch"):
        from raspireader_pad.training.pipeline import train_model

    recipe_name = Path(recipe_source).name
    if manifest := train_model(
        samples, output_directory, recipe, recipe_name=recipe_name, seed=seed, keep_samples=keep_samples
    ):
        _print_new_model(output_directory, manifest, as_json=as_json)


def _print_new_model(directory: Path, manifest: "Manifest", *, as_json: bool) -> None:
    from raspireader_pad.scoring.fitness import assess_model_fitness

    print_model_summary(directory, as_json=as_json)
    if not as_json:
        print(f"\n{escape_unprintable(assess_model_fitness(manifest).summary)}")


def _validate_bpcer(bpcer: float | None) -> float | None:
    if bpcer is not None and not _MIN_BPCER <= bpcer <= _MAX_BPCER:
        raise typer.BadParameter(
            f"expected a fraction from {_MIN_BPCER} to {_MAX_BPCER}, such as 0.01 for 1%, got {bpcer:g}"
        )
    return bpcer


def run_recalibration(
    dataset_path: Annotated[
        Path,
        typer.Argument(
            metavar="DATA", help="Live fingers outside the model's training data, and any spoofs."
        ),
    ],
    output_directory: _OutputModelOption,
    model: ModelOption = None,
    target_bpcer: Annotated[
        float | None,
        typer.Option(
            "--bpcer",
            metavar="P",
            callback=_validate_bpcer,
            help="The fraction of live presentations to reject, where the spoofs allow it. "
            "Default: the model's target.",
        ),
    ] = None,
    subject_pattern: SubjectPatternOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Adapt a model to a changed or second reader, without PyTorch, and compare errors before and after."""
    from raspireader_pad.evaluation.recalibration import recalibrate_model
    from raspireader_pad.scoring.detector import Detector

    require_empty_directory(output_directory)
    recalibrated = recalibrate_model(
        Detector(model), _find_and_describe_samples(dataset_path, subject_pattern), target_bpcer
    )
    recalibrated.write(output_directory)
    _print_new_model(output_directory, recalibrated.manifest, as_json=as_json)


def run_experiment(
    name: Annotated[ExperimentName, typer.Argument(metavar="NAME")],
    dataset_path: Annotated[Path, typer.Argument(metavar="DATA", help="A labelled dataset.")],
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="DIR", help="For results, figures and models. Default: experiment-NAME."
        ),
    ] = None,
    recipe_source: Annotated[
        str | None,
        typer.Option(
            "--recipe", metavar="NAME", help="As for train. Default: 'paper' for paper, otherwise 'default'."
        ),
    ] = None,
    seed: SeedOption = 0,
    fdr: FdrOption = 0.002,
    site: Annotated[str | None, typer.Option("--site", help="For paper: the site to hold out.")] = None,
    test_dataset_path: Annotated[
        Path | None, typer.Option("--test", metavar="DATA", help="For subjects: a dataset to test on.")
    ] = None,
    with_prints: Annotated[
        bool, typer.Option("--with-prints", help="For paper: also draw the figures that show fingers.")
    ] = False,
    descriptors: Annotated[
        list[str] | None,
        typer.Option(
            "--descriptor", metavar="NAME", help="For presses; may be repeated. Default: the paper's 25."
        ),
    ] = None,
    classifiers: Annotated[
        list[str] | None,
        typer.Option(
            "--classifier",
            metavar="NAME",
            help="For presses; may be repeated: svm (the default), svm-linear, svm-cubic, svm-gaussian, "
            "logistic, tree, neighbours or ensemble.",
        ),
    ] = None,
    subject_pattern: SubjectPatternOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a recipe and the baselines under a protocol, and print the tables.

    \b
    paper               the one-class paper: two sets of materials, and a held-out site
    leave-material-out  each material in turn, unseen in training
    subjects            every member and baseline, on unseen subjects
    press               the pressure paper: 55% of subjects against 45%, by sensor and scenario
    press-subjects      the pressure paper: each subject in turn, unseen in training
    """
    from raspireader_pad.training.recipes import load_recipe

    for option, value, applicable_names in (
        ("--site", site, [ExperimentName.PAPER]),
        ("--with-prints", with_prints, [ExperimentName.PAPER]),
        ("--test", test_dataset_path, [ExperimentName.SUBJECTS]),
        ("--recipe", recipe_source, _STILL_EXPERIMENTS),
        ("--descriptor", descriptors, _PRESS_EXPERIMENTS),
        ("--classifier", classifiers, _PRESS_EXPERIMENTS),
    ):
        if value and name not in applicable_names:
            expected = " or ".join(f"'{applicable_name}'" for applicable_name in applicable_names)
            raise typer.BadParameter(
                f"it applies only to the experiment {expected}, not to '{name}'", param_hint=option
            )
    recipe_source = recipe_source or ("paper" if name is ExperimentName.PAPER else "default")
    output_directory = output_directory or Path(f"experiment-{name}")
    recipe, samples = load_recipe(recipe_source), _find_and_describe_samples(dataset_path, subject_pattern)
    test_samples = (
        _find_and_describe_samples(test_dataset_path, subject_pattern) if test_dataset_path else None
    )

    with show_spinner("Loading PyTorch"):
        from raspireader_pad.experiments import runner
        from raspireader_pad.experiments.schema import ExperimentConfig, serialize_report

    config = ExperimentConfig(
        samples=samples,
        test_samples=test_samples,
        recipe=recipe,
        recipe_name=Path(recipe_source).name,
        seed=seed,
        site=site,
        fdr=fdr,
        with_prints=with_prints,
        work_directory=output_directory,
        descriptors=tuple(dict.fromkeys(descriptors or ())),
        classifiers=tuple(dict.fromkeys(classifiers or ())),
    )
    report = runner.run_experiment(name, config, output_directory)
    if as_json:
        print_json(serialize_report(name, config, report))
        return
    for title, table in report.tables.items():
        print(f"{escape_unprintable(title)} ({config.provenance})", end="")
        print_table(table)
        print()
    for note in report.notes:
        print(f"note: {escape_unprintable(note)}")
    outputs = ", ".join(["results.json", *report.figures])
    if name in _STILL_EXPERIMENTS:
        outputs += " and the models"
    print(f"Wrote {outputs} to {escape_unprintable(output_directory)}")
