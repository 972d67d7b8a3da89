import dataclasses
import hashlib
import io
import json
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from support.models import write_manifest_and_checksums

from raspireader_pad import Detector
from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.evaluation.recalibration import recalibrate_model
from raspireader_pad.scoring.model import Model, locate_model
from raspireader_pad.simulation import simulate

TRAINING_NOTE = "Training left out exact duplicates: 2."
APCER_NOTE = "With no spoofs, the length of training and the fusion are fixed, and APCER is unmeasured."
CALIBRATION_NOTE = "APCER is at most 45.9% for the materials tried, and unknown for others."
FORMAT_1_NOTES = [TRAINING_NOTE, APCER_NOTE, f"Calibration: {CALIBRATION_NOTE}"]
FORMAT_2_KEYS = {"trained_format", "levels", "live_only_limit", "unseen_apcer", "calibration_comparison"}


def read_json(path):
    return json.loads(path.read_text())


@pytest.fixture
def format_1_directory(tmp_path):
    """The demo model in format 1, with a note of each category."""
    directory = shutil.copytree(locate_model("demo"), tmp_path / "format_1")
    manifest = read_json(directory / "manifest.json") | {"format": 1, "notes": FORMAT_1_NOTES}
    for key in "apcer_notes", "calibration_notes", *FORMAT_2_KEYS:
        manifest.pop(key, None)
    write_manifest_and_checksums(directory, manifest)
    return directory


def test_format_1_notes_are_migrated_to_explicit_fields(format_1_directory):
    manifest = Model.read(format_1_directory).manifest
    assert manifest.format == 2
    assert manifest.training_notes == [TRAINING_NOTE]
    assert manifest.apcer_notes == [APCER_NOTE]
    assert manifest.calibration_notes == [CALIBRATION_NOTE]


def test_reading_format_1_preserves_its_files_digest_and_summary(format_1_directory):
    files = {path.name: path.read_bytes() for path in format_1_directory.iterdir()}
    summary = Model.read(format_1_directory).build_summary()
    assert files == {path.name: path.read_bytes() for path in format_1_directory.iterdir()}
    assert summary["digest"] == hashlib.sha256(files["SHA256SUMS"]).hexdigest()[:16]
    assert (summary["format"], summary["notes"]) == (1, FORMAT_1_NOTES)
    assert summary.keys() == {"digest", "sha256", *json.loads(files["manifest.json"]), *FORMAT_2_KEYS}


def test_migrated_model_is_written_as_format_2_with_identical_scores(format_1_directory, tmp_path):
    Model.read(format_1_directory).write(tmp_path / "format_2")
    assert read_json(tmp_path / "format_2/manifest.json")["format"] == 2
    original, rewritten = Detector(format_1_directory), Detector(tmp_path / "format_2")
    assert rewritten.model.manifest == original.model.manifest
    presentation = simulate(7, subject=0)
    expected, actual = original.judge(presentation), rewritten.judge(presentation)
    assert expected.score is not None
    assert (actual.score, actual.scores) == (expected.score, expected.scores)


def test_stored_keys_are_independent_of_attribute_names(tmp_path):
    model = Model.read(locate_model("demo"))
    model.write(tmp_path)
    manifest, held_out = read_json(tmp_path / "manifest.json"), read_json(tmp_path / "held_out.json")[0]
    assert manifest["members"][0].keys() >= {"centre", "spread", "veto"}
    assert manifest["press"].keys() >= {"clips", "centre", "spread", "still_centre", "still_spread", "limit"}
    assert manifest["data"].keys() == {"live", "live_subjects", "spoofs", "spoof_subjects"}
    assert held_out.keys() == {"subject", "fold", "material", "raw", "seen_by", "press", "raw_unseen"}
    assert held_out["press"].keys() == {"raw", "passed"}
    with np.load(io.BytesIO(model.press_svm.encode())) as arrays:
        assert set(arrays) == {"mean", "scale", "supports", "coefficients", "intercept", "basis"}


def test_recalibration_selects_notes_by_field_and_not_by_text(model_dir, dataset, tmp_path):
    model = Model.read(model_dir)
    training_notes = ["Calibration: a training note.", "A training note about APCER."]
    manifest = replace(
        model.manifest, training_notes=training_notes, apcer_notes=["Stale."], calibration_notes=["Stale."]
    )
    dataclasses.replace(model, manifest=manifest).write(tmp_path)
    recalibrated = recalibrate_model(Detector(tmp_path), find_labelled_samples(dataset)[:2]).manifest
    assert recalibrated.training_notes == training_notes
    assert recalibrated.calibration_notes
    assert "Stale." not in " ".join(recalibrated.notes)
