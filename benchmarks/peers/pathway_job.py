"""A sum and a count for each individual, in Pathway, without persistence. Prints events a second."""

import os
import sys
import time
import uuid

import pathway as pw

bootstrap, topic, count = sys.argv[1], sys.argv[2], int(sys.argv[3])


class Outcome(pw.Schema):
    individual: str
    value: float


def finish_at_the_end(key, row, **_):
    if row["seen"] >= count:
        print(count / (time.perf_counter() - began), flush=True)
        os._exit(0)


settings = {"bootstrap.servers": bootstrap, "group.id": uuid.uuid4().hex, "auto.offset.reset": "earliest"}
settings["fetch.queue.backoff.ms"] = "5"  # As our worker and the floor have it.
outcomes = pw.io.kafka.read(settings, topic, format="json", schema=Outcome, autocommit_duration_ms=500)
totals = outcomes.groupby(pw.this.individual).reduce(
    pw.this.individual, total=pw.reducers.sum(pw.this.value), count=pw.reducers.count()
)
# Only one row leaves the engine, as writing every total out would more than halve its rate.
seen = totals.reduce(seen=pw.reducers.sum(pw.this.count), total=pw.reducers.sum(pw.this.total))
pw.io.subscribe(seen, lambda key, row, time, is_addition: finish_at_the_end(key, row))
began = time.perf_counter()
pw.run(monitoring_level=pw.MonitoringLevel.NONE)
