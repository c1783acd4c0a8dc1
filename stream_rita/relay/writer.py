"""Turns a mapped batch into the records of one transaction."""

import msgspec
from confluent_kafka import Message

from stream_rita.backends.kafka.publishing import Publisher
from stream_rita.core.formats.outputs import Rejection
from stream_rita.core.mapping.mapper import Mapped


def write_batch(publisher: Publisher, messages: list[Message], mapped: Mapped) -> None:
    if mapped.outcomes:
        publisher.write_all("outcomes", mapped.individuals, mapped.outcomes)
    if rejections := _rejections(messages, mapped):
        publisher.write_all("rejected", [None] * len(rejections), rejections)


def _rejections(messages: list[Message], mapped: Mapped) -> list[bytes]:
    """One for each problem of each record. They give only its place, as its content is not ours to keep."""
    found = {(mapped.records[number], problem) for number, problem in mapped.rejections}
    places = ((messages[record], problem) for record, problem in sorted(found))
    return [
        msgspec.json.encode(
            Rejection(*problem, at.topic() or "", at.partition() or 0, at.offset() or 0, None)
        )
        for at, problem in places
    ]
