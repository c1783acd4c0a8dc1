"""Boundaries, operator commands and the holdout."""

from collections import Counter

import pytest

from stream_rita.core.events.commands import Settings
from stream_rita.core.events.timeline import timeline_of
from stream_rita.core.records import Record
from stream_rita.core.settings import Experiment
from stream_rita.core.state.explaining import why_of
from tests.support.driver import BASIC_SETTINGS, Driver
from tests.support.reference import Event

OTHER = {"A": "B", "B": "A"}
CLASS = {f"u{number}": number for number in range(40)}
KNOWS_NOTHING = {"A": 0.5, "B": 0.5}


@pytest.fixture(params=[1, 4], ids=["1 shard", "4 shards"])
def start(request):
    return lambda **settings: Driver(shards=request.param, **settings)


def brief(decision):
    return decision["arm"], decision["probability"], decision["reason"]


def kinds(decisions):
    return {(d["reason"], d["probability"], d["switched"]) for d in decisions.values()}


def reasons_rejected(driver):
    return [rejection["reason"] for rejection in driver.rejected]


def holdout_of(driver):
    return {
        name: history[0]["arm"] for name, history in driver.histories.items() if driver.profile(name).holdout
    }


def test_boundaries_by_period(start):
    driver = start()
    for period in (1, 1, 3, 2, None, 2):
        driver.close(period=period)
    assert [summary["period"] for summary in driver.summaries] == [1, 2, 3]
    assert reasons_rejected(driver) == ["future_period"]
    assert driver.rejected[0]["topic"] == "hints.control"


def test_boundaries_by_time(start):
    driver = start()
    for time in (1000, 1000, 999, 1001):
        driver.close(time=time)
    assert (len(driver.summaries), driver.rejected) == (2, [])
    driver.close(time=driver.now_ms + 1000 + 300_001)
    assert (len(driver.summaries), reasons_rejected(driver)) == (2, ["future_time"])
    driver.close(time=driver.now_ms + 1000 + 300_000)
    driver.close()  # Its timestamp is before the last boundary's time, but it names none.
    assert len(driver.summaries) == 4


def test_a_boundarys_time_dates_its_switches():
    driver = Driver()
    mover = next(name for name, d in driver.close(CLASS, time=5000).items() if d["switched"])
    assert [driver.outcome(mover, 1, time=time) for time in (4999, 5000)] == ["late", "applied"]


