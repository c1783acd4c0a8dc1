"""From outcomes to responses: the event contract, by example."""

import pytest

from tests.support.driver import Driver
from tests.support.reference import Event, iso
from tests.support.streams import DAY_MS

OTHER = {"A": "B", "B": "A"}


def response(driver, individual="u"):
    previous = driver.close()[individual]["previous"]
    return previous["response"], previous["outcomes"]


def switch(driver, individual="u"):
    """Closes periods until the individual changes arm."""
    for turn in range(200):
        if driver.close({individual: -turn, "rival": turn})[individual]["switched"]:
            return
    raise AssertionError("never switched")


@pytest.mark.parametrize(("measure", "expected"), [("mean", (12, 3)), ("sum", (36, 3)), ("level", (5, 2))])
def test_measures(measure, expected):
    driver = Driver(measure=measure)
    driver.send(*({"individual": "u", "value": value} for value in (10, 11, 15)))
    assert response(driver) == expected


def test_the_first_outcome_enrols_and_is_credited():
    driver = Driver()
    assert driver.outcome("u1", 0.8) == "applied"
    (decision,) = driver.decisions
    assert decision.pop("arm") in OTHER
    assert decision == {
        "individual": "u1",
        "period": 1,
        "probability": 0.5,
        "probabilities": {"A": 0.5, "B": 0.5},
        "reason": "enrolled",
        "switched": False,
        "previous": None,
        "experiment": "hints",
    }
    assert response(driver, "u1") == (0.8, 1)


def test_enrolling_twice_publishes_once_and_is_no_response():
    driver = Driver()
    enroll = {"type": "enroll", "individual": "u"}
    assert driver.send(enroll | {"attributes": {"grade": "4"}}, enroll) == {"applied": 2}
    assert len(driver.decisions) == 1
    assert driver.profile("u").attributes == {"grade": "4"}
    assert driver.close() == {}


def test_the_first_arm_does_not_depend_on_when_or_with_whom():
    names = [f"u{number}" for number in range(50)]
    early, late = Driver(), Driver(bounds=[0.3, 0.4])
    early.send(*({"individual": name, "value": 1} for name in names))
    late.close({"x": 1, "y": 2})
    late.send(*({"type": "enroll", "individual": name} for name in reversed(names)))
    assert list(map(early.arm, names)) == list(map(late.arm, names))
    assert late.decisions[-1]["period"] == 2


def test_an_integer_individual_means_its_digits():
    driver = Driver(measure="sum")
    driver.send(*({"individual": name, "value": 1} for name in (42, "42", "042")))
    assert {name: d["previous"]["response"] for name, d in driver.close().items()} == {"42": 2, "042": 1}


@pytest.mark.parametrize(
    ("value", "number"), [(True, 1), (False, 0), ("0.8", 0.8), (" -1e2 ", -100), (".5", 0.5), (3, 3)]
)
def test_spellings_of_a_value(value, number):
    driver = Driver()
    driver.outcome("u", value, type=None, arm=None, time=None, id=None, colour={"any": ["thing"]})
    assert response(driver) == (number, 1)


def test_range_includes_its_ends_and_a_rejection_enrols_nobody():
    driver = Driver(range=[0, 1])
    assert [driver.outcome("u", value) for value in (0, 1)] == ["applied", "applied"]
    assert [driver.outcome("v", value) for value in (-0.001, 1.001)] == ["rejected", "rejected"]
    assert list(driver.histories) == ["u"]


def test_an_uncredited_level_moves_the_baseline():
    driver = Driver(measure="level")
    driver.outcome("u", 10)
    assert driver.outcome("u", 12, arm=OTHER[driver.arm("u")]) == "wrong_arm"
    driver.outcome("u", 13)
    assert response(driver) == (1, 1)
    lifetime = driver.profile("u").lifetime
    assert (lifetime.total, lifetime.outcomes, lifetime.uncredited) == (3, 2, 1)


def test_a_baseline_alone_is_no_response_and_lasts_through_absence():
    driver = Driver(measure="level")
    assert driver.close({"u": 10}) == {}
    driver.close()
    driver.outcome("u", 14)
    assert response(driver) == (4, 1)


def test_a_level_dated_before_the_newest_changes_nothing():
    driver = Driver(measure="level")
    for value, time in [(10, 1000), (12, 3000), (99, 2000), (13, 3000)]:
        assert driver.outcome("u", value, time=time) == "applied"
    assert response(driver) == (3, 2)


def test_a_clock_years_ahead_does_not_freeze_a_level():
    driver = Driver(measure="level")
    driver.outcome("u", 10, time="2099-01-01T00:00:00Z")
    driver.outcome("u", 11)
    assert response(driver) == (1, 1)


@pytest.mark.parametrize(
    "spell", [iso, lambda ms: ms, lambda ms: ms / 1000, str], ids=["iso", "ms", "seconds", "quoted"]
)
def test_late_means_before_the_switch_and_without_an_arm(spell):
    driver = Driver()
    switch(driver)
    switched_ms, arm = driver.now_ms, driver.arm("u")
    assert driver.outcome("u", 100, time=spell(switched_ms - 1)) == "late"
    assert driver.outcome("u", 100, time=spell(switched_ms - 1), arm=OTHER[arm]) == "wrong_arm"
    assert driver.outcome("u", 1, time=spell(switched_ms - 1), arm=arm) == "applied"
    assert driver.outcome("u", 3, time=spell(switched_ms)) == "applied"
    assert response(driver) == (2, 2)
    assert driver.summaries[-1]["uncredited"] == {"wrong_arm": 1, "late": 1}


