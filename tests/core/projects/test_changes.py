"""What each change of settings does to a running experiment, and which changes are refused."""

import json
import random
from collections import Counter

import pytest

from tests.support.driver import Driver, settings_of
from tests.support.projects import METRICS, exposure, members_of, tables_of

CROWD = [f"u{number}" for number in range(300)]


def pooled(arms, shards=1, **more):
    return tables_of(shards, hints={"arms": list(arms), "policy": "pooled", "holdout": 0.2} | more)


def started(tables):
    driver = Driver(tables)
    driver.send(*(exposure(name, hints="A") for name in CROWD))
    return driver


def current(driver):
    return {decision["individual"]: decision for decision in driver.decisions}


def run(driver, periods, best):
    """Returns the last period's decisions."""
    rng = random.Random(len(driver.decisions))
    for _ in range(periods):
        values = {
            name: rng.random() / 2 + (d["arm"] == best) / 2 for name, d in sorted(current(driver).items())
        }
        driver.send(*({"individual": name, "values": {"correct": x}} for name, x in values.items()))
        decisions = driver.close(experiment="hints")
    return decisions


def mean_probability(decisions, arm):
    learners = [each["probabilities"][arm] for each in decisions.values() if each["reason"] == "policy"]
    return sum(learners) / len(learners)


def test_an_arm_is_added_at_the_next_boundary_and_learning_is_kept():
    driver = started(pooled("AB"))
    run(driver, 4, best="B")
    assert not driver.apply(pooled("ABC"))
    assert {driver.look_up(f"new {number}")["hints"] for number in range(30)} == {"A", "B"}
    driver.restart()
    decisions = run(driver, 1, best="B")
    assert mean_probability(decisions, "B") > 3 * mean_probability(decisions, "A")
    assert {driver.look_up(f"new {number}")["hints"] for number in range(30)} == {"A", "B", "C"}
    decisions = run(driver, 8, best="C")
    assert mean_probability(decisions, "C") > 0.6
    assert {each["arm"] for each in decisions.values() if each["reason"] == "holdout"} == {"A", "B"}


def test_whoever_is_on_a_removed_arm_is_drawn_again_at_once():
    driver = started(pooled("ABC"))
    held_out = {name for name, d in current(driver).items() if (d["arm"], d["reason"]) == ("B", "holdout")}
    run(driver, 4, best="C")
    driver.command("override", experiment="hints", individual="u0", arm="B")
    were_on_it = {name for name, decision in current(driver).items() if decision["arm"] == "B"}
    redrawn = driver.apply(pooled("AC"))
    assert held_out and set(redrawn) == were_on_it
    assert {(each["arm"], each["switched"]) for each in redrawn.values()} == {("A", True), ("C", True)}
    assert not any(driver.profile(name, "hints").holdout for name in held_out)

    driver.reload()
    driver.send({"individual": "u1", "values": {"correct": 1}, "arms": {"hints": "B"}})
    assert driver.fates_of("hints")["wrong_arm"] == 1
    decisions = run(driver, 1, best="C")
    for each in decisions.values():  # The holdout keeps the probabilities of its one draw.
        assert set(each["probabilities"]) == set("ABC" if each["reason"] == "holdout" else "AC")
    assert mean_probability(decisions, "C") > 0.7


def test_a_holdout_member_whose_override_is_cleared_has_the_probabilities_of_their_draw():
    driver = Driver(pooled("ABCD", holdout=0.9))
    for arms in ("ABCD", "ABD", "AD"):  # All in one period.
        driver.apply(pooled(arms, holdout=0.9))
        driver.send(*(exposure(f"{arms} {number}", hints="A") for number in range(20)))
        driver.restart()
    held_out = {name: each for name, each in current(driver).items() if each["reason"] == "holdout"}
    assert {round(each["probability"], 3) for each in held_out.values()} == {0.25, 0.333, 0.5}
    driver.reload()
    for name, first in held_out.items():
        driver.command("override", experiment="hints", individual=name, arm="A")
        again = driver.command("override", experiment="hints", individual=name, arm=None)[name]
        assert (again["arm"], again["probabilities"]) == (first["arm"], first["probabilities"])


def test_a_new_policy_holds_from_the_next_boundary_and_keeps_arms_holdout_and_overrides():
    driver = started(pooled("AB", policy="rita"))
    run(driver, 2, best="B")
    driver.command("override", experiment="hints", individual="u0", arm="A")
    before = current(driver)
    assert not driver.apply(pooled("AB"))
    assert driver.part_of("hints").experiment.policy == "rita"
    driver.restart()
    after = run(driver, 4, best="B")
    assert driver.part_of("hints").experiment.policy == "pooled"
    kept = [name for name, decision in before.items() if decision["reason"] in ("holdout", "override")]
    assert all(current(driver)[name][key] == before[name][key] for name in kept for key in ("arm", "reason"))
    assert mean_probability(after, "B") > 0.7


