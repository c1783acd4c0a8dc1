"""What every policy has to do. A new file in `policies/` is run through all of it."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from pydantic import ValidationError

from stream_rita.core.policies import POLICIES, load_policy
from stream_rita.core.policies.base import Cohort
from stream_rita.core.settings import Experiment
from stream_rita.study.simulation import Simulator
from tests.support.driver import BASIC_SETTINGS, Driver


def accepted():
    for policy in POLICIES:
        for arms in ("AB", "ABC", "ABCDEFGH"):
            with suppress(ValidationError):
                Experiment(**BASIC_SETTINGS | {"policy": policy, "arms": list(arms)})
                yield pytest.param({"policy": policy, "arms": list(arms)}, id=f"{policy}-{len(arms)}")
    yield pytest.param({"policy": "pooled", "arms": list("ABC"), "context": ["course"]}, id="context")


@pytest.fixture(params=list(accepted()))
def settings(request):
    return request.param


def suited_arm(driver, name):
    arms = driver.settings["arms"]
    return arms[int(name) % len(arms)]


def play(driver, periods=5, individuals=60, change=lambda values: values, between=lambda: None, present=0.9):
    """Each individual gains 1, give or take 0.2, from the arm that suits them. Returns the last decisions."""
    random, names = np.random.default_rng(0), list(map(str, range(individuals)))
    driver.send(
        *({"type": "enroll", "individual": name, "attributes": {"course": name[-1]}} for name in names)
    )
    decisions = {}
    for _ in range(periods):
        arms = {decision["individual"]: decision["arm"] for decision in driver.decisions}
        here = [name for name in names if random.random() < present]
        values = [(arms[name] == suited_arm(driver, name)) + random.normal(0, 0.2) for name in here]
        decisions = driver.close(dict(zip(here, change(np.round(values, 3)).tolist(), strict=True)))
        between()
    return decisions


def probabilities(decisions, reasons=("policy", "caliper")):
    return np.array([list(d["probabilities"].values()) for d in decisions if d["reason"] in reasons])


def test_every_policy_takes_two_arms():
    assert {f"{policy}-2" for policy in POLICIES} <= {case.id for case in accepted()}


@pytest.mark.parametrize("goal", ["maximize", "minimize"])
def test_individuals_find_the_arm_that_suits_them_and_end_on_it(settings, goal):
    driver, arm_count = Driver(**settings, goal=goal), len(settings["arms"])
    last = play(driver, 8 + 2 * arm_count, 96, lambda values: values if goal == "maximize" else -values)
    ppm = [decision["probabilities"][suited_arm(driver, name)] for name, decision in last.items()]
    assert np.mean(ppm) > 0.8 * (1 - 0.05 * (arm_count - 1))
    final = driver.command("end", arm="best")
    assert np.mean([decision["arm"] == suited_arm(driver, name) for name, decision in final.items()]) > 0.9
    assert all(0 <= merit <= 1 for name in final for merit in driver.profile(name).merits.values())


def test_shards_and_restarts_change_no_decision(settings, monkeypatch):
    whole, split = Driver(**settings, caliper=0.02), Driver(**settings, caliper=0.02, shards=3)
    policy = type(load_policy(whole.part.experiment))
    monkeypatch.setattr(policy, "sample_size", min(policy.sample_size, 25))  # So that it is a sample.
    play(whole)
    play(split, between=split.restart)
    assert split.histories == whole.histories
    assert all(
        shard.experiments[whole.name].state.common == whole.part.state.common for shard in split.shards
    )


def test_no_grouping_of_rows_changes_a_bit(settings):
    driver = Driver(**settings, bounds=[0.01, 0.6])
    play(driver)
    (shard,), random = driver.shards, np.random.default_rng(1)
    policy, common, population = (part := shard.experiments["hints"]).policy, part.state.common, part.members
    scores, ranks = random.normal(0.5, 1, 60), random.random(60)

    def learned(rows):
        memory = population.gather(policy.memory_fields, rows)
        ppm = policy.learn(common, Cohort(6, population["arm"][rows], scores[rows], ranks[rows], memory))
        tables = [ppm, policy.merits(common, memory), *memory.values()]
        return {row: [table[at].tobytes() for table in tables] for at, row in enumerate(rows)}

    groups = np.split(random.permutation(60), [1, 2, 2, 5, 13, 30])
    assert {row: bits for rows in groups for row, bits in learned(rows).items()} == learned(np.arange(60))


@pytest.mark.parametrize("bounds", [(0.05, 0.95), (0, 1), (0.1, 0.9), (0.125, 0.875)])
def test_probabilities_keep_to_the_bounds(settings, bounds):
    driver = Driver(**settings, bounds=bounds, caliper=0.05)
    play(driver)
    table = probabilities(driver.decisions)
    assert bounds[0] <= table.min() < bounds[0] + 0.01 and table.max() <= bounds[1]
    assert (np.rint(table * 1e6).sum(axis=1) == 1e6).all()


def test_arms_are_drawn_as_often_as_published(settings):
    driver = Driver(**settings)
    play(driver, 6, 1500 if "context" in settings else 800)  # Fewer of its probabilities are middling.
    decisions = [decision for decision in driver.decisions if decision["reason"] == "policy"]
    assert all(d["probability"] == d["probabilities"][d["arm"]] for d in decisions)
    table = probabilities(decisions)
    drawn = np.array([[d["arm"] == arm for arm in settings["arms"]] for d in decisions])
    for band in (table < 0.1, (table >= 0.1) & (table < 0.5), table >= 0.5):
        expected, sd = (table * band).sum(axis=0), np.sqrt((table * (1 - table) * band).sum(axis=0))
        assert band.sum() > 100
        assert (np.abs((drawn * band).sum(axis=0) - expected) <= 4 * sd).all()


@pytest.mark.parametrize(("unit", "offset"), [(1000, 0), (1e-4, 0), (1, -1e4), (1e97, 5e99)])
def test_the_unit_and_offset_of_responses_do_not_matter(settings, unit, offset):
    plain, changed = Driver(**settings, caliper=0.05), Driver(**settings, caliper=0.05)
    play(plain)
    play(changed, change=lambda values: values * unit + offset)
    assert [d["arm"] for d in changed.decisions] == [d["arm"] for d in plain.decisions]
    assert probabilities(changed.decisions) == pytest.approx(probabilities(plain.decisions), abs=1e-4)


AWKWARD = {
    "equal": lambda random, count: np.full(count, 7.0),
    "binary": lambda random, count: random.integers(2, size=count) * 1.0,
    "rare": lambda random, count: (random.random(count) < 0.04) * 1.0,
    "limits": lambda random, count: random.choice([-1e100, 0, 1e-9, 1e100], count),
    "any size": lambda random, count: random.uniform(-1, 1, count) * 10 ** random.uniform(-9, 100, count),
    "any unit": lambda random, count: random.uniform(-1, 1, count) * 10 ** random.uniform(-9, 100),
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_responses_give_probabilities_and_no_warning(settings, kind):
    random = np.random.default_rng(2)
    for individuals in (1, 2, 40):
        driver = Driver(**settings, min_ranked=1, caliper=0.01)
        play(driver, 8, individuals, lambda values: AWKWARD[kind](random, len(values)), present=1)
        table = probabilities(driver.decisions)
        assert len(table) == 8 * individuals
        assert table.min() >= 0.05 and table.sum(axis=1) == pytest.approx(1)
        assert all(0 <= merit <= 1 for merit in driver.profile("0").merits.values())


@pytest.mark.parametrize("extreme", [30, 1e100, -1e100])
def test_one_extreme_individual_hardly_moves_the_odds_of_199_others(settings, extreme):
    def probabilities_of_others(*first_values):
        simulator, random = Simulator(Experiment(**BASIC_SETTINGS | settings)), np.random.default_rng(3)
        population, rows = simulator.part.members, simulator.enroll(list(map(str, range(200)))).slots
        effects = random.normal(0, 1, (200, len(settings["arms"])))
        for _ in range(8):
            # The arms are imposed, so that the others' probabilities can differ only through the population.
            population["arm"][rows] = arms = random.integers(effects.shape[1], size=200)
            values = effects[rows, arms] + random.normal(0, 1, 200)
            simulator.send(rows[1:], values[1:])
            simulator.send(rows[: len(first_values)], np.array(first_values, float))
            simulator.close()
            yield population["ppm"][1:200] / 1e6

    moves = np.subtract(list(probabilities_of_others(extreme)), list(probabilities_of_others()))
    assert np.abs(moves).mean() < 0.01
    assert np.abs(moves.mean(axis=1)).max() < 0.02


def test_the_widest_caliper_keeps_everyone_as_far_as_the_bounds_allow(settings):
    last = play(Driver(**settings, caliper=1))
    staying = round(1 - 0.05 * (len(settings["arms"]) - 1), 6)
    assert {d["probabilities"][d["previous"]["arm"]] for d in last.values()} == {staying}


def test_a_caliper_holds_only_those_whom_no_arm_would_suit_clearly_better(settings):
    driver, held = Driver(**settings, caliper=0.1), Counter()
    for name, decision in play(driver, 4).items():
        merits = driver.profile(name).merits
        held[decision["reason"], max(merits.values()) - merits[decision["previous"]["arm"]] > 0.1] += 1
    assert held["caliper", False] and held["policy", True] and not held["caliper", True]


def test_those_held_out_or_overridden_teach_it_nothing(settings):
    def others(value):
        driver = Driver(**settings, holdout=0.3)
        play(driver, 0)
        driver.command("override", individual="5", arm="B")
        apart = {d["individual"] for d in driver.decisions if d["reason"] in ("holdout", "override")}
        assert "5" in apart and len(apart) > 5
        for period in range(3):
            driver.close({str(n): value if str(n) in apart else (n + period) % 7 for n in range(60)})
        assert not any(
            decision["switched"] for decision in driver.decisions[61:] if decision["individual"] in apart
        )
        return probabilities(driver.decisions).tolist()

    assert others(0) == others(1000)


def test_a_pause_or_a_discarded_period_teaches_it_nothing(settings):
    driver = Driver(**settings)
    play(driver, 3)

    def known():
        return driver.part.state.common, [driver.profile(str(n)).merits for n in range(60)]

    before, responses = known(), {str(n): n for n in range(60)}
    driver.close(responses, discard=True)
    driver.command("pause")
    assert {decision["reason"] for decision in driver.close(responses).values()} == {"paused"}
    assert known() == before


def test_someone_forgotten_returns_as_a_newcomer(settings):
    driver = Driver(**settings)
    play(driver)
    known = driver.profile("7").merits
    driver.send({"type": "forget", "individual": "7"})
    driver.send({"type": "enroll", "individual": "7"}, {"type": "enroll", "individual": "new"})
    assert driver.profile("7").merits == driver.profile("new").merits != known
