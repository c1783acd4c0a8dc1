"""Avro, Protobuf and JSON Schema through the real client, against a stand-in registry on loopback."""

import json
from datetime import UTC, datetime
from io import BytesIO

import fastavro
import pytest
from confluent_kafka import Message
from confluent_kafka.schema_registry import SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from stream_rita.config import config_from
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.mapping.mapper import Mapper
from stream_rita.relay.formats import Format
from stream_rita.relay.registry import RegistryReader
from tests.relay.app import FIELDS, done
from tests.relay.registry import PROTO_FILE, proto_class, serialized, stand_in_registry
from tests.support.batches import copied_in

SCHEMA = {
    "type": "record",
    "name": "Event",
    "fields": [
        {"name": "type", "type": "string"},
        {"name": "userId", "type": "string"},
        {"name": "n", "type": "long"},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {
            "name": "result",
            "type": ["null", {"type": "record", "name": "R", "fields": [{"name": "correct", "type": "int"}]}],
        },
    ],
}


def avro(event, schema_id=1):
    body = BytesIO()
    fastavro.schemaless_writer(body, SCHEMA, event | {"at": datetime(2026, 5, 1, tzinfo=UTC)})
    return b"\0" + schema_id.to_bytes(4) + body.getvalue()


@pytest.fixture
def registry():
    with stand_in_registry({1: {"schema": json.dumps(SCHEMA)}}) as server:
        yield server


def test_avro_is_read_and_a_registry_outage_rejects_nothing(app, registry):
    registry.down = True
    app = app(source={"schema_registry": {"url": registry.url}, "fields": FIELDS | {"time": "at"}})
    with app.relaying():
        events = [done(0), done(1, type="login"), done(2, result=None)]
        app.send([*map(avro, events), avro(done(3), 9), avro(done(4))[:8], avro(done(5))], partition=0)
        app.experiment.wait_until(lambda: registry.refusals >= 2)
        assert app.experiment.read("rejected") == []
        registry.down = False
        assert app.ids(2) == [0, 5]
        app.experiment.wait_until(lambda: app.experiment.read("rejected"))
    assert {outcome["time"] for outcome in app.copied()} == {1_777_593_600}
    assert [(each["offset"], each["reason"]) for each in app.experiment.read("rejected")] == [
        (2, "missing_field"),
        (3, "unknown_schema"),
        (4, "invalid_avro"),
    ]


def test_a_plain_404_rejects_the_record_only_if_the_registry_itself_gave_it(registry):
    """An id that is no 32-bit integer matches none of the registry's routes."""
    reader, problems = RegistryReader({"url": registry.url}), {}
    messages = [Message(topic="events", value=avro(done(0), schema_id)) for schema_id in (2**32 - 1, 1)]
    registry.behind_a_proxy = True
    with pytest.raises(Unavailable, match="that the registry is up"):
        reader.as_json(messages, {"n": {}}, problems)
    assert problems == {}
    registry.behind_a_proxy = False
    payloads = reader.as_json(messages, {"n": {}}, problems)
    assert (problems[0].reason, list(problems), json.loads(payloads[1])["n"]) == ("unknown_schema", [0], 0)


def relayed(registry, messages, fields, **source):
    """For each event, its outcome or the reason for its rejection."""
    source |= {"topic": "events", "schema_registry": registry.url, "fields": fields}
    config = config_from(
        {"experiment": {"name": "x", "arms": ["A", "B"], "measure": "mean"}, "source": source}
    )
    messages = [Message(topic="events", value=each) if isinstance(each, bytes) else each for each in messages]
    mapped = Format(config).map(Mapper(config.vocabulary, config.settings.source), messages)
    found = copied_in(mapped)
    found |= {number: problem.reason for number, problem in mapped.problems.items()}
    return [found.get(number, "skipped") for number in range(len(mapped.records))]


