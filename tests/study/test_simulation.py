import json

import numpy as np
import pytest
import statsmodels.api as sm

from stream_rita.core.events.commands import Boundary
from stream_rita.core.records import Record, Records
from stream_rita.core.shard import Shard
from stream_rita.study.baselines import BASELINES, LongitudinalRct, Rct, highest
from stream_rita.study.comparison import compare
from stream_rita.study.simulation import CorePolicy, experiment_for, run, steps
from stream_rita.study.worlds import PAPER_WORLDS, Attendance, Realisation, World
from tests.support.driver import first_settings

PATCHY = PAPER_WORLDS[4].but(individuals=60, periods=12, presence=0.6, late_joiners=0.5)
SYSTEMS = {"policy": CorePolicy, **BASELINES}


def play(world, systems=SYSTEMS, **settings):
    return run(Realisation(world, 0), experiment_for(world, **settings), systems)


def published(outputs):
    return [value for output in outputs for _, values in output.encode() for value in values]


@pytest.mark.parametrize(
    "settings",
    [
        {"measure": "level"},
        {"measure": "mean", "caliper": 0.05, "holdout": 0.2, "bounds": (0.1, 0.8)},
        {"measure": "sum", "goal": "minimize", "range": (0.3, 1.2), "min_ranked": 18},
    ],
)
def test_a_shard_sent_the_same_outcomes_as_records_decides_the_same(settings):
    realisation, experiment = Realisation(PATCHY, 3), experiment_for(PATCHY, **settings)
    shard, levels, names = (
        Shard.at_start(first_settings(experiment)),
        realisation.start.copy(),
        realisation.names,
    )
    for step in steps(realisation, experiment):
        period, stamp_ms = step.period, step.period.number * 1000
        events = [{"type": "enroll", "individual": names[row]} for row in period.joining]
        values = step.responses
        if experiment.measure == "level":
            events += [{"individual": names[row], "value": levels[row]} for row in period.joining]
            levels[period.present] += values
            values = levels[period.present]
        events += [{"individual": names[r], "value": v} for r, v in zip(period.present, values, strict=True)]
        outputs = shard.take_outcomes(
            Records.of([Record(0, 0, stamp_ms, json.dumps(e).encode()) for e in events])
        )
        (closing,) = shard.take_command(Record(0, 0, stamp_ms + 500, Boundary().encode())).closings
        _, *decisions = closing.decide([closing.ballot])

        assert published(outputs[:1]) == published([step.enrolled])
        assert published(decisions) == published(step.closed.decisions) != []
        assert closing.summarise([closing.tally]).arms == step.closed.summary.arms
    assert np.array_equal(
        step.members["lifetime_total"][:60], shard.experiments[experiment.name].members["lifetime_total"][:60]
    )


def test_a_track_agrees_with_sums_over_single_responses():
    totals, regret, history = np.zeros(60), 0, [[] for _ in range(60)]
    for step in steps(Realisation(PATCHY, 0), experiment_for(PATCHY)):
        for place, (row, arm) in enumerate(zip(step.period.present, step.arms, strict=True)):
            totals[row] += step.period.responses[arm, place]
            regret += max(step.period.expected[:, place]) - step.period.expected[arm, place]
            history[row].append(arm)
    switches = np.concatenate([np.diff(arms) != 0 for arms in history])
    track = play(PATCHY)["policy"]
    assert track.totals == pytest.approx(totals)
    assert track.regret == pytest.approx(regret / 60)
    assert track.switch_rate == pytest.approx(switches.mean())


def test_regrets_in_world_1_follow_from_its_constant_effects():
    tracks = play(PAPER_WORLDS[1])
    regrets = {name: tracks[name].regret for name in BASELINES}
    expected = {"rct": 0.1, "moderator": 0.1, "bandit": 0.1, "longitudinal": 6, "oracle": 0}
    assert regrets == pytest.approx(expected, abs=0.01)
    assert tracks["rct"].regret_floor == pytest.approx(0.05 * 0.2 * 60)


