"""Who enters an experiment: exposures, `eligible`, `traffic` and layers, in workers and lookups alike."""

from collections import Counter

import pytest

from tests.support.driver import Driver
from tests.support.projects import exposure, members_of, tables_of

CROWD = [f"u{number}" for number in range(2000)]


def expose_all(driver, *experiments, individuals=CROWD):
    driver.send(*(exposure(name, **dict.fromkeys(experiments, "A")) for name in individuals))


def test_an_outcome_counts_only_from_the_exposure_on():
    driver, outcome = Driver(tables_of(hints={})), {"individual": "u1", "values": {"correct": 1}}
    driver.send(outcome, exposure("u1", hints="A"), outcome)
    assert driver.fates_of("hints") == {"outside": 1, "applied": 2}
    assert driver.part_of("hints").state.outside == {"unexposed": 1}
    assert driver.close(experiment="hints")["u1"]["previous"]["outcomes"] == 1


@pytest.mark.parametrize("shards", [1, 4])
def test_a_lookup_gives_a_newcomer_what_the_worker_then_decides(shards):
    designs = {
        "all": {"holdout": 0.3},
        "some": {"traffic": 0.4, "layer": "x", "default": "B"},
        "others": {"traffic": 0.4, "layer": "x", "arms": ["A", "B", "C"], "policy": "pooled"},
        "french": {"eligible": {"course": "fr", "grade": [4, 5]}},
    }
    driver, reasons = Driver(tables_of(shards, **designs)), Counter()
    for number, name in enumerate(CROWD[:100]):
        context = [{"course": "fr", "grade": "4"}, {"course": "es", "grade": 4}, {"course": "fr"}][number % 3]
        before, start = driver.look_up(name, **context), len(driver.decisions)
        driver.send(exposure(name, **before) | {"attributes": context})
        decided = {
            d["experiment"]: (d["arm"], d["probability"], d["reason"]) for d in driver.decisions[start:]
        }
        inside = {key: (arm, arm.probability, arm.reason) for key, arm in before.items() if arm.probability}
        assert decided == inside
        assert driver.look_up(name) == before
        assert before["some"].probability or before["some"] == "B"
        reasons.update(arm.reason for arm in before.values())
    assert reasons["ineligible"] == 66
    assert set(reasons) == {"enrolled", "holdout", "traffic", "ineligible"}


def test_attributes_merge_on_an_exposure_and_a_plain_enrolment_replaces_them():
    driver = Driver(tables_of(other={}, hints={"eligible": {"course": "fr", "paid": True}}))
    driver.send({"type": "enroll", "individual": "u1", "attributes": {"course": "fr"}})
    assert driver.look_up("u1")["hints"].reason == "ineligible"
    assert driver.look_up("u1", paid=True)["hints"].reason == "enrolled"
    driver.send(exposure("u1", other="A") | {"attributes": {"paid": True}})
    assert driver.look_up("u1")["hints"].reason == "enrolled"
    assert driver.look_up("u1", course="es")["hints"].reason == "ineligible"
    driver.send({"type": "enroll", "individual": "u1", "attributes": {"paid": True}})
    assert driver.look_up("u1")["hints"].reason == "ineligible"


def test_a_ramp_lets_more_in_and_lowering_it_puts_nobody_out():
    driver, seen = Driver(tables_of(hints={"traffic": 0})), []
    for traffic in (0.1, 0.5, 0.2):
        driver.apply(tables_of(hints={"traffic": traffic}))
        expose_all(driver, "hints")
        seen.append(members_of(driver, "hints"))
    assert seen[0] < seen[1] == seen[2]
    assert [len(each) for each in seen[:2]] == pytest.approx([200, 1000], abs=60)
    assert driver.look_up(min(seen[1] - seen[0]))["hints"].reason == "enrolled"
    expose_all(driver, "hints", individuals=[f"new {name}" for name in CROWD])
    assert len(members_of(driver, "hints") - seen[1]) == pytest.approx(400, abs=60)


