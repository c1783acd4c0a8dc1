"""The path that apps use: from their own topic, through the relay and the worker, to credited outcomes."""

import json
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager

import numpy as np
from confluent_kafka.admin import NewTopic

from benchmarks import stage
from benchmarks.peers import run_job
from stream_rita.backends.kafka.producing import produce_all
from stream_rita.backends.kafka.relay_position import delete_bookmarks
from stream_rita.config import load_config
from stream_rita.core.events.commands import Boundary

EVENTS, INDIVIDUALS, CLOSES = 40_000_000, 200_000, 2
# Events are dated ahead, which Kafka allows up to an hour. A backlog that is dated before the closes would be
# late for everyone who switched, and would leave fewer decisions to make.
AHEAD_S = 3_000
TYPES = (b"exercise_done", b"exercise_seen")
SHAPE = (
    b'{"type":"%b","userId":"%b","eventId":"%b","ts":"%b","result":{"correct":%b,"seconds":12.5},'
    b'"context":{"course":"fr","app":"7.1.2","os":"Android 15"%b}}'
)


def tables_of(topic, experiments, exposures):
    source = {"topic": topic, "fields": {"individual": "userId", "id": "eventId", "time": "ts"}}
    design = {"arms": ["A", "B"], "holdout": 0.1}
    if exposures:
        source["fields"]["arms"], source["attributes"] = "context.arms", {"course": "context.course"}
    else:
        design["enroll"] = "outcome"
    correct = {"measure": "mean", "where": {"type": TYPES[0].decode()}, "value": "result.correct"}
    return {
        "source": source,
        "metrics": {"correct": correct},
        "experiments": {f"e{number}": design for number in range(experiments)},
    }


@contextmanager
def project_on(servers, topic, experiments, exposures):
    """A project whose relay will start at the topic's present end."""
    with stage.experiment_on(servers, tables=tables_of(topic, experiments, exposures)) as project:
        project.connection.command(load_config(project.path).settings)
        project.start("relay").ready().stop()
        yield project
        delete_bookmarks(project.connection.log)


def write_events(log, topic, count, experiments_named):
    """Keyed by individual. Every other one is an outcome, and each names an arm of so many experiments."""
    stage.note(f"writing {count:,} events")
    random, producer = np.random.default_rng(3), log.clients.producer()
    names = np.array(stage.random_uuids(random, INDIVIDUALS), object)
    arms = [b""]
    if experiments_named:
        drawn = random.choice(["A", "B"], (10_000, experiments_named)).tolist()
        objects = ({f"e{number}": arm for number, arm in enumerate(row)} for row in drawn)
        arms = [b',"arms":' + json.dumps(each, separators=(",", ":")).encode() for each in objects]
    for start in range(0, count, stage.CHUNK):
        who = random.integers(0, INDIVIDUALS, size := min(stage.CHUNK, count - start))
        keys, ahead_s = names[who].tolist(), time.time() + AHEAD_S
        columns = (
            TYPES * (size // 2),
            keys,
            stage.random_uuids(random, size),
            stage.iso_times(ahead_s - random.random(size)),
            np.where(random.random(size) < 0.7, b"true", b"false").tolist(),
            np.array(arms, object)[who % len(arms)].tolist(),
        )
        values = map(SHAPE.__mod__, zip(*columns, strict=True))
        produce_all(producer, topic, keys, values, timestamp=int(ahead_s * 1000))
    producer.flush()


def run_project(project, outcomes, closes):
    """Outcomes a second. The closes are spread over the run, and it ends only once they are published."""
    worker, sent = project.worker().ready(), 0

    def close_when_due(done):
        nonlocal sent
        if sent < closes and done > (sent + 1) * outcomes / (closes + 1):
            project.connection.command(Boundary(experiment="*"))
            sent += 1

    relay = project.start("relay")
    rate = stage.rate_of([worker], outcomes, closes, close_when_due)
    credited = sum(worker.metric("rita_events_total", experiment="e0", fate="applied")) / outcomes
    relay_s, worker_s = (sum(stage.process_of(each).cpu_times()[:2]) for each in (relay, worker))
    stage.note(
        f"{outcomes / rate:.0f} s, {credited:.1%} credited; CPU: relay {relay_s:.0f} s, worker "
        f"{worker_s:.0f} s"
    )
    relay.stop()
    worker.stop()
    project.empty_redis()
    return rate


def measure(servers, repeats, count=EVENTS, sizes=(1, 20), exposures=False, threads=(1, 2)):
    topic, rates = f"app-events-{time.time_ns()}", defaultdict(list)
    with ExitStack() as stack:
        log = stack.enter_context(stage.experiment_on(servers)).connection.log
        log.admin.create_topics([NewTopic(topic, 12)])[topic].result()
        stack.callback(lambda: log.admin.delete_topics([topic])[topic].result())
        turns = [
            {size: stack.enter_context(project_on(servers, topic, size, exposures)) for size in sizes}
            for _ in range(repeats)
        ]
        write_events(log, topic, count, max(sizes) if exposures else 0)
        for projects in turns:
            for size, project in projects.items():
                # With exposures, every event is copied, and nothing closes since their arms would go stale.
                copied, closes = (count, 0) if exposures else (count // 2, CLOSES)
                rates[size].append(run_project(project, copied, closes) * count / copied)
            for each in threads:
                rate = run_job("pathway", servers, topic, count // 2, "app", threads=each)
                rates[f"Pathway, threads={each}"].append(2 * rate)
    ours = {size: rates.pop(size) for size in sizes}
    for label, figures in rates.items():
        stage.report(label, figures, "events/s")
    beside = {"Pathway": max(rates.values(), key=np.median)} if rates else {}
    for size, figures in ours.items():
        stage.report(f"Relay and worker, everyone in {size} experiments", figures, "events/s", beside=beside)
