import json

import pytest

from raspireader_pad.cli import build_app
from raspireader_pad.errors import DataError
from raspireader_pad.evaluation.score_files import ScoreSet, mark_failures, read_score_pair, read_score_table
from raspireader_pad.evaluation.trials import Trial

LIVE_SCORES, SPOOF_SCORES = [*range(50, 69), -1000], [*range(19), -1000]
SCORE_ROWS = [(score, "live") for score in LIVE_SCORES] + [(score, "spoof") for score in SPOOF_SCORES]


@pytest.fixture
def evaluate_files(tmp_path, monkeypatch, capsys):
    def run_evaluation(text_by_name, *options):
        monkeypatch.chdir(tmp_path)
        for name, text in text_by_name.items():
            (tmp_path / name).write_text(text)
        arguments = ["evaluate", *options, "--threshold", "50", "--failure-score", "-1000", "--json"]
        build_app(arguments)(arguments, standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    return run_evaluation


def assert_liveness_rates(summary):
    assert (summary["apcer"], summary["bpcer"], summary["threshold"]) == (0, 0.05, 50)
    assert (summary["higher_means"], summary["unjudged"]["by_reason"]) == ("live", {"failure_score": 2})
    assert summary["teer"] <= 0.05


def test_livdet_scores_keep_their_own_scale(evaluate_files, tmp_path):
    text = "score,label\n" + "".join(f"{score},{label}\n" for score, label in SCORE_ROWS)
    options = ["--scores", "a.csv", "--higher-means", "live", "--report", "a.html"]
    assert_liveness_rates(evaluate_files({"a.csv": text}, *options))
    assert "Scores right of the dotted threshold are accepted" in (tmp_path / "a.html").read_text()
    assert "--higher-means" in " ".join(evaluate_files({}, "--scores", "a.csv")["warnings"])


def test_bob_pad_csv_is_read_with_its_convention(evaluate_files):
    text = "claimed_id,test_label,is_bonafide,attack_type,score\n" + "".join(
        f"{score % 2},x,{label == 'live'},{'latex' * (label == 'spoof')},{score}\n"
        for score, label in SCORE_ROWS
    )
    summary = evaluate_files({"a.csv": text}, "--scores", "a.csv")
    assert_liveness_rates(summary)
    assert (list(summary["materials"]), summary["counts"]["live_subjects"]) == (["latex"], 2)
    assert "Unused columns in 'a.csv': 'test_label'." in summary["warnings"][0]
    assert "Higher scores mean live" in summary["notes"][0]
    assert evaluate_files({}, "--scores", "a.csv", "--higher-means", "spoof")["apcer"] == 0.95


def test_pyeer_pair_is_read_from_the_last_column(evaluate_files):
    files = {
        "genuine.txt": "\ufeff" + "".join(f" {score:.3e}\r\n" for score in LIVE_SCORES) + "\r\n",
        "impostor.txt": "".join(f"a.png 7\t{score}\n" for score in SPOOF_SCORES),
    }
    assert_liveness_rates(
        evaluate_files(files, "--live-scores", "genuine.txt", "--spoof-scores", "impostor.txt")
    )


@pytest.mark.parametrize(("text", "message"), [("\n", "has no scores"), ("1\nx\n", "line 2: score 'x'")])
def test_invalid_pyeer_file_is_rejected(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(DataError, match=message):
        read_score_pair(tmp_path / "a.txt", tmp_path / "a.txt")


def build_score_set(live_scores, spoof_scores):
    trials = [Trial(float(score), "live") for score in live_scores]
    return ScoreSet("a.csv", trials + [Trial(float(score), "spoof") for score in spoof_scores], "spoof")


@pytest.mark.parametrize(
    ("live_scores", "spoof_scores", "sentinel"),
    [
        ([100, 60, -1000], [0, 20], "-1000"),
        ([0.1, 0.2], [0.9, 9999], "9999"),
        ([0.1, 0.2, -999], [0.9, -1000], "-1000 or -999"),
        ([0.1, 0.2, 0.3, -1], [0.7, 0.9], "-1"),
    ],
)
def test_undeclared_sentinel_is_named(live_scores, spoof_scores, sentinel):
    score_set = build_score_set(live_scores, spoof_scores)
    with pytest.raises(DataError, match=f"the score {sentinel} .*--failure-score"):
        mark_failures(score_set, None)
    with pytest.raises(DataError, match=f"the score {sentinel} "):
        mark_failures(score_set, [12345])
    assert mark_failures(score_set, []) == score_set.trials


@pytest.mark.parametrize(
    ("live_scores", "spoof_scores"),
    [([0.001, 0.002], [0.003, 1]), ([0, 1, 2], [3, 100]), ([1, 2, 3], [255, 255]), ([-9, -3], [0.5, 812.7])],
)
def test_saturated_or_heavy_tailed_scores_are_not_sentinels(live_scores, spoof_scores):
    score_set = build_score_set(live_scores, spoof_scores)
    assert mark_failures(score_set, None) == score_set.trials


def test_missing_value_markers_and_column_precedence(tmp_path):
    (tmp_path / "a.csv").write_text(
        "score,label,user,subject,attack_type\n1,real,x,NA,NA\n2,attack,x,bo,NA\n"
    )
    score_set = read_score_table(tmp_path / "a.csv")
    assert score_set.trials == [Trial(1, "live"), Trial(2, "spoof", None, "bo")]
    assert "'user'" in score_set.warnings[0]
