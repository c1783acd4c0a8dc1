"""How relays share the source topic, and commit what they copy together with how far they have read."""

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import msgspec
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from stream_rita.backends.kafka.clients import Clients, failure, kafka_errors
from stream_rita.backends.kafka.log import REQUEST_TIMEOUT_S, KafkaLog, error_code
from stream_rita.backends.kafka.producing import PATIENCE_S, produce_all
from stream_rita.core.mapping.mapper import Mapped
from stream_rita.relay.source import MessageReader, Offsets

GROUP = "relay"
_BOOKMARK = "rita-relay"
_GROUP_DEFAULTS = {
    "session.timeout.ms": 8_000,
    "heartbeat.interval.ms": 500,
    "topic.metadata.refresh.interval.ms": 10_000,  # How soon an added partition is noticed.
}
# A transaction is open only while a batch is written. One that a crash leaves holds up closes this long.
_PRODUCER_DEFAULTS = {"transaction.timeout.ms": 20_000, "linger.ms": 5}


class Bookmark(msgspec.Struct):
    """A header on each transaction's first outcome. Group offsets expire, and this does not."""

    topic: str
    topic_id: str
    offsets: Offsets  # Everything below these has been relayed.


def read_bookmarks(log: KafkaLog) -> Iterator[list[Bookmark]]:
    """Goes through all of `.outcomes`, a batch at a time."""
    partitions = range(log.describe(["outcomes"])["outcomes"].partitions)
    starts, ends = log.starts("outcomes", partitions), log.ends("outcomes", partitions)
    unread = {partition: start for partition, start in starts.items() if start < ends[partition]}
    with closing(MessageReader(log.clients, log.clients.topic("outcomes"), unread)) as reader:
        for messages in reader.until(ends):
            found = []
            for headers in filter(None, map(Message.headers, messages)):
                with suppress(ValueError):  # Apps write here too.
                    if packed := dict(headers).get(_BOOKMARK):
                        found.append(msgspec.json.decode(packed, type=Bookmark))
            yield found


class RelayGroup:
    """Only a member: another consumer reads, so that no rebalance can fall in the middle of a batch."""

    def __init__(self, clients: Clients, topic: str) -> None:
        self._topic = topic
        self._consumer = clients.consumer(
            GROUP,
            _GROUP_DEFAULTS,
            # An eager protocol, so that a share lasts exactly one generation.
            group_protocol="classic",
            partition_assignment_strategy="roundrobin",
        )
        self.share: list[int] | None = None  # None between generations.
        self.generation: Any = None

    def committed(self, partitions: int) -> Offsets:
        """Waits for any transaction that holds offsets to end."""
        asked = [TopicPartition(self._topic, partition) for partition in range(partitions)]
        with kafka_errors("asking how far the relay has read"):
            answers = self._consumer.committed(asked, PATIENCE_S)
        if error := next(filter(None, (at.error for at in answers)), None):
            raise failure(error, "asking how far the relay has read")
        return {at.partition: at.offset for at in answers if at.offset >= 0}

    def begin_at(self, offsets: Offsets) -> None:
        """Call it before `join`. Kafka refuses it if another relay has joined meanwhile."""
        with kafka_errors("noting where the relay starts"):
            self._consumer.commit(offsets=_places(self._topic, offsets), asynchronous=False)

    def join(self) -> None:
        def on_assign(consumer: Consumer, partitions: list[TopicPartition]) -> None:
            consumer.assign([])
            self.share = [partition.partition for partition in partitions]
            # Taken now: once evicted, a consumer has blank credentials, which Kafka does not fence.
            self.generation = consumer.consumer_group_metadata()

        def on_revoke(*_: object) -> None:
            self.share = self.generation = None

        self._consumer.subscribe([self._topic], on_assign, on_revoke, on_revoke)

    def poll(self, timeout_s: float) -> None:
        with kafka_errors("sharing out the source topic"):
            message = self._consumer.poll(timeout_s)
        if message is not None and (error := message.error()):
            raise failure(error, "sharing out the source topic")

    def close(self) -> None:
        self._consumer.close()


class RelayWriter:
    """After an error, only `close` is safe."""

    def __init__(self, clients: Clients, instance: str) -> None:
        self._outcomes, self._rejected = clients.topic("outcomes"), clients.topic("rejected")
        self._open = False
        self._producer = clients.producer(
            _PRODUCER_DEFAULTS, transactional_id=f"{clients.name}.{GROUP}-{instance}"
        )
        with kafka_errors("starting to relay"):
            for topic in (self._outcomes, self._rejected):
                self._producer.list_topics(topic, PATIENCE_S)
            self._producer.init_transactions(PATIENCE_S)

    def commit(
        self, mapped: Mapped, rejections: list[bytes], read_to: Offsets, bookmark: Bookmark, generation: Any
    ) -> None:
        """Kafka refuses it unless `generation` is still the group's."""
        producer, keys, values = self._producer, mapped.individuals, mapped.outcomes
        with kafka_errors("committing"):
            producer.begin_transaction()
            self._open = True
            if values:
                headers = {_BOOKMARK: msgspec.json.encode(bookmark)}
                # The first, because only then is the queue sure to have room.
                producer.produce(self._outcomes, values[0], keys[0], headers=headers)  # type: ignore[arg-type]
            produce_all(producer, self._outcomes, keys[1:], values[1:])
            produce_all(producer, self._rejected, [None] * len(rejections), rejections)
            producer.send_offsets_to_transaction(_places(bookmark.topic, read_to), generation, PATIENCE_S)
            producer.commit_transaction(PATIENCE_S)
        self._open = False

    def close(self) -> None:
        if self._open:  # An open transaction would hold up the worker until it timed out.
            with suppress(KafkaException):
                self._producer.abort_transaction(2)
        self._producer.purge(blocking=False)


def _places(topic: str, offsets: Offsets) -> list[TopicPartition]:
    return [TopicPartition(topic, *at) for at in offsets.items()]


def delete_relay_group(log: KafkaLog) -> bool:
    """Drops its offsets, or a new experiment of this name would start from them. False if relays run."""
    group = f"{log.clients.name}.{GROUP}"

    def ask() -> bool:
        answer = log.admin.delete_consumer_groups([group], request_timeout=REQUEST_TIMEOUT_S)[group]
        if (code := error_code(answer)) not in (KafkaError.NON_EMPTY_GROUP, KafkaError.GROUP_ID_NOT_FOUND):
            answer.result()
        return code != KafkaError.NON_EMPTY_GROUP

    return log.request(ask, f"deleting the group {group}")
