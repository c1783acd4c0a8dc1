"""Reads any topic by its full name, as the driver's own messages."""

from collections.abc import Iterator
from contextlib import closing

from confluent_kafka import Message

from stream_rita.backends.kafka.log import KafkaLog
from stream_rita.backends.kafka.reading import KafkaReader

Offsets = dict[int, int]  # By partition.


def open_reader(log: KafkaLog, topic: str, starts: Offsets) -> KafkaReader:
    reader = KafkaReader(log.clients.consumer("reader"), topic)
    for partition, start in starts.items():
        reader.follow(partition, start)
    return reader


def read_range(log: KafkaLog, topic: str, starts: Offsets, ends: Offsets) -> Iterator[list[Message]]:
    """The committed records between these offsets, in batches. A batch is empty while it waits."""
    if unread := {partition: start for partition, start in starts.items() if start < ends[partition]}:
        with closing(open_reader(log, topic, unread)) as reader:
            while any(position < ends[partition] for partition, position in reader.positions().items()):
                yield [m for m in reader.messages(0.02) if (m.offset() or 0) < ends[m.partition() or 0]]
