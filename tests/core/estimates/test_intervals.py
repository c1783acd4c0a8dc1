import numpy as np
import pytest
from scipy import stats

from stream_rita.core.estimates.intervals import Estimate, Noise, critical_value, t_quantile
from stream_rita.core.estimates.power import individuals_needed, periods_needed


def difference(first, second):
    noises = (Noise.of(group, values, np.abs(values).max()) for group, values in enumerate((first, -second)))
    return Estimate(first.mean() - second.mean(), tuple(noises))


def test_a_random_walk_leaves_the_boundary_in_under_five_percent_of_runs():
    periods = np.arange(1, 1001)
    walks = np.random.default_rng(0).standard_normal((4000, 1000)).cumsum(axis=1) / np.sqrt(periods)
    boundary = np.array([critical_value(period) for period in periods])
    assert 0.02 < (np.abs(walks) > boundary).any(axis=1).mean() < 0.05
    assert boundary[4:200].max() < 3.3
    assert critical_value(9, 1) == critical_value(9, 2) < critical_value(9, 8)


def test_under_level_even_independent_looks_stay_within_five_percent():
    tails = [2 * stats.norm.sf(critical_value(period, 2, "level")) for period in range(1, 3001)]
    assert 0.049 < sum(tails) < 0.05


def test_without_skew_or_heavy_tails_the_interval_is_welchs():
    half = np.random.default_rng(0).uniform(-1, 1, 220)
    values = np.stack([half, -half], axis=1).ravel()
    first, second = values[:400] + 1, values[400:] * 3
    interval = difference(first, second).interval(3)
    welch = stats.ttest_ind(first, second, equal_var=False).confidence_interval(1 - 2 * stats.norm.sf(3))
    assert (interval.low, interval.high) == pytest.approx(tuple(welch), abs=1e-4)  # Its t is by a formula.


def test_a_long_tail_in_a_small_group_stretches_the_interval_on_that_side():
    values = np.random.default_rng(0).lognormal(0, 1, 440)
    estimate = difference(values[:400], values[400:])
    interval, turned = estimate.interval(3), estimate.times(-1).interval(3)
    assert interval.estimate - interval.low > 1.2 * (interval.high - interval.estimate)
    assert (turned.low, turned.high) == pytest.approx((-interval.high, -interval.low))


def test_the_size_needed_is_the_textbooks_and_counts_a_repeated_claim_once():
    values = np.random.default_rng(0).standard_normal((3, 100_000))
    values -= values.mean(axis=1, keepdims=True)
    claim = difference(values[0] + 0.05, values[1])
    textbook = (1 / 0.8 + 1 / 0.1) * ((3 + stats.norm.ppf(0.8)) / 0.05) ** 2
    assert individuals_needed([claim], (0.8, 0.1), 3) == pytest.approx(textbook, rel=0.02)
    assert individuals_needed([claim, claim], (0.8, 0.1), 3) == pytest.approx(textbook, rel=0.02)
    assert (
        individuals_needed([claim, difference(values[0] + 0.05, values[2])], (0.8, 0.1), 3) > 1.1 * textbook
    )
    assert individuals_needed([claim.times(-1)], (0.8, 0.1), 3) is None


def test_more_periods_remove_only_the_noise_between_periods():
    def error(period):
        return np.sqrt(1 + 20 / period)

    assert periods_needed(10, error(5) / error(10), (error(40.5) / error(10)) ** 2) == 41
    assert periods_needed(10, error(5) / error(10), 0.3) is None


@pytest.mark.parametrize(("freedom", "excess"), [(2, 1.1), (10, 0.01), (58, 0.0002), (1e9, 1e-8)])
def test_the_t_quantile_is_close_and_never_too_small(freedom, excess):
    for z in (1.96, 3, 4.5):
        assert -1e-8 < t_quantile(z, freedom) / stats.t.isf(stats.norm.sf(z), freedom) - 1 < excess


def test_one_event_in_a_large_group_leaves_a_small_one_a_finite_interval():
    estimate = difference(1.0 * (np.arange(50_000) < 1), np.zeros(30))
    for each in (estimate.at_larger_spread(), estimate.resized([30, 30])):
        assert -1 < each.interval(3).low < 0 < each.interval(3).high < 1
