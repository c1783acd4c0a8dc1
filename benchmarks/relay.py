"""The relay's rate on a backlog of an app's events."""

import json
import time

from confluent_kafka.admin import NewTopic

from benchmarks.stage import experiment_on, note, process_of, report, wait_for
from stream_rita.backends.kafka.producing import produce_all
from stream_rita.backends.kafka.relay_position import delete_bookmarks
from stream_rita.config import load_config

FIELDS = {"individual": "userId", "value": "result.correct", "time": "ts"}


def event(number, matching_every):
    """About 300 bytes, most of which the relay has no use for."""
    return json.dumps(
        {
            "type": "page_viewed" if number % matching_every else "exercise_done",
            "userId": f"u{number % 200_000:09d}",
            "ts": 1_700_000_000_000 + number,
            "result": {"correct": number % 3 > 0, "seconds": 12.5, "answers": [3, 1, 4]},
            "device": {"system": "Android 15", "screen": [1080, 2400], "locale": "nl-NL"},
            "path": f"/courses/arithmetic/lessons/{number % 40}/exercises/{number % 977}",
        }
    ).encode()


def one_run(servers, count, matching_every):
    """Events a second, and events a second of the relay's CPU time."""
    with experiment_on(servers) as experiment:
        log, topic = experiment.connection.log, f"{experiment.name}-events"
        log.admin.create_topics([NewTopic(topic, 6)])[topic].result()
        source = {"topic": topic, "where": {"type": "exercise_done"}, "fields": FIELDS}
        experiment.tables["source"] = source
        experiment.path = experiment.config_file()
        experiment.connection.command(load_config(experiment.path).settings)
        experiment.start("relay").ready().stop()  # Fixes the starting point.
        note(f"Writing {count:,} events")
        producer = log.clients.producer()
        produce_all(producer, topic, [None] * count, (event(n, matching_every) for n in range(count)))
        producer.flush()

        relay = experiment.start("relay").ready()

        def reading():
            done = sum(relay.metric("rita_relay_records_total"))
            return done, time.perf_counter(), sum(process_of(relay).cpu_times()[:2])

        first = reading()
        wait_for(lambda: reading()[0] >= count, every_s=0.1)
        events, wall_s, cpu_s = (after - before for before, after in zip(first, reading(), strict=True))
        delete_bookmarks(log)
        log.admin.delete_topics([topic])[topic].result()
        return events / wall_s, events / cpu_s


def measure(servers, repeats, count=1_000_000):
    for label, matching_every in (("every event matches", 1), ("one in ten matches", 10)):
        rates, cpu_rates = zip(
            *(one_run(servers, count, matching_every) for _ in range(repeats)), strict=True
        )
        report(f"Relay, {label}", rates, "events/s")
        report("  by its own CPU time", cpu_rates, "events/s")
