"""The relay's rate on a backlog of an app's events."""

import json
import time
from io import BytesIO

import fastavro
from confluent_kafka.admin import NewTopic

from benchmarks.stage import experiment_on, note, process_of, report, wait_for
from stream_rita.backends.kafka.producing import produce_all
from stream_rita.backends.kafka.relay_position import delete_bookmarks
from stream_rita.config import load_config
from tests.relay.registry import PROTO_FILE, proto_class, serialized, stand_in_registry

FIELDS = {"individual": "userId", "value": "result.correct", "time": "ts"}


def record_of(name, **fields):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": key, "type": kind} for key, kind in fields.items()],
    }


NUMBERS = {"type": "array", "items": "int"}
AVRO = record_of(
    "Event",
    type="string",
    userId="string",
    ts={"type": "long", "logicalType": "timestamp-millis"},
    result=record_of("Result", correct="boolean", seconds="double", answers=NUMBERS),
    device=record_of("Device", system="string", screen=NUMBERS, locale="string"),
    path="string",
)
PARSED_AVRO, PROTO_EVENT = fastavro.parse_schema(AVRO), proto_class("Event")
SCHEMAS = {1: {"schema": json.dumps(AVRO)}, 2: serialized(PROTO_FILE)}


def event(number, matching_every):
    """About 300 bytes as JSON, most of which the relay has no use for."""
    return {
        "type": "page_viewed" if number % matching_every else "exercise_done",
        "userId": f"u{number % 200_000:09d}",
        "ts": 1_700_000_000_000 + number,
        "result": {"correct": number % 3 > 0, "seconds": 12.5, "answers": [3, 1, 4]},
        "device": {"system": "Android 15", "screen": [1080, 2400], "locale": "nl-NL"},
        "path": f"/courses/arithmetic/lessons/{number % 40}/exercises/{number % 977}",
    }


def as_avro(event):
    fastavro.schemaless_writer(body := BytesIO(), PARSED_AVRO, event)
    return b"\0\0\0\0\1" + body.getvalue()


def as_protobuf(event):
    seconds, ms = divmod(event.pop("ts"), 1000)
    message = PROTO_EVENT(user_id=event.pop("userId"), ts={"seconds": seconds, "nanos": ms * 10**6}, **event)
    return b"\0\0\0\0\2\0" + message.SerializeToString()


FORMATS = {"JSON": lambda event: json.dumps(event).encode(), "Avro": as_avro, "Protobuf": as_protobuf}


def one_run(servers, count, matching_every, format):
    """Events a second, and events a second of the relay's CPU time."""
    with experiment_on(servers) as experiment, stand_in_registry(SCHEMAS) as registry:
        log, topic = experiment.connection.log, f"{experiment.name}-events"
        log.admin.create_topics([NewTopic(topic, 6)])[topic].result()
        source = {"topic": topic, "where": {"type": "exercise_done"}, "fields": FIELDS}
        experiment.tables["source"] = source | ({} if format == "JSON" else {"schema_registry": registry.url})
        experiment.path = experiment.config_file()
        experiment.connection.command(load_config(experiment.path).settings)
        experiment.start("relay").ready().stop()  # Fixes the starting point.
        note(f"Writing {count:,} events")
        producer = log.clients.producer()
        produce_all(
            producer, topic, [None] * count, (FORMATS[format](event(n, matching_every)) for n in range(count))
        )
        producer.flush()

        relay = experiment.start("relay").ready()

        def reading():
            done = sum(relay.metric("rita_relay_records_total"))
            return done, time.perf_counter(), sum(process_of(relay).cpu_times()[:2])

        first = reading()
        wait_for(lambda: reading()[0] >= count, every_s=0.1)
        events, wall_s, cpu_s = (after - before for before, after in zip(first, reading(), strict=True))
        assert relay.metric("rita_relay_records_total", fate="rejected") == [0]
        delete_bookmarks(log)
        log.admin.delete_topics([topic])[topic].result()
        return events / wall_s, events / cpu_s


def measure(servers, repeats, count=1_000_000):
    cases = [("JSON", "one in ten matches", 10), *((format, "every event matches", 1) for format in FORMATS)]
    for format, label, matching_every in cases:
        runs = (one_run(servers, count, matching_every, format) for _ in range(repeats))
        rates, cpu_rates = zip(*runs, strict=True)
        report(f"Relay, {format}, {label}", rates, "events/s")
        report("  by its own CPU time", cpu_rates, "events/s")
