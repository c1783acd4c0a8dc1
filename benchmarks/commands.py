"""Whole commands, each in a fresh process, on small inputs and on large ones."""

import subprocess
import sys
import tempfile
import time
from itertools import cycle

import numpy as np

from benchmarks import stage
from benchmarks.ingest import run_worker
from benchmarks.lookup import project_on
from stream_rita.core.events.commands import Boundary, Override
from stream_rita.core.words import counted_noun
from tests.support.commands import design
from tests.support.live import COMMAND

# Individuals, periods, outcomes each a period, and measure. The first two differ only in their length.
SIZES = [(2_000, 10, 1, "mean"), (2_000, 200, 1, "sum"), (200_000, 3, 10, "level")]
COLUMNS = "--individual who --time when --value right --period 1d"
# A child's peak memory starts at its parent's, so a small process starts the program that is measured.
TIMER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


def timed(arguments, folder=None, env=None):
    """The seconds, the CPU seconds and the peak MiB of a program that must succeed."""
    done = subprocess.run([sys.executable, "-c", TIMER, *arguments], cwd=folder, env=env, capture_output=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, arguments))} failed: {done.stderr.decode()}")
    seconds, cpu_s, peak = map(float, done.stdout.split())
    return seconds, cpu_s, peak / (2**20 if sys.platform == "darwin" else 2**10)


def report_runs(label, runs, beside=None):
    seconds, cpu_s, peaks_mib = zip(*runs, strict=True)
    stage.report(label, seconds, f"s, {np.median(cpu_s):.2f} s of CPU, {max(peaks_mib):,.0f} MiB", 2, beside)
    return seconds


def time_command(repeats, command, folder=None, config=None):
    arguments = [*COMMAND, *command.split(), *(["--config", config] if config else [])]
    report_runs(f"  {command[:50]}", [timed(arguments, folder) for _ in range(repeats)])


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


def measure_operations(servers, _):
    """Each command of an operator once, on a small project, on the largest, and after a long outage."""
    time_command(1, "--help")
    for count in (1, 500):
        with project_on(servers, {f"e{n}": design() for n in range(count)}) as project:
            operate(project)


def operate(project, individuals=1_000, unread_commands=20_000, unread_closes=60):
    def run(*commands):
        for command in commands:
            time_command(1, command, project.directory, project.path)

    experiments, names = list(project.experiments), stage.names_of(individuals)
    print(f"{counted_noun(len(experiments), 'experiment')}, {individuals:,} individuals in up to 20 each")
    worker = project.worker().ready()
    exposures = cycle(dict.fromkeys(experiments[at : at + 20], "A") for at in range(0, len(experiments), 20))
    project.send(
        {"individual": name, "values": {"correct": n % 2}, "arms": next(exposures)}
        for n, name in enumerate(names)
    )
    project.experiments["e0"] |= {"traffic": 0.5}
    project.save()
    run("close --all", "apply", f"show {names[0]}", "status", "off --experiment e0", "on --experiment e0")
    run(f"override {names[0]} B --experiment e0", f"forget {names[1]}", "verify", "backup all.backup")
    run("replay --world 4 --individuals 100 --periods 2 --append --experiment e0")
    first_lookup = f"from stream_rita import Client; Client.from_config('{project.path}').all_arms('u1')"
    report_runs("  a new Client's first lookup", [timed([sys.executable, "-c", first_lookup])])
    began = time.perf_counter()
    server = project.start("serve").ready()
    used = sum(stage.process_of(server).cpu_times()[:2]), stage.peak_bytes(server) / 2**20
    report_runs("  serve, until it is ready", [(time.perf_counter() - began, *used)])
    worker.stop()

    print(f"The same, with {unread_commands:,} commands and {unread_closes} closes that no worker has read")
    overrides = (Override(names[n % 500 + 2], "AB"[n % 2], "e0") for n in range(unread_commands))
    commands = [*overrides, *[Boundary(experiment="*")] * unread_closes]
    project.send([each.encode() for each in commands], keyed=False, topic="control")
    run("status", "off --experiment e0", f"destroy --confirm {project.name}", "restore all.backup")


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
