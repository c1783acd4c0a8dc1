from dataclasses import replace

import numpy as np
import pytest

from benchmarks.forecast import shown
from stream_rita.core.errors import RitaError
from stream_rita.core.settings import Experiment
from stream_rita.study.forecast.planting import PLANTED, PlantedLog, periods_of
from stream_rita.study.forecast.recording import Recording
from stream_rita.study.forecast.runs import Runs
from stream_rita.study.forecast.scenarios import crossing, forecast
from stream_rita.study.forecast.sizing import PilotLog, size_experiments
from stream_rita.study.logfile import OutcomeLog, read_log
from stream_rita.study.simulation import CorePolicy


def record(who, periods, values, measure="mean", **settings):
    who, periods = np.array(who), np.array(periods)
    names = np.arange(who.max() + 1).astype(str).astype(object)
    ends = np.arange(1, periods.max() + 1) * 1000
    log = OutcomeLog(names, who, periods * 1000 - 1, np.array(values, float), None, periods, ends)
    return Recording(log, Experiment(name="test", arms=("A", "B"), measure=measure, **settings))


def regular(values, **settings):
    """From a table of periods by individuals."""
    periods, who = np.indices(values.shape).reshape(2, -1)
    return record(who, periods + 1, values.ravel(), **settings)


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        ("mean", [{1: 3}, {1: 5, 0: 7}, {0: 3}]),
        ("sum", [{1: 6}, {1: 5, 0: 7}, {0: 3}]),
        ("level", [{1: 2}, {1: 1}, {0: -4}]),
    ],
)
def test_no_effect_gives_back_the_logs_own_responses(measure, expected):
    recording = record([1, 1, 0, 1, 1, 0], [1, 1, 3, 3, 3, 4], [2, 4, 7, 99, 5, 3], measure, range=(0, 10))
    assert recording.left_out == 1
    for arm in (0, 1):
        assert [
            dict(zip(recording.attendance.original[period.present], period.responses[arm], strict=True))
            for period in PlantedLog(recording, 0, 0, seed=0).periods()
        ] == expected


@pytest.mark.parametrize(("goal", "sign"), [("maximize", 1), ("minimize", -1)])
def test_right_or_wrong_answers_stay_so_and_move_by_the_planted_log_odds(goal, sign):
    recording = regular(np.random.default_rng(0).random((1, 50_000)) < 0.7, goal=goal)
    responses = next(PlantedLog(recording, 0.5, 0, seed=0).periods()).responses
    assert set(responses.flat) == {0, 1}
    first, second = np.log(responses.mean(axis=1) / (1 - responses.mean(axis=1)))
    assert first - second == pytest.approx(sign * 0.5 * np.pi / np.sqrt(3), abs=0.03)


def test_the_spread_is_about_the_sd_of_the_individual_differences():
    recording = regular(np.random.default_rng(0).logistic(size=(1, 20_000)) * np.sqrt(3) / np.pi)
    first, second = next(PlantedLog(recording, 0.2, 0.4, seed=0).periods()).responses
    assert [np.mean(first - second), np.std(first - second)] == pytest.approx([0.2, 0.4], abs=0.015)


@pytest.mark.parametrize(("values", "measure"), [([1, 1], "mean"), ([1, 2], "level")])
def test_a_log_without_differing_responses_is_refused(values, measure):
    with pytest.raises(RitaError, match="no responses that differ"):
        record([0, 1], [1, 1], values, measure)


