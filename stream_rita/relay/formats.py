"""Reads the values of Kafka's messages, in JSON or Avro, and hands them to a mapper."""

from confluent_kafka import Message

from stream_rita.config import Config
from stream_rita.core.errors import RitaError
from stream_rita.core.events.fields import Problem
from stream_rita.core.mapping.mapper import Mapped, Mapper


class Format:
    """How the source's records are encoded. It comes from the file, as the registry's settings are secret."""

    def __init__(self, config: Config) -> None:
        self._avro = None
        if (source := config.source) and source.schema_registry is not None:
            try:
                from stream_rita.relay.avro import AvroReader
            except ImportError:
                raise RitaError(
                    'Reading Avro needs an extra. In your checkout of stream-rita, run: pip install ".[avro]"'
                ) from None
            self._avro = AvroReader(
                {k: secret.get_secret_value() for k, secret in source.schema_registry.items()}
            )

    def map(self, mapper: Mapper, messages: list[Message], as_worker: bool = False) -> Mapped:
        unreadable: dict[int, Problem] = {}
        if self._avro:
            payloads = self._avro.as_json(messages, unreadable)
        else:
            payloads = [message.value() or b"" for message in messages]
        mapped = mapper.map(payloads, [message.timestamp()[1] for message in messages], as_worker)
        for number, record in enumerate(mapped.records if unreadable else ()):
            if record in unreadable:
                mapped.problems[number] = unreadable[record]
        return mapped
