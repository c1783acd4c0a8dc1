"""A sum and a count for each individual, in Quix Streams, exactly once. Prints events a second."""

import os
import sys
import time
import uuid

from quixstreams import Application

bootstrap, topic, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
seen, began = 0, 0.0


def add(outcome, state):
    global seen, began
    total, outcomes = state.get("totals", (0.0, 0))
    state.set("totals", (total + outcome["value"], outcomes + 1))
    seen, began = seen + 1, began or time.perf_counter()
    if seen == count:
        print(count / (time.perf_counter() - began), flush=True)
        os._exit(0)


app = Application(
    broker_address=bootstrap,
    consumer_group=uuid.uuid4().hex,
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    consumer_extra_config={"fetch.queue.backoff.ms": 5},  # As our worker and the floor have it.
    loglevel="ERROR",
)
app.dataframe(app.topic(topic, value_deserializer="json")).update(add, stateful=True)
app.run()
