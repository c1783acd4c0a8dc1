"""Commits what the relay copies together with how far it has read, in one transaction."""

from typing import Any

import msgspec
from confluent_kafka import Message

from stream_rita.backends.kafka.clients import Clients
from stream_rita.backends.kafka.producing import TransactionalProducer
from stream_rita.backends.kafka.relay_position import BOOKMARKS, GROUP, Bookmark, write_bookmarks
from stream_rita.core.formats.outputs import Rejection
from stream_rita.core.mapping.mapper import Mapped

# A transaction is open only while a batch is written. One that a crash leaves holds up closes this long.
_PRODUCER_DEFAULTS = {"transaction.timeout.ms": 20_000, "linger.ms": 5}


class RelayWriter:
    """One relay's producer. Closing it aborts what is not committed. After an error, only `close` is safe."""

    def __init__(self, clients: Clients, instance: str) -> None:
        topics = ("outcomes", "rejected", BOOKMARKS)
        self._producer = TransactionalProducer(clients, f"{GROUP}-{instance}", topics, _PRODUCER_DEFAULTS)

    def write_batch(self, messages: list[Message], mapped: Mapped) -> None:
        self._producer.write_all("outcomes", mapped.individuals, mapped.outcomes)
        rejections = _rejections(messages, mapped)
        self._producer.write_all("rejected", [None] * len(rejections), rejections)

    def write_position(self, bookmarks: list[Bookmark], generation: Any) -> None:
        """Returns once the brokers hold all that was written. They refuse it if `generation` is over."""
        write_bookmarks(self._producer, bookmarks)
        self._producer.write_offsets([bookmark.as_group_offset() for bookmark in bookmarks], generation)
        self._producer.flush()

    def commit(self) -> None:
        self._producer.commit()

    def close(self) -> None:
        self._producer.close()


def _rejections(messages: list[Message], mapped: Mapped) -> list[bytes]:
    """One for each problem of each record. They give only its place, as its content is not ours to keep."""
    found = {(mapped.records[number], problem) for number, problem in mapped.problems.items()}
    places = ((messages[record], problem) for record, problem in sorted(found))
    return [
        msgspec.json.encode(
            Rejection(*problem, at.topic() or "", at.partition() or 0, at.offset() or 0, None)
        )
        for at, problem in places
    ]
