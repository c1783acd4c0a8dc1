"""Events sent straight to the worker, with transactions and checkpoints, beside the floor and the peers."""

import time
from collections import defaultdict

import numpy as np

from benchmarks import stage
from benchmarks.peers import run_job
from stream_rita.backends.kafka.log import TOPICS
from stream_rita.core import draws
from stream_rita.core.events.commands import Boundary
from stream_rita.core.formats.journal import Step, unpack_entry

INDIVIDUALS, CLOSES = 200_000, 2
EVENTS = {"minimal": 70_000_000, "rich": 30_000_000}
QUIX_EVENTS = 500_000  # It would take an hour over them all.


def start_again(experiment):
    """Only the inputs stay, so that the next run starts from nothing."""
    log = experiment.connection.log
    experiment.empty_redis()
    outputs = [f"{experiment.name}.{topic}" for topic in set(TOPICS) - {"outcomes", "control"}]
    for deleted in log.admin.delete_topics(outputs).values():
        deleted.result()
    stage.wait_for(lambda: len(log.describe()) == 2)


def run_worker(experiment, **options):
    """For short runs: from taking the shard to the commit of the last record, by the journal's timestamps."""
    log = experiment.connection.log
    count = sum(log.ends("outcomes", range(log.describe()["outcomes"].partitions)).values())
    worker = experiment.worker(**options)
    stage.wait_for_records(worker, count)
    worker.stop()
    entries = [(unpack_entry(each.value()), each.timestamp()[1]) for each in experiment.messages("journal")]
    span_ms = max(at_ms for entry, at_ms in entries if isinstance(entry, Step)) - entries[0][1]
    start_again(experiment)
    return count / span_ms * 1000


def write_events(experiment, count, rich):
    """Rich events have UUIDs for the individual and the id, the individual's first arm, and an ISO time."""
    stage.note(f"writing {count:,} events")
    random, connection = np.random.default_rng(0), experiment.connection
    names = stage.names_of(INDIVIDUALS, uuids=rich)
    arms = np.array([b"A", b"B"], object)[draws.first_arms(draws.seeds_of(experiment.name, names), 2)]
    names = np.array(list(map(str.encode, names)), object)
    values = np.array([b"%.3f" % (number / 1000) for number in range(1000)], object)
    shape = b'{"individual":"%b","value":%b' + (b',"arm":"%b","time":"%b","id":"%b"}' if rich else b"}")
    for period, size in enumerate(np.diff(np.linspace(0, count, CLOSES + 2, dtype=int))):
        if period:
            connection.command(Boundary())
        for start in range(0, size, stage.CHUNK):
            who = random.integers(0, INDIVIDUALS, some := min(stage.CHUNK, size - start))
            columns = [names[who].tolist(), random.choice(values, some).tolist()]
            if rich:
                times = stage.iso_times(time.time() - random.random(some))
                columns += [arms[who].tolist(), times, stage.random_uuids(random, some)]
            connection.sender.send("outcomes", columns[0], map(shape.__mod__, zip(*columns, strict=True)))
    connection.sender.flush()


def measure(servers, repeats, kind="minimal", count=None, threads=(1, 2), quix=True, shards=1):
    """The worker, the floor and the peers take turns on one topic. Each shard has a worker of its own."""
    count, rates = count or EVENTS[kind], defaultdict(list)
    with stage.experiment_on(servers, shards=shards) as experiment:
        write_events(experiment, count, kind == "rich")
        topic = f"{experiment.name}.outcomes"
        for _ in range(repeats):
            rates["Floor"].append(run_job("floor", servers, topic, count))
            workers = [experiment.worker() for _ in range(shards)]
            rates["Worker"].append(stage.rate_of(workers, count, CLOSES))
            stage.note(f"{count / rates['Worker'][-1]:.0f} s")
            for worker in workers:
                worker.stop()
            start_again(experiment)
            for each in threads:
                rates[f"Pathway, threads={each}"].append(
                    run_job("pathway", servers, topic, count, threads=each)
                )
            if quix:
                rates["Quix Streams"].append(run_job("quix", servers, topic, QUIX_EVENTS))
    peers = [figures for label, figures in rates.items() if label not in ("Floor", "Worker")]
    beside = {"fastest peer": max(peers, key=np.median)} if peers else {}
    for label, figures in rates.items():
        stage.report(f"{label}, {kind} events", figures, "events/s", beside=beside)


def bad_shape(every):
    def shape(name, value, number):
        return stage.minimal(name, value, number) if number % every else b'{"individual":"u1","value":"oops"}'

    return shape


def with_id(name, value, number):
    return b'{"individual":"%b","value":%.3f,"id":%d}' % (name.encode(), value, number)


def measure_shapes(servers, repeats, count=3_000_000):
    """Awkward inputs, each beside minimal events."""
    short, beside = stage.names_of(INDIVIDUALS), {}
    even = np.random.default_rng(0).integers(0, INDIVIDUALS, count)

    def variant(label, who=even, names=short, shape=stage.minimal, keyed=True, **settings):
        with stage.experiment_on(servers, **settings) as experiment:
            stage.send(experiment, names, who, shape, keyed)
            figures = [run_worker(experiment) for _ in range(repeats)]
            stage.report(f"Worker, {label}", figures, "events/s", beside=beside)
            beside.setdefault("minimal", figures)

    variant("minimal events")
    variant("without keys", keyed=False)
    variant("1% bad records", shape=bad_shape(100))
    variant("all bad records", even[: count // 3], shape=bad_shape(1))
    variant(
        "level, UUIDs, 48 partitions", names=stage.names_of(INDIVIDUALS, True), measure="level", partitions=48
    )
    variant("sum, half from 5 individuals", np.where(even % 2, even, even % 10), measure="sum")
    variant("one individual", np.zeros(count // 3, int))
    variant("one individual, with ids", np.zeros(count // 30, int), shape=with_id)
