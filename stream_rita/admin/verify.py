"""Recomputes an experiment from its inputs and journal, and compares that with its outputs and Redis."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Literal, NamedTuple

import msgspec

from stream_rita.admin.matching import Difference, Matcher, changed_fields, quoted
from stream_rita.backends.partitioning import ownership
from stream_rita.backends.ports import Log, Moved, Store
from stream_rita.core.errors import RitaError
from stream_rita.core.formats.checkpoint import TOMBSTONE_MARK, Header, Position, take_changes, unpack_records
from stream_rita.core.formats.journal import unpack
from stream_rita.core.records import Topic
from stream_rita.core.settings import Experiment, to_plain
from stream_rita.core.shard import Shard
from stream_rita.replica.replica import Replica

# How far a shard is recomputed ahead of the topic. No record overtakes more than a producer's queue holds.
WINDOW = 250_000
READ_ATTEMPTS = 20
_RETRY_S = 0.2
_OUTPUTS: tuple[Topic, ...] = ("decisions", "periods")

Compared = Literal["equal", "absent", "moving"]


class Report(msgspec.Struct):
    """What was found equal."""

    records: int  # Of `.outcomes`.
    decisions: int
    summaries: int
    redis_records: int
    redis: list[Compared]  # By shard.


class _Snapshot(NamedTuple):
    header: Header
    records: dict[bytes, bytes]


class Verifier:
    """Writes nothing, and may run beside the workers."""

    def __init__(
        self,
        log: Log,
        stores: Sequence[Store],
        first_settings: Experiment,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._log, self._stores, self._experiment, self._sleep = log, stores, first_settings, sleep
        self._replicas = [
            Replica(log, Shard.at_start(first_settings, number, ownership(number, len(stores))), Position())
            for number in range(len(stores))
        ]
        self.report = Report(0, 0, 0, 0, ["absent"] * len(stores))

    @property
    def offsets_read(self) -> int:
        return sum(sum(replica.position.outcomes.values()) for replica in self._replicas)

    def run(self) -> Generator[str, None, None]:
        """Yields what it is doing, and fills in `report`. Raises Difference at the first one."""
        self._refuse_aged_out()
        with ExitStack() as resources:
            self._matchers: dict[Topic, Matcher] = {}
            for topic in _OUTPUTS:
                matcher = Matcher(self._log, topic, f"{self._experiment.name}.{topic}", len(self._stores))
                self._matchers[topic] = resources.enter_context(closing(matcher))
                yield from ("Waiting for a worker's open transaction" for _ in matcher.begin())
            replays = {}
            for number, replica in enumerate(self._replicas):
                resources.enter_context(closing(replica))
                replay = self._replay(replica, (yield from self._read_store(number)))
                replays[number] = resources.enter_context(closing(replay))
            yield from ("Recomputing" for _ in self._compare(replays))
        self.report.decisions, self.report.summaries = (self._matchers[topic].matched for topic in _OUTPUTS)
        self.report.records = sum(sum(replica.shard.state.events.values()) for replica in self._replicas)

    def _refuse_aged_out(self) -> None:
        topics = self._log.describe()
        for topic in ("journal", *_OUTPUTS):
            if any(self._log.starts(topic, range(topics[topic].partitions)).values()):
                raise RitaError(
                    f"The oldest records of {self._experiment.name}.{topic} have aged out, and verifying "
                    "starts from period 1. Only an experiment whose topics keep everything can be verified."
                )

    def _compare(self, replays: dict[int, Generator[None, None, None]]) -> Iterator[None]:
        matchers = self._matchers.values()
        while replays or any(matcher.is_waiting for matcher in matchers):
            yield
            free = [shard for shard in replays if self._matchers["decisions"].owed_by[shard] < WINDOW]
            if any([matcher.match(wait=not free) for matcher in matchers]):  # noqa: C419
                continue
            for shard in free:
                if next(replays[shard], "finished"):
                    del replays[shard]
                    for matcher in matchers:
                        matcher.finished.add(shard)
            for matcher in () if free else matchers:
                if matcher.is_waiting and (matcher.owed_by.total() or not replays) and matcher.is_stuck():
                    raise matcher.difference([replica.shard.timeline.period for replica in self._replicas])

    def _replay(self, replica: Replica, snapshot: _Snapshot | None) -> Generator[None, None, None]:
        if snapshot:
            yield from self._expect(replica, snapshot.header.position.journal)
            self._compare_store(replica, snapshot)
        yield from self._expect(replica, None)

    def _expect(self, replica: Replica, until: int | None) -> Iterator[None]:
        for outputs in replica.replay(until):
            for output in outputs:
                for keys, values in output.encode() if output.topic in _OUTPUTS else ():
                    individuals = list(map(str, keys)) if output.topic == "decisions" else [""]
                    self._matchers[output.topic].expect(replica.shard.number, values, individuals)
                    yield
            yield

    def _read_store(self, number: int) -> Generator[str, None, _Snapshot | None]:
        """Comes before the replay, because a checkpoint may be of any point in the journal."""
        store = self._stores[number]
        for _ in range(READ_ATTEMPTS):
            try:
                if (stored := store.head()) is None:
                    return None
                snapshot = _Snapshot(unpack(stored.header, Header, "The checkpoint in Redis"), {})
                for chunk in store.scan(stored.stamp):
                    snapshot.records.update(chunk)
                    yield "Reading Redis"
            except Moved:
                self._sleep(_RETRY_S)
                continue
            # A checkpoint's offset is past its commit marker, which may be the one record still to come.
            end = self._log.ends("journal", [number])[number] + 1
            ours = stored.stamp.journal_id == self._log.describe()["journal"].id
            if not ours or snapshot.header.position.journal > end:
                raise Difference(f"Redis holds a checkpoint of shard {number} that the journal does not.")
            return snapshot
        self.report.redis[number] = "moving"
        return None

    def _compare_store(self, replica: Replica, snapshot: _Snapshot) -> None:
        shard, stored, count = replica.shard, snapshot.records, len(snapshot.records)
        where = f"In Redis, shard {shard.number}"
        for keys, values in take_changes(shard.population, everything=True).chunks():
            for key, value in zip(keys, values, strict=True):
                if (found := stored.pop(key, b"")) != value:
                    raise Difference(f"{where}: {_record_difference(shard, key, found, value)}.")
        for key, found in stored.items():
            raise Difference(f"{where}: {_record_difference(shard, key, found, b'')}.")

        def plain(header: Header) -> dict[str, object]:
            outcomes = {partition: offset for partition, offset in header.position.outcomes.items() if offset}
            state = msgspec.to_builtins(header.state, enc_hook=to_plain, order="sorted")
            offsets = {"outcomes": sorted(outcomes.items()), "control": header.position.control}
            return {**state, **offsets, "keys": header.keys}

        header, expected = (
            plain(snapshot.header),
            plain(Header(replica.position, shard.state, count, 0, 0)),
        )
        if header != expected:
            raise Difference(f"{where}: the header is changed: {changed_fields(header, expected)}.")
        self.report.redis[shard.number] = "equal"
        self.report.redis_records += count


def _record_difference(shard: Shard, key: bytes, found: bytes, expected: bytes) -> str:
    tombstone, layout = key.startswith(TOMBSTONE_MARK), shard.population.layout
    what = f"the tombstone {key[1:].hex()}" if tombstone else f"the record of {quoted(key)}"
    if not found or not expected:
        return f"{what} is {'extra' if found else 'missing'}"
    if tombstone or len(found) < layout.itemsize or found[0] != expected[0]:
        return f"{what} is changed"

    def fields(value: bytes) -> dict[str, object]:
        record = unpack_records([value], layout)[0]
        named = {name: record[name].tolist() for name in layout.names or ()}
        return named | {"ids and attributes": value[layout.itemsize :]}

    return f"{what} is changed: {changed_fields(fields(found), fields(expected))}"
