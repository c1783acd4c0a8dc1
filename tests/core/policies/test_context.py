"""`context` through the worker's core and the lookup: first arms, shards, changes and forgetting."""

import numpy as np
import pytest
from pydantic import ValidationError

from stream_rita.core.formats.directory import NOTICE_START, Directory, Notice
from stream_rita.core.formats.packing import pack
from stream_rita.core.policies.context import CODES, MISSING, codes_of
from stream_rita.core.policies.pooled import Pooled
from stream_rita.core.state.explaining import estimates_of
from stream_rita.core.state.lookup import ArmReader
from tests.support.driver import Driver, settings_of

COURSES = {"fr": "A", "es": "B", "de": "C"}  # And the arm that suits each.
SETTINGS = {"policy": "pooled", "arms": ["A", "B", "C"], "context": ["course", "email"]}


def attributes_of(number):
    return {"course": list(COURSES)[number % 3], "email": f"{number}@example.com"}


def enroll(driver, numbers):
    """Returns their first decisions."""
    start = len(driver.decisions)
    driver.send(*({"type": "enroll", "individual": str(n), "attributes": attributes_of(n)} for n in numbers))
    return driver.decisions[start:]


def play(driver, periods=range(3), between=lambda: None, each=90):
    """Each period has its own newcomers, and those of the period before. The suited arm adds 1."""
    for period in periods:
        enroll(driver, range(period * each, (period + 1) * each))
        between()
        arms = {decision["individual"]: decision["arm"] for decision in driver.decisions}
        random, responses = np.random.default_rng(period), {}
        for n in range(max(period - 1, 0) * each, (period + 1) * each):
            suits = arms[str(n)] == COURSES[attributes_of(n)["course"]]
            responses[str(n)] = driver.part.experiment.sign * round(suits + random.normal(0, 0.3), 3)
        driver.close(responses)
    return driver


def change(driver, **settings):
    driver.settings |= settings
    driver.apply({"experiment": driver.settings})


def test_the_lookup_gives_a_newcomer_the_arm_and_probability_that_the_worker_then_does():
    driver, numbers = play(Driver(**SETTINGS, holdout=0.2, shards=2)), range(1000, 1090)
    answers = {str(n): driver.look_up(str(n), **attributes_of(n))["hints"] for n in numbers}
    decisions = enroll(driver, numbers)
    assert {decision["reason"] for decision in decisions} == {"enrolled", "holdout"}
    for decision in decisions:
        answer, course = answers[decision["individual"]], attributes_of(int(decision["individual"]))["course"]
        assert (answer, answer.probability) == (decision["arm"], decision["probability"])
        expected = 1 / 3 if decision["reason"] == "holdout" else 0.9
        assert decision["probabilities"][COURSES[course]] == pytest.approx(expected, abs=1e-3)


def test_first_arms_are_drawn_as_often_as_published():
    decisions = enroll(play(Driver(**SETTINGS, holdout=0.3)), range(1000, 7000))
    table = np.array([list(decision["probabilities"].values()) for decision in decisions])
    drawn = np.array([[decision["arm"] == arm for arm in "ABC"] for decision in decisions])
    for band in (table < 0.1, (table >= 0.1) & (table < 0.5), table >= 0.5):
        expected, sd = (table * band).sum(axis=0), np.sqrt((table * (1 - table) * band).sum(axis=0))
        assert band.sum() > 1000 and (np.abs((drawn * band).sum(axis=0) - expected) <= 4 * sd).all()


def test_a_close_moves_first_arms_only_as_far_as_it_moves_their_probability():
    driver, names = Driver(policy="pooled", context=[]), [f"new{n}" for n in range(4000)]
    enroll(driver, range(200))
    shares, on_a = [], []
    for period in range(2):
        noise = np.random.default_rng(period).normal(size=200)
        driver.close({str(n): noise[n] + 0.1 * (driver.arm(str(n)) == "A") for n in range(200)})
        state = driver.shards[0].state
        reader = ArmReader(Directory.of(state.timeline), Notice.of(state))
        arms = reader.arms(names, [None] * 4000, [0], [None] * 4000)
        on_a.append(np.array(arms) == "A")
        shares.append(arms[on_a[-1].argmax()].probability)
    assert shares[0] != shares[1]
    assert np.mean(on_a[0] != on_a[1]) == pytest.approx(abs(shares[0] - shares[1]), abs=0.02)


