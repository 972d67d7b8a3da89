"""Files that commit 076d0f9 stored open whole, with the same content and scores."""

import json
import shutil
import tomllib
from pathlib import Path

import msgspec
import pytest

from raspireader_pad import Detector, load_presentation
from raspireader_pad.datasets.deduplication import compute_content_digest
from raspireader_pad.datasets.finding import find_samples
from raspireader_pad.readers.camera_reader import require_geometry
from raspireader_pad.readers.configuration import read_profile
from raspireader_pad.service.model_validation import find_retraining_reason
from raspireader_pad.setup.collection import open_collection
from raspireader_pad.verdict import LEVELS

FIXTURES = Path(__file__).parent / "version_1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
SCORE_TOLERANCE = 1e-4  # ONNX Runtime selects its kernels by processor


@pytest.fixture
def stored(tmp_path):
    """A copy, since opening a file may migrate it."""
    return shutil.copytree(FIXTURES, tmp_path / "version_1")


def assert_contains(actual, expected, path=""):
    """`actual` has every value of `expected`, and may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    else:
        assert actual == expected, path


@pytest.mark.parametrize("model_name", EXPECTED["results"])
def test_model_gives_the_same_scores(model_name, stored):
    detector = Detector(stored / model_name)
    for path, expected in EXPECTED["results"][model_name].items():
        result = detector.judge(load_presentation(stored / path))
        assert (result.reason, result.model) == (expected["reason"], expected["model"])
        assert result.threshold == expected["threshold"]
        assert result.score == pytest.approx(expected["score"], abs=SCORE_TOLERANCE)
        assert result.scores == pytest.approx(expected["scores"], abs=SCORE_TOLERANCE)


@pytest.mark.parametrize("model_name", EXPECTED["results"])
def test_model_keeps_its_manifest_and_held_out_scores(model_name, stored):
    model = Detector(stored / model_name).model
    manifest = json.loads((stored / model_name / "manifest.json").read_text())
    for key in "inputs", "members", "press", "fusion", "threshold", "bpcer", "apcer", "teer", "data":
        assert_contains(msgspec.to_builtins(model.manifest)[key], manifest[key], key)
    assert model.manifest.profile == read_profile(stored / "profile.toml")
    held_out = json.loads((stored / model_name / "held_out.json").read_text())
    assert_contains(msgspec.to_builtins(model.held_out), held_out)
    assert model.training_digests == set(json.loads((stored / model_name / "trained_on.json").read_text()))


def test_model_inspect_shows_every_stored_note(cli, stored):
    notes = json.loads((stored / "model/manifest.json").read_text())["notes"]
    assert json.loads(cli("model", "inspect", stored / "model", "--json").stdout)["notes"] == notes


def test_profile_keeps_its_settings_and_its_geometry_is_current(stored):
    expected = tomllib.loads((stored / "profile.toml").read_text())
    profile = read_profile(stored / "profile.toml")
    for geometry in expected["views"].values():
        del geometry["framing"]  # require_geometry compares it with the cameras' settings
    assert_contains(msgspec.to_builtins(profile), expected)
    require_geometry(profile)


def test_presentations_keep_their_pixels(stored):
    samples = [*find_samples(stored / "captures"), *find_samples(stored / "collection")]
    digests = {
        str(sample.path.relative_to(stored)): compute_content_digest(sample.load()) for sample in samples
    }
    assert digests == EXPECTED["presentations"]


def test_kept_capture_keeps_its_press_and_profile(stored):
    path = min((stored / "captures").iterdir())
    presentation = load_presentation(path)
    assert list(presentation.press.times_ms) == json.loads((path / "meta.json").read_text())["frame_times_ms"]
    assert presentation.meta.profile == read_profile(stored / "profile.toml")


def test_collection_keeps_its_plan_people_and_exports(cli, stored):
    directory = stored / "collection"
    record = json.loads((directory / "collection.json").read_text())
    [person] = record["people"]
    with open_collection(directory) as collection:
        assert collection.people == [person]
        assert_contains(msgspec.to_builtins(collection.plan), record["plan"])
        assert collection.list_remaining_steps(person) == []
    assert {(sample.meta.subject, sample.meta.material) for sample in find_samples(directory)} == {
        (person, None),
        (person, "gelatin"),
    }
    assert "a tar stream on 2027-01-07" in cli("erase", directory, "--everyone").stdout
    assert not list(directory.rglob("*.png"))


def test_audit_database_keeps_its_records(cli, stored):
    lines = cli("audit", "--state-dir", stored, "--json").stdout.splitlines()
    assert_contains([json.loads(line) for line in lines], EXPECTED["audit"])


@pytest.mark.parametrize("model_name", EXPECTED["results"])
def test_model_gains_levels_around_its_threshold(model_name, stored):
    detector, presentation = (
        Detector(stored / model_name),
        load_presentation(max((stored / "captures").iterdir())),
    )
    convenient, balanced, strict = (detector.judge(presentation, level) for level in LEVELS)
    assert convenient.threshold >= balanced.threshold == detector.model.manifest.threshold > strict.threshold
    assert convenient.score == balanced.score == strict.score
    assert strict.level == "strict"


def test_real_model_should_be_trained_again(stored):
    manifest = msgspec.structs.replace(Detector(stored / "model").model.manifest, simulated=False)
    assert "format 1" in find_retraining_reason(manifest)
    assert find_retraining_reason(msgspec.structs.replace(manifest, trained_format=2)) is None
