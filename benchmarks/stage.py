"""What the worker's benchmarks share: experiments with default settings, input, and a way to print."""

import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil

from stream_rita.backends.watching import Summaries
from stream_rita.core.events.commands import Boundary
from tests.support.live import Live

SHIPPED_SESSIONS = {"session.timeout.ms": 8000, "heartbeat.interval.ms": 500}
CHUNK = 100_000


@contextmanager
def experiment_on(servers, partitions=12, tables=None, **settings):
    tables = {"kafka": SHIPPED_SESSIONS, "topics": {"partitions": partitions}} | (tables or {})
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Live(servers, Path(folder), tables, **settings)) as made,
    ):
        made.connection.prepare()
        yield made


def names_of(count, uuids=False):
    """Ten characters each, or UUIDs."""
    random = np.random.default_rng(1)
    return (
        list(map(bytes.decode, random_uuids(random, count))) if uuids else [f"u{n:09d}" for n in range(count)]
    )


def random_uuids(random, count):
    """As bytes, and many times as fast as the uuid module."""
    digits = np.frombuffer(random.bytes(16 * count).hex().encode(), np.uint8).reshape(count, 32)
    return np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1).copy().view("S36").ravel().tolist()


def iso_times(seconds):
    return np.char.add((seconds * 1000).astype("datetime64[ms]").astype("S23"), b"Z").tolist()


def minimal(name, value, number):
    return b'{"individual":"%b","value":%.3f}' % (name.encode(), value)


def send(experiment, names, who, shape=minimal, keyed=True):
    """An outcome for each entry of `who`, which indexes `names`."""
    random, sender = np.random.default_rng(2), experiment.connection.sender
    for start in range(0, len(who), CHUNK):
        chosen = [names[number] for number in who[start : start + CHUNK].tolist()]
        values = map(shape, chosen, random.random(len(chosen)).tolist(), range(start, start + CHUNK))
        sender.send("outcomes", chosen if keyed else [None] * len(chosen), values)
    sender.flush()


def wait_for(condition, every_s=0.01, timeout_s=900):
    """Returns how long it took."""
    began = time.perf_counter()
    while not condition():
        if time.perf_counter() - began > timeout_s:
            raise TimeoutError("The worker did not get there.")
        time.sleep(every_s)
    return time.perf_counter() - began


def wait_for_records(worker, count):
    wait_for(lambda: records_of(worker) >= count, every_s=1)


def rate_of(workers, count, closes, on_progress=lambda done: None):
    """Events a second, from the first commit of any event to that of the last event and the last close."""
    done = 0
    while not done:
        time.sleep(0.02)
        done = sum(map(records_of, workers))
    first, began_s = done, time.perf_counter()
    while done < count:
        on_progress(done)
        # Each look costs the worker some time, so they are frequent only near the end.
        time.sleep(min(1, max(0.02, (time.perf_counter() - began_s) * (count - done) / done / 2)))
        for worker in workers:
            assert worker.process.poll() is None, worker.log
        done = max(done, sum(map(records_of, workers)))  # Nobody counts a shard while it is handed over.
    closed = closes * sum(len(worker.metric("rita_period")) for worker in workers)
    wait_for(lambda: sum(worker.log.count("Closed a period.") for worker in workers) >= closed)
    return (count - first) / (time.perf_counter() - began_s)


def records_of(worker):
    """Every experiment counts each record, so this takes the one that has counted most."""
    counts, text = Counter(), worker.get("/metrics")[1]
    for experiment, count in re.findall(r'^rita_events_total\{.*?experiment="(.*?)".*\} (.*)', text, re.M):
        counts[experiment] += float(count)
    return max(counts.values(), default=0)


def seconds_to_ready(worker):
    return wait_for(lambda: worker.get("/readyz")[0] == 200, 0.05)


def wait_for_redis(worker):
    wait_for(lambda: worker.metric("rita_checkpoint_age_seconds") == [0], every_s=0.25)


def timed_close(experiment):
    """Seconds from sending a boundary for every experiment to reading the last summary."""
    connection = experiment.connection
    with closing(Summaries(connection)) as summaries:
        periods = {each.name: each.period for each in connection.timeline().live}
        time.sleep(0.5)  # Lets the reader connect.
        began = time.perf_counter()
        connection.command(Boundary(periods=periods))
        for name, period in periods.items():
            summaries.wait_for(name, period)
        return time.perf_counter() - began


def process_of(worker):
    return psutil.Process(worker.process.pid)


def peak_bytes(worker):
    """Linux only."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.process.pid}/status").read_text())[1])


def report(label, values, unit, digits=0, beside=None):
    """Prints the median and the range of some runs, and the median's ratio to the figures in `beside`."""
    values = [values] if isinstance(values, float | int) else values
    median = statistics.median(values)
    spread = f" ({min(values):,.{digits}f} to {max(values):,.{digits}f})" if len(values) > 1 else ""
    ratios = "".join(
        f", {median / statistics.median(of):.2f} x {name}" for name, of in (beside or {}).items()
    )
    print(f"{label:52} {median:>11,.{digits}f} {unit}{spread}{ratios}", flush=True)


def note(text):
    print(f"... {text}", file=sys.stderr, flush=True)
