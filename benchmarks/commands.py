"""Whole commands, each in a fresh process, on small inputs and on large ones."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks import stage
from benchmarks.ingest import run_worker
from tests.support.live import COMMAND

# Individuals, periods, outcomes each a period, and measure. The first two differ only in their length.
SIZES = [(2_000, 10, 1, "mean"), (2_000, 200, 1, "sum"), (200_000, 3, 10, "level")]
COLUMNS = "--individual who --time when --value right --period 1d"


def time_command(repeats, command, folder=None, config=None):
    seconds, arguments = [], [*COMMAND, *command.split(), *(["--config", config] if config else [])]
    for _ in range(repeats):
        began = time.perf_counter()
        process = subprocess.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds.append(time.perf_counter() - began)
        if status:
            sys.exit(f"`stream-rita {command}` failed.")
    peak_mb = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    stage.report(f"  {command[:50]}", seconds, f"s, {peak_mb:,.0f} MiB", 2)


def measure(servers, repeats):
    time_command(repeats, "--help")
    for individuals, periods, each, measure in SIZES:
        label = f"{individuals:,} x {periods} periods x {each} ({measure})"
        with stage.experiment_on(servers, partitions=48, measure=measure, holdout=0.1) as experiment:
            experiment.worker().ready()
            size = ("--individuals", individuals, "--periods", periods, "--events-per-period", each)
            result = experiment.json("replay", "--world", 4, *size)
            stage.report(f"replay, {label}", result["outcomes_per_second"], "outcomes/s")
            stage.report("  while sending", result["sent_per_second"], "outcomes/s")
            exports = ("export --out rows.parquet", "export --out rows.csv", "report")
            for command in ("status", "show 0-00000007", "verify", *exports, "close"):
                time_command(repeats, command, experiment.directory, experiment.path)


def measure_replay(servers, repeats, rows=3_000_000):
    """Whether the load tool outruns the worker, each with the machine to itself."""
    sent, taken = [], []
    with tempfile.TemporaryDirectory() as folder:
        write_log(f"{folder}/log.csv", rows, 200_000, days=1)
        for _ in range(repeats):
            with stage.experiment_on(servers) as experiment:
                sent.append(
                    experiment.json("replay", f"{folder}/log.csv", *COLUMNS.split())["sent_per_second"]
                )
                taken.append(run_worker(experiment))
    stage.report("Worker, on a replayed log", taken, "outcomes/s")
    stage.report("replay FILE", sent, "outcomes/s", beside={"worker": taken})


def write_log(path, rows, individuals, days):
    """With UUIDs for ids, and a few individuals who give much of it."""
    random, names = np.random.default_rng(5), np.array(stage.names_of(individuals, uuids=True))
    who = names[(individuals * random.random(rows) ** 4).astype(int)]
    times = 1_700_006_400 + np.sort(random.integers(0, days * 86_400, rows))
    with open(path, "w") as file:
        file.write("who,when,right\n")
        file.writelines(map("{},{},{}\n".format, who, times, random.integers(0, 2, rows)))


def measure_simulate(_, repeats):
    time_command(repeats, "simulate --world 4 --seeds 100")
    time_command(repeats, "simulate --world 4 --seeds 1 --individuals 1000000")
    with tempfile.TemporaryDirectory() as folder:
        for name, size in {"small": (20_000, 200, 60), "large": (2_000_000, 20_000, 60)}.items():
            write_log(f"{folder}/{name}.csv", *size)
            time_command(1, f"simulate --log {name}.csv --seeds 2 --measure mean {COLUMNS}", folder)
