"""Decodes Avro records into JSON that has the mapped fields. Needs the `avro` extra."""

from collections.abc import Callable
from io import BytesIO
from itertools import count
from typing import Any

import fastavro
import msgspec
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer

from stream_rita.core.mapping.paths import Tree, index_of


def decoder(registry: SchemaRegistryClient, schema: Schema, tree: Tree) -> Callable[[bytes], bytes]:
    """confluent-kafka's deserializer resolves the schema.

    Calling it for each record would do so each time.
    """
    named: dict[str, Any] = {}
    whole = fastavro.parse_schema(AvroDeserializer(registry)._get_parsed_schema(schema), named)
    lean, read, encode = fastavro.parse_schema(_lean(whole, tree, named)), fastavro.schemaless_reader, _encode
    return lambda body: encode(read(BytesIO(body), lean, None))


_encode = msgspec.json.Encoder().encode


def _lean(whole: Any, mapped: Tree, named: dict[str, Any]) -> Any:
    """A schema for the same bytes, in which unmapped fields stay raw numbers and bytes.

    That is faster, and a timestamp of "infinity" or broken text in such a field cannot fail the record.
    """
    numbers, defined = count(), set[str]()

    def copy(schema: Any, tree: Tree | None, last: bool = False) -> Any:
        """`tree` is None for an unmapped field, and empty for one that is mapped with all that it holds."""
        if isinstance(schema, list):
            return [copy(branch, tree, last) for branch in schema]
        schema = named.get(schema, {"type": schema}) if isinstance(schema, str) else schema
        kind = schema["type"]
        if kind in ("record", "error"):
            # One type may be used in several places, with other fields mapped in each, or inside itself.
            name = (
                f"lean{next(numbers)}" if tree else f"{'raw' if tree is None else 'whole'}.{schema['name']}"
            )
            if name in defined:
                return name
            defined.add(name)
            fields = list(schema["fields"])
            while last and tree and fields and fields[-1]["name"] not in tree:
                fields.pop()  # Nothing after the last mapped field has to be read.
            copies = [
                {
                    "name": each["name"],
                    "type": copy(
                        each["type"], tree.get(each["name"]) if tree else tree, last and each is fields[-1]
                    ),
                }
                for each in fields
            ]
            return {"type": "record", "name": name, "fields": copies}
        if kind == "array":
            by_number = tree and any(index_of(key) is not None for key in tree)
            return {"type": kind, "items": copy(schema["items"], {} if by_number else tree)}
        if kind == "map":
            return {"type": kind, "values": copy(schema["values"], tree and {})}
        if kind in ("enum", "fixed"):
            schema = schema | {"name": f"lean{next(numbers)}"}
            return schema | {"logicalType": None} if tree is None else schema
        if tree is None:
            return "bytes" if kind == "string" else kind
        return schema if "logicalType" in schema else kind

    return copy(whole, mapped, last=True)