def test_changes_of_arms_give_the_same_decisions_on_any_number_of_shards():
    found = []
    for shards in (1, 2, 4):
        driver = started(pooled("AB", shards, policy="rita"))
        for arms in ("AB", "ABC", "AC", "ACDE"):
            driver.apply(pooled(arms, shards))
            run(driver, 2, best=arms[-1])
        assert not driver.rejected
        found.append(current(driver))
    assert found[0] == found[1] == found[2]


def test_off_outranks_overrides_and_the_end_and_on_gives_everyone_their_arm_back():
    driver = started(pooled("AB"))
    driver.command("end", experiment="hints", arm="B")
    driver.command("off", experiment="hints")
    assert driver.command("override", experiment="hints", individual="u0", arm="B")["u0"]["reason"] == "off"
    for name in ("u0", "u1", "a stranger"):
        arm = driver.look_up(name)["hints"]
        assert (arm, arm.reason, arm.probability) == ("A", "off", None)
    back = driver.command("on", experiment="hints")
    assert Counter((d["arm"], d["reason"]) for d in back.values()) == {
        ("B", "ended"): 299,
        ("B", "override"): 1,
    }


def test_after_the_end_anyone_eligible_gets_the_final_arm():
    driver = Driver(tables_of(hints={"traffic": 0, "eligible": {"course": "fr"}}))
    driver.command("end", experiment="hints", arm="B")
    answers = (driver.look_up("u1", course=course)["hints"] for course in ("fr", "es"))
    assert [(arm, arm.reason) for arm in answers] == [("B", "ended"), ("A", "ineligible")]


def test_removing_an_ended_experiment_frees_its_state_and_keeps_its_name():
    driver, never = Driver(tables_of(hints={}, other={})), Driver(tables_of(other={}))
    for each in (driver, never):
        each.send(*(exposure(name, hints="A", other="A") for name in CROWD))
    driver.command("end", experiment="hints", arm="A")
    driver.apply(tables_of(other={}))
    driver.restart()
    assert driver.look_up("u1") == never.look_up("u1")
    assert len(driver.stores[0][b"u1"]) == len(never.stores[0][b"u1"])
    driver.apply(tables_of(hints={}, other={}))
    assert "its report keeps that name" in driver.rejected.pop()["detail"]
    assert members_of(driver, "other") == set(CROWD)


def test_a_guardrail_is_summed_under_any_arm_and_teaches_nothing():
    driver = started(tables_of(hints={}))
    driver.apply(tables_of(hints={"guardrails": ["errors"]}))
    driver.send(*({"individual": "u1", "values": {"errors": 2}, "arms": {"hints": arm}} for arm in "AB"))
    driver.restart()
    assert not driver.close(experiment="hints")
    assert driver.profile("u1", "hints").guardrails["errors"].total == 4


def test_the_end_cancels_a_change_of_arms_and_policy_that_was_waiting():
    driver = started(pooled("AB", policy="rita"))
    run(driver, 3, best="B")
    driver.apply(pooled("ABC"))
    final = driver.command("end", experiment="hints", arm="best")
    driver.apply(pooled("ABC", traffic=0.5))
    driver.close(experiment="hints")
    timeline = driver.shards[0].timeline
    assert not driver.rejected and timeline.coming(timeline.of("hints")) is None
    assert (timeline.of("hints").arm_names, timeline.of("hints").experiment.policy) == (("A", "B"), "rita")
    again = driver.command("end", experiment="hints", arm="best")
    assert all(again[name]["arm"] == final[name]["arm"] for name in CROWD)
    driver.apply(pooled("AB"))
    assert "its policy cannot change" in driver.rejected.pop()["detail"]


def test_a_metric_that_was_removed_comes_back_only_as_it_was():
    driver = Driver(tables_of(hints={}))
    kept = {"correct": METRICS["correct"]}
    driver.apply(tables_of(1, kept, hints={}))
    driver.restart()
    driver.apply(tables_of(1, kept | {"rating": {"measure": "sum"}}, hints={}))
    assert "the metric rating began with 'level'" in driver.rejected.pop()["detail"]
    driver.apply(tables_of(hints={}))
    assert not driver.rejected


def test_a_change_of_policy_stays_in_the_log_however_much_follows():
    driver = Driver(pooled("AB", policy="rita"))
    driver.apply(pooled("AB"))
    driver.close(experiment="hints")
    for command in ["pause", "resume"] * 40:
        driver.command(command, experiment="hints")
    log = driver.part_of("hints").lifecycle.log
    assert (len(log), log[0].what, log[-1].what) == (50, "policy", "resume")