@pytest.mark.parametrize("goal", ["maximize", "minimize"])
def test_the_attribute_explains_only_part_of_world_4(goal):
    tracks = play(PAPER_WORLDS[4], goal=goal)
    regret = {name: track.regret for name, track in tracks.items()}
    assert 0 == regret["oracle"] < regret["policy"] < 3 < 8 < regret["moderator"] < 11 < 13 < regret["rct"]
    assert regret["bandit"] == pytest.approx(regret["moderator"], abs=0.2)
    assert tracks["oracle"].gains(tracks["rct"]).mean() == pytest.approx(regret["rct"])
    groups = tracks["moderator"].system.realisation.groups
    assert np.array_equal(tracks["moderator"].last_arms, 1 - groups if goal == "maximize" else groups)


def test_the_bandit_plays_an_arm_as_often_as_it_is_likely_the_best():
    world = PAPER_WORLDS[1].but(individuals=40_000, periods=2)
    realisation = Realisation(world, 0)
    bandit, period = BASELINES["bandit"](realisation, experiment_for(world)), next(realisation.periods())
    # 10,000 responses a cell with SD 1: the difference has an error of 0.01414, and is one such error.
    arms = np.zeros(40_000, int)
    noise = np.zeros(40_000)
    for group in (0, 1):
        arms[realisation.groups == group] = np.arange(20_000) % 2
        noise[realisation.groups == group] = np.arange(20_000) // 2 % 2 * 2 - 1
    bandit.learn(period, arms, noise + 0.01414 * arms)
    assert bandit.choose(period).mean() == pytest.approx(0.841, abs=0.01)


def test_the_longitudinal_estimate_is_least_squares_clustered_by_individual():
    system = play(PATCHY, {"long": LongitudinalRct})["long"].system
    periods = list(system.realisation.periods())
    who = np.concatenate([period.present for period in periods])
    responses = np.concatenate([period.under(system.arms[period.present]) for period in periods])
    fit = sm.OLS(responses, np.eye(2)[system.arms[who]]).fit(
        cov_type="cluster", cov_kwds={"groups": who, "use_correction": False}
    )
    assert np.array(system.estimate()) == pytest.approx(np.array([fit.params, fit.bse]))


def test_the_trial_goes_on_until_it_has_seen_every_arm():
    attendance = np.ones((4, 10), bool)
    attendance[0, 1:] = attendance[1] = False
    world = PAPER_WORLDS[1].but(noise_sd=0).attending(Attendance.from_matrix(attendance))
    assert play(world, {"rct": Rct})["rct"].counts[1:] == [[0, 0], [5, 5], [10, 0]]


def test_the_baselines_take_eight_arms():
    world = World(arms={name: {"mean": place % 5} for place, name in enumerate("ABCDEFGH")}, periods=3)
    experiment = experiment_for(PATCHY).model_copy(update={"arms": tuple(world.arms)})
    tracks = run(Realisation(world, 0), experiment, BASELINES)
    assert {name for name, track in tracks.items() if (track.last_arms != 4).any()} == {"longitudinal"}
    table = np.random.default_rng(0).integers(4, size=(8, 500)).astype(float)
    assert np.array_equal(highest(table), table.argmax(axis=0))


@pytest.mark.parametrize(
    "changes", [{"individuals": 1}, {"presence": 1e-9}, {"late_joiners": 1, "periods": 1}]
)
def test_a_nearly_empty_world_runs(changes):
    world = PATCHY.but(**changes)
    result = compare(world, experiment_for(world, measure="level"), range(2), BASELINES)
    assert result.systems["oracle"].regret.mean == 0
    assert 0 <= result.systems["rita"].switch_rate <= 1


def test_the_verdict_says_when_rita_loses():
    quiet, noisy = PAPER_WORLDS[2], PAPER_WORLDS[2].but(noise_sd=1)
    assert "rita beats a plain trial" in compare(quiet, experiment_for(quiet), range(3), {}).verdict
    result = compare(noisy, experiment_for(noisy), range(10), {})
    assert "rita loses to a plain trial" in result.verdict
    assert result.systems["rita"].regret.mean == pytest.approx(8.1, abs=0.3)
