"""Reads `.history` back."""

from collections.abc import Iterator

from stream_rita.backends.inbox import read_batches
from stream_rita.backends.ports import Log
from stream_rita.core.formats.history import Block, unpack_block


def read_history(log: Log) -> Iterator[Block | None]:
    """Every block committed before the call, with each individual's in order.

    It yields None while it waits.
    """
    partitions = range(log.describe()["history"].partitions)
    starts, ends = log.starts("history", partitions), log.ends("history", partitions)
    for partition in partitions:
        for batch in read_batches(
            log, "history", {partition: starts[partition]}, {partition: ends[partition]}
        ):
            yield from map(unpack_block, batch.values.tolist()) if len(batch) else [None]
