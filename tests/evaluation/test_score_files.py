import json

import pytest

SCORE_CSV = "score,label,material\n0.1,live,\n0.6,live,\n,live,\n0.2,live,\n0.4,spoof,latex\n0.9,spoof,glue\n"


@pytest.fixture
def score_file(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text(SCORE_CSV)
    return path


def test_json_output_has_rates_as_fractions(cli, score_file):
    process = cli("evaluate", "--scores", score_file, "--threshold", 0.5, "--json")
    summary = json.loads(process.stdout)
    assert [summary[key] for key in ("teer", "bpcer20", "apcer", "bpcer")] == [0.5, 0.5, 0.5, 0.5]
    assert summary["apcer_by_material"] == {"glue": 0, "latex": 1}
    assert summary["unjudged"]["by_label"] == {"live": 1, "spoof": 0}
    assert summary["simulated"] is None
    assert "warning: Unjudged: 1 of 6" in process.stderr


def test_spreadsheet_export_gives_the_same_output(cli, score_file):
    expected = cli("evaluate", "--scores", score_file, "--threshold", 0.5, "--json").stdout
    spreadsheet_csv = SCORE_CSV.upper().replace(",", ";").replace(".", ",").replace("\n", "\r\n;;\r\n")
    score_file.write_bytes(spreadsheet_csv.encode("utf-8-sig"))
    assert cli("evaluate", "--scores", score_file, "--threshold", 0.5, "--json").stdout == expected


def test_rates_are_null_without_a_threshold(cli, score_file):
    summary = json.loads(cli("evaluate", "--scores", score_file, "--json").stdout)
    assert (summary["teer"], summary["apcer"], summary["bpcer"]) == (0.5, None, None)
    assert any("--threshold" in note for note in summary["notes"])


def test_attacks_only_give_apcer(cli, score_file):
    score_file.write_text("score,label\n0.2,spoof\n0.7,spoof\n")
    summary = json.loads(cli("evaluate", "--scores", score_file, "--threshold", 0.5, "--json").stdout)
    assert (summary["teer"], summary["apcer"], summary["bpcer"]) == (None, 0.5, None)


def test_text_output_states_limitations_and_escapes_control_codes(cli, score_file):
    score_file.write_text(SCORE_CSV.replace("latex", "la\x1b[2jtex"))
    text = cli("evaluate", "--scores", score_file, "--threshold", 0.5).stdout
    assert "\x1b" not in text
    for expected in "Origin unknown", "Unjudged", "16.67%", "1,500", r"la\x1b[2jtex":
        assert expected in text


@pytest.mark.parametrize(
    "extra_arguments", [["data"], ["--model", "demo"], ["--threshold", "nan"], ["--fdr", "0"], ["--fdr", "5"]]
)
def test_invalid_arguments_are_rejected(cli, score_file, extra_arguments):
    assert not cli("evaluate", "--scores", score_file, *extra_arguments, status=2).stdout


def test_report_does_not_overwrite_the_score_file(cli, score_file):
    cli("evaluate", "--scores", score_file, "--report", score_file, status=2)
    assert score_file.read_text() == SCORE_CSV
