"""Checkpoints and journal entries."""

import json
import random
import tracemalloc

import pytest

from stream_rita.core.closing.ranking import Ballot
from stream_rita.core.errors import RitaError
from stream_rita.core.formats import checkpoint, journal
from stream_rita.core.formats.packing import pack, unpack
from stream_rita.core.records import Record, Records
from stream_rita.core.shard import Shard
from tests.support.driver import Driver
from tests.support.projects import random_project, tables_of


def changed_keys(driver):
    changes = checkpoint.take_changes(driver.shards[0], everything=False)
    return sorted(key for keys, _ in changes.chunks() for key in keys)


def test_a_checkpoint_holds_only_what_changed():
    driver = Driver()
    driver.close({"u": 1, "v": 2, "w": 3})
    assert changed_keys(driver) == [b"u", b"v", b"w"]
    assert changed_keys(driver) == []
    driver.close({"v": 1})
    assert changed_keys(driver) == [b"v"]


def meddle(driver, rng):
    """Changes a member in one of the ways that a random project's log seldom does."""
    who, kind = f"u{rng.randrange(25)}", rng.random()
    if kind < 0.5:
        driver.command(
            "override", experiment=rng.choice(["e0", "e1"]), individual=who, arm=rng.choice(["A", None])
        )
    elif kind < 0.98:
        driver.send({"type": "forget", "individual": who}, {"type": "enroll", "individual": who})
    else:
        driver.command("end", experiment="e1", arm=rng.choice(["best", "A"]))


@pytest.mark.parametrize("seed", range(4))
def test_changes_stay_as_they_were_taken_whatever_follows(seed):
    rng, (tables, log) = random.Random(seed), random_project(seed, records=600)
    tables["experiments"]["e3"] |= {"policy": "pooled", "context": ["course"]}
    driver = Driver(tables)
    for start in range(0, len(log), 15):
        changes = checkpoint.take_changes(driver.shards[0], everything=rng.random() < 0.5)
        before = list(changes.chunks())
        for _ in range(3):
            meddle(driver, rng)
        driver.play(log[start : start + 15])
        assert list(changes.chunks()) == before


def test_a_checkpoint_copies_little_of_the_state():
    names = [f"u{number}" for number in range(4000)]
    driver = Driver(tables_of(**{f"e{number}": {"enroll": "outcome"} for number in range(5)}))
    batch = {"type": "batch", "individual": names, "values": {"correct": [1] * 4000}}
    (shard,) = driver.shards
    shard.take_outcomes(Records.of([Record(0, 0, 0, json.dumps(batch).encode())]))
    state_bytes = 4000 * sum(part.members.layout.itemsize for part in shard.experiments.values())
    tracemalloc.start()
    changes = checkpoint.take_changes(shard, everything=True)
    copied_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(changes.individuals) == 4000 and copied_bytes < state_bytes / 2


def test_a_key_that_a_scan_repeats_is_restored_once():
    driver = Driver()
    driver.close({"u": 1, "v": 2})
    driver.checkpoint()
    shard, store = Shard(0, driver.shards[0].state, lambda _: True), driver.stores[0]
    checkpoint.restore(shard, {b"v": store[b"v"]})
    checkpoint.restore(shard, dict(store))
    members, rows = shard.experiments["hints"].members, shard.population.find(["u", "v"])
    assert members.size == 2 and members["response"][members.slots_of(rows)].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda value: b"\x03" + value[1:], "in format 3"),
        (lambda value: b"\x03short", "in format 3"),
        (lambda value: value[:-1], "cut short"),
    ],
)
def test_an_unreadable_record_is_refused(damage, message):
    driver = Driver()
    driver.close({"u": 1, "v": 2})
    driver.checkpoint()
    driver.stores[0][b"v"] = damage(driver.stores[0][b"v"])
    with pytest.raises(RitaError, match=message):
        driver.restart()


def test_a_journal_entry_is_frozen():
    assert journal.unpack_entry(b"\x01\x93\x01\x81\x03\x11\x02") == journal.Step({3: 17}, 2)
    step, packed = journal.Step({3: 17}, 2, 9), b"\x02\x95\x01\x81\x03\x11\x02\x09\xc0"
    assert (pack(step), journal.unpack_entry(packed)) == (packed, step)


@pytest.mark.parametrize(
    ("packed", "message"), [(b"\x03\x90", "in format 3"), (b"", "in format 0"), (b"\x01\x93\x01", "damaged")]
)
def test_an_unreadable_journal_entry_is_refused(packed, message):
    with pytest.raises(RitaError, match=message):
        journal.unpack_entry(packed)


def test_a_large_ballot_goes_in_pieces_under_a_megabyte():
    ballot = Ballot([b"a" * 800_000, b"b" * 400_000], b"")
    pieces = list(journal.ballot_pieces(1, ballot))
    assert [piece.last for piece in pieces] == [False, False, True]
    assert max(len(pack(piece)) for piece in pieces) < 1_000_000
    assert unpack(b"".join(piece.piece for piece in pieces), Ballot, "A ballot") == ballot


def test_partitions_merge_by_time_and_keep_their_own_order():
    partitions = [
        Records.of([Record(number, offset, stamp, b"") for offset, stamp in enumerate(stamps)])
        for number, stamps in enumerate([[10, 30, 5], [20, 40]])
    ]
    assert Records.merge(partitions).timestamps_ms.tolist() == [10, 20, 30, 5, 40]
