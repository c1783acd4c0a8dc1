"""Batch size, shard count and restarts change nothing that is published."""

import json
import random
from typing import NamedTuple

import pytest

from tests.support import streams
from tests.support.driver import Driver
from tests.support.reference import Boundary, Change, Event

SEEDS = range(6)


class Command(NamedTuple):
    value: bytes
    timestamp_ms: int


def log_with_controls(seed, **size):
    rng, log = random.Random(seed), streams.random_log(seed, **size)
    commands = [
        {"type": "override", "individual": "u1", "arm": "B"},
        {"type": "forget", "individual": "u2"},
        {"type": "pause"},
        {"type": "boundary"},
        {"type": "resume"},
        {"type": "override", "individual": "u1", "arm": None},
        {"type": "boundary", "discard": True},
        {"type": "override", "individual": "u3", "arm": "A"},
        {"type": "end", "arm": rng.choice(["A", "best"])},
    ]
    places = [*sorted(rng.sample(range(len(log) * 3 // 4), len(commands) - 1)), len(log) * 9 // 10]
    for place, command in reversed(list(zip(places, commands, strict=True))):
        log.insert(place, Command(json.dumps(command).encode(), log[place].timestamp_ms))
    log.insert(len(log) // 3, Change(log[len(log) // 3].timestamp_ms, {"caliper": 0.02}))
    return log


def results(driver):
    summaries = [
        summary | {"settings": summary["settings"] | {"shards": None}} for summary in driver.summaries
    ]
    rejected = sorted((rejection["detail"], rejection["original"]) for rejection in driver.rejected)
    profiles = {name: driver.profile(name) for name in driver.histories}
    return driver.histories, summaries, rejected, driver.fates, profiles


@pytest.mark.parametrize("seed", SEEDS)
def test_any_batch_size_and_shard_count(seed):
    settings, log = streams.random_settings(seed), log_with_controls(seed)
    expected = results(Driver(**settings).play(log))
    for batch, shards in [(1, 1), (7, 1), (10**9, 2), (13, 4)]:
        assert results(Driver(**settings, shards=shards).play(log, batch)) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_restart_after_every_record(seed):
    settings = streams.random_settings(seed)
    log = log_with_controls(seed, individuals=8, events_per_period=40)
    driver = Driver(**settings)
    for entry in log:
        driver.play([entry]).restart()
    assert results(driver) == results(Driver(**settings).play(log))


@pytest.mark.parametrize("seed", SEEDS)
def test_checkpoints_and_restarts_at_random(seed):
    rng, settings, log = random.Random(seed), streams.random_settings(seed), log_with_controls(seed)
    driver = Driver(**settings, shards=2)
    for start in range(0, len(log), 25):
        driver.play(log[start : start + 25])
        rng.choice([driver.checkpoint, driver.restart])(everything=rng.random() < 0.2)
    assert results(driver) == results(Driver(**settings).play(log))


def test_more_individuals_than_fit_in_one_chunk():
    log = [
        Event(b'{"individual": "u%d", "value": %d, "id": %d}' % (n, n * 7919 % 1000, n), 1000, b"u%d" % n)
        for n in range(17_000)
    ]
    whole, split = Driver().play(log), Driver(shards=4).play(log, batch=3000)
    whole.restart()
    for driver in (whole, split):
        driver.play([log[-1], Boundary(2000)])
    assert whole.histories == split.histories
    assert whole.summaries[0]["arms"] == split.summaries[0]["arms"]
    assert whole.fates == {"applied": 17_000, "repeat": 1}


@pytest.mark.parametrize("batch", [1, 2, 3, 4])
def test_sums_follow_log_order(batch):
    log = [
        Event(b'{"individual": "u", "value": %b}' % value, 1000) for value in (b"1", b"1e16", b"-1e16", b"1")
    ]
    assert Driver(measure="sum").play(log, batch).close()["u"]["previous"]["response"] == 1


@pytest.mark.parametrize("time", ["20200101.10e-01", "20200101", "1600000000", "2020-01-01T10:00:00Z", 16e8])
def test_a_time_reads_the_same_whatever_shares_its_batch(time):
    records = [{"individual": "u", "value": 1, "time": time}, {"individual": "v", "value": 1, "time": "bad"}]
    alone, together = Driver(measure="level"), Driver(measure="level")
    alone.send(records[0])
    together.send(*records)
    assert alone.part.members["level_at_s"][0] == together.part.members["level_at_s"][0]
