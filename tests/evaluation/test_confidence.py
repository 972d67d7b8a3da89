from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta

from raspireader_pad.evaluation.confidence import bootstrap_teer_interval
from raspireader_pad.scoring.error_rates import (
    compute_clopper_pearson_interval,
    compute_required_trials,
    estimate_error_rate,
)


def sample_clustered_scores(rng, sizes, correlation):
    """Return standard normal scores with intra-subject `correlation`, and their subject indices."""
    subjects = np.repeat(np.arange(len(sizes)), sizes)
    subject_effect, residual = rng.normal(size=len(sizes))[subjects], rng.normal(size=subjects.size)
    return np.sqrt(correlation) * subject_effect + np.sqrt(1 - correlation) * residual, subjects


@given(st.floats(1e-4, 1 - 1e-4), st.floats(1, 1e6))
def test_clopper_pearson_agrees_with_scipy(rate, trials):
    errors, successes = rate * trials, (1 - rate) * trials
    expected = beta.ppf(0.025, errors, successes + 1), beta.ppf(0.975, errors + 1, successes)
    assert compute_clopper_pearson_interval(rate, trials) == pytest.approx(expected, abs=1e-8)


def test_independent_trials_give_the_exact_binomial_interval():
    rate = estimate_error_rate(np.arange(20) < 5, np.arange(20))
    assert (rate.value, rate.errors, rate.count, rate.groups) == (0.25, 5, 20, 20)
    assert (rate.low, rate.high) == pytest.approx((0.0866, 0.4910), abs=1e-4)


@pytest.mark.parametrize("subjects", [1, 3, 40])
def test_zero_error_interval_depends_only_on_the_subject_count(subjects):
    rate = estimate_error_rate(np.zeros(subjects * 50, bool), [f"s{index}" for index in range(subjects)] * 50)
    assert (rate.low, rate.high) == pytest.approx((0, 1 - 0.025 ** (1 / subjects)))


def test_clustered_errors_widen_the_interval():
    errors = np.arange(1000) < 100
    clustered, dispersed = (
        estimate_error_rate(errors, np.arange(1000) // 10),
        estimate_error_rate(errors, np.arange(1000) % 100),
    )
    assert clustered.high - clustered.low > 2 * (dispersed.high - dispersed.low)


def test_empty_sample_gives_the_unit_interval():
    rate = estimate_error_rate([], [])
    assert (rate.low, rate.high, rate.count) == (0, 1, 0)


@pytest.mark.parametrize("sizes", [[20] * 4, [10] * 20, [5] * 200, [100, 50, *[4] * 30]])
@pytest.mark.parametrize("correlation", [0, 0.5, 0.95])
@pytest.mark.parametrize("true_rate", [0.02, 0.3])
def test_error_rate_interval_covers_the_true_rate(sizes, correlation, true_rate):
    rng = np.random.default_rng(2)
    covered = []
    for _ in range(200):
        scores, subjects = sample_clustered_scores(rng, sizes, correlation)
        rate = estimate_error_rate(scores < NormalDist().inv_cdf(true_rate), subjects)
        covered.append(rate.low <= true_rate <= rate.high)
    assert np.mean(covered) >= 0.93  # 95%, minus the sampling error of 200 draws


@pytest.mark.parametrize(("subjects", "true_rate"), [(6, 0.05), (60, 0.2)])
def test_teer_interval_covers_the_true_rate(subjects, true_rate):
    rng = np.random.default_rng(3)
    intervals = []
    for _ in range(40):
        scores, groups = sample_clustered_scores(rng, [8] * 2 * subjects, 0.8)
        is_spoof = groups >= subjects
        intervals.append(
            bootstrap_teer_interval(scores - 2 * NormalDist().inv_cdf(true_rate) * is_spoof, is_spoof, groups)
        )
    assert np.mean([bounds.low <= true_rate <= bounds.high for bounds in intervals]) >= 0.9
    assert np.mean([bounds.high - bounds.low for bounds in intervals]) < 1.6 / np.sqrt(subjects)


def test_perfect_separation_gives_a_nonzero_upper_bound():
    is_spoof = np.arange(200) >= 100
    bounds = bootstrap_teer_interval(np.arange(200.0), is_spoof, np.arange(200) // 5)
    assert (bounds.low, bounds.high) == pytest.approx((0, 1 - 0.025 ** (1 / 20)))


def test_required_trials_follow_the_rule_of_three():
    assert [compute_required_trials(rate) for rate in (0.002, 0.01, 0.05)] == [1500, 300, 60]
