"""How soon a newcomer's first decision is readable under load, and what an idle worker costs."""

import json
import time

import numpy as np
from confluent_kafka import OFFSET_END, Consumer, Producer, TopicPartition

from benchmarks import stage

RATE, SECONDS, KNOWN = 10_000, 20, 50_000
NEWCOMER_EVERY = 50


def first_decision_delays_ms(experiment, names, run):
    """One loop sends on schedule and reads decisions, with a producer and consumer as an app would have."""
    producer = Producer(experiment.client_settings())
    consumer = Consumer(experiment.client_settings() | {"group.id": "app", "enable.auto.commit": False})
    consumer.assign([TopicPartition(f"{experiment.name}.decisions", p, OFFSET_END) for p in range(12)])
    producer.list_topics(f"{experiment.name}.outcomes")
    consumer.poll(2)
    sent_at, delays_ms, sent, began = {}, [], 0, time.perf_counter()
    while sent < RATE * SECONDS or sent_at:
        while sent < RATE * min(time.perf_counter() - began, SECONDS):
            name = names[sent % KNOWN] if sent % NEWCOMER_EVERY else f"new-{run}-{sent}"
            if not sent % NEWCOMER_EVERY:
                sent_at[name] = time.perf_counter()
            producer.produce(f"{experiment.name}.outcomes", stage.minimal(name, 0.5, sent), name)
            sent += 1
        producer.poll(0)
        for message in consumer.consume(1000, 0.001):
            delays_ms.append(
                (time.perf_counter() - sent_at.pop(json.loads(message.value())["individual"])) * 1000
            )
    producer.flush()
    consumer.close()
    return delays_ms


def measure(servers, repeats):
    names = stage.names_of(KNOWN)
    with stage.experiment_on(servers) as experiment:
        stage.note(f"{RATE:,} events a second for {SECONDS} s, one in {NEWCOMER_EVERY} from a newcomer")
        worker = experiment.worker().ready()
        stage.send(experiment, names, np.arange(KNOWN))
        stage.wait_for_records(worker, KNOWN)
        cold, *runs = (first_decision_delays_ms(experiment, names, run) for run in range(1 + repeats))
        stage.report("First decision p99, while the broker's JVM warms up", np.percentile(cold, 99), "ms")
        for percentile in (50, 99):
            figures = [np.percentile(delays_ms, percentile) for delays_ms in runs]
            stage.report(f"First event to first decision, p{percentile}", figures, "ms")
        stage.wait_for_redis(worker)
        stage.report("Idle worker", stage.process_of(worker).cpu_percent(20), "% of a core", 1)
