"""Matches recomputed records with those of an output topic. It keeps only those that are not matched yet."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from stream_rita.backends.inbox import WAIT_S, Inbox, read_batches
from stream_rita.backends.partitioning import shard_of
from stream_rita.backends.ports import Log
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.records import Records, Topic

_QUOTED_BYTES = 600


class Difference(RitaError):
    """What was published or stored is not what the inputs and the journal give."""


class _Key(msgspec.Struct, gc=False):
    """The fields that say which decision or summary a record is."""

    period: int
    individual: str = ""  # A summary has none.


class _Expected(NamedTuple):
    value: bytes
    shard: int


_key_of = msgspec.json.Decoder(_Key).decode


class Matcher:
    """Holds a reader of one output topic, and the recomputed records that it still expects to find there.

    Each individual's records must come in order, but may be on any partition.
    """

    def __init__(self, log: Log, topic: Topic, name: str, begins: list[dict[int, int]]) -> None:
        """`begins` has, for each shard, the offsets before which its records are not compared."""
        self._log, self._topic, self._name, self._shards = log, topic, name, len(begins)
        self._begins, self._from_snapshots = begins, any(begins)
        self._inbox = Inbox(log.reader(topic), {})
        self._expected: dict[str, list[_Expected]] = {}  # Recomputed and not yet found, by individual.
        self.expected_by = Counter[int]()  # How many, by shard.
        self.finished: set[int] = set()  # The shards that will recompute no more.
        self.matched = 0
        self._expired: set[int] = set()  # The shards whose first records to compare may have expired.
        self._horizon: dict[int, int] | None = None  # The topic's ends, as seen after the last `expect`.

    def begin(self) -> Iterator[None]:
        """Notes where the topic ends. A journal that is read afterwards covers everything before that."""
        self._due = self._ends()
        # A transaction's journal entries are its last records, so those still open have to end first.
        last = {
            partition: max(end - 1, self._inbox.read_to[partition]) for partition, end in self._due.items()
        }
        for _ in read_batches(self._log, self._topic, last, self._due):
            yield

    def expect(self, shard: int, values: list[bytes], individuals: list[str]) -> None:
        for individual, value in zip(individuals, values, strict=True):
            self._expected.setdefault(individual, []).append(_Expected(value, shard))
        self.expected_by[shard] += len(values)
        self._horizon = None

    @property
    def is_waiting(self) -> bool:
        offsets = self._inbox.offsets
        return bool(self._expected) or any(offsets[partition] < end for partition, end in self._due.items())

    def match(self, wait: bool) -> bool:
        """Reads on, and returns whether any record was matched."""
        before = self.matched
        if not self._inbox.take(self._cut) and self.is_waiting:
            self._inbox.fill(WAIT_S if wait else 0)
            self._inbox.take(self._cut)
        return self.matched > before

    def is_stuck(self) -> bool:
        """Whether every partition has ended, or is at a record that is not expected. Call `match` first."""
        if self._horizon is None:
            self._horizon = self._ends()
            return False
        return self._inbox.has_passed(self._horizon)

    def difference(self, periods: list[int]) -> RitaError:
        """The earliest reason for being stuck, given the period that each shard is recomputed up to."""
        if any(self.expected_by[shard] for shard in self._expired):
            return Unavailable(
                f"{self._name} lacks recomputed records, which may have expired. Try again once a worker has "
                "written a newer snapshot."
            )
        found: list[tuple[int, str]] = []
        for record in filter(None, map(self._inbox.first, self._inbox.read_to)):
            place = f"{self._name} partition {record.partition} offset {record.offset}"
            try:
                key = _key_of(record.value)
            except ValueError:
                found.append((0, f"{place} is extra, and not ours: {quoted(record.value)}"))
                continue
            expected = [each.value for each in self._expected.get(key.individual, [])]
            period, shard = _key_of(expected[0]).period if expected else None, self._shard_of(key)
            if period is not None and (record.value in expected or key.period > period):
                found.append((period, self._missing(expected[0])))
            elif period == key.period:
                due = json.loads(expected[0])
                changes = changed_fields(json.loads(record.value), due)
                place = f"In the experiment {due['experiment']!r}, {place}"
                found.append((key.period, f"{place}, {_named(key)}, is changed: {changes}."))
            elif expected or shard in self.finished or key.period < periods[shard] - 1:
                text = f"{place}, {_named(key)}, is extra: {quoted(record.value)}"
                found.append((key.period, text))
        if not found:
            firsts = (expected[0].value for expected in self._expected.values())
            found = [(0, self._missing(min(firsts, key=lambda value: _key_of(value).period)))]
        return Difference(min(found)[1])

    def close(self) -> None:
        self._inbox.close()

    def _cut(self, partition: int, records: Records) -> int:
        """Matches records until one is not expected, and returns how many it got through."""
        for count, value in enumerate(records.values):
            try:
                key = _key_of(value)
            except ValueError:
                return count
            if self._from_snapshots and records.offsets[count] < self._begins[self._shard_of(key)].get(
                partition, 0
            ):
                continue
            expected = self._expected.get(key.individual)
            if expected and expected[0].value == value:
                self.expected_by[expected.pop(0).shard] -= 1
                self.matched += 1
                if not expected:
                    del self._expected[key.individual]
            elif expected or not self._came_after(partition, records.offsets[count], key):
                return count
        return len(records)

    def _came_after(self, partition: int, offset: int, key: _Key) -> bool:
        """Whether a running worker may have published it after the part of the journal that was read."""
        return offset >= self._due.get(partition, 0) and self._shard_of(key) in self.finished

    def _ends(self) -> dict[int, int]:
        partitions = range(self._log.describe()[self._topic].partitions)
        for partition, start in self._log.starts(self._topic, partitions[len(self._inbox.read_to) :]).items():
            self._expired |= {at for at, each in enumerate(self._begins) if start > each.get(partition, 0)}
            self._inbox.follow(
                partition, max(start, min(begins.get(partition, 0) for begins in self._begins))
            )
        return self._log.ends(self._topic, partitions)

    def _shard_of(self, key: _Key) -> int:
        return shard_of(key.individual, self._shards) if key.individual else 0

    def _missing(self, value: bytes) -> str:
        return f"{self._name} is missing {_named(_key_of(value))}: {quoted(value)}"


def _named(key: _Key) -> str:
    if key.individual:
        return f"the decision of {key.individual!r} for period {key.period}"
    return f"the summary of period {key.period}"


def quoted(value: bytes) -> str:
    return repr(value[:_QUOTED_BYTES].decode(errors="backslashreplace"))


def changed_fields(found: dict[str, object], expected: dict[str, object]) -> str:
    # By `repr`, under which NaN equals itself.
    pairs = {name: (repr(found.get(name)), repr(expected.get(name))) for name in expected | found}
    changes = [f"{name!r} is {was} and should be {due}" for name, (was, due) in pairs.items() if was != due]
    return "; ".join(changes) or "it has the same fields in other bytes"
