"""Decodes Protobuf records into JSON that has the mapped fields. Needs the `protobuf` extra."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import msgspec
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from google.protobuf.empty_pb2 import Empty
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass

from stream_rita.core.mapping.paths import Tree, index_of

_Reader = Callable[[Any], Any]
_encode = msgspec.json.Encoder().encode


def decoder(
    registry: SchemaRegistryClient, schema: Schema, indexes: list[int], tree: Tree
) -> Callable[[bytes], bytes]:
    """confluent-kafka's deserializer needs a compiled class, so here it only resolves the writer's schema."""
    resolver = ProtobufDeserializer(Empty, schema_registry_client=registry)
    file, pool = resolver._get_parsed_schema(schema)
    descriptor = resolver._get_message_desc(pool, pool.FindFileByName(file.name), indexes)
    parse, read = GetMessageClass(descriptor).FromString, _message(descriptor, tree)
    return lambda body: _encode(read(parse(body)))


def _message(descriptor: Any, tree: Tree) -> _Reader:
    """Reads the mapped fields of one message type. An empty tree stands for all of them."""
    if descriptor.full_name == "google.protobuf.Timestamp":
        return lambda time: time.seconds + time.nanos / 1e9
    if descriptor.full_name == "google.protobuf.Duration":
        return lambda span: span.seconds + span.nanos / 1e9
    if descriptor.file.name == "google/protobuf/wrappers.proto":
        return attrgetter("value")
    if not tree or descriptor.file.name == "google/protobuf/struct.proto":
        return lambda message: MessageToDict(message, preserving_proto_field_name=True)
    fields = {name: field for field in descriptor.fields for name in (field.json_name, field.name)}
    readers = [(key, _field(fields[key], below)) for key, below in tree.items() if key in fields]
    return lambda message: {key: read(message) for key, read in readers}


def _field(field: Any, tree: Tree) -> _Reader:
    """A field that cannot tell unset from zero gives its zero, so a `false` is never missing."""
    name, get = field.name, attrgetter(field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        entry = _value(field.message_type.fields_by_name["value"], {}) or _same
        return lambda message: {str(key): entry(value) for key, value in get(message).items()}
    if field.is_repeated:
        item = _value(field, {} if any(index_of(key) is not None for key in tree) else tree) or _same
        return lambda message: list(map(item, get(message)))
    convert = _value(field, tree)
    if field.has_presence:
        present = convert or _same
        return lambda message: present(get(message)) if message.HasField(name) else None
    return (lambda message: convert(get(message))) if convert else get


def _value(field: Any, tree: Tree) -> _Reader | None:
    """None if the value needs no conversion."""
    if field.enum_type:
        names = {value.number: value.name for value in reversed(field.enum_type.values)}
        return lambda number: names.get(number, f"unknown {number}")  # A bare number would pass for a value.
    return _message(field.message_type, tree) if field.message_type else None


def _same(value: Any) -> Any:
    return value
