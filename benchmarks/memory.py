"""How memory and time grow with the number of individuals, and with the number of experiments."""

import time

import numpy as np
import redis

from benchmarks import stage
from stream_rita.backends.snapshots import latest_trailer
from stream_rita.core.events.batches import Batch

IDS_EACH = 4


def send_batches(project, names, rounds):
    """Each individual sends so many outcomes, each with an id."""
    random, sender = np.random.default_rng(8), project.connection.sender
    for _ in range(rounds):
        for who in np.array_split(random.permutation(len(names)), len(names) // 2_000):
            ids = list(map(bytes.decode, stage.random_uuids(random, len(who))))
            batch = Batch(
                names[who].tolist(), id=ids, values={"correct": random.random(len(who)).round(3).tolist()}
            )
            sender.send("outcomes", [batch.individual[0]], [packed for _, packed in batch.records()])
    sender.flush()


def memory_of(worker, store):
    stage.wait_for(lambda: not store.info("memory")["lazyfree_pending_objects"])  # An earlier part's keys.
    return np.array([stage.process_of(worker).memory_info().rss, store.info("memory")["used_memory"]])


def life_of(servers, individuals, experiments):
    """Everyone enters every experiment and responds, a period closes, and the worker restarts."""
    design = {"arms": ["A", "B"], "holdout": 0.1, "enroll": "outcome"}
    tables = {
        "metrics": {"correct": {"measure": "mean"}},
        "experiments": {f"e{n}": design for n in range(experiments)},
    }
    names, store = (
        np.array(stage.names_of(individuals, uuids=True), object),
        redis.Redis.from_url(servers.redis_url),
    )
    members, events = individuals * experiments, individuals * IDS_EACH
    print(f"{individuals:,} individuals in {experiments} experiments", flush=True)
    with stage.experiment_on(servers, tables=tables) as project:
        worker = project.worker().ready()
        empty = memory_of(worker, store)
        worker.stop()
        send_batches(project, names, IDS_EACH)
        worker = project.worker().ready()
        seconds = {"enter and credit": stage.wait_for(lambda: stage.records_of(worker) >= events, 0.25)}
        stage.wait_for_redis(worker)
        seconds["close"] = stage.timed_close(project)
        stage.wait_for_redis(worker)
        stage.wait_for(
            lambda: latest_trailer(project.connection.log, 0).header.state.decisions >= 2 * members, 1
        )
        time.sleep(11)  # The worker hands freed memory back every ten seconds.
        resting, peak = memory_of(worker, store), stage.peak_bytes(worker)
        worker.stop()
        worker = project.worker()
        seconds["restart"] = stage.seconds_to_ready(worker)
        restarting = stage.peak_bytes(worker)
    for label, took in seconds.items():
        stage.report(f"  {label}, {took:.1f} s", took / members * 1e6, "µs for each member", 2)
    for label, size in (("at rest", resting[0]), ("at its peak", peak), ("at a restart's peak", restarting)):
        stage.report(
            f"  worker {label}", float(size) / 2**20, "MiB", beside={"at rest": [resting[0] / 2**20]}
        )
    for label, size in zip(
        ("worker, less an empty one", "Redis"), (resting - empty) / individuals, strict=True
    ):
        stage.report(f"  {label}", float(size), "bytes for each individual")


def measure(servers, _, sizes=(1_000_000, 10_000_000)):
    for individuals in sizes:
        life_of(servers, individuals, 1)


def measure_many(servers, _, sizes=(20, 100, 500), individuals=20_000):
    for experiments in sizes:
        life_of(servers, individuals, experiments)
