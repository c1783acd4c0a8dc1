"""A sum and a count for each individual, in Pathway, without persistence.

It reads outcomes, or with `app` an app's events, and prints outcomes a second from its first result.
"""

import os
import sys
import time
import uuid

import pathway as pw

bootstrap, topic, count, *options = sys.argv[1:]
first = None


class Outcome(pw.Schema):
    individual: str
    value: float


class AppEvent(pw.Schema):
    type: str
    individual: str
    value: bool


def finish_at_the_end(key, row, **_):
    global first
    first = first or (row["seen"], time.perf_counter())
    if row["seen"] >= int(count):
        print((row["seen"] - first[0]) / (time.perf_counter() - first[1]), flush=True)
        os._exit(0)


def read(schema, **more):
    settings = {"bootstrap.servers": bootstrap, "group.id": uuid.uuid4().hex, "auto.offset.reset": "earliest"}
    settings["fetch.queue.backoff.ms"] = "5"  # As our worker and the floor have it.
    return pw.io.kafka.read(settings, topic, format="json", schema=schema, autocommit_duration_ms=500, **more)


if "app" in options:
    events = read(AppEvent, json_field_paths={"individual": "/userId", "value": "/result/correct"})
    outcomes = events.filter(pw.this.type == "exercise_done").select(
        pw.this.individual, value=pw.cast(float, pw.this.value)
    )
else:
    outcomes = read(Outcome)
totals = outcomes.groupby(pw.this.individual).reduce(
    pw.this.individual, total=pw.reducers.sum(pw.this.value), count=pw.reducers.count()
)
# Only one row leaves the engine, as writing every total out would more than halve its rate.
seen = totals.reduce(seen=pw.reducers.sum(pw.this.count), total=pw.reducers.sum(pw.this.total))
pw.io.subscribe(seen, lambda key, row, time, is_addition: finish_at_the_end(key, row))
pw.run(monitoring_level=pw.MonitoringLevel.NONE)
