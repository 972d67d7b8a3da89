import io
import json
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.reader import FakeReaderHardware

from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.errors import ConfigError, DataError, PadError
from raspireader_pad.presentation import Presentation
from raspireader_pad.profile import reference_profile
from raspireader_pad.readers.configuration import write_profile
from raspireader_pad.scoring.error_rates import estimate_error_rate
from raspireader_pad.setup.collection import open_collection
from raspireader_pad.setup.collection_plan import (
    CollectionPlan,
    compute_collection_statistics,
    parse_materials,
)
from raspireader_pad.simulation import simulate, touch

SIMULATED_OPTIONS = ("--reader", "simulated", "--ppi", 500, "--json")
SHORT_PLAN_OPTIONS = ("--fingers", 1, "--impressions", 2, "--materials", "Gold Finger")


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "captures"


@pytest.fixture
def people(in_process_cli, directory):
    result = in_process_cli("collect", directory, *SIMULATED_OPTIONS, *SHORT_PLAN_OPTIONS, "--people", 2)
    return json.loads(result.stdout)["people"]


def count_captures(directory):
    return Counter((sample.meta.subject, sample.meta.material) for sample in find_labelled_samples(directory))


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_collection_is_a_private_pseudonymous_dataset(directory, people):
    assert count_captures(directory) == {
        (person, material): 2 for person in people for material in (None, "gold_finger")
    }
    assert all(sample.meta.simulated for sample in find_labelled_samples(directory))
    assert directory.stat().st_mode & 0o777 == 0o700


def test_collect_without_options_resumes_the_stored_plan(in_process_cli, directory, people):
    with open_collection(directory) as collection:
        collection.undo_last_action(people[0])
    initial_files = {
        path: content for path, content in read_files(directory).items() if path.suffix == ".png"
    }
    assert sum(count_captures(directory).values()) == 7
    in_process_cli("collect", directory, *SIMULATED_OPTIONS, "--people", 3)
    assert list(count_captures(directory).values()) == [2] * 6
    assert initial_files.items() <= read_files(directory).items()


def test_press_option_records_clips(in_process_cli, directory):
    plan_options = ("--fingers", 1, "--impressions", 1, "--materials", "none", "--press")
    in_process_cli("collect", directory, *SIMULATED_OPTIONS, *plan_options, "--people", 1)
    [sample] = find_labelled_samples(directory)
    assert len(sample.load().press.frames) > 10


