import json
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from raspireader_pad import Detector
from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.errors import ConfigError, DataError
from raspireader_pad.evaluation.batch import evaluate_model
from raspireader_pad.experiments.press import CLASSIFIERS
from raspireader_pad.experiments.runner import run_experiment
from raspireader_pad.experiments.schema import ExperimentConfig
from raspireader_pad.presentation import Clip, Presentation
from raspireader_pad.scoring.explanation import render_explanation_images
from raspireader_pad.training.pipeline import train_model
from raspireader_pad.training.recipes import Recipe, load_recipe
from raspireader_pad.verdict import Reason


def train_detector(samples, output_directory, **settings):
    train_model(samples, output_directory, Recipe(**settings), recipe_name="test", seed=0)
    return Detector(output_directory)


def build_experiment_config(samples, **options):
    defaults = {"test_samples": None, "site": None, "work_directory": None, "with_prints": False}
    return ExperimentConfig(
        samples=samples, recipe=Recipe(), recipe_name="default", seed=0, fdr=0.002, **defaults, **options
    )


def test_seven_frame_clips_support_train_evaluate_and_replay(cli, thermal_dataset, presentations, tmp_path):
    detector = train_detector(
        find_labelled_samples(thermal_dataset), tmp_path / "m", press_descriptor="lpqtop_3"
    )
    manifest = detector.model.manifest
    assert (manifest.members, manifest.training_data.live_count, manifest.apcer) == (
        [],
        20,
        manifest.press.apcer,
    )
    assert detector.model.press_svm.basis.shape == (3, 8, 8)
    evaluation, _ = evaluate_model(detector, thermal_dataset / "pressure", threshold=None, fdr=0.002)
    assert (evaluation.overlap, [member.name for member in evaluation.members]) == (40, ["press"])
    assert evaluation.teer < 0.15
    process = cli(
        "replay",
        thermal_dataset / "pressure/0",
        "--model",
        tmp_path / "m",
        "--json",
        "--explain",
        tmp_path / "e",
    )
    assert list(json.loads(process.stdout)["scores"]) == ["press"]
    assert list(tmp_path.glob("e/*/frames-press.png"))
    for presentation in (presentations[0], replace(presentations[0], press=None)):
        assert detector.judge(presentation).reason is Reason.WRONG_INPUT


def test_large_frames_with_any_finger_position_are_trained_on_and_scored(presentations, tmp_path):
    for index, presentation in enumerate([*presentations[0:12:2], *presentations[20::4]]):
        frames = np.full((20, 900, 900), 243, np.uint8)
        frames[:, 50 * index :, 300:590][:, :267] = presentation.press.frames[::2]
        clip = Clip(frames, tuple(range(0, 1000, 50)))
        meta = structs.replace(presentation.meta, profile=None)
        save_presentation(Presentation({}, meta, clip), tmp_path / "data" / str(index))
    samples = find_labelled_samples(tmp_path / "data")
    detector = train_detector(samples, tmp_path / "m")
    assert detector.model.manifest.press.clip_spec.checks == ("pressure", "one_finger")
    # Eleven clips are too few for a correct verdict, but every one must pass the checks and get a score.
    assert all(detector.judge(sample.load()).score is not None for sample in samples[:6])
    assert render_explanation_images(detector, samples[0].load())["frames-press"].shape == (256, 8 * 256)


def test_live_clips_without_pressure_give_a_one_class_model_with_a_note(thermal_dataset, tmp_path):
    samples = find_labelled_samples(thermal_dataset / "ordinary")
    detector = train_detector([sample for sample in samples if sample.meta.label == "live"], tmp_path / "m")
    manifest = detector.model.manifest
    assert (manifest.press.one_class, manifest.apcer, manifest.press.clip_spec.checks) == (
        True,
        None,
        ("one_finger",),
    )
    assert any("'pressure' is disabled" in note for note in manifest.notes)
    assert detector.judge(samples[0].load()).reason is Reason.OK
    noise = np.random.default_rng(0).integers(0, 256, (1, 128, 90), np.uint8).repeat(7, axis=0)
    assert detector.judge(Presentation({}, press=Clip(noise))).reason is Reason.ATTACK_DETECTED


def test_recipe_rejects_a_variable_length_descriptor(tmp_path):
    (tmp_path / "r.toml").write_text('press_descriptor = "ssim"')
    with pytest.raises(ConfigError, match="press_descriptor"):
        load_recipe(str(tmp_path / "r.toml"))


def test_hold_out_experiment_reports_each_group_and_descriptor(cli, thermal_dataset, tmp_path):
    names = ["lbptop_1_8_1", "vlpq_3", "vlpq_9"]
    options = [argument for name in names for argument in ("--descriptor", name)]
    report = json.loads(
        cli("experiment", "press", thermal_dataset, "--out", tmp_path / "e", "--json", *options).stdout
    )
    assert report["simulated"]
    assert {file.name for file in tmp_path.glob("*/*")} == {
        "results.json",
        "det.png",
        "scores.png",
        "development.png",
    }
    assert report["tables"]["BPCER at 5% APCER, by sensor and scenario"]["columns"][1:] == list(
        report["results"]
    )
    assert list(report["results"]) == ["thermal, ordinary", "thermal, pressure"]
    assert any("too short, small or damaged for vlpq_9" in note for note in report["notes"])
    assert any("trained on 3 subjects" in note and "tested on 2" in note for note in report["notes"])
    for group, methods in report["results"].items():
        assert list(methods) == names[:2]
        for method, result in methods.items():
            metrics = report["values"][group][method]
            assert result["apcer"] <= 0.05
            assert result["bpcer"] == metrics["bpcer20"] <= metrics["bpcer40"]
            assert metrics["materials_kept_out"] == list(result["apcer_by_material"].values()).count(0)


def test_leave_one_subject_out_experiment_runs_every_classifier(thermal_dataset, tmp_path):
    samples = find_labelled_samples(thermal_dataset / "pressure")
    report = run_experiment(
        "press-subjects",
        build_experiment_config(samples, descriptors=("lbptop_u2_1_8_1",), classifiers=CLASSIFIERS),
        tmp_path / "e",
    )
    methods = report.values["thermal, pressure"]
    assert list(methods) == [f"lbptop_u2_1_8_1, {name}" for name in CLASSIFIERS]
    for metrics in methods.values():
        assert list(metrics) == ["minimum", "maximum", "mean", "median", "deviation"]
        assert metrics["minimum"] <= metrics["median"] <= metrics["maximum"]
    assert methods["lbptop_u2_1_8_1, svm"]["mean"] < 0.5  # the chance level is 0.8


def test_experiment_rejects_invalid_configuration_and_insufficient_data(
    thermal_dataset, press_dataset, tmp_path
):
    samples = find_labelled_samples(thermal_dataset / "pressure")
    with pytest.raises(ConfigError, match="unknown classifier 'deep'"):
        run_experiment("press", build_experiment_config(samples, classifiers=("deep",)), tmp_path / "e")
    with pytest.raises(DataError, match="needs press clips"):
        run_experiment(
            "press",
            build_experiment_config([sample.drop_press() for sample in find_labelled_samples(press_dataset)]),
            tmp_path / "e",
        )
    with pytest.raises(DataError, match="too few subjects"):
        run_experiment(
            "press", build_experiment_config(samples[:2], descriptors=("development",)), tmp_path / "e"
        )
    assert not list(tmp_path.iterdir())
