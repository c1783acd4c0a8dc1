"""The app's own topic, which is only ever read."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from confluent_kafka import Consumer, IsolationLevel, KafkaError, Message, TopicCollection, TopicPartition
from confluent_kafka.admin import OffsetSpec

from stream_rita.backends.kafka.clients import Clients, failure, kafka_errors
from stream_rita.backends.kafka.log import REQUEST_TIMEOUT_S, TOPICS, KafkaLog, error_code
from stream_rita.backends.ports import TopicInfo
from stream_rita.core.errors import RitaError, Unavailable

BATCH = 30_000
Offsets = dict[int, int]  # By partition.


class MessageReader:
    """Reads committed records as they are, with their producers' timestamps and their headers."""

    def __init__(self, clients: Clients, topic: str, offsets: Offsets) -> None:
        self._topic, self.positions = topic, dict(offsets)
        self._consumer: Consumer = clients.consumer("relay-reader")
        self._partitions = [TopicPartition(topic, *at) for at in offsets.items()]
        self._consumer.assign(self._partitions)

    def read(self, timeout_s: float) -> list[Message]:
        """Moves `positions` past what it returns, and past markers and aborted records."""
        with kafka_errors(f"reading {self._topic}"):
            messages = self._consumer.consume(BATCH, timeout_s)
            if error := next(filter(None, map(Message.error, messages)), None):
                raise failure(error, f"reading {self._topic}")
            # A position is negative until something is read.
            self.positions = {
                at.partition: max(at.offset, self.positions[at.partition])
                for at in self._consumer.position(self._partitions)
            }
        return messages

    def until(self, ends: Offsets) -> Iterator[list[Message]]:
        while any(position < ends[partition] for partition, position in self.positions.items()):
            yield self.read(0.05)

    def lag(self) -> int:
        """As of the last fetch."""
        return sum(
            max(0, self._consumer.get_watermark_offsets(at, cached=True)[1] - self.positions[at.partition])
            for at in self._partitions
        )

    def close(self) -> None:
        self._consumer.close()


class Source:
    def __init__(self, log: KafkaLog, topic: str) -> None:
        if topic in map(log.clients.topic, TOPICS):
            raise RitaError(f"source.topic is {topic}, one of the experiment's own. Name the app's topic.")
        self.log, self.topic, self._seen = log, topic, False

    def describe(self) -> TopicInfo:
        def ask() -> TopicInfo:
            topics = TopicCollection([self.topic])
            answer = self.log.admin.describe_topics(topics, request_timeout=REQUEST_TIMEOUT_S)[self.topic]
            if error_code(answer) == KafkaError.UNKNOWN_TOPIC_OR_PART:
                # One that was there may be back: a broker's view can trail, or the app may remake it.
                kind, servers = Unavailable if self._seen else RitaError, self.log.clients.servers
                raise kind(f"Kafka at {servers} has no topic {self.topic}. Check source.topic.")
            return TopicInfo(str(answer.result().topic_id), len(answer.result().partitions))

        found = self.log.request(ask, f"looking for {self.topic}")
        self._seen = True
        return found

    def starts(self, partitions: int) -> Offsets:
        return self._offsets(partitions, OffsetSpec.earliest())  # type: ignore[no-untyped-call]

    def ends(self, partitions: int, isolation: Any = IsolationLevel.READ_UNCOMMITTED) -> Offsets:
        return self._offsets(partitions, OffsetSpec.latest(), isolation)  # type: ignore[no-untyped-call]

    def newest(self, count: int) -> list[Message]:
        """Oldest first. It commits nothing, and does not wait for open transactions."""
        partitions = self.describe().partitions
        starts, ends = self.starts(partitions), self.ends(partitions, IsolationLevel.READ_COMMITTED)
        # Twice as many offsets, because each record may be followed by a transaction's marker.
        offsets = {p: max(starts[p], end - 2 * count) for p, end in ends.items() if end > starts[p]}
        with closing(MessageReader(self.log.clients, self.topic, offsets)) as reader:
            messages = [message for batch in reader.until(ends) for message in batch]
        return sorted(messages, key=lambda message: message.timestamp()[1])[-count:]

    def _offsets(
        self, partitions: int, which: Any, isolation: Any = IsolationLevel.READ_UNCOMMITTED
    ) -> Offsets:
        def ask() -> Offsets:
            answers = self.log.admin.list_offsets(
                {TopicPartition(self.topic, partition): which for partition in range(partitions)},
                isolation_level=isolation,
                request_timeout=REQUEST_TIMEOUT_S,
            )
            return {at.partition: answer.result().offset for at, answer in answers.items()}

        return self.log.request(ask, f"asking for the offsets of {self.topic}")
