"""A batch counts as its events would one by one, however it is cut, and a bad one costs no other record."""

import json
import random
from dataclasses import replace
from itertools import groupby

import msgspec
import numpy as np
import pytest

from stream_rita.core.events.batches import Batch
from stream_rita.core.events.fields import RECORD_LIMIT_BYTES
from tests.support.batches import events_in
from tests.support.driver import Driver
from tests.support.projects import random_project
from tests.support.reference import Event

TWO = {"type": "batch", "individual": ["a", 7], "values": {"value": [1, 0]}}


def fits_a_batch(event):
    return event["type"] == "outcome" or (event["type"] == "enroll" and "arms" in event)


def batch_of(events, rng):
    def column(entries):
        return (
            entries
            if rng.random() < 0.5
            else {at: each for at, each in enumerate(entries) if each is not None}
        )

    batch = {field: [event.get(field) for event in events] for field in ("individual", "time", "id")}
    for field in ("values", "arms", "attributes"):
        names = sorted({name for event in events for name in event.get(field, {})})
        batch[field] = {name: column([event.get(field, {}).get(name) for event in events]) for name in names}
    return Batch(**batch, exposures=[at for at, event in enumerate(events) if event["type"] == "enroll"])


def in_batches(log, rng):
    """The log with some runs of events as batches, and the same log with those sent one by one."""
    batched, single = [], []
    for fits, run in groupby(
        log, lambda entry: isinstance(entry, Event) and fits_a_batch(json.loads(entry.value))
    ):
        run = list(run)
        while run:
            some, run = run[: (size := rng.randint(1, 12))], run[size:]
            if not fits or rng.random() < 0.3:
                batched, single = batched + some, single + some
                continue
            batch = batch_of([json.loads(entry.value) for entry in some], rng)
            for part in batch.split(np.array([rng.randrange(3) for _ in some])):
                batched.append(replace(some[-1], value=msgspec.json.encode(part)))
                events = events_in(json.loads(batched[-1].value))
                single += [replace(some[-1], value=json.dumps(event).encode()) for event in events]
    return batched, single


@pytest.mark.parametrize("seed", range(4))
def test_a_batch_counts_as_its_events_would_one_by_one(seed):
    tables, log = random_project(seed, records=500)
    batched, single = in_batches(log, random.Random(seed))
    assert len(batched) < len(single) == len(log)
    ours, theirs = Driver(tables).play(batched), Driver(tables).play(single)
    ours.checkpoint(), theirs.checkpoint()
    assert (ours.decisions, ours.summaries) == (theirs.decisions, theirs.summaries)
    assert [each["detail"] for each in ours.rejected] == [each["detail"] for each in theirs.rejected]
    assert ours.stores == theirs.stores


def test_splitting_keeps_every_entry_and_the_order():
    rng = random.Random(0)
    events = [json.loads(entry.value) for entry in random_project(0)[1] if isinstance(entry, Event)]
    batch = batch_of(list(filter(fits_a_batch, events)), rng)
    groups = np.array([rng.choice([0, 4, 9]) for _ in batch.individual])
    whole, *parts = (
        events_in(json.loads(msgspec.json.encode(each))) for each in (batch, *batch.split(groups))
    )
    assert parts == [
        [event for event, own in zip(whole, groups, strict=True) if own == group] for group in (0, 4, 9)
    ]


def test_a_large_batch_is_cut_into_records_that_the_worker_takes():
    names = [f"{number:0200}" for number in range(3_000)]
    records = [packed for _, packed in Batch(names, values={"value": [1] * 3_000}).records()]
    assert len(records) > 1 and max(map(len, records)) <= RECORD_LIMIT_BYTES
    driver = Driver()
    assert driver.send(*records) == {"applied": 3_000}
    assert [each["individual"] for each in driver.decisions] == names


@pytest.mark.parametrize(
    "change",
    [
        {"individual": []},
        {"individual": "a"},
        {"individual": ["a", ""]},
        {"time": [1]},
        {"id": ["x", 1.5]},
        {"values": {"value": [1, 0, 1]}},
        {"values": {"value": {"2": 1}}},
        {"arms": {"hints": {"-1": "A"}}},
        {"arms": {"hints": {"first": "A"}}},
        {"values": {"k" * 300: [1, 2]}},
        {"arms": {"k" * 300: [1, 2]}},
        {"attributes": {"k" * 300: [1, 2]}},
        {"exposures": [2]},
        {"source": {"topic": "events", "partition": [0], "offset": [1, 2]}},
        {"source": {"topic": "events", "partition": [0, 2**31], "offset": [1, 2]}},
    ],
    ids=str,
)
def test_a_malformed_batch_is_rejected_whole_and_alone(change):
    driver = Driver()
    assert driver.send(TWO, TWO | change, {"individual": "c", "value": 1}) == {"applied": 3, "rejected": 1}
    (rejection,) = driver.rejected
    assert (rejection["reason"], rejection["offset"]) == ("invalid_field", 1)
    assert rejection["detail"].startswith("the batch is not valid")


def test_a_rejection_names_the_source_record_or_else_the_batch():
    driver, bad = Driver(), TWO | {"values": {"value": [1, "x"]}}
    source = {"topic": "events", "partition": [5, 6], "offset": [50, 60]}
    assert driver.send(TWO, b"{", bad, bad | {"source": source}) == {"applied": 4, "rejected": 3}
    alone = '{"individual":7,"value":"x"}'
    assert [
        (each["topic"], each["partition"], each["offset"], each["original"]) for each in driver.rejected
    ] == [
        ("hints.outcomes", 0, 1, "{"),
        ("hints.outcomes", 0, 2, alone),
        ("events", 6, 60, alone),
    ]


def test_an_event_that_only_mentions_a_batch_is_an_event():
    assert Driver().outcome("a", 1, upload={"type": "batch"}) == "applied"


def test_quoting_events_reads_each_column_once():
    class Counted(dict):
        reads = 0

        def __getattribute__(self, name):
            Counted.reads += name in ("get", "items")
            return super().__getattribute__(name)

    batch = Batch([1] * 100, values={f"{number}": Counted() for number in range(50)})
    assert list(batch.events(range(100), "hints")) == [{"individual": 1, "values": {}}] * 100
    assert Counted.reads == 50


@pytest.mark.parametrize("change", [{}, {"time": ["never", None]}, {"values": {"value": ["x", 0]}}], ids=str)
def test_an_exposure_has_no_value_and_no_time(change):
    batch = TWO | {"arms": {"hints": ["A", None]}, "exposures": [0]} | change
    ours, theirs = Driver(), Driver()
    assert ours.send(batch) == theirs.send(*events_in(batch)) == {"applied": 2}
    assert ours.close().keys() == theirs.close().keys() == {"7"}
    assert not ours.rejected


def test_a_value_past_the_range_of_a_float_costs_only_its_own_event():
    driver, batch = Driver(), b'{"type": "batch", "individual": ["a", "b"], "values": {"value": [1e999, 1]}}'
    assert driver.send(batch) == {"applied": 1, "rejected": 1}
    assert [each["reason"] for each in driver.rejected] == ["out_of_range"]
