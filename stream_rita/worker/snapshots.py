"""Decides when a shard writes a snapshot, and deletes the records that snapshots have made unnecessary."""

import math
from collections.abc import Callable, Generator

from stream_rita.backends.ports import Log, Writer
from stream_rita.backends.snapshots import latest_trailer, write_snapshot
from stream_rita.core.errors import Unavailable
from stream_rita.core.formats.header import Header
from stream_rita.core.formats.snapshot import Trailer
from stream_rita.core.records import Topic
from stream_rita.replica.replica import Replica

# The work of a recovery is counted in outcomes. Repeating a decision costs less than one, and a step more.
_DECISION_WORK, _JOURNAL_WORK = 0.5, 200
# A snapshot is due at an outcome for every so many of its bytes. Repeating that much work takes about as
# long as a restart from Redis does.
BYTES_PER_WORK, LEAST_WORK = 48, 1_000_000
IDLE_AFTER_S = 5.0
_REST = 20  # Unless the work asks for it, a snapshot waits this many times as long as the last one took.
_SHARE_OF_RETENTION = 0.25
_TRIM_EVERY_S = 1.0, 3600.0  # At least and at most. Between them, a tenth of the retention.


class Snapshots:
    """Holds the trailer of the shard's latest snapshot, and how long writing it took."""

    def __init__(self, replica: Replica, latest: Trailer | None, clock: Callable[[], float]) -> None:
        self._replica, self._latest, self._clock = replica, latest, clock
        self._log: Log = replica.log
        self._topic_id: str | None = None
        self._written_s, self.duration_s, self._trim_at_s = -math.inf, 0.0, 0.0
        self.trouble: str | None = None  # Why old records could not be deleted.

    @property
    def is_behind(self) -> bool:
        if self._latest is None:
            return True
        ours, saved = self._replica.position, self._latest.header.position
        return ours.control != saved.control or any(
            at > saved.outcomes.get(p, 0) for p, at in ours.outcomes.items()
        )

    @property
    def recovery_point_s(self) -> float | None:
        """The approximate time of the oldest outcome that a recovery from Kafka would need, if any."""
        if self._latest is None:
            return self._replica.shard.timeline.began_s
        return self._latest.read_to_s if self.is_behind else None

    def note_topic(self, topic_id: str) -> None:
        if self._topic_id not in (None, topic_id):  # It was deleted and made again.
            self._latest = None
        self._topic_id = topic_id

    def is_due(self, idle_s: float, topic_retention_s: float | None) -> bool:
        """Due when recovery would be slow, when the shard is idle, and well before what it needs expires."""
        if not self.is_behind:
            return False
        now_s, rest_s = self._clock(), _REST * self.duration_s
        if self._latest is None:
            return self._replica.shard.timeline.recorded is not None
        retention_s = min(topic_retention_s or math.inf, self._recorded_retention_s)
        expiring = now_s - self._latest.read_to_s > _SHARE_OF_RETENTION * retention_s
        rested = now_s - self._written_s > max(min(rest_s, _SHARE_OF_RETENTION * retention_s), 1.0)
        return self._is_much_work(self._latest) or idle_s > max(IDLE_AFTER_S, rest_s) or (expiring and rested)

    def write(self, writer: Writer, header: Header, lag_s: float) -> Generator[None, None, None]:
        replica, started_s = self._replica, self._clock()
        self._latest, replica.position.journal = yield from write_snapshot(
            self._log, writer, replica.shard, header.copied(), started_s - lag_s
        )
        self._written_s = self._trim_at_s = self._clock()
        self.duration_s = self._written_s - started_s

    def trim_if_due(self) -> None:
        """A failure only delays it, as nothing but disk space and erasure depends on it."""
        if self._latest is None or self._clock() < self._trim_at_s:
            return
        number, (shortest_s, longest_s) = self._replica.shard.number, _TRIM_EVERY_S
        every_s = min(max(self._recorded_retention_s / 10, shortest_s), longest_s)
        try:
            # Readers see a commit a little after it returns, and must always find one whole snapshot.
            if self._log.stable_ends("snapshots", [number]) != self._log.ends("snapshots", [number]):
                return
            found = latest_trailer(self._log, number)
            if found is None or found.header.position != self._latest.header.position:
                self._latest = None  # The topic was emptied or made again, so another is due.
                return
            self._trim("snapshots", number, self._latest.start)
            if self._recorded_retention_s < math.inf:
                self._trim_inputs(self._latest.header)
        except Unavailable as error:
            self.trouble = f"Old records are not deleted, so forgotten ids stay. {error}"
            every_s = min(every_s, 30.0)
        else:
            self.trouble = None
        self._trim_at_s = self._clock() + every_s

    @property
    def _recorded_retention_s(self) -> float:
        recorded = self._replica.shard.timeline.recorded
        days = recorded.retention_days if recorded else None
        return days * 86_400 if isinstance(days, float) else math.inf

    def _is_much_work(self, latest: Trailer) -> bool:
        shard, position, saved = self._replica.shard, self._replica.position, latest.header
        work = (
            (shard.state.records - saved.state.records)
            + _DECISION_WORK * (shard.state.decisions - saved.state.decisions)
            + _JOURNAL_WORK * (position.journal - saved.position.journal)
        )
        size_bytes = max(
            latest.size_bytes,
            sum(len(part.members) * part.members.layout.itemsize for part in shard.experiments.values()),
        )
        return work >= max(LEAST_WORK, size_bytes / BYTES_PER_WORK)

    def _trim_inputs(self, ours: Header) -> None:
        """Deletes commands and journal entries that are past the retention, and in every shard's snapshot."""
        log, shard = self._log, self._replica.shard
        cutoff_ms = round((self._clock() - self._recorded_retention_s) * 1000)
        places: dict[Topic, int] = {"journal": shard.number}
        if shard.number == 0:
            places["control"] = 0
        expired = {topic: log.offsets_at(topic, [p], cutoff_ms)[p] for topic, p in places.items()}
        if all(expired[topic] <= log.starts(topic, [p])[p] for topic, p in places.items()):
            return
        needed = {"journal": ours.position.journal, "control": ours.position.control}
        for other in set(range(shard.project.shards)) - {shard.number}:
            if (trailer := latest_trailer(log, other)) is None:
                return
            needed["journal"] = min(needed["journal"], trailer.header.position.peers.get(shard.number, 0))
            needed["control"] = min(needed["control"], trailer.header.position.control)
        for topic, partition in places.items():
            self._trim(topic, partition, min(expired[topic], needed[topic]))

    def _trim(self, topic: Topic, partition: int, offset: int) -> None:
        if offset > self._log.starts(topic, [partition])[partition]:
            self._log.trim(topic, partition, offset)
