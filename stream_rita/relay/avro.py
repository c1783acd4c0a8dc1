"""Turns Avro records into JSON, with their schemas from a Schema Registry. Needs the `avro` extra."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import msgspec
from confluent_kafka import Message
from confluent_kafka.schema_registry import SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.serialization import MessageField, SerializationContext

from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.fields import Problem, Refused

_SCHEMA_NOT_FOUND = 40403
_NUMBERS = ("timeout", "max.retries", "retries.wait.ms", "retries.max.wait.ms", "cache.capacity")
_DEFAULTS = {"timeout": "10", "max.retries": "0"}  # The relay does its own retrying.
_UNKNOWN_SCHEMA = Problem(
    "unknown_schema", "the registry has no schema with this record's id; check source.schema_registry"
)
_NOT_AVRO = Problem("invalid_avro", "the record is not Avro of its schema, in the Schema Registry's framing")


def _asking(request: Callable[..., Any]) -> Callable[..., Any]:
    """Separates a record's faults from the registry's, which the deserializer raises alike.

    A 404 can also come from a proxy or a wrong URL, and would then reject every record. So unless it has
    the registry's own code, it is believed only when it comes again after the registry has answered.
    """

    def ask(registry: SchemaRegistryClient, *arguments: Any, **options: Any) -> Any:
        try:
            for confirmed in (False, True):
                try:
                    return request(registry, *arguments, **options)
                except SchemaRegistryError as error:
                    if error.http_status_code != HTTPStatus.NOT_FOUND:
                        raise
                    if confirmed or error.error_code == _SCHEMA_NOT_FOUND:
                        break
                registry.get_subjects(limit=1)
        except Exception as error:
            raise Unavailable(
                f"The Schema Registry failed ({str(error)[:200] or type(error).__name__}). "
                "Check source.schema_registry, and that the registry is up."
            ) from None
        raise Refused(_UNKNOWN_SCHEMA)

    return ask


class _Registry(SchemaRegistryClient):
    get_schema = _asking(SchemaRegistryClient.get_schema)
    get_schema_by_guid = _asking(SchemaRegistryClient.get_schema_by_guid)
    get_version = _asking(SchemaRegistryClient.get_version)  # For schemas that refer to others.


class AvroReader:
    """Holds the registry's client, which caches the schemas."""

    def __init__(self, settings: dict[str, str]) -> None:
        try:
            typed = {k: float(v) if k in _NUMBERS else v for k, v in (_DEFAULTS | settings).items()}
            registry = _Registry(typed)
        except (ValueError, TypeError, OSError) as error:
            # Its message for a bad URL quotes it, password and all.
            why = "url must start with http:// or https://" if "Invalid url" in str(error) else error
            raise RitaError(f"source.schema_registry is not valid: {why}.") from None
        naming = {"subject.name.strategy": topic_subject_name_strategy}
        self._deserialize = AvroDeserializer(registry, conf=naming)

    def as_json(self, messages: list[Message], problems: dict[int, Problem]) -> list[bytes]:
        """A record that cannot be read is left empty, and noted in `problems`."""
        payloads = [b""] * len(messages)
        for position, message in enumerate(messages):
            try:
                if value := message.value():
                    context = SerializationContext(
                        message.topic() or "", MessageField.VALUE, message.headers()
                    )
                    payloads[position] = msgspec.json.encode(self._deserialize(value, context))
            except Unavailable:
                raise
            except Refused as refused:
                problems[position] = refused.problem
            except Exception:  # Damaged Avro raises almost anything, and the message may quote the record.
                problems[position] = _NOT_AVRO
        return payloads
