"""Looks at what a transaction left in the log, including records that are aborted or still open."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from confluent_kafka import Message

from stream_rita.backends.kafka.producing import PATIENCE_S
from stream_rita.backends.kafka.reading import KafkaReader
from stream_rita.core.errors import Unavailable

if TYPE_CHECKING:
    from stream_rita.backends.kafka.log import KafkaLog

Spans = dict[int, tuple[int, int]]  # For each partition, a first offset and the offset after the last.


def scan(
    log: "KafkaLog",
    topic: str,
    spans: Spans,
    wanted: Callable[[Message], bool] = lambda _: True,
    *,
    committed_only: bool = False,
    first_only: bool = False,
) -> Iterator[Message]:
    """The wanted records that the log still holds within these spans, or the first of each partition."""
    name = log.clients.topic(topic)
    starts, ends = log.offsets(name, spans, "start"), log.offsets(name, spans, "end")
    held = {p: (max(start, starts[p]), min(stop, ends[p])) for p, (start, stop) in spans.items()}
    stops = {p: stop for p, (start, stop) in held.items() if start < stop}
    if not stops:
        return
    isolation = "read_committed" if committed_only else "read_uncommitted"
    with closing(KafkaReader(log.clients.consumer("reader", isolation_level=isolation), name)) as reader:
        for partition in stops:
            reader.follow(partition, held[partition][0])
        positions, moved_s = reader.positions(), time.monotonic()
        while unread := [p for p, stop in stops.items() if positions[p] < stop]:
            for message in reader.messages(0.01):
                partition, offset = place_of(message)
                if offset < stops[partition] and wanted(message):
                    yield message
                    if first_only:
                        stops[partition] = offset
            if positions != (positions := reader.positions()):
                moved_s = time.monotonic()
            elif time.monotonic() > moved_s + PATIENCE_S:
                raise Unavailable(f"Kafka sent nothing from {name} for {PATIENCE_S:.0f} s.")
            for partition in unread:
                if positions[partition] >= stops[partition]:
                    reader.pause(partition, True)


def place_of(message: Message) -> tuple[int, int]:
    """The record's partition and offset."""
    return message.partition() or 0, message.offset() or 0


def headers_of(message: Message) -> dict[str, bytes]:
    return {key: value for key, value in dict(message.headers() or ()).items() if isinstance(value, bytes)}
