"""Reads `.history` back: all of it, or only the periods that have closed since an earlier read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from stream_rita.backends.inbox import read_batches
from stream_rita.backends.ports import Log, TopicInfo
from stream_rita.core.errors import Unavailable
from stream_rita.core.formats.history import Block, unpack_block
from stream_rita.core.records import Records


@dataclass
class Cursor:
    """How far one experiment's history has been read."""

    period: int = 0  # The blocks of this period and of all earlier ones have been read.
    offsets: dict[int, int] = field(default_factory=dict)  # Its later blocks all come at or after these.
    topic: TopicInfo | None = None


def read_history(log: Log) -> Iterator[Block | None]:
    """Every block committed before the call, with each individual's in order.

    It yields None while it waits.
    """
    topic, starts, ends = _extent(log)
    for batch in _batches(log, topic, starts, ends):
        yield from map(unpack_block, batch.values.tolist()) if len(batch) else [None]


def read_new(log: Log, cursors: Mapping[str, Cursor], periods: Mapping[str, int]) -> Iterator[Block]:
    """Each experiment's blocks after its cursor, up to a period that every shard has closed.

    Each individual's come in order. The cursors move on when the last block has been taken.
    """
    topic, starts, ends = _extent(log)
    if any(cursor.topic not in (None, topic) for cursor in cursors.values()):
        raise _made_again()
    offsets = {name: dict(ends) for name in cursors}
    for partition, end in ends.items():
        start = min((cursor.offsets.get(partition, 0) for cursor in cursors.values()), default=end)
        for batch in _batches(log, topic, {partition: max(start, starts[partition])}, ends):
            for offset, block in zip(batch.offsets.tolist(), map(unpack_block, batch.values), strict=True):
                if (name := block.experiment) not in cursors:
                    continue
                if block.period > periods[name]:
                    offsets[name][partition] = min(offsets[name][partition], offset)
                elif block.period > cursors[name].period:
                    yield block
    for name, cursor in cursors.items():
        cursor.period, cursor.offsets, cursor.topic = periods[name], offsets[name], topic


def _extent(log: Log) -> tuple[TopicInfo, dict[int, int], dict[int, int]]:
    topic = log.describe()["history"]
    partitions = range(topic.partitions)
    return topic, log.starts("history", partitions), log.ends("history", partitions)


def _batches(log: Log, topic: TopicInfo, starts: dict[int, int], ends: dict[int, int]) -> Iterator[Records]:
    """One partition after another."""
    for partition, start in starts.items():
        yield from read_batches(log, "history", {partition: start}, {partition: ends[partition]})
    if log.describe().get("history") != topic:
        raise _made_again()


def _made_again() -> Unavailable:
    return Unavailable("The history topic was made again while it was read. Try again.")
