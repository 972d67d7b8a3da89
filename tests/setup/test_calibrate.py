import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace

from raspireader_pad import Detector
from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.errors import DataError
from raspireader_pad.evaluation.press_calibration import calibrate_press
from raspireader_pad.evaluation.recalibration import recalibrate_model
from raspireader_pad.presentation import Presentation
from raspireader_pad.profile import reference_profile
from raspireader_pad.scoring.model import Model
from raspireader_pad.simulation import simulate, write_dataset

BLUE_LIGHT_GAINS = (1, 0.9, 0.3)
CLI_WITHOUT_TRAINING_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["torch", "sklearn", "scipy", "matplotlib", "onnx"]))
from raspireader_pad.cli import main
main()
"""


@pytest.fixture(scope="module")
def detector(model_dir):
    return Detector(model_dir)


@pytest.fixture(scope="module")
def calibration_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("new") / "data"
    write_dataset(directory, subjects=6, seed=2, ppi=500)
    return directory


@pytest.fixture(scope="module")
def live_samples(calibration_dataset):
    return [sample for sample in find_labelled_samples(calibration_dataset) if sample.meta.label == "live"]


def join_notes(model):
    return " ".join(model.manifest.notes)


def replace_metadata(samples, **changes):
    return [type(sample)(sample.path, replace(sample.meta, **changes)) for sample in samples]


def test_calibrate_runs_without_training_libraries_and_reports_sample_limits(
    calibration_dataset, model_dir, tmp_path
):
    arguments = [
        "calibrate",
        calibration_dataset,
        "--model",
        model_dir,
        "--out",
        tmp_path / "calibrated",
        "--bpcer",
        "0.05",
    ]
    command = [sys.executable, "-c", CLI_WITHOUT_TRAINING_LIBRARIES, *arguments, "--json"]
    manifest = json.loads(subprocess.check_output(command))
    assert manifest["target_bpcer"] == 0.05
    assert {name: errors["count"] for name, errors in manifest["calibration_comparison"].items()} == {
        "sample_live": 24,
        "sample_spoofs": 24,
        "stored_spoofs": 24,
    }
    assert "cannot confirm the target BPCER of 5%: that requires about 60 subjects" in " ".join(
        manifest["notes"]
    )
    calibrated = Detector(tmp_path / "calibrated")
    assert calibrated.model.graphs == Model.read(model_dir).graphs
    is_correct = [
        calibrated.judge(sample.load()).verdict == sample.meta.label
        for sample in find_labelled_samples(calibration_dataset)
    ]
    assert np.mean(is_correct) > 0.7


def test_apcer_is_recomputed_at_the_new_threshold_for_the_same_reader(detector, live_samples):
    strict, lenient = (recalibrate_model(detector, live_samples, bpcer) for bpcer in (0.5, 0.0001))
    assert strict.manifest.threshold < lenient.manifest.threshold
    assert strict.manifest.apcer.errors <= lenient.manifest.apcer.errors
    assert strict.manifest.bpcer.errors > lenient.manifest.bpcer.errors
    assert lenient.manifest.apcer.count == detector.model.manifest.apcer.count
    assert "still apply" in join_notes(lenient)


def test_lighting_change_invalidates_apcer_and_restores_live_acceptance(detector, live_samples, tmp_path):
    for sample in live_samples:
        views = {
            view: (image[..., ::-1] * BLUE_LIGHT_GAINS).astype(np.uint8)
            for view, image in sample.load().views.items()
        }
        save_presentation(Presentation(views, sample.meta), tmp_path / "live" / sample.path.name)
    tinted_samples = find_labelled_samples(tmp_path)
    model = recalibrate_model(detector, tinted_samples)
    assert (model.manifest.apcer, model.manifest.teer) == (None, None)
    assert all(member.teer is None for member in model.manifest.members)
    assert not any(trial.material for trial in model.held_out)
    assert "invalidated, because live scores shifted" in join_notes(model)
    model.write(tmp_path / "model")
    accept_rate_before, accept_rate_after = (
        np.mean([bool(candidate.judge(sample.load())) for sample in tinted_samples])
        for candidate in (detector, Detector(tmp_path / "model"))
    )
    assert accept_rate_before < 0.5 < 0.9 < accept_rate_after


def test_different_reader_invalidates_apcer_unless_there_are_enough_spoofs(detector, calibration_dataset):
    profile = replace(reference_profile(500), name="other reader")
    samples = replace_metadata(find_labelled_samples(calibration_dataset), profile=profile)
    undersampled_model = recalibrate_model(detector, samples[:26])
    assert undersampled_model.manifest.apcer is None
    assert undersampled_model.manifest.profile == profile
    assert recalibrate_model(detector, samples).manifest.apcer.count == 2  # of each material


def test_simulated_model_or_data_marks_the_result_simulated(detector, live_samples, tmp_path):
    assert recalibrate_model(detector, replace_metadata(live_samples, simulated=False)).manifest.simulated
    model = detector.model
    real_manifest = replace(model.manifest, simulated=False)
    Model(real_manifest, model.graphs, model.held_out, model.training_digests).write(tmp_path)
    manifest = recalibrate_model(Detector(tmp_path), live_samples).manifest
    assert manifest.simulated
    assert manifest.apcer is None


def test_training_subjects_are_excluded_from_held_out_scores(detector, dataset, live_samples, tmp_path):
    training_samples = find_labelled_samples(dataset)
    new_impression = simulate(1, subject=0, impression=9, profile=reference_profile(500))
    save_presentation(new_impression, tmp_path / "live/known_subject")
    mixed_model = recalibrate_model(
        detector, training_samples[:4] + find_labelled_samples(tmp_path) + live_samples + live_samples[:2]
    )
    assert mixed_model.manifest.calibration_comparison["sample_live"].count == len(live_samples)
    assert "Excluded 5 presentations of subjects in the training data" in join_notes(mixed_model)

    fallback_model = recalibrate_model(detector, training_samples[:8])
    assert fallback_model.held_out == detector.model.held_out
    assert "stored held-out scores were used" in join_notes(fallback_model)


def test_first_duplicate_is_kept_as_in_training(detector, live_samples):
    copies = replace_metadata(live_samples[:2], subject="copied")
    assert "8 presentations of 2 subjects" in join_notes(
        recalibrate_model(detector, live_samples[:8] + copies)
    )


def test_repeated_calibration_replaces_the_calibration_notes(detector, live_samples, tmp_path):
    recalibrate_model(detector, live_samples[:12]).write(tmp_path)
    assert join_notes(recalibrate_model(Detector(tmp_path), live_samples)).count("The live sample has") == 1


def test_insufficient_conflicting_or_mismatched_data_is_rejected(detector, live_samples, tmp_path):
    with pytest.raises(DataError, match="found 4 presentations of 1 subjects"):
        recalibrate_model(detector, live_samples[:4])
    with pytest.raises(DataError, match="conflicting labels"):
        recalibrate_model(detector, live_samples + replace_metadata(live_samples[:1], label="spoof"))
    save_presentation(
        simulate(0, subject=0, profile=reference_profile(700)), tmp_path / "live/high_resolution"
    )
    with pytest.raises(DataError, match="made for 500 ppi"):
        recalibrate_model(detector, find_labelled_samples(tmp_path))


@pytest.mark.parametrize("with_stills", [True, False], ids=["with stills", "clips only"])
def test_clips_recalibrate_the_press_member(in_process_cli, tmp_path, press_presentations, with_stills):
    for index, presentation in enumerate(press_presentations):
        directory = tmp_path / ("old" if index < len(press_presentations) / 2 else "new") / str(index)
        save_presentation(
            Presentation(presentation.views if with_stills else {}, presentation.meta, presentation.press),
            directory,
        )
    (tmp_path / "recipe.toml").write_text('members = ["texture"]\n')
    in_process_cli(
        "train", tmp_path / "old", "--out", tmp_path / "model", "--recipe", tmp_path / "recipe.toml"
    )
    detector, samples = Detector(tmp_path / "model"), find_labelled_samples(tmp_path / "new")
    original = detector.model.manifest.press
    calibrated = recalibrate_model(detector, samples).manifest.press
    assert calibrated.live_mean == pytest.approx(original.live_mean)

    # The stored scores of a reader whose presses score much lower than these.
    offset = 10 * original.live_std
    trials = [
        replace(trial, press=trial.press and replace(trial.press, raw_score=trial.press.raw_score - offset))
        for trial in detector.model.held_out
    ]
    manifest = calibrate_press(detector.model.manifest, trials)
    detector.model = dataclasses.replace(detector.model, manifest=manifest, held_out=trials)
    raw_scores = [
        detector.score_press(sample.load(), None)[0] for sample in samples if sample.meta.label == "live"
    ]
    corrected = recalibrate_model(detector, samples).manifest.press
    assert corrected.live_mean == pytest.approx(np.mean(raw_scores), abs=original.live_std)
    if with_stills:
        for clip in tmp_path.glob("new/*/press.tif"):
            clip.unlink()
        profile = replace(reference_profile(500), name="other reader")
        model = recalibrate_model(
            detector, replace_metadata(find_labelled_samples(tmp_path / "new"), profile=profile)
        )
        assert model.manifest.press.live_mean == pytest.approx(manifest.press.live_mean)
        assert model.manifest.press.apcer is None


@pytest.fixture(scope="module")
def press_presentations():
    profile = reference_profile(500)
    return [
        simulate(6, subject=subject, impression=impression, material=material, profile=profile, press=True)
        for subject in range(6)
        for impression, material in enumerate([None, None, "playdoh"])
    ]
