"""Lookup latency at a steady rate, at rest and through a close."""

import asyncio
import gc
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.stage import experiment_on, names_of, note, process_of, report, send
from stream_rita import Client

RATE = 1_000
CONNECTIONS = 64
AT_REST_S = 10


async def load(port, flag, names, until):
    """Times each request from when it was due, so that a stall counts against every request it delays."""
    idle, latencies_ms, asking = asyncio.Queue(), [], []
    for _ in range(CONNECTIONS):
        idle.put_nowait(await asyncio.open_connection("127.0.0.1", port))

    async def ask(due_s):
        reader, writer = await idle.get()
        body = f'{{"context": {{"targetingKey": "{random.choice(names)}"}}}}'
        head = f"POST /ofrep/v1/evaluate/flags/{flag} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        answer = await reader.readuntil(b"\r\n\r\n")
        answer += await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", answer)[1]))
        latencies_ms.append(1000 * (time.perf_counter() - due_s))
        idle.put_nowait((reader, writer))
        if not answer.startswith(b"HTTP/1.1 200"):
            raise SystemExit(answer.decode())

    began_s = time.perf_counter()
    while not until.done():
        due_s = began_s + len(asking) / RATE
        await asyncio.sleep(due_s - time.perf_counter())
        asking.append(asyncio.create_task(ask(due_s)))
    await asyncio.gather(*asking)
    while not idle.empty():
        idle.get_nowait()[1].close()
    return latencies_ms


def measure(servers, repeats, count=1_000_000):
    with experiment_on(servers) as experiment, ThreadPoolExecutor(1) as pool:
        names, server = names_of(count), experiment.start("serve")
        experiment.worker()
        gc.disable()  # Garbage collection in this process would be measured as the service's latency.

        def during(work, *arguments):
            cpu_s, working = sum(process_of(server).cpu_times()[:2]), pool.submit(work, *arguments)
            latencies_ms = asyncio.run(load(server.port, experiment.name, names, working))
            working.result()
            cpu_ms = 1000 * (sum(process_of(server).cpu_times()[:2]) - cpu_s) / len(latencies_ms)
            return *np.percentile(latencies_ms, [50, 99]), cpu_ms

        def close(period):
            experiment.boundary()
            experiment.checkpointed(period=period)

        at_rest, closing = [], []
        for period in range(1, repeats + 1):
            note(f"Period {period}: an outcome each for {count:,}")
            send(experiment, names, np.arange(count))
            experiment.checkpointed(records=count * period)
            server.ready()
            at_rest.append(during(time.sleep, AT_REST_S))
            closing.append(during(close, period))
        for label, runs, target_ms in (("at rest", at_rest, 5), (f"while {count:,} close", closing, 50)):
            p50, p99, cpu = zip(*runs, strict=True)
            report(f"Lookup p50, {RATE:,}/s, {label}", p50, "ms", 2)
            report(f"  p99 (target: under {target_ms})", p99, "ms", 2)
            report("  serve's CPU time a request", cpu, "ms", 2)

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
