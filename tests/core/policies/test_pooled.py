"""The pooled policy: what it learns, what that gains, and what it refuses."""

import numpy as np
import pytest
from pydantic import ValidationError

from stream_rita.core.policies import load_policy
from stream_rita.core.policies.pooled.model import Model
from stream_rita.study.simulation import CorePolicy, Simulator, Track, experiment_for
from stream_rita.study.worlds import PAPER_WORLDS, Effect, Realisation
from tests.support.driver import Driver

ALIKE = PAPER_WORLDS[1].but(noise_sd=0.5, periods=30)
VARIED = PAPER_WORLDS[2].but(noise_sd=0.5, periods=30)


def played(world, policy="pooled", change=lambda period: None):
    realisation = Realisation(world, 7)
    track = Track(CorePolicy(realisation, experiment_for(world, policy=policy)))
    for period in realisation.periods():
        change(period)
        track.play(period)
    return track


def model_of(track):
    return Model.of(track.system.simulator.part.state.common, track.system.arm_count)


def avoidable(track):
    return track.regret - track.regret_floor


def test_it_recovers_the_population():
    model = model_of(played(VARIED.but(ability_sd=1, trend=0.2, shock_sd=1, individuals=2000)))
    assert np.sqrt(model.variances().noise) * model.unit == pytest.approx(0.5, rel=0.05)
    assert np.sqrt(model.variances().ability) * model.unit == pytest.approx(1, rel=0.2)
    assert np.sqrt(model.variances().effects.sum()) * model.unit == pytest.approx(0.5, rel=0.2)
    assert -np.diff(model.means.ravel()) * model.unit == pytest.approx(0.2, abs=0.05)
    assert not model.upheaval


@pytest.mark.parametrize(
    ("world", "share"),
    [(ALIKE, 0.1), (VARIED, 0.6), (VARIED.but(ability_sd=1), 0.6), (PAPER_WORLDS[4].but(swap_at=30), 0.4)],
    ids=["alike", "varied", "abilities", "swap"],
)
def test_it_regrets_and_switches_less_than_rita(world, share):
    pooled, rita = played(world), played(world, "rita")
    assert avoidable(pooled) < share * avoidable(rita)
    assert pooled.switch_rate - 0.095 < (rita.switch_rate - 0.095) / 2


def test_what_everyone_shares_changes_no_arm():
    assert played(VARIED.but(trend=3, shock_sd=50)).counts == played(VARIED).counts


def test_it_dates_an_upheaval():
    assert model_of(played(PAPER_WORLDS[4].but(swap_at=12, periods=20))).upheaval == 12


def test_more_noise_is_no_upheaval():
    def noisier(period):
        if period.number >= 12:
            period.responses[:] = period.expected + 4 * (period.responses - period.expected)

    model = model_of(played(PAPER_WORLDS[2].but(periods=20), change=noisier))
    assert not model.upheaval
    assert np.sqrt(model.variances().noise) * model.unit == pytest.approx(0.4, rel=0.1)


def test_it_learns_how_fast_effects_drift():
    steady, drifting = (model_of(played(PAPER_WORLDS[4].but(drift=drift))) for drift in (0, 0.05))
    assert steady.variances().drift * steady.unit**2 < 0.0005
    assert 0.003 < drifting.variances().drift * drifting.unit**2 < 0.02  # 5% of a variance near 0.17.


def test_everyone_follows_when_another_arm_becomes_the_best():
    counts = played(ALIKE.but(swap_at=15)).counts
    assert counts[13][0] > 900 and counts[-1][1] > 900


def test_it_finds_the_better_arm_from_rare_successes():
    world = ALIKE.but(arms={"A": Effect(mean=-3.8), "B": Effect(mean=-3)}, answers=1)  # 2% and 5%.
    assert played(world).counts[-1][1] > 850


def test_it_follows_a_change_of_unit():
    def in_thousandths(period):
        period.responses[:] *= 1000 if period.number >= 10 else 1

    assert avoidable(played(VARIED, change=in_thousandths)) < 1.3 * avoidable(played(VARIED))


