"""Avro through the real deserializer, against a stand-in registry on loopback."""

import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import fastavro
import pytest
from confluent_kafka import Message

from stream_rita.core.errors import Unavailable
from stream_rita.relay.avro import AvroReader
from tests.relay.app import FIELDS, done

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
    """Knows schema 1. It fails while `down`, and answers everything with 404 while `behind_a_proxy`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = 404, {"error_code": 40403, "message": "Schema not found"}
            if server.behind_a_proxy or self.path.startswith("/schemas/ids/4294967295"):
                body = {"error_code": 404, "message": "HTTP 404 Not Found"}
                server.refusals += 1
            elif server.down:
                server.refusals += 1
                status, body = 500, {"error_code": 50001, "message": "Error in the backend data store"}
            elif self.path.partition("?")[0] == "/schemas/ids/1":
                status, body = 200, {"schema": json.dumps(SCHEMA)}
            elif self.path.startswith("/subjects"):
                status, body = 200, ["events-value"]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.down, server.refusals, server.url = True, 0, f"http://127.0.0.1:{server.server_port}"
        server.behind_a_proxy = False
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_avro_is_read_and_a_registry_outage_rejects_nothing(app, registry):
    app = app(source={"schema_registry": {"url": registry.url}, "fields": FIELDS | {"time": "at"}})
    with app.relaying():
        events = [done(0), done(1, type="login"), done(2, result=None)]
        app.send([*map(avro, events), avro(done(3), 9), avro(done(4))[:8], avro(done(5))], partition=0)
        app.experiment.wait_until(lambda: registry.refusals >= 2)
        assert app.experiment.read("rejected") == []
        registry.down = False
        assert app.ids(2) == [0, 5]
        app.experiment.wait_until(lambda: app.experiment.read("rejected"))
    assert {outcome["time"] for outcome in app.experiment.read("outcomes")} == {"2026-05-01T00:00:00Z"}
    assert [(each["offset"], each["reason"]) for each in app.experiment.read("rejected")] == [
        (2, "missing_field"),
        (3, "unknown_schema"),
        (4, "invalid_avro"),
    ]


def test_a_plain_404_rejects_the_record_only_if_the_registry_itself_gave_it(registry):
    """An id that is no 32-bit integer matches none of the registry's routes."""
    registry.down = False
    reader, problems = AvroReader({"url": registry.url}), {}
    messages = [Message(topic="events", value=avro(done(0), schema_id)) for schema_id in (2**32 - 1, 1)]
    registry.behind_a_proxy = True
    with pytest.raises(Unavailable, match="that the registry is up"):
        reader.as_json(messages, problems)
    assert problems == {}
    registry.behind_a_proxy = False
    payloads = reader.as_json(messages, problems)
    assert (problems[0].reason, list(problems), json.loads(payloads[1])["n"]) == ("unknown_schema", [0], 0)
