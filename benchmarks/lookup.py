"""Lookup latency at a steady rate: at rest, through a close, for 100 experiments, and beside events."""

import asyncio
import gc
import json
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from benchmarks.stage import SHIPPED_SESSIONS, experiment_on, names_of, note, process_of, report, send
from stream_rita import Client
from tests.support.commands import LiveProject, design

RATE, BULK_RATE, EVENTS_RATE, LIST_LENGTH = 1_000, 500, 20_000, 100
CONNECTIONS = 64
AT_REST_S = 10
FLAGS, TOKEN = "/ofrep/v1/evaluate/flags", "for-the-benchmark"


async def load(port, path, bodies, rate, until):
    """Times each request from when it was due, so that a stall counts against every request it delays."""
    idle, latencies_ms, asking = asyncio.Queue(), [], []
    for _ in range(CONNECTIONS):
        idle.put_nowait(await asyncio.open_connection("127.0.0.1", port))
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length:"

    async def ask(due_s):
        reader, writer = await idle.get()
        body = bodies()
        writer.write(f"{head} {len(body)}\r\n\r\n{body}".encode())
        answer = await reader.readuntil(b"\r\n\r\n")
        answer += await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", answer)[1]))
        latencies_ms.append(1000 * (time.perf_counter() - due_s))
        idle.put_nowait((reader, writer))
        if not answer.startswith(b"HTTP/1.1 200"):
            raise SystemExit(answer.decode())

    began_s = time.perf_counter()
    while not until.done():
        due_s = began_s + len(asking) / rate
        await asyncio.sleep(due_s - time.perf_counter())
        asking.append(asyncio.create_task(ask(due_s)))
    await asyncio.gather(*asking)
    while not idle.empty():
        idle.get_nowait()[1].close()
    return latencies_ms


def contexts(names):
    return lambda: f'{{"context": {{"targetingKey": "{random.choice(names)}", "course": "fr"}}}}'


def during(server, loads, work, *arguments):
    """Each load's latencies while `work` runs, and serve's CPU time in ms for each request of the first."""

    async def together(until):
        return await asyncio.gather(*(load(server.port, *each, until) for each in loads))

    gc.disable()  # Garbage collection in this process would be measured as the service's latency.
    with ThreadPoolExecutor(1) as pool:
        cpu_s, working = sum(process_of(server).cpu_times()[:2]), pool.submit(work, *arguments)
        latencies_ms = asyncio.run(together(working))
        working.result()
    gc.enable()
    return latencies_ms, 1000 * (sum(process_of(server).cpu_times()[:2]) - cpu_s) / len(latencies_ms[0])


def report_latency(label, runs, target_ms):
    p50, p99 = zip(*(np.percentile(latencies_ms[0], [50, 99]) for latencies_ms, _ in runs), strict=True)
    report(f"{label}, p50", p50, "ms", 2)
    report(f"  p99 (target: under {target_ms})", p99, "ms", 2)
    report("  serve's CPU time a lookup", [cpu_ms for _, cpu_ms in runs], "ms", 2)


@contextmanager
def project_on(servers, experiments):
    tables = {"kafka": SHIPPED_SESSIONS, "topics": {"partitions": 12}, "serve": {"events_token": TOKEN}}
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(LiveProject(servers, Path(folder), experiments, tables=tables)) as project,
    ):
        yield project


@contextmanager
def served_on(servers, experiments):
    with project_on(servers, experiments) as project:
        project.worker().ready()
        yield project, project.start("serve").ready()


def measure_bulk(servers, repeats, count=10_000):
    """A third of the experiments select by an attribute, and a third by traffic. Members entered all 100."""
    kinds = [{}, {"eligible": {"course": "fr"}}, {}]
    with served_on(servers, {f"e{n}": design(**kinds[n % 3]) for n in range(100)}) as (project, server):
        members, exposure = names_of(count), dict.fromkeys(project.experiments, "A")
        note(f"Entering {count:,} individuals in 100 experiments, and closing a period")
        fields = {"type": "enroll", "arms": exposure, "attributes": {"course": "fr"}}
        project.send({"individual": name, **fields} for name in members)
        project.send({"individual": name, "values": {"correct": random.random()}} for name in members)
        for name in list(project.experiments)[2::3]:
            project.experiments[name] |= {"traffic": 0.5}
        project.apply()
        project.printed("close", "--all")
        project.caught_up()
        for label, names in (("members", members), ("newcomers", [f"new{name}" for name in members])):
            loads = [(FLAGS, contexts(names), BULK_RATE)]
            runs = [during(server, loads, time.sleep, AT_REST_S) for _ in range(repeats)]
            report_latency(f"Bulk lookup of 100, {BULK_RATE}/s, {label}", runs, 5)


def measure_events(servers, repeats, count=100_000):
    """With a worker applying the events on the same machine. Any answer but 200 ends the run."""
    with served_on(servers, {"hints": design(enroll="outcome")}) as (_, server):
        names = names_of(count)
        events = [{"individual": name, "values": {"correct": random.random()}} for name in names]
        lists = [json.dumps(events[at : at + LIST_LENGTH]) for at in range(0, count, LIST_LENGTH)]
        loads = [
            (f"{FLAGS}/hints", contexts(names), BULK_RATE),
            ("/v1/events", lambda: random.choice(lists), EVENTS_RATE / LIST_LENGTH),
        ]
        during(server, loads, time.sleep, 1)  # Connects to Kafka.
        runs, rates = [], []
        for _ in range(repeats):
            began_s = time.perf_counter()
            runs.append(during(server, loads, time.sleep, AT_REST_S))
            rates.append(LIST_LENGTH * len(runs[-1][0][1]) / (time.perf_counter() - began_s))
        report(f"POST /v1/events, offered {EVENTS_RATE:,}/s in lists of {LIST_LENGTH}", rates, "events/s")
        report("  p99 until Kafka holds a list", [np.percentile(each[1], 99) for each, _ in runs], "ms", 2)
        report_latency(f"Lookups beside them, {BULK_RATE}/s", runs, 5)


def measure(servers, repeats, count=1_000_000):
    with experiment_on(servers) as experiment:
        names, server = names_of(count), experiment.start("serve")
        experiment.worker()
        loads = [(f"{FLAGS}/{experiment.name}", contexts(names), RATE)]

        def close(period):
            experiment.boundary()
            experiment.checkpointed(period=period)

        at_rest, while_closing = [], []
        for period in range(1, repeats + 1):
            note(f"Period {period}: an outcome each for {count:,}")
            send(experiment, names, np.arange(count))
            experiment.checkpointed(records=count * period)
            server.ready()
            at_rest.append(during(server, loads, time.sleep, AT_REST_S))
            while_closing.append(during(server, loads, close, period))
        report_latency(f"Lookup, {RATE:,}/s, at rest", at_rest, 5)
        report_latency(f"Lookup, {RATE:,}/s, while {count:,} close", while_closing, 50)

        client, some = Client.from_config(experiment.path), names[:5_000]
        for label, call, each in (
            ("Client.arm", lambda: [client.arm(name) for name in some], len(some)),
            ("Client.arms", lambda: client.arms(names), count),
            ("Client.record", lambda: [client.record(name, 1) for name in some[:500]], 500),
            ("  with wait=False", lambda: [client.record(name, 1, wait=False) for name in some], len(some)),
        ):
            call()  # Connects.
            began_s = time.perf_counter()
            call()
            client.flush()
            report(label, each / (time.perf_counter() - began_s), "individuals/s")
