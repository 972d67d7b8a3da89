"""`review`, and `export` and `erase` on kept captures."""

import json

import numpy as np
import pytest

from raspireader_pad.datasets.finding import find_labelled_samples, find_samples
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.errors import PadError
from raspireader_pad.profile import reference_profile
from raspireader_pad.service.captures import find_kept_captures
from raspireader_pad.setup.collection import open_collection
from raspireader_pad.simulation import simulate

NAMES = [f"20270107T00314{index}Z-00000000{index}-spoof" for index in range(3)]


@pytest.fixture
def kept_directory(tmp_path):
    directory = tmp_path / "state/captures"
    for subject, (name, material) in enumerate(zip(NAMES, (None, "playdoh", None), strict=True)):
        presentation = simulate(5, subject=subject, material=material, profile=reference_profile(500))
        save_presentation(presentation, directory / name, compact=True)
    return directory


@pytest.fixture
def run_on_collection(in_process_cli, kept_directory, tmp_path):
    def run_command(command, *arguments):
        options = "--state-dir", kept_directory.parent
        return in_process_cli(command, tmp_path / "collection", *arguments, *options).stdout

    return run_command


def test_reviewed_captures_join_the_collection_and_are_erased_with_their_person(
    run_on_collection, in_process_cli, kept_directory, model_dir, tmp_path
):
    def list_unreviewed():
        lines = run_on_collection("review", "--model", model_dir, "--json").splitlines()
        return {record["capture"]: record for record in map(json.loads, lines)}

    assert list_unreviewed()[NAMES[1]]["causes"]
    added = run_on_collection("review", NAMES[0], "--label", "live", "--person", "new", "--json")
    person = json.loads(added)["person"]
    run_on_collection("review", NAMES[1], "--label", "spoof", "--material", "Play Doh", "--person", person)
    samples = find_labelled_samples(tmp_path / "collection")
    assert [(sample.meta.subject, sample.meta.material) for sample in samples] == [
        (person, None),
        (person, "play_doh"),
    ]
    assert list(list_unreviewed()) == NAMES[2:]
    with open_collection(tmp_path / "collection") as collection:
        assert not collection.list_remaining_steps(person)

    in_process_cli("export", kept_directory, tmp_path / "copy")
    output = run_on_collection("erase", "--person", person)
    assert f"exported to {tmp_path / 'copy'}" in output
    assert "1 kept captures remain" in output
    assert [path.name for path in find_kept_captures(kept_directory)] == NAMES[2:]
    for directory in kept_directory, tmp_path / "copy":
        in_process_cli("erase", directory, "--everyone")
    assert not list(tmp_path.rglob("meta.json"))


def test_invalid_reviews_change_nothing(run_on_collection, in_process_cli, kept_directory, tmp_path):
    run_on_collection("review", NAMES[0], "--label", "live", "--person", "new")
    initial_index = (tmp_path / "collection/collection.json").read_text()
    for name, options, expected_message in [
        (NAMES[0], ("--label", "spoof", "--person", "new"), "duplicate"),
        ("missing", ("--label", "live", "--person", "new"), "no kept capture"),
        (NAMES[1], ("--label", "live", "--person", "p-nobody"), "unknown pseudonym"),
        (NAMES[1], ("--label", "live", "--material", "wax", "--person", "new"), "only a spoof"),
        (NAMES[1], ("--label", "spoof", "--material", "a/b", "--person", "new"), "invalid material"),
    ]:
        with pytest.raises(PadError, match=expected_message):
            run_on_collection("review", name, *options)
    with pytest.raises(PadError, match="no pseudonyms"):
        in_process_cli("erase", kept_directory, "--person", "p-nobody")
    assert (tmp_path / "collection/collection.json").read_text() == initial_index
    assert len(find_kept_captures(kept_directory)) == 3


def test_export_converts_frames_to_png(in_process_cli, tmp_path):
    presentation = simulate(5, subject=0, profile=reference_profile(900))
    save_presentation(presentation, tmp_path / "kept" / NAMES[0], compact=True)
    assert list(tmp_path.rglob("*.frame"))
    in_process_cli("export", tmp_path / "kept", tmp_path / "copy", "--png")
    [sample] = find_samples(tmp_path / "copy")
    assert {path.suffix for path in sample.path.iterdir()} == {".png", ".json"}
    assert np.array_equal(sample.load().views["ftir"], presentation.views["ftir"])