@pytest.mark.parametrize(("context", "expected"), [(None, 0.5), ([], 0.95)])
def test_only_an_experiment_with_the_setting_informs_first_arms(context, expected):
    driver = Driver(policy="pooled", context=context)
    assert {decision["probability"] for decision in enroll(driver, range(60))} == {0.5}
    driver.close({str(n): 5 * (driver.arm(str(n)) == "B") + n / 60 for n in range(60)})
    assert enroll(driver, [99])[0]["probabilities"]["B"] == pytest.approx(expected, abs=0.01)


def test_shards_restarts_and_snapshots_change_no_decision(monkeypatch):
    monkeypatch.setattr(Pooled, "sample_size", 25)  # So that it is a sample.
    whole, restarted, reloaded = (Driver(**SETTINGS, caliper=0.02, shards=shards) for shards in (1, 3, 2))
    for driver, between in ((whole, list), (restarted, restarted.restart), (reloaded, reloaded.reload)):
        play(driver, range(2), between)
        driver.send({"individual": "100", "values": {"value": 1}, "attributes": {"course": "it"}})
        assert driver.profile("100").attributes["course"] == "it"
        change(driver, context=["age", "course"], arms=["A", "B", "C", "D"])
        play(driver, range(2, 5), between)
    assert whole.histories == restarted.histories == reloaded.histories
    assert whole.part.state.common == restarted.part.state.common == reloaded.part.state.common


def test_a_first_arm_follows_the_attributes_of_its_own_event_however_records_are_batched():
    events = [
        {"type": "enroll", "individual": "u", "attributes": {"course": course}} for course in ("es", "de")
    ]
    together, apart = play(Driver(**SETTINGS)), play(Driver(**SETTINGS))
    together.send(*events)
    for event in events:
        apart.send(event)
    for driver in (together, apart):
        assert driver.decisions[-1]["probabilities"]["B"] > 0.85
        estimates = driver.profile("u").estimates
        assert max(estimates, key=lambda arm: estimates[arm].from_attributes) == "C"


def test_apply_adds_it_at_the_next_boundary_and_can_take_it_away():
    plain, driver = (play(Driver(**SETTINGS | {"context": None}), range(2)) for _ in range(2))
    change(driver, context=["course"])
    assert enroll(driver, [900]) == enroll(plain, [900])
    play(driver, range(2, 4))
    assert driver.profile("0").estimates["A"].own_weight > 0.1  # Their one period's memory was kept.
    assert enroll(driver, [901])[0]["probabilities"]["B"] > 0.85
    change(driver, context=None)
    play(driver, [4], driver.restart)
    assert enroll(driver, [904])[0]["probability"] == pytest.approx(1 / 3, abs=1e-5)


def test_a_lookup_that_hears_of_a_removed_arm_before_the_worker_does_agrees_with_it():
    driver, numbers = play(Driver(**SETTINGS)), range(1000, 1030)
    earlier = Notice.of(driver.shards[0].state)
    change(driver, arms=["A", "C"])
    reader = ArmReader(Directory.of(driver.shards[0].timeline), earlier)
    answers = reader.arms(list(map(str, numbers)), [None] * 30, [0], list(map(attributes_of, numbers)))
    decisions = enroll(driver, numbers)
    assert [(arm, arm.probability) for arm in answers] == [(d["arm"], d["probability"]) for d in decisions]
    assert decisions[1]["probabilities"]["C"] > 0.9


def test_remembered_first_probabilities_are_those_of_the_same_attributes():
    driver = play(Driver(**SETTINGS))
    state, courses = driver.shards[0].state, ["fr", "es", None, "de", "fr", "es"]

    def reader():
        return ArmReader(Directory.of(state.timeline), Notice.of(state))

    def answers(reader):
        arms = (reader().arms(["new"], [None], [0], [{"course": each}])[0] for each in courses)
        return [(arm, arm.probability) for arm in arms]

    shared = reader()
    assert answers(lambda: shared) == answers(reader) and len(set(answers(reader))) > 2
    shared.arms(["new"] * 1000, [None] * 1000, [0], list(map(attributes_of, range(1000))))
    assert len(shared._gate._remembered) <= 256