@pytest.mark.parametrize("entered_before", [True, False])
def test_a_level_from_before_off_that_arrives_after_on_is_no_baseline(entered_before):
    driver = Driver(measure="level")
    if entered_before:
        driver.outcome("u1", 5)
    before_s = (driver.now_ms + 500) / 1000
    driver.command("off")
    driver.command("on")
    driver.outcome("u1", 10, time=before_s)
    driver.outcome("u1", 50)
    assert driver.close({"u1": 51})["u1"]["previous"]["response"] == 1


@pytest.mark.parametrize("later_windows", [0, 1, 60])
def test_an_outcome_dated_in_any_time_off_is_not_counted(later_windows):
    driver = Driver()
    driver.outcome("u1", 1)
    before_s = (driver.now_ms + 500) / 1000
    for _ in range(1 + later_windows):
        driver.command("off")
        driver.command("on")
    driver.restart()
    arm, last_on_s = driver.arm("u1"), driver.now_ms / 1000
    times_s = (before_s, before_s + 1, last_on_s - 1.5, last_on_s - 0.5)
    fates = [driver.outcome("u1", 1, arm=arm, time=time_s) for time_s in times_s]
    assert fates == ["applied", "off", "applied", "off"]
    assert len(driver.part.lifecycle.off_windows) <= 50


MAPPED = {"topic": "t", "fields": {"individual": "u"}, "metrics": {"correct": {"value": 1}}}


@pytest.mark.parametrize(
    "fields",
    [
        {"ranges": {"other": [[0, 10**30]]}},
        {"source": MAPPED | {"where": {"school": 10**30}}},
        {"retention_days": -1},
        {"retention_days": 1e308},
    ],
)
def test_settings_that_a_worker_could_not_store_or_follow_are_rejected(fields):
    driver = Driver(tables_of(hints={}))
    driver.command("settings", **json.loads(settings_of(tables_of(hints={})).encode()) | fields)
    driver.restart()
    assert [each["reason"] for each in driver.rejected] == ["invalid_field"]


def test_each_experiment_counts_its_own_periods():
    driver = Driver(tables_of(a={}))
    driver.close(experiment="a")
    driver.apply(tables_of(a={}, b={}))
    driver.close(experiment="*")
    assert [(each["experiment"], each["period"]) for each in driver.summaries] == [
        ("a", 1),
        ("a", 2),
        ("b", 1),
    ]
    driver.close(experiment="*", period=2)
    driver.close()
    assert [each["reason"] for each in driver.rejected] == ["invalid_field", "unknown_experiment"]


REFUSED = {
    "is the default arm, which cannot go": pooled("BC"),
    "in another order": pooled("ACB"),
    "cannot serve": pooled("AD"),
    "the layer x has 40.00% left": tables_of(
        hints=pooled("ABC")["experiments"]["hints"], a={"layer": "x", "traffic": 0.6}, b={"layer": "x"}
    ),
    "has not ended": tables_of(other={}),
    "`stream-rita end --arm ARM --experiment hints`": tables_of(other={}),
    "metric is 'errors'": pooled("ABC", metric="errors"),
    "salt is": pooled("ABC", salt="new"),
    "holdout is": pooled("ABC", holdout=0.3),
    "layer is": pooled("ABC", layer="x"),
    "measure is": pooled("ABC") | {"metrics": METRICS | {"correct": {"measure": "sum"}}},
    "goal is": pooled("ABC") | {"metrics": METRICS | {"errors": {"measure": "sum"}}},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refused_change_names_its_cause_and_changes_nothing(cause):
    driver = Driver(pooled("ABC"))
    before = driver.shards[0].timeline.in_force
    driver.apply(REFUSED[cause])
    assert cause in driver.rejected.pop()["detail"]
    assert driver.shards[0].timeline.in_force == before


def test_a_project_can_be_as_large_as_its_limits_and_no_larger():
    metrics = {f"m{number}": {"measure": "sum"} for number in range(100)}
    designs = {f"e{number}": {"metric": f"m{number % 100}"} for number in range(500)}
    driver = Driver(tables_of(1, metrics, **designs))
    driver.apply(tables_of(1, metrics, **designs))
    driver.send(exposure("u1", **dict.fromkeys(designs, "A")))
    assert len(driver.decisions) == len(driver.look_up("u1")) == 500
    with pytest.raises(ValueError, match="at most 500 experiments"):
        settings_of(tables_of(1, metrics, **designs, more={"metric": "m0"}))
    with pytest.raises(ValueError, match="at most 100 metrics"):
        settings_of(tables_of(1, metrics | METRICS))
