"""What `verify` says of each kind of difference, on finished simulations."""

import json
import random
from copy import copy, deepcopy
from itertools import count

import pytest

from stream_rita.admin import verify
from stream_rita.admin.matching import Difference, Matcher
from stream_rita.backends.partitioning import shard_of
from stream_rita.backends.redis.store import RedisStore, keys_of
from stream_rita.core.settings import Experiment
from stream_rita.worker.runner import Runner
from tests.simulated.log import MemoryLog
from tests.simulated.simulation import Simulation
from tests.simulated.store import Client
from tests.support.driver import first_settings

PERIODS, INDIVIDUALS = 8, 6


class Steady:
    """Everyone responds in every period."""

    ordered = punctual = True

    def __init__(self, simulation):
        self._broker = simulation.broker

    def send(self):
        for period in range(PERIODS):
            if period == PERIODS - 2:
                self._broker.add_partitions("outcomes", 10)
            for number in range(INDIVIDUALS):
                partition = shard_of(f"u{number}", len(self._broker.topics["outcomes"]))
                event = {"individual": f"u{number}", "value": (period + number) % 3 / 2}
                self._broker.append("outcomes", partition, json.dumps(event).encode())
            self._broker.append("control", 0, b'{"type": "boundary"}')
            self._broker.now_ms += 1
            yield


@pytest.fixture(scope="module")
def original():
    simulation = next(each for each in map(Simulation, count()) if each.experiment.shards == 2)
    simulation.experiment = Experiment(name="steady", arms=("A", "B"), measure="mean", shards=2)
    simulation.upstream, simulation._retention_s = Steady(simulation), None
    simulation._faults = ["crash", "zombie"]
    simulation.run()
    return simulation


@pytest.fixture
def finished(original):
    topics, server = deepcopy((original.broker.topics, original.server))
    finished = copy(original)
    finished.broker, finished.server = copy(original.broker), server
    finished.broker.topics, finished.broker.rng, finished.broker.writers = topics, random.Random(0), {}
    return finished


def verified(finished):
    stores = [RedisStore(Client(finished.server), "steady", shard) for shard in range(2)]
    verifier = verify.Verifier(
        MemoryLog(finished.broker), stores, first_settings(finished.experiment), sleep=lambda _: None
    )
    for _ in verifier.run():
        pass
    return verifier.report


def find(finished, topic, **fields):
    """The entries of its partition, and its offset."""
    return next(
        (partition.entries, record.offset)
        for partition in finished.broker.topics[topic]
        for record in partition.committed()
        if fields.items() <= json.loads(record.value).items()
    )


@pytest.mark.parametrize("window", [20, verify.WINDOW])
@pytest.mark.parametrize(
    ("topic", "period", "change", "message"),
    [
        ("decisions", 3, {"arm": "C"}, "the decision of 'u1' for period 3, is changed: 'arm' is 'C'"),
        ("decisions", 3, None, "missing the decision of 'u1' for period 3"),
        ("decisions", PERIODS + 1, None, f"missing the decision of 'u1' for period {PERIODS + 1}"),
        ("decisions", 3, {"period": 2}, "the decision of 'u1' for period 2, is extra"),
        ("decisions", 3, {"individual": "stranger"}, "the decision of 'stranger' for period 3, is extra"),
        ("decisions", 3, {"period": "three"}, "is extra, and not ours"),
        ("periods", 2, {"ranked": 99}, "the summary of period 2, is changed: 'ranked' is 99 and should be 6"),
        ("periods", 2, {"ranked": 99}, "In the experiment '[a-z]+', "),
        ("periods", 2, None, "missing the summary of period 2"),
    ],
)
def test_a_planted_record_is_named(finished, monkeypatch, window, topic, period, change, message):
    monkeypatch.setattr(verify, "WINDOW", window)
    whose = {"individual": "u1"} if topic == "decisions" else {}
    entries, offset = find(finished, topic, period=period, **whose)
    value = change and json.dumps(json.loads(entries[offset].value) | change).encode()
    entries[offset] = entries[offset]._replace(value=value)
    with pytest.raises(Difference, match=message):
        verified(finished)


def test_a_decision_repeated_at_the_end_is_extra(finished):
    entries, offset = find(finished, "decisions", period=PERIODS + 1, individual="u1")
    entries.append(entries[offset])
    with pytest.raises(Difference, match=f"'u1' for period {PERIODS + 1}, is extra"):
        verified(finished)


def test_a_record_too_many_or_too_few_in_redis_is_named(finished):
    records = finished.server.keys[keys_of("steady", shard_of("u1", 2))[1].encode()]
    records[b"stranger"] = records[b"u1"]
    with pytest.raises(Difference, match="the record of 'stranger' is extra"):
        verified(finished)
    del records[b"u1"]
    with pytest.raises(Difference, match="the record of 'u1' is missing"):
        verified(finished)


def test_it_says_when_redis_could_not_be_compared(finished, monkeypatch):
    monkeypatch.setattr(verify, "WINDOW", 20)
    decisions = (PERIODS + 1) * INDIVIDUALS
    assert verified(finished) == verify.Report(
        PERIODS * INDIVIDUALS,
        decisions,
        PERIODS,
        INDIVIDUALS,
        ["equal", "equal"],
        INDIVIDUALS,
        1,
        PERIODS + 1,
    )
    del finished.server.keys[keys_of("steady", 0)[0].encode()]
    finished.server.keys[keys_of("steady", 1)[0].encode()][b"sealed_header"] = b"half folded"
    assert verified(finished) == verify.Report(
        PERIODS * INDIVIDUALS, decisions, PERIODS, 0, ["absent", "moving"], INDIVIDUALS, 1, PERIODS + 1
    )


def test_recovery_follows_a_partition_that_it_first_hears_of_from_the_journal(finished, monkeypatch):
    topics = MemoryLog(finished.broker).describe()
    stale = topics | {"outcomes": topics["outcomes"]._replace(partitions=2)}
    monkeypatch.setattr(MemoryLog, "describe", lambda _: stale)
    assert verified(finished).records == PERIODS * INDIVIDUALS


def test_a_runner_stops_lookups_before_it_rebuilds_a_checkpoint_that_lost_records(finished):
    del finished.server.keys[keys_of("steady", 0)[1].encode()]
    store = RedisStore(Client(finished.server), "steady", 0)
    steps = Runner(
        MemoryLog(finished.broker), store, first_settings(finished.experiment), 0, executor=None
    ).run()
    assert store.look_up([])[0]
    written = finished.broker.appended
    while store.look_up([])[0]:
        next(steps)
    assert finished.broker.appended == written  # It has not gone live yet.


def test_it_holds_only_a_window_of_decisions_even_behind_a_difference(finished, monkeypatch):
    monkeypatch.setattr(verify, "WINDOW", 5)
    expect, held = Matcher.expect, []

    def watched(matcher, shard, values, individuals):
        expect(matcher, shard, values, individuals)
        held.append(matcher.expected_by[shard] if any(individuals) else 0)

    monkeypatch.setattr(Matcher, "expect", watched)
    entries, offset = find(finished, "decisions", period=1, individual="u1")
    entries[offset] = entries[offset]._replace(value=b"not a decision")
    with pytest.raises(Difference, match="not ours"):
        verified(finished)
    assert 5 <= max(held) < 5 + INDIVIDUALS