def test_an_unmapped_avro_field_rejects_nothing_even_in_a_type_that_is_mapped_elsewhere(registry):
    time = {"type": "long", "logicalType": "timestamp-micros"}
    decimal = {"type": "bytes", "logicalType": "decimal", "precision": 3, "scale": 2}
    columns = {"until": time, "note": "string", "user": "string", "at": time, "score": decimal}
    columns |= {"flags": {"type": "map", "values": "string"}, "parent": ["null", "Row"]}
    row = {"type": "record", "name": "Row", "fields": [{"name": n, "type": t} for n, t in columns.items()]}
    op = {"type": "enum", "name": "Op", "symbols": ["c", "u"]}
    parts = {"before": ["null", row], "after": ["null", "db.Row"], "op": op, "tail": "string"}
    schema = {
        "type": "record",
        "name": "db.Change",
        "fields": [{"name": n, "type": t} for n, t in parts.items()],
    }
    registry.schemas[2] = {"schema": json.dumps(schema)}
    after = {"until": 2**63 - 1, "note": "??", "user": "u1", "at": 1_700_000_000_000_000, "score": b"\x19"}
    after |= {"flags": {"x": "B"}, "parent": None}
    body = BytesIO()
    before = after | {"at": 2**63 - 1, "parent": after}
    fastavro.schemaless_writer(body, schema, {"before": before, "after": after, "op": "u", "tail": ""})
    record = b"\0\0\0\0\2" + body.getvalue().replace(b"??", b"\xff\xff")
    fields = {"individual": "after.user", "value": "after.score", "time": "after.at", "arms": "after.flags"}
    assert relayed(registry, [record], fields, where={"op": "u"}) == [
        {"individual": "u1", "value": "0.25", "time": 1_700_000_000, "arm": "B"}
    ]


def test_protobuf_as_confluent_kafkas_serializer_writes_it(registry):
    registry.schemas[3] = serialized(PROTO_FILE)
    conf = {"subject.name.strategy": topic_subject_name_strategy}
    context = SerializationContext("events", MessageField.VALUE)

    def written(name, **fields):
        serializer = ProtobufSerializer(proto_class(name), SchemaRegistryClient({"url": registry.url}), conf)
        return serializer(proto_class(name)(**fields), context)

    done = {"type": "exercise_done", "user_id": "u1", "ts": {"seconds": 1_700_000_000, "nanos": 500_000_000}}
    records = [
        written("Event", **done, result={"correct": True}, flags={"x": "B"}),
        written("Event", **done, result={"correct": False}),
        written("Event", **done),
        written("Event", user_id="u1"),
        written("Batch", events=[done | {"result": {}}] * 2),
        written("Event", **done)[:-3],
    ]
    fields = {"individual": "userId", "value": "result.correct", "time": "ts", "arms": "flags"}
    wrong = {"individual": "u1", "value": False, "time": 1_700_000_000.5}
    assert relayed(registry, records, fields, where={"type": "exercise_done"}, each="events") == [
        wrong | {"value": True, "arm": "B"},
        *(wrong, "missing_field", "skipped", wrong, wrong, "invalid_protobuf"),
    ]


def test_json_schema_is_read_with_its_id_in_front_or_in_a_header(registry):
    schema = {"schemaType": "JSON", "schema": json.dumps({"properties": {"other": {"type": "integer"}}})}
    rule = {"name": "hide", "kind": "TRANSFORM", "mode": "WRITEREAD", "type": "ENCRYPT"}
    registry.schemas |= {
        4: schema,
        5: {"schemaType": "JSON", "schema": "{}", "ruleSet": {"domainRules": [rule]}},
    }
    body, frame = b'{"u": "u1", "v": 1, "other": "text"}', b"\0\0\0\0\4"
    in_header = Message(topic="events", value=body, headers=[("__value_schema_id", frame)])
    found = relayed(
        registry, [frame + body, in_header, b"\0\0\0\0\5" + body], {"individual": "u", "value": "v"}
    )
    assert found == [{"individual": "u1", "value": 1}] * 2 + ["unknown_schema"]


def test_plain_json_is_still_read_so_that_the_mapping_can_move_to_a_topic_in_avro(registry):
    records = [json.dumps(done(1)).encode(), avro(done(1))]
    assert relayed(registry, records, FIELDS) == [{"individual": "u1", "value": 1, "id": 1}] * 2


def test_a_library_of_the_wrong_version_stops_the_relay_and_rejects_nothing(registry, monkeypatch):
    monkeypatch.setattr("stream_rita.relay.avro.AvroDeserializer", lambda registry: object())
    with pytest.raises(RitaError, match=r"wrong version.*\[avro\]"):
        relayed(registry, [avro(done(1))], FIELDS)