@pytest.mark.parametrize(
    "change",
    [
        {"name": "other"},
        {"arms": ["B", "A"]},
        {"measure": "sum"},
        {"salt": "other"},
        {"goal": "minimize"},
        {"holdout": 0.1},
        {"shards": 2},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_fixed_setting_cannot_change(change):
    driver = Driver()
    driver.command("settings", experiment=BASIC_SETTINGS | change)
    driver.close()
    assert reasons_rejected(driver) == ["fixed_setting"]
    assert driver.rejected[0]["detail"].startswith(next(iter(change)))
    assert driver.part.experiment == Experiment(**BASIC_SETTINGS)


def test_the_first_recorded_settings_hold_from_the_start():
    recorded, ours = (Experiment(**BASIC_SETTINGS, caliper=caliper) for caliper in (0.1, 0.2))
    values = [
        b"junk",
        b'{"type": "boundary"}',
        Settings(experiment=recorded).encode(),
        Settings(experiment=ours).encode(),
    ]
    timeline = timeline_of(
        [Record(0, offset, 1000, value) for offset, value in enumerate(values)], Settings(experiment=ours)
    )
    assert (timeline.of(None).period, timeline.of(None).experiment, timeline.coming(timeline.of(None))) == (
        2,
        recorded,
        ours,
    )


def test_a_pause_publishes_responses_and_learns_nothing(start):
    driver = start()
    assert driver.command("pause") == {}
    decisions = driver.close(CLASS)
    assert kinds(decisions) == {("paused", 1, False)}
    assert {name: d["previous"]["response"] for name, d in decisions.items()} == CLASS
    assert driver.profile("u39").merits == KNOWS_NOTHING
    assert (driver.summaries[0]["status"], driver.summaries[0]["ranked"]) == ("paused", 0)

    driver.command("resume")
    resumed, never_paused = driver.close(CLASS), start().close(CLASS)
    assert all(resumed[name]["probabilities"] == never_paused[name]["probabilities"] for name in CLASS)


def test_an_override_is_published_at_once_and_drops_the_open_response(start):
    driver = start()
    driver.outcome("u", 5)
    arm = OTHER[driver.arm("u")]
    decision = driver.command("override", individual="u", arm=arm)["u"]
    assert (*brief(decision), decision["period"], decision["switched"]) == (arm, 1, "override", 1, True)
    assert driver.outcome("u", 5, time=driver.now_ms - 1) == "late"
    assert "u" not in driver.close(CLASS)
    assert driver.profile("u").lifetime.total == 10


def test_someone_overridden_stays_put_and_out_of_the_ranking_until_cleared(start):
    driver = start()
    driver.command("override", individual=7, arm="B")
    decision = driver.close(CLASS | {"7": -1})["7"]
    assert brief(decision) == ("B", 1, "override")
    assert (decision["previous"]["response"], decision["previous"]["rank"]) == (-1, None)
    assert driver.summaries[0]["ranked"] == 40

    assert brief(driver.command("override", individual="7", arm=None)["7"]) == ("B", 1, "released")
    assert driver.close(CLASS | {"7": -1})["7"]["probabilities"] == {"A": 0.95, "B": 0.05}


def test_the_hint_for_clearing_an_override_names_the_experiment():
    driver = Driver(name="tone")
    driver.command("override", individual="u1", arm="B")
    assert "`stream-rita override ID --clear --experiment tone`" in why_of(driver.profile("u1"))


def test_clearing_no_override_does_nothing(start):
    driver = start()
    driver.outcome("u", 1)
    assert driver.command("override", individual="u", arm=None) == {}
    assert driver.command("override", individual="stranger", arm=None) == {}
    assert driver.close()["u"]["previous"]["response"] == 1


def test_an_override_outranks_pause_discard_and_end(start):
    driver = start()
    driver.command("override", individual="u", arm="A")
    driver.command("pause")
    assert brief(driver.close({"u": 1})["u"]) == ("A", 1, "override")
    assert brief(driver.close({"u": 1}, discard=True)["u"]) == ("A", 1, "override")
    assert driver.command("end", arm="B") == {}
    assert brief(driver.close({"u": 1})["u"]) == ("A", 1, "override")
    assert brief(driver.command("override", individual="u", arm=None)["u"]) == ("B", 1, "ended")


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (b'{"type": "override", "individual": "u", "arm": "C"}', "unknown_arm"),
        (b'{"type": "override", "individual": "u", "amr": "A"}', "missing_field"),
        (b'{"type": "end", "arm": "C"}', "unknown_arm"),
        (b'{"type": "boundary", "period": 0}', "invalid_field"),
        (b'{"type": "boundary", "time": "2020-01-01"}', "invalid_field"),
        (b'{"type": "settings", "experiment": {}}', "invalid_field"),
        (b'{"type": "explode"}', "invalid_field"),
        (b"{}", "missing_field"),
        (b"", "invalid_json"),
    ],
)
def test_a_bad_command_is_rejected_once_and_changes_nothing(start, command, reason):
    driver = start()
    assert driver.command(command) == {}
    assert reasons_rejected(driver) == [reason]
    assert driver.close(CLASS) == start().close(CLASS)


def test_a_discarded_period_teaches_nothing(start):
    driver = start()
    decisions = driver.close(CLASS, discard=True)
    assert kinds(decisions) == {("discarded", 1, False)}
    assert {(d["previous"]["response"], d["previous"]["rank"]) for d in decisions.values()} == {(None, None)}
    profile = driver.profile("u39")
    assert (profile.merits, profile.lifetime.outcomes) == (KNOWS_NOTHING, 0)
    assert driver.summaries[0]["status"] == "discarded"
    assert driver.close({"u39": 1})["u39"]["previous"]["response"] == 1


