"""Turns records in the Schema Registry's framing into JSON: Avro, Protobuf and JSON Schema."""

from collections.abc import Callable
from http import HTTPStatus
from importlib import import_module
from io import BytesIO
from typing import Any, NamedTuple

from confluent_kafka import Message
from confluent_kafka.schema_registry import RuleMode, Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.schema_registry.serde import SchemaId

from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.fields import Problem, Refused
from stream_rita.core.mapping.paths import Tree

_SCHEMA_NOT_FOUND = 40403
_NUMBERS = ("timeout", "max.retries", "retries.wait.ms", "retries.max.wait.ms", "cache.capacity")
_DEFAULTS = {"timeout": "10", "max.retries": "0"}  # The relay does its own retrying.
_UNKNOWN_SCHEMA = Problem(
    "unknown_schema", "the registry has no schema with this record's id; check source.schema_registry"
)
_NOT_FRAMED = Problem("invalid_avro", "the record is not in the Schema Registry's framing")
_NOT_AVRO = Problem("invalid_avro", "the record is not Avro of its schema")
_NOT_PROTOBUF = Problem("invalid_protobuf", "the record is not Protobuf of its schema")
_HAS_RULES = Problem(
    "unknown_schema",
    "the record's schema has rules for readers, such as encryption; relay a topic without them",
)
_JSON_STARTS = b"{["  # A frame starts with the byte 0 or 1.
_ID_HEADER = "__value_schema_id"  # Some producers put the schema's id here, and not before the value.


def _asking(request: Callable[..., Any]) -> Callable[..., Any]:
    """Separates a record's faults from the registry's, which its client raises alike.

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


class _Decoder(NamedTuple):
    """How to read the records that begin with one frame."""

    frame_bytes: int
    decode: Callable[[bytes], bytes]
    problem: Problem  # For a record that it fails on.


class RegistryReader:
    """Holds the registry's clients, and a decoder for each schema that it has met."""

    def __init__(self, settings: dict[str, str]) -> None:
        try:
            typed = {k: float(v) if k in _NUMBERS else v for k, v in (_DEFAULTS | settings).items()}
            # A client caches a schema in the form first asked for, and Protobuf's must be asked for compiled.
            self._registry, self._for_protobuf = _Registry(typed), _Registry(typed)
        except (ValueError, TypeError, OSError) as error:
            # Its message for a bad URL quotes it, password and all.
            why = "url must start with http:// or https://" if "Invalid url" in str(error) else error
            raise RitaError(f"source.schema_registry is not valid: {why}.") from None
        self._tree: Tree = {}
        self._decoders: dict[bytes, _Decoder] = {}

    def as_json(self, messages: list[Message], tree: Tree, problems: dict[int, Problem]) -> list[bytes]:
        """JSON with at least the paths of `tree`.

        A record that cannot be read is empty, and in `problems`.
        """
        if tree != self._tree:
            self._tree, self._decoders = tree, {}
        payloads, known = [b""] * len(messages), self._decoders.get
        for position, message in enumerate(messages):
            if not (value := message.value()):
                continue
            if (headers := message.headers()) and isinstance(frame := dict(headers).get(_ID_HEADER), bytes):
                value = frame + value
            elif value[0] in _JSON_STARTS:  # So a relay can follow the mapping from a JSON topic, or to one.
                payloads[position] = value
                continue
            problem = _NOT_FRAMED
            try:
                # Nearly every frame is five bytes, or six with Protobuf's first message type.
                start, decode, problem = known(value[:5]) or known(value[:6]) or self._decoder(value, message)
                payloads[position] = decode(value[start:])
            except Refused as refused:
                problems[position] = refused.problem
            except RitaError:
                raise
            except Exception:  # A damaged record raises almost anything, and the message may quote it.
                problems[position] = problem
        return payloads

    def _decoder(self, value: bytes, message: Message) -> _Decoder:
        subject, found = f"{message.topic()}-value", SchemaId("AVRO")
        length = found.from_bytes(BytesIO(value)).tell()
        if decoder := self._decoders.get(value[:length]):
            return decoder
        schema = _schema(self._registry, found, subject, None)
        if schema.schema_type == "PROTOBUF":  # Its frame goes on to say which of the file's messages it is.
            length = (found := SchemaId("PROTOBUF")).from_bytes(BytesIO(value)).tell()
        if value[:length] not in self._decoders:
            self._decoders[value[:length]] = _Decoder(length, *self._built(schema, found, subject))
        return self._decoders[value[:length]]

    def _built(
        self, schema: Schema, found: SchemaId, subject: str
    ) -> tuple[Callable[[bytes], bytes], Problem]:
        rules = (
            [*(schema.rule_set.domain_rules or ()), *(schema.rule_set.encoding_rules or ())]
            if schema.rule_set
            else []
        )
        if any(rule.mode in (RuleMode.READ, RuleMode.WRITEREAD) and not rule.disabled for rule in rules):
            raise Refused(_HAS_RULES)
        if schema.schema_type == "JSON":  # It is not validated, so that an unmapped field rejects nothing.
            return bytes, _NOT_FRAMED
        extra = "protobuf" if schema.schema_type == "PROTOBUF" else "avro"
        problem = _NOT_PROTOBUF if extra == "protobuf" else _NOT_AVRO
        try:
            decoder = import_module(f"stream_rita.relay.{extra}").decoder
        except Exception as error:  # protobuf's refusal of a wrong version is no ImportError.
            raise _unfit_libraries(extra, error) from None
        try:
            if extra == "avro":
                return decoder(self._registry, schema, self._tree), problem
            compiled = _schema(self._for_protobuf, found, subject, "serialized")
            return decoder(self._for_protobuf, compiled, found.message_indexes or [0], self._tree), problem
        except RitaError:
            raise
        except AttributeError as error:  # The decoders use private methods, which a release may take away.
            raise _unfit_libraries(extra, error) from None
        except Exception:
            raise Refused(problem) from None


def _unfit_libraries(extra: str, error: Exception) -> RitaError:
    """It stops the relay, because rejecting every record would lose them."""
    return RitaError(
        f"A library that these records need is missing, or has the wrong version ({str(error)[:200]}). "
        f'In your checkout of stream-rita, run: pip install ".[{extra}]"'
    )


def _schema(registry: _Registry, found: SchemaId, subject: str, form: str | None) -> Schema:
    schema: Schema = (
        registry.get_schema_by_guid(str(found.guid), form)
        if found.id is None
        else registry.get_schema(found.id, subject, form)
    )
    return schema