@pytest.mark.parametrize("world", [ALIKE, VARIED], ids=["alike", "varied"])
def test_one_wild_individual_costs_the_rest_nothing(world):
    def wild(period):
        period.responses[:, 0] = -1e100, 1e100

    small = world.but(individuals=200)
    assert avoidable(played(small, change=wild)) < avoidable(played(small)) + 0.15


def test_one_value_among_equals_moves_nobody():
    decisions = Driver(policy="pooled").close({str(n): 1e100 * (n == 0) for n in range(200)})
    assert {decision["probability"] for decision in decisions.values()} == {0.5}


def test_merits_are_shares_of_the_ranking():
    world = PAPER_WORLDS[2].but(periods=10, ability_sd=0.5)
    shard = played(world).system.simulator.shard
    (part,) = shard.experiments.values()
    population, rows = part.members, np.arange(world.individuals)
    memory = population.gather(part.policy.memory_fields, rows)
    merits = part.policy.merits(part.state.common, memory)
    assert np.abs(merits[rows, population["previous_arm"][rows]] - population["rank"][rows]).mean() < 0.05


def test_the_upper_bound_passes_its_excess_to_the_next_best_arm():
    arms = {arm: Effect(mean=mean) for arm, mean in zip("ABCD", (0.2, 0.8, 0.4, 0.6), strict=True)}
    world = ALIKE.but(arms=arms, noise_sd=0.1)
    simulator = Simulator(experiment_for(world, policy="pooled", bounds=(0.05, 0.4)))
    realisation = Realisation(world.but(periods=4), 0)
    rows = simulator.enroll(realisation.names).slots
    for period in realisation.periods():
        simulator.send(rows, period.under(simulator.arms(rows)))
        simulator.close()
    probabilities = simulator.part.members["ppm"][rows] / 1e6
    assert probabilities.min() >= 0.05 and probabilities.max() <= 0.4
    assert probabilities.mean(axis=0) == pytest.approx([0.05, 0.4, 0.15, 0.4], abs=0.005)


@pytest.mark.parametrize(("arms", "bounds"), [("AB", (0.5, 0.5)), ("ABCD", (0.25, 1)), ("ABCD", (0, 0.25))])
def test_bounds_that_leave_no_choice_give_equal_probabilities(arms, bounds):
    driver = Driver(policy="pooled", arms=list(arms), bounds=bounds)
    decisions = driver.close({str(n): n for n in range(40)})
    assert {p for d in decisions.values() for p in d["probabilities"].values()} == {1 / len(arms)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arms": list("ABCDEFGHI")}, "up to 8 arms"),
        ({"arms": list("ABC"), "bounds": (0.34, 0.9)}, "lower bound at or below 1/3"),
        ({"bounds": (0.1, 0.45)}, "upper at or above it"),
    ],
)
def test_it_refuses_settings_that_cannot_be_met(settings, message):
    with pytest.raises(ValidationError, match=message):
        Driver(policy="pooled", **settings)


def test_memory_is_stored_format():
    columns = load_policy(Driver(policy="pooled").part.experiment).columns()
    assert np.dtype(columns).descr == [
        ("weight", "<f4", (2,)),
        ("mean", "<f4", (2,)),
        ("tried_in", "<u4", (2,)),
    ]


def test_workers_on_two_shards_decide_three_arms_as_one_shard_does(live):
    experiment = live(policy="pooled", arms=["A", "B", "C"], shards=2, caliper=0.02)
    driver, random = Driver(**experiment.settings | {"shards": 1}), np.random.default_rng(0)
    names = list(map(str, range(90)))
    enrolments = [{"type": "enroll", "individual": name} for name in names]
    driver.send(*enrolments)
    experiment.send(enrolments)
    worker = experiment.worker()
    for period in range(1, 7):
        responses = {
            name: (driver.arm(name) == "ABC"[int(name) % 3]) + random.normal(0, 0.2) for name in names
        }
        driver.close(responses)
        experiment.send([{"individual": name, "value": value} for name, value in responses.items()])
        experiment.boundary()
        if period == 3:  # The next worker has to find the population and everyone's memory in Redis.
            experiment.checkpointed(period)
            assert worker.stop() == 0
            experiment.worker()
    experiment.summaries(6)
    assert experiment.decisions() == driver.histories
    assert np.mean([driver.arm(name) == "ABC"[int(name) % 3] for name in names]) > 0.7
