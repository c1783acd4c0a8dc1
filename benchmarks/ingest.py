"""The real worker's ingest, with transactions and checkpoints, beside the floor and the peers."""

import os
import subprocess
import sys
import tempfile
import time
import uuid
import venv
from collections import defaultdict
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from benchmarks import stage
from stream_rita.backends.kafka.log import TOPICS
from stream_rita.core import draws
from stream_rita.core.events.fields import iso_time
from stream_rita.core.formats.journal import Step, unpack_entry

EVENTS, INDIVIDUALS = 6_000_000, 200_000
QUIX_EVENTS = 500_000  # It would take minutes over them all.
PEERS = {"pathway": ["pathway~=0.33", "opentelemetry-sdk<1.38"], "quix": ["quixstreams~=3.28"]}
JOBS = Path(__file__).parent / "peers"


def peer_python(peer):
    """Each peer pins libraries of its own, so each gets an environment in the user's cache."""
    folder = user_cache_path("stream-rita") / "peers" / peer
    if not (folder / "installed").exists():
        stage.note(f"installing {peer}")
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *PEERS[peer]], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"


def run_job(python, job, experiment, count, **env):
    command = [python, JOBS / f"{job}_job.py", experiment.servers.bootstrap, f"{experiment.name}.outcomes"]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([*command, str(count)], cwd=folder, env=os.environ | env, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode()[-3000:])
    return float(done.stdout.split()[-1])


def run_worker(experiment, **options):
    """From taking the shard to the commit of the last record, by the journal's own timestamps."""
    log = experiment.connection.log
    count = sum(log.ends("outcomes", range(log.describe()["outcomes"].partitions)).values())
    worker = experiment.worker(**options)
    stage.wait_for_records(worker, count)
    worker.stop()
    entries = [(unpack_entry(each.value()), each.timestamp()[1]) for each in experiment.messages("journal")]
    span_ms = max(at_ms for entry, at_ms in entries if isinstance(entry, Step)) - entries[0][1]

    # Only the inputs stay, so that the next run starts from nothing.
    experiment.empty_redis()
    outputs = [f"{experiment.name}.{topic}" for topic in set(TOPICS) - {"outcomes", "control"}]
    for deleted in log.admin.delete_topics(outputs).values():
        deleted.result()
    stage.wait_for(lambda: len(log.describe()) == 2)
    return count / span_ms * 1000


def rich_shape(experiment, names):
    """With a UUID for an id, the individual's real arm, and an ISO time."""
    first = draws.first_arms(draws.seeds_of(experiment.name, names), 2).tolist()
    arms, start_s = {name: b"AB"[arm] for name, arm in zip(names, first, strict=True)}, time.time() - 86_400

    def rich(name, value, number):
        event_id, when = str(uuid.uuid4()).encode(), iso_time(start_s + number / 1000).encode()
        fields = (name.encode(), value, arms[name], when, event_id)
        return b'{"individual":"%b","value":%.3f,"arm":"%c","time":"%b","id":"%b"}' % fields

    return rich


def bad_shape(every):
    def shape(name, value, number):
        return stage.minimal(name, value, number) if number % every else b'{"individual":"u1","value":"oops"}'

    return shape


def measure(servers, repeats, peers=True):
    random, names = np.random.default_rng(0), stage.names_of(INDIVIDUALS)
    who = random.integers(0, INDIVIDUALS, EVENTS)
    rates = defaultdict(list)
    with stage.experiment_on(servers) as experiment:
        stage.note(f"{EVENTS:,} minimal events by {INDIVIDUALS:,} individuals")
        stage.send(experiment, names, who)
        run_job(sys.executable, "floor", experiment, EVENTS)  # Warms the broker.
        for _ in range(repeats):
            rates["floor"].append(run_job(sys.executable, "floor", experiment, EVENTS))
            rates["worker"].append(run_worker(experiment))
            for threads in "12" if peers else "":
                rate = run_job(peer_python("pathway"), "pathway", experiment, EVENTS, PATHWAY_THREADS=threads)
                rates[f"Pathway, threads={threads}"].append(rate)
            if peers:
                rates["Quix Streams"].append(run_job(peer_python("quix"), "quix", experiment, QUIX_EVENTS))
    ours, beside = rates.pop("worker"), {"floor": rates.pop("floor")}
    stage.report("Floor, minimal events", beside["floor"], "events/s")
    for peer, figures in rates.items():
        stage.report(peer, figures, "events/s", beside=beside)
    beside |= {"fastest peer": max(rates.values(), key=np.median)} if peers else {}
    stage.report("Worker, minimal events", ours, "events/s", beside=beside)

    def variant(label, who=who, names=names, shape=None, keyed=True, own_floor=False, **settings):
        with stage.experiment_on(servers, **settings) as experiment:
            stage.send(experiment, names, who, shape(experiment) if shape else stage.minimal, keyed)
            figures, ratios = [run_worker(experiment) for _ in range(repeats)], beside | {"minimal": ours}
            if own_floor:
                ratios["its own floor"] = [run_job(sys.executable, "floor", experiment, len(who))]
            stage.report(f"Worker, {label}", figures, "events/s", beside=ratios)

    variant("with id, arm and ISO time", shape=lambda made: rich_shape(made, names), own_floor=True)
    variant("without keys", keyed=False)
    variant("1% bad records", shape=lambda _: bad_shape(100))
    variant("all bad records", who[:1_000_000], shape=lambda _: bad_shape(1))
    few, uuids = who[:2_000_000], stage.names_of(INDIVIDUALS, True)
    variant("level, UUIDs, 48 partitions", few, uuids, measure="level", partitions=48)
    variant("sum, half from 5 individuals", np.where(few % 2, few, few % 10), measure="sum")
    variant("1,000,000 events by one individual", np.zeros(1_000_000, int))