@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize(
    "time",
    [
        1_600_000_000_000_000,
        1_600_000_000_000_000_000,
        "1600000000000000",
        "2020-09-13T21:26:40+09:00[Asia/Seoul]",
        "2020-09-13 12:26:40 UTC",
        "2020-09-13 12:26:40 +0000 UTC",
    ],
)
def test_a_time_is_read_in_its_own_unit_and_spelling(time, alone):
    driver = Driver(measure="level")
    times = [time] if alone else [time, "2020-01-01T00:00:00Z"]
    driver.send(*({"individual": f"u{n}", "value": 1, "time": each} for n, each in enumerate(times)))
    assert driver.part.members["level_at_s"][0] == 1_600_000_000


@pytest.mark.parametrize("time", [202701020900, 20270102090000, "20270102090000", 20270102090000123])
def test_a_date_without_separators_is_not_taken_for_unix_time(time):
    driver = Driver()
    assert driver.outcome("u", 1, time=time) == "rejected"
    assert "without separators" in driver.rejected[0]["detail"]


def test_a_zone_is_honoured():
    driver = Driver(measure="level")
    driver.outcome("u", 10, time="2020-01-01T10:00:00Z")
    driver.outcome("u", 99, time="2020-01-01T10:30:00+01:00")
    driver.outcome("u", 11, time="2020-01-01T09:30:00-01:00")
    assert response(driver) == (1, 1)


def test_nothing_is_late_for_someone_who_never_switched():
    driver = Driver()
    driver.close({"u": 1})
    assert driver.outcome("u", 1, time=0) == "applied"


def test_only_uncredited_outcomes_are_no_response():
    driver = Driver()
    driver.send({"type": "enroll", "individual": "u"})
    driver.outcome("u", 5, arm=OTHER[driver.arm("u")])
    assert driver.close() == {}
    assert driver.profile("u").lifetime.total == 5


def test_an_id_counts_once_for_each_individual_across_boundaries():
    driver = Driver()
    assert [driver.outcome(name, 1, id=7) for name in "uvu"] == ["applied", "applied", "repeat"]
    driver.close()
    assert driver.outcome("u", 1, id="7") == "repeat"
    assert driver.close() == {}


def upload(driver, ids):
    return driver.send(*({"individual": "u", "value": 1, "id": number} for number in ids))


@pytest.mark.parametrize("size", [60, 70, 5000])
def test_a_retried_upload_counts_once_even_after_other_events_and_a_long_absence(size):
    driver = Driver()
    assert upload(driver, range(size)) == {"applied": size}
    driver.close()
    driver.restart()
    driver.now_ms += 90 * DAY_MS
    assert upload(driver, range(-size, 0)) == {"applied": size}
    assert upload(driver, range(size)) == {"repeat": size}


def test_the_id_window_holds_10000_and_a_repeat_does_not_refresh_it():
    driver = Driver()
    upload(driver, range(10_000))
    fates = [driver.outcome("u", 1, id=number) for number in (0, 10_000, 1, 0)]
    assert fates == ["repeat", "applied", "repeat", "applied"]


def test_ids_older_than_a_week_of_activity_go_but_for_the_last_64():
    driver = Driver()
    upload(driver, range(100))
    for days, event_id in [(7, "a"), (1, "b")]:
        driver.now_ms += days * DAY_MS
        upload(driver, [event_id])
    assert upload(driver, range(100)) == {"repeat": 100}
    driver.now_ms += DAY_MS
    upload(driver, ["c"])
    assert [driver.outcome("u", 1, id=number) for number in (38, 37)] == ["repeat", "applied"]


def test_memory_follows_the_ids_that_were_sent():
    driver = Driver()
    driver.send(*({"individual": f"v{number}", "value": 1} for number in range(1000)))
    upload(driver, range(3))
    population = driver.shards[0].population
    assert sum(map(len, population["ids"][: population.size])) == 30


def test_neither_an_empty_id_nor_a_rejected_one_is_remembered():
    driver = Driver(range=[0, 1])
    assert [driver.outcome("u", 1, id="") for _ in range(2)] == ["applied", "applied"]
    assert [driver.outcome("u", value, id="e") for value in (2, 1)] == ["rejected", "applied"]


def test_state_grows_with_individuals_and_not_with_events():
    sizes = []
    for ids, events in [(False, 1), (False, 10_000), (True, 10_000), (True, 12_000)]:
        driver = Driver()
        driver.send(*({"individual": "u", "value": 1, "id": n if ids else None} for n in range(events)))
        driver.checkpoint()
        sizes.append(len(driver.stores[0][b"u"]))
        assert response(driver) == (1, events)
    assert sizes[0] == sizes[1] < sizes[2] == sizes[3]


def test_an_event_on_the_wrong_shard_is_rejected():
    driver = Driver(shards=4)
    keys = [b"%d" % number for number in range(40)]
    driver.play([Event(b'{"individual": "u", "value": 1}', 1, key) for key in keys])
    assert {rejection["reason"] for rejection in driver.rejected} == {"wrong_partition"}
    assert len(driver.decisions) == 1
    assert response(driver) == (1, len(keys) - len(driver.rejected))
