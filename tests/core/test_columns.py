"""The quick ways to read minimal events and times, and to check ids, give what the plain rules do."""

import random

import numpy as np
import pytest

from stream_rita.core.arrays import sizes_of
from stream_rita.core.events import repeats
from stream_rita.core.events.fields import Refused, seconds_of
from stream_rita.core.events.parsing import Names, parse
from stream_rita.core.events.times import seconds_in

LAYOUTS = ["{}T{}Z", "{} {}.123Z", "{}T{}.654321+00:00", "{}T{}.5+01:00", "{}T{}.123456789Z", "{}T{}"]
DAYS = ["2027-01-02", "2024-02-29", "1970-01-01", "2400-03-01", "2027-02-29", "1969-12-31", "0000-01-01"]
CLOCKS = ["00:00:00", "23:59:59", "10:20:30", "24:00:00", "23:59:60"]
OTHERS = [None, 1.8e9, 1.8e12, -5.0, 20270102090000.0, "1800000000", "", "2027-01-02T10:20:30.654321+05:00"]


def parsed(payloads, metrics):
    raw = parse(payloads, sizes_of(payloads), Names("hints", metrics, ["hints"], frozenset("AB")))
    values = {name: (each.positions.tolist(), each.given) for name, each in raw.values.items()}
    return vars(raw) | {"values": values}


@pytest.mark.parametrize("metrics", [["value"], ["correct"]])
@pytest.mark.parametrize("individual", [b'"u1"', b"17", b'""', b"1.5"])
@pytest.mark.parametrize("value", [b"0.25", b"3", b"true", b'"0.5"', b"null", b"1e999", b"9" * 30])
def test_minimal_events_read_as_they_do_with_an_unknown_field(metrics, individual, value):
    events = [b'{"individual":"u0","value":1', b'{"individual":%b,"value":%b' % (individual, value)]
    minimal, longer = ([event + end for event in events] for end in (b"}", b',"other":0}'))
    assert parsed(minimal, metrics) == parsed(longer, metrics)


def plainly(time):
    try:
        return None if time is None else seconds_of(time)
    except Refused as refused:
        return refused.problem


def test_a_column_of_times_reads_as_each_does_alone():
    rng = random.Random(0)
    for _ in range(3_000):
        layout, reach = rng.choice(LAYOUTS), rng.choice([3, 3, 4, 7])
        times = [layout.format(rng.choice(DAYS[:reach]), rng.choice(CLOCKS[:reach])) for _ in range(3)]
        times += rng.sample(OTHERS, rng.choice([0, 0, 1, 2]))
        times *= rng.choice([1, 6, 6])  # Only a longer column is read by numpy.
        seconds = seconds_in(times, problems := {}).tolist()
        found = [problems.get(at) if np.isnan(each) else each for at, each in enumerate(seconds)]
        assert found == list(map(plainly, times)), times


@pytest.mark.parametrize("bad", ["2027-02-30T10:00:00Z", "0000-00-00T00:00:00Z", "2016-12-31T23:59:60Z"])
def test_an_impossible_date_in_a_long_column_is_rejected_alone(bad):
    seconds = seconds_in(["2027-01-01T10:00:00Z"] * 3_000 + [bad], problems := {})
    assert set(seconds[:-1]) == {1_798_797_600} and problems == {3_000: plainly(bad)}


def plain_repeats(events):
    """The rule of the docs, for at least 3 ids and at most 12."""
    remembered, found = {}, []
    for at, (row, event_id, day) in enumerate(events):
        seen = remembered.setdefault(row, [])
        if event_id in dict(seen):
            found.append(at)
            continue
        while len(seen) > 3 and seen[-1][1] != day and seen[0][1] < seen[-1][1] - 7:
            del seen[0]
        seen[:] = [*seen, (event_id, day)][-12:]
    return found, [len(remembered.get(row, ())) for row in range(8)]


@pytest.mark.parametrize("size", [1, 3, 10, 400])
def test_repeats_follow_the_rule_wherever_a_chunk_ends(size, monkeypatch):
    for name, value in {"FEWEST_IDS": 3, "MOST_IDS": 12, "_BLOCK": 16}.items():
        monkeypatch.setattr(repeats, name, value)
    rng = np.random.default_rng(size)
    days = np.cumsum(rng.choice([0] * 30 + [1, 5, 9], 1_200))
    rows, ids = rng.integers(0, 8, len(days)), rng.integers(1, 60, len(days)).tolist()
    remembered, found = np.full(8, b"", object), []
    for start in range(0, len(days), size):
        part = slice(start, start + size)
        valid = {"value": np.ones(len(ids[part]), bool)}
        repeated = repeats.find_repeats(remembered, rows[part], ids[part], days[part] * 86_400_000, valid, 1)
        found += (start + repeated["value"]).tolist()
    expected = plain_repeats(zip(rows.tolist(), ids, days.tolist(), strict=True))
    assert (found, [len(each) // 10 for each in remembered]) == expected
