"""Guardrails and the judge, on the worker's own history and on sums made by hand."""

import numpy as np
import pytest
from scipy import special
from statsmodels.stats.proportion import confint_proportions_2indep

from benchmarks import guardrails as benchmark
from stream_rita.core.estimates.activity import POLICY, Activity
from stream_rita.core.estimates.guardrails import State, Watched, assess
from stream_rita.core.estimates.intervals import critical_value
from stream_rita.core.estimates.verdict import Result, judge
from stream_rita.core.settings import Experiment, Metric

SIZE, PERIODS = 6000, 4
GROUPS = np.repeat([POLICY, 0, 1], [5400, 300, 300])
ON_POLICY = GROUPS == POLICY
CRASHES, TEST = Metric(measure="sum", goal="minimize"), Metric(measure="mean")


def activity_of(staying=True):
    activity, random = Activity("mean", GROUPS, np.ones(SIZE, int)), np.random.default_rng(0)
    for period in range(1, PERIODS + 1):
        who = np.flatnonzero((random.random(SIZE) < 0.7) & (staying | (period == 1)))
        activity.add(period, who, random.normal(size=len(who)))
    return activity


def assessed(watched, activity=None, **settings):
    settings = {"name": "x", "arms": ["A", "B"], "measure": "mean", "holdout": 0.1} | settings
    experiment = Experiment(**settings, guardrails=tuple(watched))
    return assess(experiment, activity or activity_of(), watched, PERIODS, [1, 1])


def crashes(who):
    return {"crashes": Watched(CRASHES, who.astype(float), who.astype(int), 1)}


def scores(gain):
    return {"test": Watched(TEST, np.random.default_rng(1).normal(gain, 1, SIZE), np.ones(SIZE, int), 1)}


def test_crashes_under_the_policy_alone_are_harm_unless_the_holdout_could_have_missed_them_by_luck():
    rare = assessed(crashes(ON_POLICY & (np.arange(SIZE) % 150 == 0)))
    assert (rare.guardrails[1].state, rare.harm) == (State.no_harm, None)
    common = assessed(crashes(ON_POLICY & (np.arange(SIZE) % 5 == 0)))
    assert common.harm == "the total per individual in crashes is higher under the policy than on A and B"
    assert common.guardrails[1].versus[0].difference.estimate == pytest.approx(0.2)
    assert assessed(crashes(~ON_POLICY)).guardrails[1].state == State.no_harm


def test_a_metric_that_nobody_has_sent_is_not_called_harmless():
    assert assessed(crashes(np.zeros(SIZE, bool))).guardrails[1].state == State.too_few


def test_more_guardrails_and_a_newer_one_widen_the_intervals():
    def width(watched):
        interval = assessed(watched).guardrails[1].versus[0].difference
        return interval.high - interval.low

    (one,) = scores(0).values()
    assert width({f"m{number}": one for number in range(20)}) > 1.1 * width({"m": one})
    assert width({"m": one._replace(since=PERIODS)}) > 1.2 * width({"m": one})


def test_an_added_arm_counts_its_looks_from_when_it_was_added():
    assert judge(activity_of(), 2, 1, PERIODS, [1, PERIODS]).z == critical_value(1)
    assert judge(activity_of(), 2, 1, PERIODS, [1, PERIODS + 1]).z == critical_value(PERIODS)


def test_harm_is_no_reason_to_switch_off_when_the_default_arm_is_worse_still():
    watched = scores(np.select([GROUPS == 0, GROUPS == 1], [-0.5, 0.5]))
    found = assessed(watched)
    assert [check.state for check in found.guardrails[1].versus] == [State.no_harm, State.harm]
    assert found.harm is None
    assert assessed(watched, default="B").harm == "the mean score in test is lower under the policy than on B"


def test_a_judge_sets_the_verdict_but_not_if_the_policy_lost_people():
    found = assessed(scores(0.5 * ON_POLICY), judge="test")
    assert (found.optimised.helped, found.verdict.helped) == (None, True)
    found = assessed(
        scores(2.0 * ON_POLICY), activity_of(~ON_POLICY | (np.arange(SIZE) % 4 > 0)), judge="test"
    )
    assert found.verdict.results == [Result.took_part_less] * 2
    assert found.harm == "participation is lower under the policy than on A and B"


def test_retention_has_newcombes_interval():
    comparison = judge(activity_of(), 2, 1, PERIODS).comparisons[0]
    counts = [
        count for group in (comparison.first, comparison.second) for count in (group.stayed.sum(), group.size)
    ]
    expected = confint_proportions_2indep(*counts, method="newcomb", alpha=2 * special.ndtr(-3))
    assert (comparison.retention(3).low, comparison.retention(3).high) == pytest.approx(expected)


def test_a_later_test_exposes_the_policy_that_avoids_the_arm_which_teaches_more():
    *_, last = benchmark.Run(benchmark.STUDIES["harder-teaches-more"], seed=0).looks()
    assert last.optimised.helped is None
    assert last.verdict.results[1] == Result.worse and last.verdict.lifts[1].high < 0


def test_doubled_drop_out_is_stopped_and_an_experiment_that_beats_its_default_is_not():
    assert benchmark.measure(benchmark.STUDIES["dropout-doubled"], range(2))["stopped"] == 1
    found = benchmark.measure(benchmark.STUDIES["b-is-better"], range(2))
    assert (found["did worse"], found["stopped"]) == (1, 0)


@pytest.mark.parametrize("name", ["arm-added", "arm-removed", "ramped"])
def test_a_change_half_way_brings_no_false_verdict(name):
    study = benchmark.STUDIES[name].but(periods=10, trend=0.1)
    assert set(benchmark.measure(study, range(8)).values()) == {0}
    *_, last = benchmark.Run(study, seed=0).looks()
    assert set(last.verdict.results) == {Result.unclear}