def test_levels_take_a_new_baseline_after_a_discard(start):
    driver = start(measure="level")
    driver.close({"u": 10, "absent": 10})
    driver.close({"u": 9999}, discard=True)
    assert driver.close({"u": 20, "absent": 20}) == {}
    assert {d["previous"]["response"] for d in driver.close({"u": 21, "absent": 21}).values()} == {1}


def test_the_end_reaches_absentees_holdout_and_newcomers(start):
    driver = start(holdout=0.3)
    driver.close(CLASS)
    assert holdout_of(driver)
    driver.outcome("u1", 1)
    decisions = driver.command("end", arm="B")
    assert decisions.keys() == CLASS.keys()
    assert {(*brief(d), d["period"]) for d in decisions.values()} == {("B", 1, "ended", 2)}
    assert driver.close() == {}

    driver.outcome("newcomer", 1)
    assert brief(driver.decisions[-1]) == ("B", 1, "ended")
    driver.command("resume")
    assert kinds(driver.close(CLASS)) == {("ended", 1, False)}
    assert (driver.summaries[-1]["status"], driver.summaries[-1]["arms"]["B"]["enrolled"]) == ("ended", 41)


def test_ending_on_best_gives_each_their_own_best_arm(start):
    driver = start()
    suits = {name: "A" if number < 10 else "B" for name, number in CLASS.items()}
    driver.send(*({"type": "enroll", "individual": name} for name in [*CLASS, "absent"]))
    for _ in range(30):
        driver.close({name: driver.arm(name) == arm for name, arm in suits.items()})
    decisions = driver.command("end", arm="best")
    assert {name: d["arm"] for name, d in decisions.items()} == suits | {"absent": "B"}
    driver.outcome("newcomer", 1)
    assert brief(driver.decisions[-1]) == ("B", 1, "ended")


@pytest.mark.parametrize("by", ["event", "command"])
def test_forget(start, by):
    driver = start(measure="sum")
    enroll = {"type": "enroll", "individual": "leaver"}
    driver.send(enroll | {"attributes": {"grade": "4"}})
    driver.close(CLASS | {"leaver": 100})
    driver.outcome("leaver", 100, id="e")
    assert driver.profile("leaver")
    if by == "event":
        assert driver.send({"type": "forget", "individual": "leaver"}) == {"applied": 1}
    else:
        assert driver.command("forget", individual="leaver") == {}

    driver.restart()
    assert driver.profile("leaver") is None
    assert not any(b"leaver" in key + value for store in driver.stores for key, value in store.items())
    driver.play([Event(b'{"type": "enroll", "individual": "leaver"}', driver.now_ms - 1, b"leaver")])
    assert driver.fates["forgotten"] == 1  # It is older than the forget.
    assert driver.outcome("leaver", 1) == "forgotten"
    assert driver.command("override", individual="leaver", arm="A") == {}
    assert "leaver" not in str(driver.rejected)
    assert driver.close(CLASS)["u39"]["previous"]["rank"] == 1
    assert driver.summaries[-1]["enrolled"] == 40

    assert driver.send(enroll) == {"applied": 1}
    driver.restart()
    profile = driver.profile("leaver")
    assert (profile.reason, profile.merits, profile.attributes) == ("enrolled", KNOWS_NOTHING, {})
    assert driver.outcome("leaver", 2, id="e") == "applied"
    assert driver.close()["leaver"]["previous"]["response"] == 2


def test_forget_and_return_within_one_batch():
    values = [b'"value": 5', b'"type": "forget"', b'"value": 7', b'"type": "enroll"', b'"value": 1']
    log = [Event(b'{"individual": "u", %b}' % value, 1000 + at) for at, value in enumerate(values)]
    driver = Driver(measure="sum").play(log)
    assert driver.fates == {"applied": 4, "forgotten": 1}
    assert driver.close()["u"]["previous"]["response"] == 1
    assert driver.summaries[0]["enrolled"] == 1


