"""Produces records in bulk, with or without transactions, and raises if any is not delivered."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from stream_rita.backends.kafka.clients import Clients, failure, kafka_errors
from stream_rita.core.errors import Unavailable
from stream_rita.core.records import Topic
from stream_rita.core.words import counted_noun

PATIENCE_S = 60.0
_WARM_UP_S = 0.5
QUEUE = {
    "queue.buffering.max.messages": 30_000,
    "queue.buffering.max.kbytes": 16_384,
}


def warm_up(producer: Producer, topic: str, timeout_s: float) -> KafkaError | None:
    """Connects a new producer, and returns the topic's error, if any.

    It asks for metadata twice. After only one request, librdkafka often finds no broker up to ask for a
    producer id, and waits half a second before it looks again.
    """
    producer.list_topics(topic, timeout_s)
    error: KafkaError | None = producer.list_topics(topic, timeout_s).topics[topic].error
    return error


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
    """Settings that report only failed records, because a callback for each record would halve the rate."""

    def on_delivery(error: KafkaError | None, _: Message) -> None:
        if error:
            note(error)

    return {"on_delivery": on_delivery, "delivery_report_only_error": True}


def _raise_failures(errors: list[KafkaError], servers: str, waiting: int = 0) -> None:
    """`waiting` is how many records a flush left unanswered."""
    if errors:
        first, count = errors[0], len(errors)
        errors.clear()
        raise failure(first, f"writing {counted_noun(count, 'record')} to {servers}")
    if waiting:
        raise Unavailable(
            f"Kafka has not confirmed {counted_noun(waiting, 'record')}. Check that the brokers are up."
        )


class Sender:
    """Holds a producer without transactions, which writes to a project's input topics."""

    def __init__(self, clients: Clients, timeout_s: float = 30.0) -> None:
        self._clients, self._timeout_s = clients, timeout_s
        self._errors: list[KafkaError] = []
        defaults = {**QUEUE, "message.timeout.ms": int(timeout_s * 1000)}
        self._producer = clients.producer(defaults, **_failures_only(self._errors.append))
        with suppress(KafkaException):  # If Kafka is away, the first send says so.
            warm_up(self._producer, clients.topic("control"), _WARM_UP_S)

    def send(self, topic: Topic, keys: Iterable[str | bytes | None], values: Iterable[bytes]) -> None:
        """Queues these records, and raises if any earlier one failed."""
        produce_all(self._producer, self._clients.topic(topic), keys, values)
        _raise_failures(self._errors, self._clients.servers)

    def flush(self) -> None:
        """Returns once the brokers hold everything sent."""
        waiting = self._producer.flush(self._timeout_s + 5)
        _raise_failures(self._errors, self._clients.servers, waiting)

    def command(self, value: bytes) -> None:
        """Sends a command that is dated after all that was sent before, and before all that follows."""
        self.flush()
        self.send("control", [None], [value])
        self.flush()
        # An outcome dated in the command's own millisecond counts as earlier, so let that millisecond pass.
        time.sleep(0.002)


class TransactionalProducer:
    """Holds one transactional id, and at most one open transaction, which the first write begins.

    Making one fences the id's previous holder, and aborts the transaction that it left open.
    After an error, only `close` is safe.
    """

    def __init__(self, clients: Clients, name: str, topics: Iterable[str], defaults: dict[str, Any]) -> None:
        """The transactional id is `EXPERIMENT.name`. `topics` are those that it will write to."""
        self._clients, self._open = clients, False
        self._errors: list[KafkaError] = []
        self._producer = clients.producer(
            defaults, transactional_id=f"{clients.name}.{name}", **_failures_only(self._errors.append)
        )
        with kafka_errors(f"starting the transactions of {name}"):
            # Metadata first: otherwise librdkafka finds no broker up, and waits half a second to look again.
            for topic in topics:
                self._producer.list_topics(clients.topic(topic), PATIENCE_S)
            self._producer.init_transactions(PATIENCE_S)

    def write_all(self, topic: str, keys: Iterable[Any], values: Iterable[bytes], **options: Any) -> None:
        self._begin()
        produce_all(self._producer, self._clients.topic(topic), keys, values, **options)

    def write(self, topic: str, value: bytes, key: str | bytes | None = None, **options: Any) -> None:
        """Writes one record, with options of `Producer.produce` such as `partition` or `headers`."""
        self._begin()
        with kafka_errors(f"writing {self._clients.topic(topic)}"):
            _when_there_is_room(self._producer, self._clients.topic(topic), value, key, **options)

    def flush(self) -> None:
        """Returns once the brokers hold everything written."""
        deadline = time.monotonic() + PATIENCE_S
        with kafka_errors("writing"):
            # With no report of good deliveries to wake it, one long flush would look only every 10 ms.
            while (waiting := self._producer.flush(0.001)) and time.monotonic() < deadline:
                pass
            if self._errors and self._errors[0].code() == KafkaError._PURGE_QUEUE:
                # The transaction has failed and dropped its records. Only a refused commit tells why.
                self._producer.commit_transaction(PATIENCE_S)
        _raise_failures(self._errors, self._clients.servers, waiting)

    def commit(self) -> None:
        self._begin()
        with kafka_errors("committing"):
            self._producer.commit_transaction(PATIENCE_S)
        self._open = False

    def abort(self) -> None:
        with kafka_errors("aborting"):
            self._producer.abort_transaction(PATIENCE_S)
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
