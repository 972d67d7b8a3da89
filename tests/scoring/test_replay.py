import json
import shutil
import signal
import subprocess
import sys
from functools import partial

import cv2
import numpy as np
import pytest

from raspireader_pad import Detector, load_presentation
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.simulation import simulate


def parse_records(process):
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    directory = tmp_path_factory.mktemp("captures")
    # Both are mislabelled, because replay must ignore labels.
    save_presentation(simulate(7, subject=0), directory / "spoof/指 1")
    save_presentation(simulate(7, subject=0, material="playdoh"), directory / "live/b")
    return directory


def test_bad_files_get_error_results_without_stopping_the_batch(cli, captures, tmp_path):
    data = shutil.copytree(captures, tmp_path / "data")
    for name in ("blank", "corrupt"):
        shutil.copytree(data / "live/b", data / name)
    cv2.imwrite(str(data / "blank/ftir.png"), np.zeros((1944, 1450, 3), np.uint8))
    (data / "corrupt/ftir.png").write_bytes((data / "corrupt/ftir.png").read_bytes()[:9000])
    cv2.imwrite(str(data / "huge.png"), np.zeros((9000, 9000), np.uint8))
    records = parse_records(cli("replay", data, "--model", "demo", "--json"))
    assert [record["reason"] for record in records] == [
        "no_finger",
        "unreadable_input",
        "oversized_input",
        "attack_detected",
        "ok",
    ]
    assert [record["score"] is None for record in records] == [True, True, True, False, False]
    assert "blank" in records[0]["detail"]
    assert records[4]["score"] == Detector("demo").judge(load_presentation(records[4]["path"])).score
    assert (
        parse_records(cli("replay", records[4]["path"], "--model", "demo", "--json"))[0]["score"]
        == records[4]["score"]
    )


def test_explain_writes_evidence_with_owner_only_permissions(cli, captures, tmp_path):
    cli("replay", captures, "--model", "demo", "--explain", tmp_path / "explanations")
    assert (tmp_path / "explanations").stat().st_mode & 0o077 == 0
    spoof, live = sorted((tmp_path / "explanations").iterdir())
    explanation = json.loads((spoof / "explanation.json").read_text())
    assert explanation["verdict"] == "spoof"
    assert explanation["members"]["shapes"]["score"] == explanation["scores"]["shapes"]
    assert {"region.png", "crops-texture_ftir.png", "map-texture_ftir.png"} < {
        path.name for path in spoof.iterdir()
    }
    redness = [
        np.diff(cv2.imread(str(directory / "score-map.png")).mean((0, 1)))[1] for directory in (spoof, live)
    ]
    assert redness[0] > 2 * redness[1]


def test_detail_names_the_vetoing_members(cli, captures, tmp_path):
    records = parse_records(
        cli("replay", captures, "--model", "demo", "--json", "--explain", tmp_path / "explanations")
    )
    members = json.loads(min((tmp_path / "explanations").glob("*/explanation.json")).read_text())["members"]
    vetoing_members = [
        name for name, member in members.items() if member["score"] >= (member["veto_at"] or 1)
    ]
    assert "texture_direct" in vetoing_members
    assert [record["detail"] for record in records] == [f"vetoed by {', '.join(vetoing_members)}", ""]


def test_ppi_inconsistent_with_the_profile_is_a_fault(cli, captures, tmp_path):
    data = shutil.copytree(captures, tmp_path / "data")
    (data / "manifest.csv").write_text("path,label,ppi\nlive/b,live,1000\nspoof/指 1,spoof,1850\n")
    mismatched, within_tolerance = parse_records(cli("replay", data, "--model", "demo", "--json"))
    assert (mismatched["verdict"], within_tolerance["verdict"]) == ("fault", "live")
    assert "ppi 1000, but its reader's profile has ppi 1900" in mismatched["detail"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_interrupted_explain_leaves_no_files(captures, tmp_path, signal_number):
    command = [sys.executable, "-m", "raspireader_pad", "replay", *[captures] * 50, "--model", "demo"]
    reset_signal = partial(signal.signal, signal_number, signal.SIG_DFL)
    with subprocess.Popen(
        [*command, "--explain", tmp_path / "explanations"], stdout=subprocess.PIPE, preexec_fn=reset_signal
    ) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        assert process.wait(60) == 128 + signal_number
    assert not list(tmp_path.iterdir())


def test_compare_lists_only_changed_verdicts(cli, captures, model_dir):
    unchanged = cli("replay", captures, "--model", "demo", "--compare", "demo")
    assert (unchanged.stdout, unchanged.stderr.splitlines()[-1]) == ("", "0 of 2 verdicts change")
    changed = parse_records(cli("replay", captures, "--model", "demo", "--compare", model_dir, "--json"))
    assert [(record["verdict"], record["compared"]["reason"]) for record in changed] == [
        ("spoof", "wrong_input"),
        ("live", "wrong_input"),
    ]


def test_missing_model_or_data_is_an_error_without_fallback(cli, captures, tmp_path):
    assert "no model directory" in cli("replay", captures, "--model", tmp_path / "absent", status=1).stderr
    assert "does not exist" in cli("replay", tmp_path / "absent", "--model", "demo", status=1).stderr
