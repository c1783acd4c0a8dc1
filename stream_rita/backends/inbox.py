"""Buffers the records of a topic, so that callers can take them up to an offset or a time."""

from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing

import numpy as np

from stream_rita.backends.ports import Log, Reader
from stream_rita.core.errors import Unavailable
from stream_rita.core.records import Record, Records, Topic

WAIT_S = 0.01  # For a read that expects records. The consumer waits all of it unless a batch fills.
# What partitions may hold while others catch up. Resuming one is slow, so short waits stay in memory.
HOLD_BYTES = 256 * 1024 * 1024
_FEWEST_SHARES = 12
_PATIENCE_READS = 1_000  # After this many empty reads, it asks whether the awaited records still exist.
_RECORD_OVERHEAD_BYTES = 64

Taken = dict[int, Records]  # Only the partitions that gave any.


class Inbox:
    """Holds the records that a reader has fetched from each partition, until a caller takes them.

    A partition that runs far ahead of what is taken is paused, which bounds the memory held.
    """

    def __init__(self, reader: Reader, offsets: dict[int, int]) -> None:
        self._reader = reader
        self._held: dict[int, deque[Records]] = {}
        self._held_bytes: dict[int, int] = {}
        self._paused: set[int] = set()
        self.read_to: dict[int, int] = {}
        for partition, offset in offsets.items():
            self.follow(partition, offset)

    def follow(self, partition: int, offset: int) -> None:
        self._held[partition], self._held_bytes[partition] = deque(), 0
        self.read_to[partition] = offset
        self._reader.follow(partition, offset)

    @property
    def offsets(self) -> dict[int, int]:
        """The first offset of each partition that has not been taken."""
        return {p: int(held[0].offsets[0]) if held else self.read_to[p] for p, held in self._held.items()}

    def first(self, partition: int) -> Record | None:
        held = self._held[partition]
        return held[0][:1].rows()[0] if held else None

    def fill(self, timeout_s: float) -> int:
        """Reads on, and returns how many records came."""
        arrived = self._reader.read(timeout_s)
        for partition, records in arrived.items():
            if self._held[partition]:  # Only what queues behind other records is weighed.
                self._held_bytes[partition] += _weight(records)
            self._held[partition].append(records)
        self.read_to = self._reader.positions()
        self._throttle()
        return sum(map(len, arrived.values()))

    def has_read(self, ends: dict[int, int]) -> bool:
        return all(self.read_to[partition] >= end for partition, end in ends.items())

    def has_passed(self, ends: dict[int, int]) -> bool:
        """After a take: each partition has either stopped at its cut, or been read to its end."""
        return all(self._held[p] or self.read_to[p] >= end for p, end in ends.items())

    def take_all(self, partitions: list[int] | None = None) -> Taken:
        return self.take(lambda p, records: len(records) if partitions is None or p in partitions else 0)

    def take_through(self, timestamp_ms: int, now_ms: int) -> Taken:
        """Each partition's records, up to its first that is dated after this.

        A record that its producer dated in the future says nothing of when it came, so it stops nothing.
        """

        def cut(_: int, records: Records) -> int:
            later = (records.timestamps_ms > timestamp_ms) & (
                records.stamped | (records.timestamps_ms <= now_ms)
            )
            return int(later.argmax()) if later.any() else len(records)

        return self.take(cut)

    def take_below(self, ends: dict[int, int]) -> Taken:
        return self.take(
            lambda p, records: int(np.searchsorted(records.offsets, ends[p])) if p in ends else 0
        )

    def take(self, cut: Callable[[int, Records], int]) -> Taken:
        """`cut` gets each partition's batches in order, and says how many of their first records to take."""
        taken = {}
        for partition, held in self._held.items():
            parts = []
            while held and (count := cut(partition, held[0])):
                if count < len(held[0]):
                    parts.append(held[0][:count])
                    held[0] = held[0][count:]
                    break
                parts.append(held.popleft())
                self._held_bytes[partition] -= _weight(held[0]) if held else 0
            if parts:
                taken[partition] = Records.join(parts)
        self._throttle()
        return taken

    def close(self) -> None:
        self._reader.close()

    def _throttle(self) -> None:
        share = HOLD_BYTES // max(len(self._held), _FEWEST_SHARES)
        for partition, held_bytes in self._held_bytes.items():
            if held_bytes > share and partition not in self._paused:
                self._paused.add(partition)
                self._reader.pause(partition, True)
            elif held_bytes < share // 2 and partition in self._paused:
                self._paused.remove(partition)
                self._reader.pause(partition, False)


def _weight(records: Records) -> int:
    return sum(map(len, records.values.tolist())) + _RECORD_OVERHEAD_BYTES * len(records)


def read_batches(
    log: Log, topic: Topic, starts: dict[int, int], ends: dict[int, int]
) -> Generator[Records, None, None]:
    """The committed records in these ranges, each partition's in order. Empty while it waits."""
    if all(starts[partition] >= end for partition, end in ends.items()):
        return
    with closing(Inbox(log.reader(topic), starts)) as inbox:
        empty_reads = 0
        while not inbox.has_read(ends):
            empty_reads = 0 if inbox.fill(WAIT_S) else empty_reads + 1
            if empty_reads == _PATIENCE_READS:
                empty_reads = 0
                if any(end < ends[partition] for partition, end in log.ends(topic, ends).items()):
                    raise Unavailable(f"The {topic} topic was made again while it was read. Try again.")
            yield Records.join(list(inbox.take_below(ends).values()))


def read_last(log: Log, topic: Topic, partition: int) -> Record | None:
    """The last committed record. It looks further and further back, past markers and aborted records."""
    stable_end = log.stable_ends(topic, [partition])[partition]
    end, span = stable_end, 2
    while end > (start := log.starts(topic, [partition])[partition]):
        start, last = max(start, end - span), None
        for batch in filter(len, read_batches(log, topic, {partition: start}, {partition: end})):
            (last,) = batch[-1:].rows()
        if last:
            return last
        end, span = start, 4 * span
    # A newer record may have been written, and the older ones deleted, since the end was fetched.
    return (
        None
        if log.stable_ends(topic, [partition])[partition] == stable_end
        else read_last(log, topic, partition)
    )
