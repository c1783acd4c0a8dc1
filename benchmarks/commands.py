"""Whole commands, on a small experiment and on a large one."""

import subprocess
import time

from benchmarks import stage
from tests.support.live import COMMAND


def seconds(repeats, action):
    def once():
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    return [once() for _ in range(repeats)]


def measure(servers, repeats):
    stage.report("--help", seconds(repeats, lambda: subprocess.check_output([*COMMAND, "--help"])), "s", 2)
    for individuals, periods, each in ((1000, 10, 1), (200_000, 3, 10)):
        label = f"{individuals:,} individuals, {individuals * periods * each:,} outcomes"
        with stage.experiment_on(servers, partitions=48, measure="level") as experiment:
            experiment.worker().ready()
            size = ("--individuals", individuals, "--periods", periods, "--events-per-period", each)
            result = experiment.json("replay", "--world", 4, *size)
            stage.report(f"replay, {label}", result["outcomes_per_second"], "outcomes/s")
            stage.report("  while sending", result["sent_per_second"], "outcomes/s")
            for command in (["status"], ["show", "0-00000007"], ["verify"], ["close"]):
                figures = seconds(repeats, lambda command=command: experiment.run(*command))
                stage.report(f"  {command[0]}", figures, "s", 2)
