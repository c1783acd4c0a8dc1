"""Reads Kafka's messages, in JSON or through a Schema Registry, and hands them to a mapper."""

from typing import Any

from confluent_kafka import Message

from stream_rita.backends.kafka.reading import timestamps_of, values_of
from stream_rita.config import Config
from stream_rita.core.errors import RitaError
from stream_rita.core.events.batches import Places
from stream_rita.core.events.fields import Problem
from stream_rita.core.mapping.mapped import Mapped
from stream_rita.core.mapping.mapper import Mapper
from stream_rita.core.mapping.paths import HEADERS, KEY

_BINARY = "\udc80"  # No UTF-8 has this, so a path that ends here is rejected.


class Format:
    """How the source's records are encoded. It comes from the file, as the registry's settings are secret."""

    def __init__(self, config: Config) -> None:
        self._registry = None
        if config.source and (settings := config.source.schema_registry) is not None:
            try:
                from stream_rita.relay.registry import RegistryReader
            except ImportError:
                raise RitaError(
                    "A Schema Registry needs an extra. In your checkout of stream-rita, run: "
                    'pip install ".[avro]", or ".[protobuf]"'
                ) from None
            self._registry = RegistryReader(
                {key: secret.get_secret_value() for key, secret in settings.items()}
            )

    def map(self, mapper: Mapper, messages: list[Message]) -> Mapped:
        unreadable: dict[int, Problem] = {}
        if self._registry:
            payloads = self._registry.as_json(messages, mapper.tree, unreadable)
        else:
            payloads = values_of(messages)
        envelopes = list(map(_envelope, messages)) if mapper.tree.keys() & {KEY, HEADERS} else None
        mapped = mapper.map(payloads, envelopes)
        for number, record in enumerate(mapped.records if unreadable else ()):
            if record in unreadable:
                mapped.problems[number] = unreadable[record]
        if copied := [messages[record] for record in mapped.copied_records]:
            mapped.date(timestamps_of(copied)[1])
            places: Any = (list(map(read, copied)) for read in (Message.partition, Message.offset))
            mapped.batch.source = Places(mapper.source.topic, *places)
        return mapped


def _envelope(message: Message) -> dict[str, Any]:
    """Of two headers with one name, the last counts, as in Kafka's own `lastHeader`."""
    headers = dict(message.headers() or ())
    return {KEY: _text(message.key()), HEADERS: {name: _text(value) for name, value in headers.items()}}


def _text(raw: str | bytes | None) -> str | None:
    """Binary data can be valid UTF-8, but then it starts with a control character."""
    if not isinstance(raw, bytes):
        return raw
    return _BINARY if raw and raw[0] < ord("\t") else raw.decode(errors="surrogateescape")
