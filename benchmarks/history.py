"""Export and report beside an earlier release's, the size of the history, and backup and restore.

python -m benchmarks.history --released PATH
"""

import argparse
import os
from pathlib import Path

import numpy as np

from benchmarks import commands, stage
from benchmarks.commands import report_runs
from stream_rita.backends.history import read_history
from stream_rita.core.formats.history import DecisionBlock
from stream_rita.core.formats.packing import pack
from stream_rita.local import local_servers
from tests.support.live import COMMAND

HERE = Path(__file__).resolve().parents[1]
READERS = ("export --out rows.parquet", "export --out rows.csv", "report")


def timed(experiment, command, checkout=HERE):
    """Runs a command of this checkout."""
    arguments = [*COMMAND, *command.split(), "--config", experiment.path]
    return commands.timed(arguments, experiment.directory, os.environ | {"PYTHONPATH": str(checkout)})


def play(experiment, checkout, individuals, periods):
    """Everyone responds in every period, under a worker from this checkout, which is then stopped."""
    worker = experiment.worker(env={"PYTHONPATH": str(checkout), "PYTHONSAFEPATH": "1"}).ready()
    names = stage.names_of(individuals)
    for period in range(1, periods + 1):
        stage.note(f"period {period} of {periods}, with the worker of {checkout}")
        stage.send(experiment, names, np.arange(individuals))
        experiment.boundary()
        experiment.summaries(period)
    stage.wait_for_redis(worker)
    worker.stop()


def measure(servers, repeats, individuals=1_000_000, periods=5, released=None):
    print(f"{individuals:,} individuals, {periods} periods", flush=True)
    before = {}
    if released:
        with stage.experiment_on(servers, holdout=0.1) as experiment:
            play(experiment, released, individuals, periods)
            for command in READERS:
                runs = [timed(experiment, command, released) for _ in range(repeats)]
                before[command] = {"released": report_runs(f"Released {command}", runs)}
    with stage.experiment_on(servers, holdout=0.1) as experiment:
        play(experiment, HERE, individuals, periods)
        for command in READERS:
            report_runs(command, [timed(experiment, command) for _ in range(repeats)], before.get(command))

        size = decisions = 0
        for block in filter(None, read_history(experiment.connection.log)):
            size += len(pack(block))
            decisions += block.table["serial"].shape[0] if isinstance(block, DecisionBlock) else 0
        stage.report("History with totals, before compression", size / decisions, "bytes a decision", 1)

        report_runs("backup", [timed(experiment, "backup all.backup") for _ in range(repeats)])
        stage.report("  its file", (experiment.directory / "all.backup").stat().st_size / 2**20, "MiB")
        experiment.path, runs = experiment.config_file(shards=4), []
        for _ in range(repeats):
            timed(experiment, f"destroy --confirm {experiment.name}")
            runs.append(timed(experiment, "restore all.backup"))
        report_runs("restore, from 1 shard to 4", runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.history", description=__doc__)
    parser.add_argument(
        "--released", type=lambda path: Path(path).resolve(), help="a checkout to compare with"
    )
    parser.add_argument("--individuals", type=int, default=1_000_000)
    parser.add_argument("--periods", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    options = vars(parser.parse_args())
    with local_servers() as started:
        measure(started, **options)