def test_the_end_outranks_it():
    driver = play(Driver(**SETTINGS))
    driver.command("end", arm="C")
    assert driver.look_up("new", course="fr")["hints"].probability == 1
    assert {decision["arm"] for decision in enroll(driver, range(1000, 1030))} == {"C"}


def test_notices_that_differ_in_what_was_learned_start_differently():
    driver, starts = Driver(**SETTINGS), set()
    play(driver, range(4), lambda: starts.add(pack(Notice.of(driver.shards[0].state))[:NOTICE_START]))
    assert len(starts) == 4


@pytest.mark.parametrize("goal", ["maximize", "minimize"])
def test_the_profile_says_what_comes_from_attributes_and_what_from_responses(goal):
    driver = play(Driver(**SETTINGS, goal=goal))
    sign = driver.part.experiment.sign
    enroll(driver, [999])
    new = driver.profile("999").estimates
    assert sign * (new["A"].from_attributes - new["B"].from_attributes) == pytest.approx(1, abs=0.25)
    assert (new["A"].from_responses, new["A"].own_weight) == pytest.approx((0, 0))
    assert "own responses, which have 0% of the weight" in estimates_of(driver.profile("999"))["A"]
    arm = driver.arm("999")
    driver.close({"999": sign * 3} | {str(n): sign * (n % 2) for n in range(200, 260)})
    after = driver.profile("999").estimates[arm]
    assert sign * after.from_responses > 0 and 0 < after.own_weight < 1


def test_nothing_keeps_the_code_of_an_attribute_that_names_someone_forgotten():
    driver = play(Driver(**SETTINGS))
    ((course, email),) = codes_of(SETTINGS["context"], [attributes_of(7)])
    assert email in driver.part.members[CODES] and course in driver.part.state.common
    driver.command("forget", individual="7")
    assert email not in driver.part.members[CODES] and email not in driver.part.state.common


def test_a_removed_experiment_leaves_no_codes_in_the_history():
    def tables(**experiments):
        project = {"project": {"name": "hints"}, "metrics": {"value": {"measure": "mean"}}}
        return project | {"experiments": {"other": {"arms": ["A", "B"]}, **experiments}}

    driver = Driver(tables(hints=SETTINGS | {"enroll": "outcome"}))
    enroll(driver, range(5))
    driver.command("end", arm="A")
    driver.apply(tables())
    assert "weight" in driver.history[-1].columns and CODES not in driver.history[-1].columns


def test_equal_values_have_one_code_and_every_value_has_a_finite_one():
    values = [
        4,
        4.0,
        "4",
        -0.0,
        "fr",
        True,
        "true",
        "nan",
        "inf",
        1e300,
        10**400,
        [1],
        {"a": 1},
        "\ud800",
        None,
    ]
    codes = codes_of(["x"], [{"x": value} for value in values])[:, 0]
    assert codes[:4].tolist() == [4, 4, 4, 0] and codes[5] == codes[6] and codes[-1] == MISSING
    assert np.isfinite(codes).all() and len(set(codes)) == len(values) - 3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"policy": "rita", "context": []}, "takes no context"),
        ({"policy": "pooled", "context": ["a", "a"]}, "each attribute once"),
        ({"policy": "pooled", "context": list("abcdefghijklmnopq")}, "at most 16"),
    ],
)
def test_a_context_that_cannot_be_served_is_refused(settings, words):
    with pytest.raises(ValidationError, match=words):
        Driver(**settings)


def test_a_project_refuses_more_context_than_a_snapshot_holds():
    design = {"policy": "pooled", "arms": list("ABCDEFGH"), "context": list("abcdefghijklmnop")}
    tables = {"project": {"name": "app"}, "metrics": {"value": {"measure": "mean"}}}
    settings_of(tables | {"experiments": dict.fromkeys("abc", design)})
    with pytest.raises(ValueError, match="add up to 512"):
        settings_of(tables | {"experiments": dict.fromkeys("abcd", design)})


def test_an_attribute_that_the_source_does_not_map_is_refused():
    source = {"topic": "events", "fields": {"individual": "id", "value": "v"}, "attributes": {"course": "c"}}
    with pytest.raises(ValueError, match="'email' in its context"):
        settings_of({"experiment": Driver(**SETTINGS).settings, "source": source})
