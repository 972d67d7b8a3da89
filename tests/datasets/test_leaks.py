import json

import numpy as np
import pytest
from PIL import Image

from raspireader_pad.cli import build_app
from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.datasets.leaks import find_label_leaks
from raspireader_pad.errors import PadError


def write_class(directory, widths=(8,) * 6, suffix=".png", dtype=np.uint8):
    directory.mkdir(parents=True)
    for index, width in enumerate(widths):
        Image.fromarray(np.zeros((8, width), dtype)).save(directory / f"{index}-p{index % 2}{suffix}")


@pytest.mark.parametrize(
    ("live_options", "spoof_options", "expected"),
    [
        ({}, {}, []),
        ({"widths": range(8, 20, 2)}, {"widths": range(9, 21, 2)}, []),
        ({"widths": [8, 8, 8, 9, 9, 9]}, {"widths": [8, 8, 9, 9, 9, 9]}, []),
        ({"widths": [7, 7, 7, 9, 10, 11]}, {}, ["size"]),
        ({"widths": range(8, 14)}, {"widths": range(20, 26)}, ["size"]),
        ({"suffix": ".bmp"}, {}, ["format"]),
        ({"dtype": np.uint16}, {}, ["depth"]),
    ],
)
def test_only_properties_that_predict_the_label_are_reported(tmp_path, live_options, spoof_options, expected):
    write_class(tmp_path / "live", **live_options)
    write_class(tmp_path / "spoof", **spoof_options)
    (tmp_path / "live/corrupt_1.png").write_text("not an image")
    assert [warning.split()[2] for warning in find_label_leaks(find_labelled_samples(tmp_path))] == expected


@pytest.fixture
def leaking_dataset(tmp_path):
    write_class(tmp_path / "data/live")
    write_class(tmp_path / "data/spoof", widths=(9,) * 6)
    return tmp_path / "data"


def run_command(*arguments):
    arguments = [*map(str, arguments), "--subject-pattern", r"p\d"]
    build_app(arguments)(arguments, standalone_mode=False)


@pytest.mark.parametrize("command", [["train"], ["calibrate", "--model", "demo"], ["experiment", "subjects"]])
def test_fitting_commands_print_subjects_and_leaks_first(leaking_dataset, tmp_path, capsys, command):
    with pytest.raises(PadError):  # the images are blank
        run_command(*command, leaking_dataset, "--out", tmp_path / "out")
    output = capsys.readouterr().err
    assert "Subjects: 2 (2 live, 2 spoof) in 12 presentations, from the subject pattern" in output
    assert "warning: The image size alone predicts the label: 6 of 6 live presentations have 8×8" in output


def test_evaluation_includes_leaks_and_skipped_files(leaking_dataset, capsys, caplog):
    (leaking_dataset / "live/p0.raw").write_bytes(bytes(64))
    caplog.set_level("INFO")
    run_command("evaluate", leaking_dataset, "--model", "demo", "--json")
    summary = json.loads(capsys.readouterr().out)
    assert summary["counts"]["live_subjects"] == 2
    assert "Subjects: 2" in caplog.text
    for expected in ("size alone predicts the label", "p0.raw"):
        assert expected in " ".join(summary["warnings"])
