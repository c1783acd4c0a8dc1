"""The core against the per-event reference."""

import copy
from collections import Counter

import pytest

from tests.support import streams
from tests.support.driver import Driver
from tests.support.reference import Change, Event, check


def checked(settings, log):
    driver = Driver(**settings)
    settings = driver.settings
    driver.play(log)
    return check(settings, log, driver.decisions, driver.summaries, driver.fates)


def test_random_streams():
    fates, reasons = Counter(), Counter()
    for seed in range(36):
        reference = checked(streams.random_settings(seed), streams.random_log(seed))
        fates += reference.fates
        reasons += reference.reasons
    assert set(fates) == {"applied", "wrong_arm", "late", "repeat", "forgotten", "rejected"}
    assert set(reasons) == {"enrolled", "policy", "caliper", "unranked", "holdout"}


@pytest.mark.parametrize("seed", range(3))
def test_a_few_individuals_over_many_periods(seed):
    log = streams.random_log(seed, individuals=6, periods=120, events_per_period=40, forget=False)
    assert checked(streams.random_settings(seed, min_ranked=2), log).fates["repeat"] > 100


@pytest.mark.parametrize("seed", range(3))
def test_settings_that_change_on_the_way(seed):
    log = streams.random_log(seed)
    changes = {
        100: {"caliper": 0.1, "bounds": [0.2, 0.8]},
        300: {"range": [0, 1], "min_ranked": 20},
        500: {"caliper": None, "range": None, "min_ranked": 1},
    }
    for position, change in changes.items():
        log.insert(position, Change(log[position].timestamp_ms, change))
    checked(streams.random_settings(seed), log)


def test_algebra_log_by_day(shared_data):
    reference = checked({"measure": "mean", "caliper": 0.05}, streams.algebra_by_day(shared_data))
    assert reference.fates == {"applied": 129_998}
    assert len(reference.people) == 114


@pytest.mark.parametrize("measure", ["level", "mean", "sum"])
def test_quiz_log_by_week(shared_data, measure):
    reference = checked({"measure": measure}, streams.quizzes_by_week(shared_data))
    assert reference.fates == {"applied": 10_873}
    assert len(reference.people) == 186


@pytest.fixture(scope="module")
def honest():
    log = streams.random_log(1)
    return log, Driver().play(log)


PLANTED = {
    "response": lambda decisions, d: d["previous"].update(response=d["previous"]["response"] + 1e-4),
    "rank": lambda decisions, d: d["previous"].update(rank=d["previous"]["rank"] + 1e-4),
    "outcomes": lambda decisions, d: d["previous"].update(outcomes=99),
    "probabilities": lambda decisions, d: d["probabilities"].update(A=d["probabilities"]["A"] + 1e-4),
    "reason": lambda decisions, d: d.update(reason="caliper"),
    "switched": lambda decisions, d: d.update(switched=not d["switched"]),
    "lacks a decision": lambda decisions, d: decisions.remove(d),
    "without a cause": lambda decisions, d: decisions.append(d),
}


@pytest.mark.parametrize("complaint", PLANTED)
def test_the_reference_catches_a_planted_difference(honest, complaint):
    log, driver = honest
    decisions = copy.deepcopy(driver.decisions)
    last = {decision["individual"]: decision for decision in decisions}
    PLANTED[complaint](decisions, next(d for d in last.values() if d["reason"] == "policy"))
    with pytest.raises(AssertionError, match=complaint):
        check(driver.settings, log, decisions)


def test_the_reference_catches_wrong_counts(honest):
    log, driver = honest
    with pytest.raises(AssertionError, match="fates"):
        check(driver.settings, [*log, Event(b"", driver.now_ms)], driver.decisions, fates=driver.fates)
    summaries = copy.deepcopy(driver.summaries)
    summaries[-1]["arms"]["A"]["count"] += 1
    with pytest.raises(AssertionError, match=r"arms\.A\.count"):
        check(driver.settings, log, driver.decisions, summaries)
