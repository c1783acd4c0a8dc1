"""What grows with the number of individuals: closing, restart and takeover."""

import signal
import time
from contextlib import closing

import numpy as np
from confluent_kafka import Producer

from benchmarks import stage
from benchmarks.ingest import run_worker
from stream_rita.backends.watching import Tail


def bare_produce(experiment, names):
    """Seconds to `produce()` a ready-made decision for each name, with no transaction."""
    decision = (
        b'{"individual":"%b","period":2,"arm":"A","probability":%.6f,"probabilities":{"A":%.6f,"B":%.6f},'
        b'"reason":"policy","switched":false,"previous":{"period":1,"arm":"A","probability":0.5,'
        b'"response":%.3f,"rank":%.7f,"outcomes":1},"experiment":"hints"}'
    )
    shares = np.random.default_rng(3).random(len(names)).tolist()
    values = [decision % (name.encode(), p, p, 1 - p, p, p) for name, p in zip(names, shares, strict=True)]
    with stage.experiment_on(experiment.servers) as scratch:
        settings = {"compression.type": "lz4", "linger.ms": 20, "queue.buffering.max.messages": len(names)}
        producer, topic = Producer(scratch.client_settings() | settings), f"{scratch.name}.decisions"
        producer.list_topics(topic)
        began = time.perf_counter()
        for name, value in zip(names, values, strict=True):
            producer.produce(topic, value, name)
        producer.flush()
        return time.perf_counter() - began


def respond(experiment, worker, names, count):
    """One outcome from each of the first `count`, applied and checkpointed."""
    before = stage.records_of(worker)
    stage.send(experiment, names, np.random.default_rng(4).permutation(count))
    stage.wait_for_records(worker, before + count)
    stage.wait_for_redis(worker)


def takeover(experiment, owner, how):
    """Seconds from the signal until a standby has published a newcomer's decision. Returns the new owner."""
    standby = experiment.worker().ready()
    with closing(Tail(experiment.connection, "decisions")) as decisions:
        began = time.perf_counter()
        owner.process.send_signal(how)
        owner.process.wait()
        experiment.send([{"individual": f"newcomer-{began}", "value": 1}])
        next(decisions.until(lambda: False))
        return time.perf_counter() - began, standby


def measure_costs(servers, _, count=500_000, pairs=25_000):
    """What one client can cause with an event id, or by forgetting and enrolling one name again and again."""
    with stage.experiment_on(servers) as experiment:
        worker = experiment.worker().ready()
        respond(experiment, worker, stage.names_of(count), count)
        before = stage.peak_bytes(worker)
        experiment.send([{"individual": "u000000001", "value": 1, "id": "e-1"}])
        stage.wait_for_records(worker, count + 1)
        stage.wait_for_redis(worker)
        stage.report(f"Peak with {count:,} individuals", before / 2**20, "MiB")
        stage.report("  after one event with an id", stage.peak_bytes(worker) / 2**20, "MiB")
    for label, name_of in (("distinct names", "u{}".format), ("one name", lambda _: "u1")):
        with stage.experiment_on(servers) as experiment:
            kinds = ("forget", "enroll")
            experiment.send({"type": kind, "individual": name_of(n)} for n in range(pairs) for kind in kinds)
            stage.report(
                f"{2 * pairs:,} forgets and enrolments, {label}", 2 * pairs / run_worker(experiment), "s", 2
            )


def measure(servers, repeats, count=1_000_000):
    names = stage.names_of(count)
    label = f"{count:,} individuals"
    with stage.experiment_on(servers) as experiment:
        stage.note(label)
        stage.send(experiment, names, np.arange(count))
        worker = experiment.worker().ready()
        stage.report(
            f"Enrol {label}",
            stage.wait_for(lambda: sum(worker.metric("rita_enrolled")) == count, 0.1),
            "s",
            1,
        )

        closes, floors = [], []
        for _ in range(repeats):
            respond(experiment, worker, names, count)
            closes.append(stage.timed_close(experiment))
            stage.wait_for_redis(worker)
            floors.append(bare_produce(experiment, names))
        stage.report("Bare produce() of a decision each", floors, "s", 2)
        stage.report(f"Close {label}", closes, "s", 2, beside={"produce()": floors})

        small = []
        for _ in range(repeats):
            respond(experiment, worker, names, 1000)
            small.append(stage.timed_close(experiment))
        stage.report(f"Close 1,000 active among {count:,}", small, "s", 3)

        restarts = []
        for _ in range(repeats):
            stage.wait_for_redis(worker)
            worker.stop()
            worker = experiment.worker()
            restarts.append(stage.seconds_to_ready(worker))
        stage.report(f"Restart to ready, {label}", restarts, "s", 2)

        for how in (signal.SIGTERM, signal.SIGKILL):
            seconds = []
            for _ in range(repeats):
                took, worker = takeover(experiment, worker, how)
                seconds.append(took)
            stage.report(f"Standby publishes after {how.name}", seconds, "s", 2)