def test_log_order_decides_between_a_forget_and_an_enroll_in_one_millisecond(start):
    driver = start()
    driver.close(CLASS)
    driver.send(*({"type": kind, "individual": name} for name in CLASS for kind in ("forget", "enroll")))
    assert all(driver.profile(name).first_period == 2 for name in CLASS)
    driver.send(*({"type": kind, "individual": name} for name in CLASS for kind in ("enroll", "forget")))
    assert not any(driver.profile(name) for name in CLASS)


@pytest.mark.parametrize("batch", [1, 10**9])
def test_rows_and_index_entries_are_freed_as_one_name_leaves_and_returns(batch):
    kinds = [b"forget", b"enroll"] * (500 if batch == 1 else 25_000)
    driver = Driver().play([Event(b'{"individual": "u", "type": "%b"}' % kind, 1) for kind in kinds], batch)
    population = driver.shards[0].population
    assert driver.fates == {"applied": len(kinds)} and population.find(["u"]).tolist() == [0]
    assert len(population["serial"]) < 10_000 and len(population._index._slots) <= 8


def test_an_overridden_individuals_open_outcomes_count_at_the_end(start):
    driver = start(measure="sum")
    driver.command("override", individual="u", arm="B")
    driver.outcome("u", 3)
    driver.command("end", arm="A")
    driver.outcome("u", 4)
    assert driver.close()["u"]["previous"]["response"] == 7
    assert (driver.profile("u").lifetime.total, driver.profile("u").lifetime.outcomes) == (3, 1)


def test_the_holdout_keeps_one_arm_outside_the_ranking(start):
    driver, everyone = start(holdout=0.2), {f"u{number}": number for number in range(1000)}
    for _ in range(3):
        decisions = driver.close(everyone)
    held = {name: history for name, history in driver.histories.items() if history[0]["reason"] == "holdout"}
    assert 160 < len(held) < 240
    assert 0.4 < Counter(history[0]["arm"] for history in held.values())["A"] / len(held) < 0.6
    for name, history in held.items():
        assert set(map(brief, history)) == {(history[0]["arm"], 0.5, "holdout")}
        assert (history[-1]["previous"]["response"], history[-1]["previous"]["rank"]) == (
            everyone[name],
            None,
        )
    ranks = [decisions[name]["previous"]["rank"] for name in everyone if name not in held]
    assert ranks == [place / len(ranks) for place in range(1, len(ranks) + 1)]


def test_clearing_an_override_returns_a_holdout_member_to_their_arm(start):
    driver = start(holdout=0.3)
    driver.close(CLASS)
    name, arm = holdout_of(driver).popitem()
    driver.command("override", individual=name, arm=OTHER[arm])
    assert brief(driver.close(CLASS)[name]) == (OTHER[arm], 1, "override")
    assert brief(driver.command("override", individual=name, arm=None)[name]) == (arm, 0.5, "holdout")


def test_lifetime_totals_stop_at_the_end(start):
    driver = start()
    driver.close({"u": 1})
    driver.outcome("u", 2)
    driver.command("end", arm="A")
    driver.outcome("u", 100)
    driver.command("end", arm="B")
    driver.close({"u": 100})
    assert driver.profile("u").lifetime.total == 3


def test_a_boundary_stays_a_repeat_after_an_undated_one():
    driver = Driver()
    ahead_ms = driver.now_ms + 200_000
    for time in (ahead_ms, None, ahead_ms):
        driver.close(time=time)
    assert len(driver.summaries) == 2


def test_a_tombstone_keeps_its_latest_time_and_memory_keeps_nothing():
    driver = Driver()
    driver.send({"type": "enroll", "individual": "u", "attributes": {"grade": "4"}})
    driver.outcome("u", 1, id="e")
    for kind, timestamp_ms in [("forget", 3000), ("forget", 1000), ("enroll", 2000)]:
        driver.play([Event(b'{"individual": "u", "type": "%b"}' % kind.encode(), timestamp_ms)])
    population = driver.shards[0].population
    assert len(population) == 0 and population.attributes == {}
    assert not any(population["ids"])
    assert "u" not in population["individual"]
