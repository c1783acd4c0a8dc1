"""No input stops the core, and none changes another individual's result."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.driver import BASIC_SETTINGS, Driver
from tests.support.streams import BAD_RECORDS

any_text = st.text(st.characters(), max_size=12)  # Lone surrogates too.
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(any_text, inner, max_size=3),
    max_leaves=4,
)
almost_numbers = st.text("01.e-+_ \t\x00\x1c\x1f\x85\u2003\u0661", max_size=4)
extremes = st.sampled_from(
    [1e308, -1e308, 1e100, -1e100, 5e-324, 2**63, -(2**64), 10**400, "1e999", "-1e999", "nan", "", "x" * 300]
)
numbers = st.integers(0, 3) | extremes | almost_numbers | any_json
times = st.datetimes().map(lambda moment: moment.isoformat() + "+23:59") | numbers
arms = st.sampled_from(["A", "B", "best"]) | any_json
individuals = st.sampled_from(["u", "v", 7]) | extremes | any_json


def records(required, optional):
    """Records of the right shape with anything in their fields, the same damaged, and anything at all."""
    shaped = st.fixed_dictionaries(required, optional=optional).map(
        lambda record: json.dumps(record).encode()
    )
    damaged = st.builds(
        lambda record, at, junk: record[:at] + junk + record[at + 1 :],
        shaped,
        st.integers(0, 60),
        st.binary(max_size=2),
    )
    return st.one_of(shaped, shaped, damaged, st.binary(), any_json.map(lambda x: json.dumps(x).encode()))


events = records(
    {"individual": individuals, "value": numbers},
    {
        "type": st.sampled_from(["outcome", "enroll", "forget", None, "other"]),
        "arm": arms,
        "time": times,
        "id": numbers,
        "attributes": any_json,
    },
)
changed_settings = st.dictionaries(
    st.sampled_from(["name", "arms", "policy", "bounds", "caliper", "min_ranked", "range"]),
    numbers | st.lists(numbers, min_size=2, max_size=2),
    max_size=1,
).map(lambda change: BASIC_SETTINGS | change)
commands = records(
    {"type": st.sampled_from(["boundary", "settings", "pause", "resume", "override", "end", "forget"])},
    {
        "individual": individuals,
        "arm": arms,
        "period": numbers,
        "time": times,
        "discard": any_json,
        "experiment": changed_settings | any_json,
    },
)

BYSTANDER = [{"individual": "bystander", "value": value, "id": value} for value in (1, 2, 6)]


@settings(max_examples=120)
@given(st.lists(events, max_size=6), st.sampled_from([("level", 5), ("mean", 3), ("sum", 9)]))
@example([b'{"individual": "u", "value": 1e308}', b'{"individual": "u", "value": -1e308}'], ("sum", 9))
@example([b'{"individual": "u", "value": 1e100}', b'{"individual": "u", "value": -1e100}'] * 2, ("level", 5))
@example([b"[" * 100_000, b'{"individual": %b, "value": 1}' % (b"9" * 5000)], ("mean", 3))
def test_any_events(payloads, case):
    measure, expected = case
    driver, one_by_one = Driver(measure=measure), Driver(measure=measure)
    batch = [BYSTANDER[0], *payloads, *BYSTANDER[1:]]
    fates = driver.send(*batch)
    assert sum(fates.values()) == len(batch)
    assert fates.get("rejected", 0) == len(driver.rejected)
    for record in batch:
        one_by_one.now_ms = driver.now_ms - 1000
        one_by_one.send(record)
    assert one_by_one.rejected == driver.rejected

    driver.restart()
    decisions = driver.close()
    assert decisions == one_by_one.close()
    assert decisions["bystander"]["previous"]["response"] == expected
    assert all(isinstance(decision["previous"]["response"], float) for decision in decisions.values())


@settings(max_examples=120)
@given(st.lists(commands, max_size=4))
def test_any_commands(payloads):
    driver = Driver()
    driver.close({"u": 1, "v": 2})
    for payload in payloads:
        driver.command(payload)
    driver.restart()
    driver.close({"u": 1, "v": 2})
    counts = driver.shards[0].timeline.commands
    assert sum(counts.values()) == len(payloads) + 2
    assert counts.get("rejected", 0) == sum(
        rejection["topic"] == "hints.control" and rejection["reason"] != "forgotten"
        for rejection in driver.rejected
    )
    assert [summary["period"] for summary in driver.summaries] == list(range(1, len(driver.summaries) + 1))


def test_any_one_character_beside_a_quoted_number():
    characters = [chr(code) for code in range(0x3001) if code < 0x100 or chr(code).isspace()]
    driver = Driver()
    for text in [text for character in characters for text in (character + "1", "1" + character)]:
        driver.send({"individual": "u", "value": text}, {"individual": "u", "value": 1, "time": text})
    assert driver.fates.total() == 4 * len(characters)
    assert driver.outcome("u", "\x1c1") == driver.outcome("u", 1, time="\x1c1") == "rejected"


def test_poison_in_the_middle_of_a_large_batch():
    good = [b'{"individual": "u%d", "value": %d}' % (number % 100, number) for number in range(20_000)]
    poison = [record or b"" for record in BAD_RECORDS]
    clean, poisoned = Driver(), Driver()
    clean.send(*good)
    assert poisoned.send(*good[:8185], *poison, *good[8185:]) == {"applied": 20_000, "rejected": len(poison)}
    assert [rejection["offset"] for rejection in poisoned.rejected] == list(range(8185, 8185 + len(poison)))
    assert poisoned.close() == clean.close()


@pytest.mark.parametrize(
    ("record", "reason", "detail"),
    [
        (b"", "invalid_json", "send one JSON object"),
        (b"[1]", "invalid_json", "send one JSON object"),
        (b'{"individual": "\xff", "value": 1}', "invalid_json", "UTF-8"),
        (b'{"individual": "u", "value": NaN}', "invalid_json", "send one JSON object"),
        ({"value": 1}, "missing_field", "`individual` is missing"),
        ({"individual": "u"}, "missing_field", "`value` is missing"),
        ({"individual": 1.5, "value": 1}, "invalid_field", "`individual`"),
        ({"individual": "u", "value": "0,8"}, "invalid_field", "(text that is not a number); send a finite"),
        ({"individual": "u", "value": "1e999"}, "out_of_range", "`value`"),
        ({"individual": "u", "value": 1, "arm": "a"}, "unknown_arm", "['A', 'B']"),
        ({"individual": "u", "value": 1, "time": "2027-01-01T10:00:00"}, "invalid_field", "has no zone"),
        ({"individual": "u", "value": 1, "time": "1/2/2027"}, "invalid_field", "is not a date"),
        ({"individual": "u", "value": 1, "time": -1}, "invalid_field", "before 1970"),
        ({"individual": "u", "type": "enrol"}, "invalid_field", "`type`"),
        ({"individual": "u", "type": "enroll", "attributes": {"a": [1]}}, "invalid_field", "`attributes`"),
    ],
)
def test_a_rejection_says_why(record, reason, detail):
    driver = Driver()
    assert driver.send(record) == {"rejected": 1}
    (rejection,) = driver.rejected
    assert rejection["reason"] == reason
    assert detail in rejection["detail"]
    assert driver.decisions == []


def test_a_rejection_says_where_and_keeps_the_first_kilobyte():
    driver = Driver()
    driver.send({"individual": "u", "value": 1}, b"\xff" + b"x" * 5000)
    (rejection,) = driver.rejected
    assert (rejection["topic"], rejection["partition"], rejection["offset"]) == ("hints.outcomes", 0, 1)
    assert rejection["original"] == "\\xff" + "x" * 1023


def enroll(attributes):
    return {"type": "enroll", "individual": "u", "attributes": attributes}


LIMITS = {
    "record bytes": (256 * 1024, lambda n: b'{"individual": "u", "value": 1}'.ljust(n)),
    "depth": (
        100,
        lambda n: b'{"individual": "u", "value": 1, "x": %b%b}' % (b"[" * (n - 1), b"]" * (n - 1)),
    ),
    "individual characters": (256, lambda n: {"individual": "é" * n, "value": 1}),
    "individual digits": (256, lambda n: {"individual": 10**n - 1, "value": 1}),
    "id characters": (256, lambda n: {"individual": "u", "value": 1, "id": "é" * n}),
    "attribute count": (100, lambda n: enroll({f"a{number}": number for number in range(n)})),
    "attribute bytes": (8192, lambda n: enroll({"a": "x" * (n - len('{"a":""}'))})),
    "value exponent": (100, lambda n: b'{"individual": "u", "value": -1e%d}' % n),
}


@pytest.mark.parametrize("name", LIMITS)
def test_limits(name):
    limit, record_of = LIMITS[name]
    driver = Driver()
    assert driver.send(record_of(limit)) == {"applied": 1}
    assert driver.send(record_of(limit + 1)) == {"rejected": 1}


def test_brackets_in_text_are_not_depth():
    assert Driver().outcome("u", 1, note='\\"' + "[{" * 500, wide=[[]] * 500) == "applied"


@pytest.mark.parametrize("text", ['"', "\\", "a\nb", "\x00", "{tag}", "ÿ", "😀", " u ", "arm1", "__class__"])
def test_odd_names_stay_text(text):
    driver = Driver(arms=[text, "B"])
    driver.outcome(text, 1)
    driver.restart()
    assert list(driver.close({"other": 0})[text]["probabilities"]) == [text, "B"]