@pytest.mark.parametrize(
    ("settings", "runs"),
    [
        ({"policy": "rita", "caliper": 0.05, "goal": "minimize"}, 3),
        ({"policy": "pooled", "caliper": 0.05}, 4),
        ({"policy": "pooled", "context": [], "arms": ("A", "B", "C")}, 4),
        ({"policy": "pooled", "context": [PLANTED]}, 1),
    ],
)
def test_runs_side_by_side_decide_as_the_workers_core_does(settings, runs, monkeypatch):
    monkeypatch.setattr("stream_rita.core.policies.pooled.Pooled.sample_size", 60)
    random = np.random.default_rng(0)
    # The first periods are too small to rank, and then so tied that only some runs can learn from them.
    counts = [1, 3, 3, 4, 80, 2, 80, 70, 80, 80]
    who = np.concatenate([random.permutation(count + 5)[:count] for count in counts])
    periods = np.repeat(np.arange(1, 11), counts)
    values = np.where(periods < 5, 0, random.standard_t(1.5, len(who)).round())
    recording = record(who, periods, values)
    experiment = Experiment(**dict(recording.experiment) | settings | {"min_ranked": 3})
    recording.experiment = experiment
    logs = [PlantedLog(recording, 0.2, run, seed=run // 2, explained=0.8) for run in range(1, runs + 1)]
    together = Runs(logs, experiment)
    played = [together.play(period) for period in periods_of(logs)]
    for run, log in enumerate(logs):
        core = CorePolicy(log, experiment)
        for period, tables in zip(log.periods(), played, strict=True):
            arms = core.choose(period)
            expected = arms, core.probabilities(period), period.under(arms)
            assert [table[run].tolist() for table in tables] == [each.tolist() for each in expected]
            core.learn(period, arms, period.under(arms))


def test_the_crossing_is_the_last_one():
    assert crossing([0, 1, 2, 4], [-1, 1, -1, 3]) == 2.5
    assert crossing([0, 1], [1, -1]) is None
    assert crossing([0, 1], [1, 2]) == 0


def test_a_short_noisy_log_is_told_that_rita_would_lose():
    result = forecast(regular(np.random.default_rng(0).normal(size=(3, 500))), 0.5, range(3), [0, 0.4])
    assert "rita does not beat the best single arm" in result.verdicts[0]
    assert result.scenarios[1].policies["rita"].individuals_needed is None


def test_an_attribute_that_explains_the_effects_raises_the_forecast_of_pooled():
    recording = regular(np.random.default_rng(0).normal(size=(3, 1000)))
    without, with_it = (forecast(recording, 0, range(2), [0.8], explained=share) for share in (0, 0.8))
    assert (
        with_it.scenarios[0].policies["pooled"].gain.mean
        > 1.5 * without.scenarios[0].policies["pooled"].gain.mean
        > 0
    )


def test_rita_wins_once_individuals_differ_enough_and_the_caliper_calms_it():
    result = forecast(regular(np.random.default_rng(0).normal(size=(30, 600))), 0.1, range(3), [0, 1.6])
    alike, different = (scenario.policies for scenario in result.scenarios)
    assert alike["rita"].gain.mean < 0 < different["rita"].gain.mean < result.scenarios[1].oracle_gain
    assert 0 < result.break_even["rita"] < 1.6
    assert different["rita with caliper 0.05"].switch_rate < different["rita"].switch_rate * 0.7


@pytest.mark.parametrize(("measure", "goal"), [("mean", "maximize"), ("level", "minimize")])
def test_the_individuals_needed_give_the_report_its_power(measure, goal):
    values = np.random.default_rng(0).normal(size=(8, 100))
    recording = regular(values, measure=measure, goal=goal, holdout=0.4)
    prospect = forecast(recording, 0.2, range(4), [1.2]).scenarios[0].policies["rita"]
    for place, size in enumerate((prospect.individuals_needed, prospect.individuals_for_immediate_effect)):
        seen = [shown(recording, 0.2, 1.2, size, seed)[place] for seed in range(100, 200)]
        assert np.mean(seen) == pytest.approx(0.8, abs=0.12)


def test_the_holdout_needed_is_the_least_that_is_enough():
    recording = regular(np.random.default_rng(0).normal(size=(6, 20_000)))

    def sizes(holdout):
        return size_experiments(PlantedLog(recording, 0.1, 1.6, 0), {"rita": recording.experiment}, holdout)[
            "rita"
        ]

    least = sizes(0.2).holdout
    assert sizes(least).verdict <= 20_000 < sizes(least - 0.01).verdict


def test_each_copy_has_the_individuals_responses_in_another_order_and_effects_of_its_own():
    recording = record([1, 1, 0, 1], [1, 1, 3, 3], [2, 4, 7, 5])
    planted = PlantedLog(recording, 0, 0, seed=0, copies=2)
    assert planted.joined.tolist() == [1, 1, 3, 3]
    assert [
        (period.number_in_log, period.responses[0].tolist(), period.outcomes_in_log.tolist())
        for period in planted.periods()
    ] == [(1, [3, 5], [2, 1]), (3, [5, 3, 7, 7], [1, 2, 1, 1])]
    assert len(np.unique(next(PlantedLog(recording, 0, 1, seed=0, copies=2).effects()))) == 8


def test_the_tutor_log_needs_few_individuals_whatever_is_added_to_its_values(shared_data):
    log = read_log(
        shared_data / "kddcup_algebra05.csv", individual="user_id", time="timestamp", value="correct"
    )
    experiment, found = Experiment(name="test", arms=("A", "B"), measure="mean"), []
    for added in (0, 3):
        recording = Recording(replace(log, values=log.values + added), experiment)
        planted = PilotLog(recording, 0.1, 0.8, 0)
        found.append(size_experiments(planted, {"rita": experiment}, 0.2)["rita"])
    assert found[0] == found[1]
    assert found[0].verdict <= 10_000 and found[0].immediate_effect <= 1500


def test_the_tutor_log_keeps_its_attendance(shared_data):
    log = read_log(
        shared_data / "kddcup_algebra05.csv", individual="user_id", time="timestamp", value="correct"
    )
    recording = Recording(log, Experiment(name="test", arms=("A", "B"), measure="mean"))
    periods = list(PlantedLog(recording, 0.1, 0.4, seed=0).periods())
    assert (periods[-1].joining.stop, len(periods)) == (114, 219)
    assert sum(len(period.present) for period in periods) == len(set(zip(log.who, log.periods, strict=True)))