def test_low_quality_duplicate_and_mislabelled_captures_are_rejected(in_process_cli, directory, tmp_path):
    first_live, second_live, spoof = (
        simulate(3, subject=subject, material=material, profile=reference_profile(500))
        for subject, material in ((0, None), (1, None), (2, "paper"))
    )

    def transform_views(transform):
        return Presentation(
            {view: transform(image.copy()) for view, image in first_live.views.items()}, first_live.meta
        )

    def occlude_top(image):
        image[: len(image) * 5 // 8] = 20
        return image

    presentations = [
        transform_views(occlude_top),
        transform_views(lambda image: image | 254),
        first_live,
        first_live,
        spoof,
        second_live,
    ]
    for index, presentation in enumerate(presentations):
        save_presentation(presentation, tmp_path / f"stored/{index}")
    stderr = in_process_cli(
        "collect", directory, "--reader", f"replay:{tmp_path}/stored", *SHORT_PLAN_OPTIONS[:4]
    ).stderr
    assert stderr.count("rejected:") == 5  # the fifth reports the end of the replay
    for expected_message in "overexposed", "duplicate", "labelled paper":
        assert expected_message in stderr
    saved_images = [sample.load().views["ftir"] for sample in find_labelled_samples(directory)]
    assert np.array_equal(saved_images, [first_live.views["ftir"], second_live.views["ftir"]])


def test_interactive_collection_prompts_at_each_finger_or_material(in_process_cli, directory, config_file):
    with FakeReaderHardware() as hardware:
        write_profile(config_file.parent / "state/profile.toml", hardware.profile)
        hardware.queue_fingers(
            touch(4, subject=0), touch(4, subject=0, impression=1), touch(4, subject=0, material="paper")
        )
        plan_options = ("--fingers", 1, "--impressions", 1, "--materials", "gelatin,paper")
        # Keys: add a person, capture, undo, capture, an invalid key, skip gelatin, quit.
        in_process_cli(
            "collect", directory, "--config", config_file, *plan_options, input="\n\nu\n\nx\ns\nq\n"
        )
        assert [material for _, material in count_captures(directory)] == [None]
        stderr = in_process_cli("collect", directory, "--config", config_file, input="\n\n").stderr
        assert not hardware.lights_on
    assert "gelatin" not in stderr
    assert "place" in stderr
    assert [material for _, material in count_captures(directory)] == [None, "paper"]
    with pytest.raises(DataError, match="real and simulated"):
        in_process_cli("collect", directory, *SIMULATED_OPTIONS, "--people", 2)


def test_collect_requires_geometry(in_process_cli, directory, config_file):
    with FakeReaderHardware() as hardware:
        write_profile(config_file.parent / "state/profile.toml", replace(hardware.profile, views={}))
        with pytest.raises(ConfigError, match="no geometry"):
            in_process_cli("collect", directory, "--config", config_file)
    assert not directory.exists()


def test_erase_removes_one_person_and_lists_the_exports(in_process_cli, directory, people, tmp_path):
    in_process_cli("export", directory, tmp_path / "exported")
    assert count_captures(tmp_path / "exported") == count_captures(directory)
    (directory / "live/.partial-0123").mkdir()
    (directory / "live/.partial-0123/ftir.png").write_text("partial capture")
    stdout = in_process_cli("erase", directory, "--person", people[0].upper()).stdout
    assert str(tmp_path / "exported") in stdout
    assert count_captures(directory) == {(people[1], None): 2, (people[1], "gold_finger"): 2}
    assert not any(
        people[0] in f"{path}{content}" or "partial" in str(path)
        for path, content in read_files(directory).items()
    )

    (tmp_path / "exported/notes.txt").write_text("unrelated file")
    assert "notes.txt" in in_process_cli("erase", tmp_path / "exported", "--everyone").stdout
    assert {path.name for path in read_files(tmp_path / "exported")} == {"collection.json", "notes.txt"}


def test_export_streams_a_tar_archive_to_stdout(directory, people):
    command = [sys.executable, "-m", "raspireader_pad", "export", directory, "-"]
    expected = {f"captures/{path}" for path in read_files(directory)}
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        assert {member.name for member in archive if member.isfile()} == expected


def test_invalid_commands_modify_no_files(in_process_cli, cli, directory, people, tmp_path):
    initial_files = read_files(tmp_path)
    for arguments, expected_message in [
        (("erase", directory, "--person", "*"), "unknown pseudonym"),
        (("erase", directory, "--person", ""), "unknown pseudonym"),
        (("erase", tmp_path, "--everyone"), "not a collection"),
        (("export", directory, directory / "copy"), "inside the collection"),
        (("collect", tmp_path, *SIMULATED_OPTIONS), "already exists"),
        (("collect", directory, *SIMULATED_OPTIONS, "--fingers", 11), "at `fingers`"),
        (("collect", directory, *SIMULATED_OPTIONS, "--materials", "../up"), "invalid material name"),
        (("collect", directory, *SIMULATED_OPTIONS, "--materials", "Live"), "invalid material name"),
        (
            ("collect", directory, *SIMULATED_OPTIONS, "--materials", "cheese"),
            "cannot simulate material 'cheese'",
        ),
    ]:
        with pytest.raises(PadError, match=expected_message):
            in_process_cli(*arguments)
    cli("erase", directory, status=2)
    with open_collection(directory), pytest.raises(DataError, match="in use"):
        in_process_cli("erase", directory, "--everyone")
    assert read_files(tmp_path) == initial_files


def test_parse_materials_normalizes_case_separators_and_duplicates():
    assert parse_materials(" Wood Glue; gelatin,GELATIN, ") == ("wood_glue", "gelatin")


@settings(max_examples=15)
@given(st.lists(st.integers(1, 12), max_size=30), st.floats(0.03, 0.5))
def test_missing_person_count_is_the_minimum_that_meets_the_bound(capture_counts, bound):
    subjects = [
        str(person) for person, capture_count in enumerate(capture_counts) for _ in range(capture_count)
    ]
    statistics = compute_collection_statistics(CollectionPlan(bound=bound), subjects, [])
    missing_count = statistics.live.missing_person_count

    def meets_bound(extra_person_count):
        groups = subjects + [f"new{person}" for person in range(extra_person_count)] * 8
        return estimate_error_rate([False] * len(groups), groups).high <= bound

    assert meets_bound(missing_count)
    assert missing_count == 0 or not meets_bound(missing_count - 1)


def test_capture_at_another_resolution_is_rejected(in_process_cli, directory, people):
    initial_counts = count_captures(directory)
    with pytest.raises(DataError, match="capture is at 700 ppi, expected 500 ppi"):
        in_process_cli("collect", directory, "--reader", "simulated", "--ppi", 700, "--people", 3)
    assert count_captures(directory) == initial_counts


def test_readiness_is_checked_with_the_stored_plan(in_process_cli, directory):
    with open_collection(directory, CollectionPlan(materials=("cheese",))):
        pass
    with pytest.raises(ConfigError, match="cannot simulate material 'cheese'"):
        in_process_cli("collect", directory, *SIMULATED_OPTIONS)
    assert not list(directory.rglob("meta.json"))


@settings(max_examples=10)
@given(st.lists(st.booleans(), min_size=1, max_size=4))
def test_undo_reverses_each_action_in_turn(tmp_path_factory, are_skips):
    directory, states = tmp_path_factory.mktemp("undo"), []
    with open_collection(directory, CollectionPlan()) as collection:
        person = collection.add_person()
        for index, is_skip in enumerate(are_skips):
            states.append(read_files(directory))
            step = collection.list_remaining_steps(person)[0]
            if is_skip:
                collection.skip_steps(person, step.description)
            else:
                collection.add_capture(person, step, Presentation({"ftir": np.full((4, 4), index, np.uint8)}))
        assert collection.get_progress(person).captured_count == are_skips.count(False)
    for is_skip in reversed(are_skips):
        with open_collection(directory) as collection:
            assert ("skip" in collection.undo_last_action(person)) == is_skip
        files, expected_files = read_files(directory), states.pop()
        assert files.keys() == expected_files.keys()
        actual_index, expected_index = (
            json.loads(state[Path("collection.json")]) for state in (files, expected_files)
        )
        assert actual_index["people"] == expected_index["people"]
