"""Reads `.history` back."""

from collections.abc import Iterator

from stream_rita.backends.inbox import read_batches
from stream_rita.backends.ports import Log
from stream_rita.core.errors import Unavailable
from stream_rita.core.formats.history import Block, unpack_block


def read_history(log: Log) -> Iterator[Block | None]:
    """Every block committed before the call, with each individual's in order.

    It yields None while it waits.
    """
    topic = log.describe()["history"]
    partitions = range(topic.partitions)
    starts, ends = log.starts("history", partitions), log.ends("history", partitions)
    for partition in partitions:
        for batch in read_batches(
            log, "history", {partition: starts[partition]}, {partition: ends[partition]}
        ):
            yield from map(unpack_block, batch.values.tolist()) if len(batch) else [None]
    if log.describe().get("history") != topic:
        raise Unavailable("The history topic was made again while it was read. Try again.")
