import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pyeer import eer_stats

from raspireader_pad.evaluation.metrics import (
    accepted,
    bpcer_at_apcer,
    det_curve,
    tdr_at_fdr,
    teer,
    threshold_at_bpcer,
)

NAN = float("nan")
tied_scores = st.lists(st.integers(0, 12).map(lambda step: step / 12), min_size=1, max_size=30)
scores_with_nan = st.lists(st.sampled_from([0, 0.2, 0.4, 0.6, 1, NAN]), min_size=1, max_size=30)


@pytest.mark.parametrize(
    ("live", "spoof", "expected"),
    [
        ([0.1, 0.2], [0.8, 0.9], 0),
        ([0.8, 0.9], [0.1, 0.2], 1),
        ([0.5] * 3, [0.5] * 7, 0.5),
        ([0.1, 0.2, 0.3, 0.6], [0.4, 0.7, 0.8, 0.9], 1 / 4),
        ([0.4, 0.7, 0.8, 0.9], [0.1, 0.2, 0.3, 0.6], 3 / 4),
        # (APCER, BPCER) steps from (0, 1/2) to (1/4, 0), and the second has the lower mean.
        ([0.1, 0.5], [0.5, 0.7, 0.8, 0.9], 1 / 8),
        ([0.1, 0.2, 0.3, NAN], [0.6, 0.7, 0.8, 0.9], 1 / 4),
        ([0.1, 0.2], [0.9, NAN], 0),
        ([NAN, NAN], [0.9], 1),
        ([NAN], [NAN], 0.5),
    ],
)
def test_teer_matches_worked_examples(live, spoof, expected):
    assert teer(live, spoof) == pytest.approx(expected)


def test_operating_points_match_worked_examples():
    live = [1, 2, 3, 4, 5, 6, 7, 8, 11, 12]
    spoof = [5, 8, *range(11, 29)]
    # One attack in 20 may pass, so the threshold is 8, and it rejects live 8, 11 and 12.
    assert bpcer_at_apcer(live, spoof, 0.05) == pytest.approx(0.3)
    assert bpcer_at_apcer(live, spoof, 0.049) == pytest.approx(0.6)
    # One live in 10 may fail, so 11 is accepted, and with it attacks 5, 8 and 11.
    assert threshold_at_bpcer(live, 0.1) == np.nextafter(11, 12)
    assert tdr_at_fdr(live, spoof, 0.1) == pytest.approx(17 / 20)
    assert tdr_at_fdr(live, spoof, 0.002) == pytest.approx(16 / 20)


def test_target_rate_is_met_despite_rounding():
    assert 0.29 * 100 < 29
    assert bpcer_at_apcer(np.arange(100), np.arange(100), 0.29) == pytest.approx(0.71)


def test_only_finite_scores_below_the_threshold_are_accepted():
    assert accepted([0.4, 0.5, NAN, -np.inf, np.inf], 0.5).tolist() == [True, False, False, False, False]


@pytest.mark.parametrize(("live", "spoof"), [([], [0.5]), ([0.5], []), ([], [])])
def test_metrics_are_none_if_a_class_is_empty(live, spoof):
    assert teer(live, spoof) is None
    assert det_curve(live, spoof) is None
    assert bpcer_at_apcer(live, spoof, 0.05) is None
    assert tdr_at_fdr(live, spoof, 0.01) is None


@given(scores_with_nan, scores_with_nan, st.sampled_from([0, 0.05, 0.2, 0.5, 1]))
def test_operating_points_match_exhaustive_search(live, spoof, rate):
    points = [
        (
            sum(score < threshold for score in spoof) / len(spoof),
            sum(not score < threshold for score in live) / len(live),
        )
        for threshold in (-0.1, 0.1, 0.3, 0.5, 0.7, 1.1)
    ]
    assert bpcer_at_apcer(live, spoof, rate) == pytest.approx(
        min(bpcer for apcer, bpcer in points if apcer <= rate)
    )
    expected_tdr = max((1 - apcer for apcer, bpcer in points if bpcer <= rate), default=None)
    assert tdr_at_fdr(live, spoof, rate) == pytest.approx(expected_tdr)


@given(tied_scores, tied_scores)
def test_curve_and_teer_agree_with_pyeer(live, spoof):
    _, fmr, fnmr = eer_stats.calculate_roc(live, spoof, ds_scores=True)
    curve = det_curve(live, spoof)
    # pyeer uses the reverse order, and omits the point that rejects everything.
    assert curve.apcer[:0:-1] == pytest.approx(fmr)
    assert curve.bpcer[:0:-1] == pytest.approx(fnmr)
    assume((fmr <= fnmr).any())
    assert teer(live, spoof) == pytest.approx(eer_stats.get_eer_values(fmr, fnmr)[3])


@pytest.mark.parametrize("separation", [-1, 0, 1, 3])
def test_large_samples_agree_with_pyeer(separation):
    rng = np.random.default_rng(1)
    live, spoof = rng.normal(0, 1, 1500), rng.normal(separation, 1.5, 740)
    _, fmr, fnmr = eer_stats.calculate_roc(live, spoof, ds_scores=True)
    assert teer(live, spoof) == pytest.approx(eer_stats.get_eer_values(fmr, fnmr)[3])
    assert bpcer_at_apcer(live, spoof, 0.05) == pytest.approx(eer_stats.get_fmr_op(fmr, fnmr, 0.05)[1])
    assert tdr_at_fdr(live, spoof, 0.002) == pytest.approx(1 - eer_stats.get_fnmr_op(fmr, fnmr, 0.002)[1])
