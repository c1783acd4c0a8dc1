"""Produces records in bulk, with or without transactions. No failure is silent."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition

from stream_rita.backends.kafka.clients import Clients, failure, kafka_errors
from stream_rita.core.errors import Unavailable
from stream_rita.core.formats.outputs import Messages
from stream_rita.core.records import Topic

# A period's decisions go in one transaction, which must end within this. Brokers allow up to 15 minutes.
TRANSACTION_TIMEOUT_MS = 600_000
PATIENCE_S = 60.0
_QUEUE = {
    "queue.buffering.max.messages": 100_000,
    "queue.buffering.max.kbytes": 65_536,
    "batch.num.messages": 50_000,
}


def produce_all(
    producer: Producer, topic: str, keys: Iterable[Any], values: Iterable[bytes], **options: Any
) -> None:
    """Waits for room when the queue is full. `options` are those of `Producer.produce`."""
    produce: Callable[..., None] = partial(producer.produce, **options) if options else producer.produce
    with kafka_errors(f"writing {topic}"):
        for key, value in zip(keys, values, strict=True):
            try:
                produce(topic, value, key)
            except BufferError:
                _when_there_is_room(producer, topic, value, key, **options)
        producer.poll(0)


def _when_there_is_room(producer: Producer, *record: Any, **options: Any) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(BufferError):
            return producer.produce(*record, **options)
        producer.poll(0.005)
    raise Unavailable(f"Kafka took no records for {PATIENCE_S:.0f} s. Check that the brokers are up.")


def _failures_only(note: Callable[[KafkaError], None]) -> dict[str, Any]:
    """Settings that call back for failed records alone; a call for each good one would halve the rate."""

    def on_delivery(error: KafkaError | None, _: Message) -> None:
        if error:
            note(error)

    return {"on_delivery": on_delivery, "delivery_report_only_error": True}


class Sender:
    """Writes to an experiment's input topics."""

    def __init__(self, clients: Clients, timeout_s: float = 30.0) -> None:
        self._clients, self._timeout_s = clients, timeout_s
        self._errors: list[KafkaError] = []
        defaults = {**_QUEUE, "message.timeout.ms": int(timeout_s * 1000)}
        self._producer = clients.producer(defaults, **_failures_only(self._errors.append))

    def send(self, topic: Topic, keys: Iterable[str | bytes | None], values: Iterable[bytes]) -> None:
        """Queues these records, and raises if any earlier one failed."""
        produce_all(self._producer, self._clients.topic(topic), keys, values)
        self._raise_failures()

    def flush(self) -> None:
        """Returns once the brokers hold everything sent."""
        waiting = self._producer.flush(self._timeout_s + 5)
        self._raise_failures()
        if waiting:
            raise Unavailable(f"Kafka has not confirmed {waiting} records. Check that the brokers are up.")

    def command(self, value: bytes) -> None:
        """Sends a command after everything before it, and before everything that follows."""
        self.flush()
        self.send("control", [None], [value])
        self.flush()
        # The command covers its whole millisecond. That began before the broker answered, so this ends it.
        time.sleep(0.002)

    def _raise_failures(self) -> None:
        if self._errors:
            first, count = self._errors[0], len(self._errors)
            self._errors.clear()
            raise failure(first, f"writing {count} records to {self._clients.servers}")


class TransactionalProducer:
    """Holds one transactional id, and at most one open transaction, which the first write begins.

    Making one fences the id's previous holder, and aborts the transaction that it left open.
    After an error, only `close` is safe.
    """

    def __init__(self, clients: Clients, name: str, topics: Iterable[str], defaults: dict[str, Any]) -> None:
        """The transactional id is `name` after the experiment's. `topics` are those that it will write."""
        self._clients, self._open = clients, False
        self._producer = clients.producer(defaults, transactional_id=f"{clients.name}.{name}")
        with kafka_errors(f"starting the transactions of {name}"):
            # Metadata first: otherwise librdkafka finds no broker up, and waits half a second to look again.
            for topic in topics:
                self._producer.list_topics(clients.topic(topic), PATIENCE_S)
            self._producer.init_transactions(PATIENCE_S)

    def write_all(self, topic: str, keys: Iterable[Any], values: Iterable[bytes]) -> None:
        self._begin()
        produce_all(self._producer, self._clients.topic(topic), keys, values)

    def write(self, topic: str, value: bytes, key: str | bytes | None = None, **options: Any) -> None:
        """Writes one record, with options of `Producer.produce` such as `partition` or `headers`."""
        self._begin()
        with kafka_errors(f"writing {self._clients.topic(topic)}"):
            _when_there_is_room(self._producer, self._clients.topic(topic), value, key, **options)

    def write_offsets(self, offsets: list[TopicPartition], group_metadata: Any) -> None:
        """Adds a consumer group's offsets. Kafka refuses them if the group has a newer generation."""
        self._begin()
        with kafka_errors("committing"):
            self._producer.send_offsets_to_transaction(offsets, group_metadata, PATIENCE_S)

    def flush(self) -> None:
        """Returns once the brokers have answered for every record written."""
        if waiting := self._producer.flush(PATIENCE_S):
            raise Unavailable(f"Kafka has not confirmed {waiting} records. Check that the brokers are up.")

    def commit(self) -> None:
        self._begin()
        with kafka_errors("committing"):
            self._producer.commit_transaction(PATIENCE_S)
        self._open = False

    def close(self) -> None:
        if self._open:  # An open transaction would hold up every reader until it timed out.
            with suppress(KafkaException):
                self._producer.abort_transaction(2)
        self._producer.purge(blocking=False)

    def _begin(self) -> None:
        if not self._open:
            with kafka_errors("beginning a transaction"):
                self._producer.begin_transaction()
            self._open = True


class KafkaWriter:
    """A shard's `Writer`: its transactional producer, and a consumer that reports its progress."""

    def __init__(self, clients: Clients, shard: int) -> None:
        self._clients, self._shard = clients, shard
        self._producer = TransactionalProducer(
            clients,
            f"shard-{shard}",
            ("decisions", "periods", "rejected", "journal", "snapshots", "history"),
            {**_QUEUE, "transaction.timeout.ms": TRANSACTION_TIMEOUT_MS},
        )
        self._progress = clients.consumer("progress")

    def publish(self, topic: Topic, messages: Messages) -> None:
        self._producer.write_all(topic, *messages)

    def append(self, topic: Topic, values: Iterable[bytes]) -> None:
        for value in values:
            self._producer.write(topic, value, partition=self._shard)

    def commit(self, journal: list[bytes]) -> int:
        offsets: list[int] = []

        def note(_: KafkaError | None, message: Message) -> None:
            offsets.append(message.offset() or 0)

        for entry in journal:
            self._producer.write("journal", entry, partition=self._shard, on_delivery=note)
        self._producer.commit()
        return max(offsets) + 2  # Past the last entry and the commit marker.

    def note_progress(self, offsets: dict[int, int]) -> None:
        topic = self._clients.topic("outcomes")
        with suppress(KafkaException):
            self._progress.commit(offsets=[TopicPartition(topic, *at) for at in offsets.items()])
            self._progress.poll(0)

    def close(self) -> None:
        self._producer.close()
        self._progress.close()
