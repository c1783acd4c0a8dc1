"""Recomputes a project from its inputs and journal, and compares that with its outputs and Redis."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Literal

import msgspec

from stream_rita.admin.comparing import StoredShard, compare_history, compare_store
from stream_rita.admin.matching import Difference, Matcher
from stream_rita.backends.inbox import read_batches
from stream_rita.backends.ports import Log, Moved, Store
from stream_rita.backends.topic_ids import same_topic
from stream_rita.core.closing.summary import Summary
from stream_rita.core.errors import Unavailable
from stream_rita.core.events.commands import Settings
from stream_rita.core.formats import journal
from stream_rita.core.formats.outputs import Decisions
from stream_rita.core.formats.packing import RULES_VERSION
from stream_rita.core.records import Topic
from stream_rita.core.shard import Shard
from stream_rita.replica import continuity
from stream_rita.replica.loading import Loaded, checkpoint_in, load_from_kafka, load_from_start
from stream_rita.replica.replica import Replica, Unreproducible

# How many recomputed decisions of a shard may wait for their match. Partitions can be out of step by what a
# producer's queue holds, so this must be more than that.
WINDOW = 250_000
READ_ATTEMPTS = 20
_RETRY_S = 0.2
_OUTPUTS: tuple[Topic, ...] = ("decisions", "periods")

Compared = Literal["equal", "absent", "moving"]


class Report(msgspec.Struct):
    """How much was compared and found equal."""

    records: int  # Events of `.outcomes`.
    decisions: int
    summaries: int
    redis_records: int
    redis: list[Compared]  # By shard.
    histories: int = 0  # Current decisions that were found to be the last in `.history`.
    from_period: int = 1  # The span that was recomputed, in the periods of the oldest experiment.
    to_period: int = 1
    from_snapshot_s: float | None = None  # When the oldest snapshot that it started from was written.


class Verifier:
    """Holds a replica of every shard, and a matcher for each output topic. It may run beside the workers."""

    def __init__(
        self,
        log: Log,
        stores: Sequence[Store],
        first_settings: Settings,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._log, self._stores, self._first, self._sleep = log, stores, first_settings, sleep
        self._replicas: list[Replica] = []
        self._unreproducible: list[Unreproducible] = []
        self.report = Report(0, 0, 0, 0, ["absent"] * len(stores))

    @property
    def offsets_read(self) -> int:
        return sum(sum(replica.position.outcomes.values()) for replica in self._replicas)

    def run(self) -> Generator[str | None, None, None]:
        """Fills in `report`. It yields often, sometimes with a description of what it is doing.

        Raises Difference at the first difference.
        """
        starts = yield from self._load()
        records_before = sum(start.shard.state.records for start in starts)
        with ExitStack() as resources:
            self._matchers: dict[Topic, Matcher] = {}
            for topic in _OUTPUTS:
                begins = [start.trailer.published[topic] if start.trailer else {} for start in starts]
                matcher = Matcher(self._log, topic, f"{self._first.project.name}.{topic}", begins)
                self._matchers[topic] = resources.enter_context(closing(matcher))
                yield from ("Waiting for a worker's open transaction" for _ in matcher.begin())
            recoveries = {}
            for number, start in enumerate(starts):
                self._replicas.append(replica := resources.enter_context(closing(Replica(self._log, start))))
                recovery = self._recover(replica, (yield from self._read_store(replica)))
                recoveries[number] = resources.enter_context(closing(recovery))
            try:
                yield from ("Recomputing" for _ in self._compare(recoveries))
            except continuity.Gone:
                if any(start.trailer for start in starts):
                    raise
                # They were there a moment ago, so the project itself need not have lost anything.
                raise Unavailable("Records expired while they were read. Try again.") from None
        report, shards = self.report, [replica.shard for replica in self._replicas]
        report.histories = yield from compare_history(self._log, shards)
        report.decisions, report.summaries = (self._matchers[topic].matched for topic in _OUTPUTS)
        report.records = sum(shard.state.records for shard in shards) - records_before
        report.to_period = min(_period_of(shard) for shard in shards)

    def _load(self) -> Generator[str | None, None, list[Loaded]]:
        """Every shard at the start if the topics still reach back there, and otherwise at its snapshot."""
        numbers = range(len(self._stores))
        if self._reaches_the_start():
            return [load_from_start(self._first, number) for number in numbers]
        starts = []
        yield "Reading the snapshots"
        for number in numbers:
            starts.append((yield from load_from_kafka(self._log, self._first, number)))
        if any(start.trailer is None for start in starts):
            raise Unavailable(
                f"The topics of {self._first.project.name} cannot be recomputed from period 1, and a "
                "shard has no snapshot to start from. Start a worker, which writes one."
            )
        self.report.from_period = min(_period_of(start.shard) for start in starts)
        self.report.from_snapshot_s = min(start.header.time_s for start in starts)
        return starts

    def _reaches_the_start(self) -> bool:
        log, topics = self._log, self._log.describe()
        for topic in ("journal", "control", *_OUTPUTS):
            if any(log.starts(topic, range(topics[topic].partitions)).values()):
                return False
        for number, end in log.stable_ends("journal", range(len(self._stores))).items():
            with closing(read_batches(log, "journal", {number: 0}, {number: end})) as batches:
                firsts = (journal.unpack_entry(batch.values[0]) for batch in batches if len(batch))
                if (first := next(firsts, None)) is None:
                    continue
            if not isinstance(first, journal.Opened) or first.rules != RULES_VERSION:
                return False  # It was restored from a backup, or upgraded.
            added = dict.fromkeys(range(number, topics["outcomes"].partitions, len(self._stores)), 0)
            if not continuity.reaches(log, "outcomes", added | first.outcomes):
                return False
        return True

    def _compare(self, recoveries: dict[int, Generator[None, None, None]]) -> Iterator[None]:
        matchers = self._matchers.values()
        while recoveries or any(matcher.is_waiting for matcher in matchers):
            yield
            free = [shard for shard in recoveries if self._matchers["decisions"].expected_by[shard] < WINDOW]
            if any([matcher.match(wait=not free) for matcher in matchers]):  # noqa: C419
                continue
            for shard in free:
                if next(recoveries[shard], "finished") == "finished":
                    del recoveries[shard]
                    for matcher in matchers:
                        matcher.finished.add(shard)
            for matcher in () if free else matchers:
                if (
                    matcher.is_waiting
                    and (matcher.expected_by.total() or not recoveries)
                    and matcher.is_stuck()
                ):
                    raise matcher.difference([_period_of(replica.shard) for replica in self._replicas])
        if self._unreproducible:
            raise Difference("The journal does not agree with the decisions that its inputs give.")

    def _recover(self, replica: Replica, stored: StoredShard | None) -> Generator[None, None, None]:
        try:
            if stored:
                yield from self._expect(replica, stored.header.position.journal)
                self.report.redis_records += len(stored.records)
                compare_store(replica, stored)
                self.report.redis[replica.shard.number] = "equal"
            yield from self._expect(replica, None)
        except Unreproducible as difference:  # Raised later, unless a matcher can name the record.
            self._unreproducible.append(difference)

    def _expect(self, replica: Replica, until: int | None) -> Iterator[None]:
        for output in replica.recover(until):
            if isinstance(output, Decisions | Summary):
                for keys, values in output.encode():
                    individuals = list(map(str, keys)) if output.topic == "decisions" else [""]
                    self._matchers[output.topic].expect(replica.shard.number, values, individuals)
                    yield
            yield

    def _read_store(self, replica: Replica) -> Generator[str | None, None, StoredShard | None]:
        """Reads the checkpoint. This comes before the recovery, which must pause at its offset."""
        number, store = replica.shard.number, self._stores[replica.shard.number]
        for _ in range(READ_ATTEMPTS):
            try:
                if (checkpoint := checkpoint_in(store)) is None:
                    return None
                if checkpoint.header.rules < replica.rules:
                    raise Moved("The checkpoint is from before the upgrade.")
                ours, theirs = replica.position, checkpoint.header.position
                if theirs.journal < ours.journal and (theirs.control, theirs.outcomes) != (
                    ours.control,
                    ours.outcomes,
                ):
                    raise Moved("The checkpoint has not reached the snapshot yet.")
                stored = StoredShard(checkpoint.header, {})
                for chunk in store.scan(checkpoint.stamp):
                    stored.records.update(chunk)
                    yield "Reading Redis"
            except Moved:
                self._sleep(_RETRY_S)
                continue
            # A checkpoint's offset is past its commit marker, which may be the one record still to come.
            end = self._log.ends("journal", [number])[number] + 1
            if (
                not same_topic(checkpoint.stamp.journal_id, self._log.describe()["journal"].id)
                or theirs.journal > end
            ):
                raise Difference(f"Redis holds a checkpoint of shard {number} that the journal does not.")
            return stored
        self.report.redis[number] = "moving"
        return None


def _period_of(shard: Shard) -> int:
    return next((lifecycle.period for lifecycle in shard.timeline.live), 1)
