"""Matches recomputed records with those of an output topic, holding only the ones between the two."""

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


class _Subject(msgspec.Struct, gc=False):
    period: int
    individual: str = ""  # A summary has none.


class _Owed(NamedTuple):
    value: bytes
    shard: int


_subject_of = msgspec.json.Decoder(_Subject).decode


class Matcher:
    """Each individual's records must come in order. Nothing is assumed of which partition holds them."""

    def __init__(self, log: Log, topic: Topic, name: str, begins: list[dict[int, int]]) -> None:
        """`begins` has, for each shard, the offsets before which its records are not compared."""
        self._log, self._topic, self._name, self._shards = log, topic, name, len(begins)
        self._begins, self._from_snapshots = begins, any(begins)
        self._inbox = Inbox(log.reader(topic), {})
        self._owed: dict[str, list[_Owed]] = {}  # Recomputed and not yet found, by individual.
        self.owed_by = Counter[int]()  # How many, by shard.
        self.finished: set[int] = set()  # The shards that will recompute no more.
        self.matched = 0
        self._expired: set[int] = set()  # The shards whose first records to compare may have expired.
        self._horizon: dict[int, int] | None = None

    def begin(self) -> Iterator[None]:
        """Call it before reading the journal, which then accounts for everything published until now."""
        self._due = self._ends()
        # A transaction's journal entries are its last records, so those still open have to end first.
        last = {
            partition: max(end - 1, self._inbox.read_to[partition]) for partition, end in self._due.items()
        }
        for _ in read_batches(self._log, self._topic, last, self._due):
            yield

    def expect(self, shard: int, values: list[bytes], individuals: list[str]) -> None:
        for individual, value in zip(individuals, values, strict=True):
            self._owed.setdefault(individual, []).append(_Owed(value, shard))
        self.owed_by[shard] += len(values)
        self._horizon = None

    @property
    def is_waiting(self) -> bool:
        offsets = self._inbox.offsets
        return bool(self._owed) or any(offsets[partition] < end for partition, end in self._due.items())

    def match(self, wait: bool) -> bool:
        """Reads on, and says whether that settled anything."""
        before = self.matched
        if not self._inbox.take(self._cut) and self.is_waiting:
            self._inbox.fill(WAIT_S if wait else 0)
            self._inbox.take(self._cut)
        return self.matched > before

    def is_stuck(self) -> bool:
        """After a `match`: every partition shows a record that is not owed, or has nothing more to show."""
        if self._horizon is None:
            self._horizon = self._ends()
            return False
        return self._inbox.has_passed(self._horizon)

    def difference(self, periods: list[int]) -> RitaError:
        """The earliest reason for being stuck, given the period that each shard is recomputed up to."""
        if any(self.owed_by[shard] for shard in self._expired):
            return Unavailable(
                f"{self._name} lacks recomputed records, which may have expired. Try again once a worker has "
                "written a newer snapshot."
            )
        found: list[tuple[int, str]] = []
        for record in filter(None, map(self._inbox.first, self._inbox.read_to)):
            place = f"{self._name} partition {record.partition} offset {record.offset}"
            try:
                subject = _subject_of(record.value)
            except ValueError:
                found.append((0, f"{place} is extra, and not ours: {quoted(record.value)}"))
                continue
            owed = [each.value for each in self._owed.get(subject.individual, [])]
            period, shard = _subject_of(owed[0]).period if owed else None, self._shard_of(subject)
            if period is not None and (record.value in owed or subject.period > period):
                found.append((period, self._missing(owed[0])))
            elif period == subject.period:
                changes = changed_fields(json.loads(record.value), json.loads(owed[0]))
                found.append((subject.period, f"{place}, {_named(subject)}, is changed: {changes}."))
            elif owed or shard in self.finished or subject.period < periods[shard] - 1:
                text = f"{place}, {_named(subject)}, is extra: {quoted(record.value)}"
                found.append((subject.period, text))
        if not found:
            firsts = (owed[0].value for owed in self._owed.values())
            found = [(0, self._missing(min(firsts, key=lambda value: _subject_of(value).period)))]
        return Difference(min(found)[1])

    def close(self) -> None:
        self._inbox.close()

    def _cut(self, partition: int, records: Records) -> int:
        for count, value in enumerate(records.values):
            try:
                subject = _subject_of(value)
            except ValueError:
                return count
            if self._from_snapshots and records.offsets[count] < self._begins[self._shard_of(subject)].get(
                partition, 0
            ):
                continue
            owed = self._owed.get(subject.individual)
            if owed and owed[0].value == value:
                self.owed_by[owed.pop(0).shard] -= 1
                self.matched += 1
                if not owed:
                    del self._owed[subject.individual]
            elif owed or not self._came_after(partition, records.offsets[count], subject):
                return count
        return len(records)

    def _came_after(self, partition: int, offset: int, subject: _Subject) -> bool:
        """Whether a running worker may have published it after the part of the journal that was read."""
        return offset >= self._due.get(partition, 0) and self._shard_of(subject) in self.finished

    def _ends(self) -> dict[int, int]:
        partitions = range(self._log.describe()[self._topic].partitions)
        for partition, start in self._log.starts(self._topic, partitions[len(self._inbox.read_to) :]).items():
            self._expired |= {at for at, each in enumerate(self._begins) if start > each.get(partition, 0)}
            self._inbox.follow(
                partition, max(start, min(begins.get(partition, 0) for begins in self._begins))
            )
        return self._log.ends(self._topic, partitions)

    def _shard_of(self, subject: _Subject) -> int:
        return shard_of(subject.individual, self._shards) if subject.individual else 0

    def _missing(self, value: bytes) -> str:
        return f"{self._name} is missing {_named(_subject_of(value))}: {quoted(value)}"


def _named(subject: _Subject) -> str:
    if subject.individual:
        return f"the decision of {subject.individual!r} for period {subject.period}"
    return f"the summary of period {subject.period}"


def quoted(value: bytes) -> str:
    return repr(value[:_QUOTED_BYTES].decode(errors="backslashreplace"))


def changed_fields(found: dict[str, object], expected: dict[str, object]) -> str:
    # By `repr`, under which NaN equals itself.
    pairs = {name: (repr(found.get(name)), repr(expected.get(name))) for name in expected | found}
    changes = [f"{name!r} is {was} and should be {due}" for name, (was, due) in pairs.items() if was != due]
    return "; ".join(changes) or "it has the same fields in other bytes"
