"""Measures the real worker and commands on servers of its own. Run it on an otherwise idle machine."""

import argparse
import os
import platform
from functools import partial

from benchmarks import app, commands, ingest, latency, lookup, memory, population, projects, recovery, relay
from stream_rita.local import local_servers

PARTS = {
    "app": app.measure,
    "exposures": partial(app.measure, count=10_000_000, sizes=(20,), exposures=True),
    "minimal": ingest.measure,
    "rich": partial(ingest.measure, kind="rich"),
    "two-shards": partial(ingest.measure, kind="rich", count=42_000_000, shards=2),
    "shapes": ingest.measure_shapes,
    "memory": memory.measure,
    "many": memory.measure_many,
    "million": population.measure,
    "costs": population.measure_costs,
    "recovery": recovery.measure,
    "snapshots": recovery.measure_overhead,
    "idle": projects.measure_idle,
    "twenty": projects.measure_twenty,
    "latency": latency.measure,
    "lookup": lookup.measure,
    "bulk-lookup": lookup.measure_bulk,
    "http-events": lookup.measure_events,
    "relay": relay.measure,
    "commands": commands.measure,
    "operations": commands.measure_operations,
    "replay": commands.measure_replay,
    "simulate": commands.measure_simulate,
}
USUAL = ["app", "million", "latency"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"from {', '.join(PARTS)}; by default {', '.join(USUAL)}")
parser.add_argument("--repeats", type=int, default=3)
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"no part is called {unknown.pop()}")

print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}; median (range)")
with local_servers() as servers:
    for part in arguments.parts or USUAL:
        PARTS[part](servers, arguments.repeats)
