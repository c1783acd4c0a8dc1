from functools import partial

import numpy as np
import pytest

from stream_rita.study.baselines import SingleArm, System
from stream_rita.study.simulation import CorePolicy, experiment_for, run, steps, turns
from stream_rita.study.worlds import BEHAVING_WORLDS, PAPER_WORLDS, Realisation, World

FLAT = World(arms={"A": {"mean": 0}, "B": {"mean": 0}}, individuals=20_000, periods=3, noise_sd=0)
ON_A, ON_B = partial(SingleArm, 0), partial(SingleArm, 1)


class Alternate(System):
    def choose(self, period):
        return np.full(len(period.present), (period.number - 1) % 2)


def with_b(world, **effect):
    return world.but(arms={"A": {"mean": 0}, "B": {"mean": 0} | effect})


def play(world, make, **settings):
    return list(turns(make(Realisation(world, 0), experiment_for(world, **settings))))


def shares_present(world, make):
    return [len(turn.arms) / world.individuals for turn in play(world, make)]


def test_dropout_depends_on_the_arm_and_on_a_switch():
    world = with_b(FLAT.but(dropout=0.1, switch={"dropout_factor": 2}), dropout_factor=3)
    assert shares_present(world, ON_A) == pytest.approx([1, 0.9, 0.81], abs=0.01)
    assert shares_present(world, ON_B) == pytest.approx([1, 0.7, 0.49], abs=0.01)
    assert shares_present(world, Alternate) == pytest.approx([1, 0.9, 0.9 * 0.4], abs=0.01)


def test_nobody_leaves_in_a_period_that_they_missed():
    assert shares_present(FLAT.but(dropout=1, presence=0.5), ON_A) == pytest.approx(
        [0.5, 0.25, 0.125], abs=0.01
    )


@pytest.mark.parametrize(
    ("keys", "weak_left", "strong_left"),
    [({"switch": {"loses_weak": 0.3}}, 0.3, 0), ({"dropout": 0.1, "weak_dropout_factor": 2}, 0.36, 0.19)],
)
def test_the_weak_leave_sooner(keys, weak_left, strong_left):
    first, _, last = play(FLAT.but(ability_sd=1, **keys), Alternate)
    left, weak = ~np.isin(first.period.present, last.period.present), first.responses < 0
    assert [left[weak].mean(), left[~weak].mean()] == pytest.approx([weak_left, strong_left], abs=0.015)


def test_practice_depends_on_the_arm_and_on_a_switch():
    world = with_b(FLAT.but(practice=10, practice_sd=0.5, switch={"practice_factor": 1.5}), practice_factor=2)
    played = play(world, Alternate)
    assert [turn.outcomes.mean() for turn in played] == pytest.approx([10, 30, 15], rel=0.02)
    assert min(turn.outcomes.min() for turn in played) == 1
    assert np.corrcoef(played[0].outcomes, played[1].outcomes)[0, 1] > 0.3


@pytest.mark.parametrize(("keys", "mean"), [({"answers": 1}, 0.5), ({"noise_sd": 0.5}, 0)])
def test_more_practice_gives_a_steadier_mean_and_a_larger_sum(keys, mean):
    world = FLAT.but(practice=8, **keys)
    averaged, summed = (play(world, ON_A, measure=measure)[0] for measure in ("mean", "sum"))
    assert np.std((averaged.responses - mean) * np.sqrt(averaged.outcomes)) == pytest.approx(0.5, abs=0.01)
    assert summed.responses == pytest.approx(averaged.responses * averaged.outcomes)


def test_skill_shows_from_the_next_period_and_on_every_arm():
    world = with_b(FLAT.but(periods=4), mean=-1, teaches=0.25, teaches_sd=0.1)
    played = play(world, Alternate)
    assert [turn.responses.mean() for turn in played] == pytest.approx([0, -1, 0.25, -0.75], abs=0.005)
    assert played[2].responses.std() == pytest.approx(0.1, abs=0.005)


def test_adaptive_difficulty_hides_ability_and_skill_which_the_rating_shows():
    world = with_b(FLAT.but(ability_sd=1, rating={"error_sd": 0.1}), teaches=0.5)
    scores = play(world, ON_B)[-1].responses
    assert [scores.mean(), scores.std()] == pytest.approx([0, 0.1], abs=0.005)
    gains = sum(turn.responses for turn in play(world, ON_B, measure="level"))
    assert [gains.mean(), gains.std()] == pytest.approx([1.5, 0.1 * np.sqrt(2)], abs=0.005)
    assert play(world.but(rating={"adapts": 0}), ON_B)[-1].responses.mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("measure", ["mean", "sum"])
def test_the_shard_counts_every_outcome(measure):
    world = BEHAVING_WORLDS["no-effect"].but(individuals=200, periods=6)
    totals, counts = np.zeros((2, 200))
    for step in steps(Realisation(world, 0), experiment_for(world, measure=measure)):
        totals[step.period.present] += step.responses * (step.outcomes if measure == "mean" else 1)
        counts[step.period.present] += step.outcomes
    assert step.members["lifetime_total"][:200] == pytest.approx(totals)
    assert np.array_equal(step.members["lifetime_count"][:200], counts)


def test_a_response_outside_the_range_adds_no_outcomes():
    world = FLAT.but(individuals=50, periods=1, practice=5, noise_sd=1)
    (step,) = steps(Realisation(world, 0), experiment_for(world, range=(0, 9)))
    assert np.array_equal(step.members["lifetime_count"][:50], step.outcomes * (step.responses >= 0))


def test_each_system_has_a_history_of_its_own():
    world = BEHAVING_WORLDS["switch-doubles-dropout"].but(individuals=300, periods=10)
    alone, beside = (
        run(Realisation(world, 0), experiment_for(world), others | {"policy": CorePolicy})
        for others in ({}, {"A": ON_A})
    )
    assert np.array_equal(alone["policy"].totals, beside["policy"].totals)
    assert beside["policy"].lives.left.sum() > beside["A"].lives.left.sum()
    assert beside["policy"].lives.left[beside["A"].lives.left].all()  # They share their luck.


def test_only_the_worlds_with_behaviour_behave():
    assert all(world.behaves for world in BEHAVING_WORLDS.values())
    assert not any(world.behaves for world in PAPER_WORLDS.values())