def test_nobody_is_in_two_running_experiments_of_a_layer():
    def layer(**traffic):
        return tables_of(**{name: {"layer": "x", "traffic": share} for name, share in traffic.items()})

    driver = Driver(layer(a=0.3, b=0.2))
    for shares in ({"a": 0.3, "b": 0.2}, {"a": 0.1, "b": 0.4}, {"c": 0.2, "a": 0.4, "b": 0.4}):
        driver.apply(layer(**shares))
        expose_all(driver, "a", "b", "c")
    a, b, c = (members_of(driver, name) for name in "abc")
    assert not driver.rejected
    assert len(a) + len(b) + len(c) == len(a | b | c) == len(CROWD)

    driver.apply(layer(a=0.1, b=0.4, c=0.2, d=0.3))  # Those who entered `a` at 40% are still in it.
    assert "the layer x has 0.00% left" in driver.rejected.pop()["detail"]
    driver.command("end", experiment="a", arm="A")
    driver.apply(layer(a=0.1, b=0.4, c=0.2, d=0.4))
    expose_all(driver, "d")
    assert members_of(driver, "d") == a


def test_traffic_is_independent_of_the_arm_the_holdout_and_other_experiments():
    driver = Driver(tables_of(a={"traffic": 0.5, "holdout": 0.5}, b={"traffic": 0.5}))
    expose_all(driver, "a", "b")
    cells = Counter((d["arm"], d["reason"]) for d in driver.decisions if d["experiment"] == "a")
    assert list(cells.values()) == pytest.approx([250] * 4, abs=50)
    assert len(members_of(driver, "a") & members_of(driver, "b")) == pytest.approx(500, abs=60)


def test_outsiders_who_were_shown_another_arm_are_counted():
    driver = Driver(tables_of(hints={"traffic": 0}))
    driver.send(exposure("u1", hints="A"), exposure("u2", hints="B"))
    state = driver.part_of("hints").state
    assert (state.outside, state.misexposed, driver.decisions) == ({"traffic": 2}, 1, [])


def test_an_override_gives_an_outsider_the_arm_without_entering_them():
    driver = Driver(tables_of(hints={"traffic": 0}))
    assert driver.command("override", experiment="hints", individual="u1", arm="B")["u1"]["arm"] == "B"
    driver.restart()
    driver.send({"individual": "u1", "values": {"correct": 1}, "arms": {"hints": "B"}})
    assert driver.look_up("u1")["hints"] == "B"
    assert driver.fates_of("hints") == {"outside": 1}
    assert not driver.close(experiment="hints")
    assert driver.summaries[0]["enrolled"] == 0
    cleared = driver.command("override", experiment="hints", individual="u1", arm=None)["u1"]
    assert (cleared["arm"], cleared["reason"], cleared["switched"]) == ("A", "outside", True)
    assert driver.look_up("u1")["hints"].reason == "traffic"


def test_forgetting_covers_later_experiments_and_only_a_plain_enrolment_lifts_it():
    driver = Driver(tables_of(a={}))
    driver.send(exposure("u1", a="A"), {"type": "forget", "individual": "u1"})
    driver.apply(tables_of(a={}, b={}))
    driver.send(exposure("u1", a="A", b="A"))
    driver.send(exposure("u1"))  # An app may log its empty set of arms, for someone who is in no experiment.
    assert driver.fates_of("b") == {"forgotten": 2}
    driver.send({"type": "enroll", "individual": "u1"}, exposure("u1", b="A"))
    assert members_of(driver, "b") == {"u1"}
    assert driver.profile("u1", "a") is None


def test_a_bad_entry_costs_only_its_own_metric_or_experiment():
    driver = Driver(tables_of(a={}, b={"metric": "errors"}, c={"metric": "errors"}))
    arms = {"a": "A", "b": driver.look_up("u1")["b"], "c": "Z", "another flag": "on"}
    driver.send({"individual": "u1", "values": {"correct": 7, "errors": 2, "other": "x"}, "arms": arms})
    assert [driver.fates_of(name) for name in "abc"] == [{"rejected": 1}, {"applied": 1}, {"rejected": 1}]
    assert {each["reason"] for each in driver.rejected} == {"out_of_range", "unknown_arm"}
    driver.send({"individual": "u1", "values": {"other": 1}})
    assert driver.rejected[-1]["reason"] == "missing_field"


def test_an_id_is_a_repeat_only_within_one_metric():
    driver = Driver(tables_of(a={"enroll": "outcome"}, b={"enroll": "outcome", "metric": "errors"}))
    for values in ({"correct": 1}, {"errors": 1}, {"correct": 1, "errors": 1}):
        driver.send({"individual": "u1", "id": "lesson-1", "values": values})
    assert driver.fates_of("a") == driver.fates_of("b") == {"applied": 1, "repeat": 1, "unrelated": 1}
