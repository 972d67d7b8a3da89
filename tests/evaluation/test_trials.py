import pytest
from hypothesis import given
from hypothesis import strategies as st

from raspireader_pad.errors import DataError
from raspireader_pad.evaluation.score_files import read_score_table
from raspireader_pad.evaluation.trials import Trial


def write_and_read_trials(directory, text, encoding="utf-8"):
    (directory / "scores.csv").write_bytes(text.encode(encoding))
    return read_score_table(directory / "scores.csv").trials


@pytest.mark.parametrize(
    "text",
    [
        "score,label,material\n0.25,live,\n-1.5,spoof,latex\n,spoof,\n",
        "\ufeffScore;LABEL; Material \r\n0,25;Bona Fide;none\r\n;;\r\n\r\n-1,5;Attack;Latex\r\n;FAKE;\r\n",
        "sep=\t\nlabel\tscore\tmaterial\ngenuine\t2.5E-1\nspoof\t−1.5\tlatex\nspoof\tNA\n",
        'Scores, May\r\r,"score","label","material",\r1,"0,25",live,,\r2,"-1,5",spoof,latex,\r3,,spoof,,\r',
        "score, label, material\n25%, live\n\ufeffscore, label, material\n-150%, spoof, latex\n, spoof",
    ],
)
def test_spreadsheet_dialects_parse_identically(tmp_path, text):
    assert write_and_read_trials(tmp_path, text) == [
        Trial(0.25, "live"),
        Trial(-1.5, "spoof", "latex"),
        Trial(None, "spoof"),
    ]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.just(1.234), min_size=1), st.booleans())
def test_any_finite_score_round_trips(tmp_path_factory, values, decimal_comma):
    text = "score,label\n" + "".join(f"{value!r},live\n" for value in values)
    text = text.replace(",", ";").replace(".", ",") if decimal_comma else text
    assert [trial.score for trial in write_and_read_trials(tmp_path_factory.getbasetemp(), text)] == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column named 'score' or 'label'"),
        ("score;verdict\n1;live", "no column named 'label'"),
        ("score,label\n", "no rows"),
        ("score,label,Score\n1,live,2", "two columns"),
        ("title\nscore,label\n\n0.5,1", "line 4: label '1' .* write live"),
        ("score,label\n0.5,", "line 2: label is empty"),
        ("score,label\ninf,live", "line 2: score 'inf'"),
        ("score,label\n1e999,live", "not a finite number"),
        ("label,score\nlive,0,5", "line 2: it has more cells"),
        ("score;label\n0,5;live\n1.234;live", "line 3: score '1.234' could be"),
        ('score,label\n"1,234",live', "could be a fraction or a thousand"),
        ('score,label,material\n1,spoof,"wax\n2,spoof,wax', "line 2: .* quotation marks"),
    ],
)
def test_invalid_score_file_error_names_the_cause(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        write_and_read_trials(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_non_utf8_encodings_are_rejected(tmp_path, encoding):
    with pytest.raises(DataError, match="CSV UTF-8"):
        write_and_read_trials(tmp_path, "score,label,material\n1,spoof,gélatine", encoding)
