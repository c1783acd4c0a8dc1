"""Turns a consumer's messages into columns."""

from itertools import chain, pairwise
from typing import Any

import numpy as np
from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, Consumer, Message, TopicPartition

from stream_rita.backends.kafka.clients import failure, kafka_errors
from stream_rita.core.arrays import Ints, Mask
from stream_rita.core.records import Records

# Four times as many leave the processor's cache, and then each costs half as much again.
_MOST_AT_ONCE = 5_000


def values_of(messages: list[Message]) -> list[bytes]:
    """A null value becomes an empty one."""
    values: list[Any] = list(map(Message.value, messages))
    return values if all(values) else [value or b"" for value in values]


def timestamps_of(messages: list[Message]) -> tuple[Mask, Ints]:
    """Whether the broker gave each timestamp, and the timestamps, with -1 for none."""
    stamps = np.fromiter(chain.from_iterable(map(Message.timestamp, messages)), np.int64, 2 * len(messages))
    return stamps[::2] == TIMESTAMP_LOG_APPEND_TIME, stamps[1::2]


class KafkaReader:
    """Holds a consumer of one topic, and its position in each partition that it follows."""

    def __init__(self, consumer: Consumer, topic: str) -> None:
        self._consumer, self._topic = consumer, topic
        self._positions: dict[int, int] = {}

    def follow(self, partition: int, offset: int) -> None:
        self._positions[partition] = offset
        with kafka_errors(f"opening {self._topic}"):
            self._consumer.incremental_assign([TopicPartition(self._topic, partition, offset)])

    def messages(self, timeout_s: float, most: int = _MOST_AT_ONCE) -> list[Message]:
        """The next records as the driver gives them, with keys, headers and producers' timestamps."""
        messages = self._consume(timeout_s, most)
        self._raise_errors(messages)
        return messages

    def lag(self) -> int:
        """How many offsets are past `positions`, as of the last fetch."""
        return sum(
            max(
                0,
                self._consumer.get_watermark_offsets(TopicPartition(self._topic, partition), cached=True)[1]
                - offset,
            )
            for partition, offset in self.positions().items()
        )

    def _consume(self, timeout_s: float, most: int) -> list[Message]:
        with kafka_errors(f"reading {self._topic}"):
            return self._consumer.consume(most, timeout_s)

    def _raise_errors(self, messages: list[Message]) -> None:
        if error := next(filter(None, map(Message.error, messages)), None):
            raise failure(error, f"reading {self._topic}")

    def read(self, timeout_s: float) -> dict[int, Records]:
        messages = self._consume(timeout_s, _MOST_AT_ONCE)
        if not messages:
            return {}
        records = self._columns(messages)
        # A fetch brings each partition's records together, so a read is a few long runs.
        edges = [0, *(np.flatnonzero(np.diff(records.partitions)) + 1).tolist(), len(records)]
        runs: dict[int, list[Records]] = {}
        for start, end in pairwise(edges):
            runs.setdefault(int(records.partitions[start]), []).append(records[start:end])
        return {partition: Records.join(parts) for partition, parts in runs.items()}

    def _columns(self, messages: list[Message]) -> Records:
        count = len(messages)
        stamped, timestamps_ms = timestamps_of(messages)
        if not stamped.all():
            self._raise_errors(messages)  # An error has no timestamp, so only now can there be one.
        return Records(
            np.fromiter(map(Message.partition, messages), np.int32, count),
            np.fromiter(map(Message.offset, messages), np.int64, count),
            timestamps_ms.clip(0),
            np.fromiter(values_of(messages), object, count),
            stamped,
        )

    def positions(self) -> dict[int, int]:
        asked = [TopicPartition(self._topic, partition) for partition in self._positions]
        with kafka_errors(f"reading {self._topic}"):
            # A position is negative until something is read.
            self._positions = {
                at.partition: max(at.offset, self._positions[at.partition])
                for at in self._consumer.position(asked)
            }
        return self._positions.copy()

    def pause(self, partition: int, paused: bool) -> None:
        with kafka_errors(f"reading {self._topic}"):
            (self._consumer.pause if paused else self._consumer.resume)(
                [TopicPartition(self._topic, partition)]
            )

    def close(self) -> None:
        self._consumer.close()
