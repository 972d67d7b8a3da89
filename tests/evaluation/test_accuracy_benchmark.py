"""The splits and tables of tools/benchmarks/accuracy.py, on generated files."""

import json
from itertools import product

import pytest
from accuracy import build_member_rows, build_row
from accuracy_protocols import Protocol, link_training_set, list_livdet_images, write_direction
from PIL import Image


@pytest.fixture
def source_images(tmp_path):
    """Eight live people; six of them have a spoof in each of four groups."""
    names = [f"Live/{person:03}_1.png" for person in range(8)]
    names += [
        f"Fake/{person:03}_1{suffix}.png" for person, suffix in product(range(6), ("", "(1)", "(2)", "(3)"))
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (8, 8), 128).save(tmp_path / name)
    return list_livdet_images(tmp_path)


def list_people(directory):
    return {path.name.split("_")[0] for path in directory.rglob("*.png")}


def list_groups(directory):
    return {path.name for path in (directory / "spoof").iterdir()}


def write_run(directory, records):
    """Each record is (kind, score); a score of None is unjudged, and one below 0.5 is accepted."""
    lines = [
        json.dumps(
            {
                "path": f"{kind}/{index}_0.png",
                "verdict": "retry" if score is None else "live" if score < 0.5 else "spoof",
                "score": score,
                "scores": {} if score is None else {"shapes": score, directory.name: 1 - score},
            }
        )
        for index, (kind, score) in enumerate(records)
    ]
    directory.mkdir()
    (directory / "test.jsonl").write_text("\n".join(lines))
    (directory / "grain.jsonl").write_text("\n".join(line for line in lines if "known-" in line))
    return directory


def test_directions_swap_the_people_and_the_known_groups(source_images, tmp_path):
    first, second = tmp_path / "0", tmp_path / "1"
    for direction, directory in enumerate((first, second)):
        write_direction(source_images, direction, directory)
        assert not list_people(directory / "train") & list_people(directory / "test")
    assert list_people(first / "train") == list_people(second / "test")
    assert list_groups(first / "train") == {"known-0", "known-2"}
    assert list_groups(second / "train") == {"known-1", "known-3"}
    assert list_groups(first / "test") == {"known-0", "unseen-1", "known-2", "unseen-3"}


def test_protocol_limits_the_subjects_of_each_label(source_images, tmp_path):
    write_direction(source_images, 0, tmp_path / "data")
    link_training_set(tmp_path / "data/train", Protocol("Few", "test", 3, 1), 0, tmp_path / "train")
    assert [len(list_people(tmp_path / "train" / label)) for label in ("live", "spoof")] == [3, 1]


def test_tables_pool_the_runs_and_count_unjudged_prints_as_rejected(tmp_path):
    runs = [
        write_run(tmp_path / "first", [("live", 0.1), ("live", None), ("known-0", 0.9), ("known-0", 0.8)]),
        write_run(tmp_path / "second", [("live", 0.1), ("live", 0.2), ("known-0", 0.4), ("known-0", 0.8)]),
    ]
    _, run_count, _, unseen_teer, bpcer, apcer, unseen_apcer, grain = build_row("Test", runs)
    assert (run_count, bpcer[:5], apcer[:5], grain) == ("2", "25.0%", "25.0%", "+0.0")
    assert unseen_teer == unseen_apcer == ""
    assert build_member_rows({"Test": runs}) == [
        ["`first`", "100.0% (1)"],
        ["`second`", "100.0% (1)"],
        ["`shapes`", "0.0%"],
    ]
