"""How long a recovery takes as a project ages, and what snapshots and the history cost."""

from collections import defaultdict
from contextlib import suppress

import numpy as np

from benchmarks import ingest, population, stage
from stream_rita.backends.snapshots import latest_trailer
from stream_rita.core.errors import Unavailable
from tests.support.live import COMMAND, changed_program

WITHOUT = changed_program(
    "from stream_rita.core.formats.history import History; History.encode = lambda _: iter(())",
    "from stream_rita.worker.snapshots import Snapshots; Snapshots.is_behind = False",
)
PROGRAMS = {"without snapshots and history": WITHOUT, "as shipped": COMMAND}


def answers_lookups(experiment):
    with suppress(Unavailable):
        return experiment.connection.headers()[0] is not None


def measure(servers, repeats, count=1_000_000, active=50_000):
    """Each worker is killed as soon as it is ready, so that it leaves no fresher snapshot than the last."""
    names, random, sent = stage.names_of(count), np.random.default_rng(5), count
    with stage.experiment_on(servers) as experiment:
        stage.send(experiment, names, np.arange(count))
        for first, last in ((1, 20), (21, 200)):
            stage.note(
                f"periods {first} to {last}, each with {active:,} outcomes among {count:,} individuals"
            )
            worker = experiment.worker().ready()
            for _ in range(first, last + 1):
                stage.send(experiment, names, random.integers(0, count, active))
                experiment.boundary()
                sent += active
            experiment.checkpointed(last, sent)
            worker.kill()
            behind = sent - latest_trailer(experiment.connection.log, 0).header.state.records
            stage.report(f"After {last} periods, the snapshot is behind by", behind, "outcomes")

            seconds = defaultdict(list)
            for source in ["Redis"] * repeats + ["Kafka alone"] * repeats:
                stage.wait_for(lambda: not experiment.connection.log.workers(), 0.2)
                if source != "Redis":
                    experiment.empty_redis()
                worker = experiment.worker()
                seconds[source].append(stage.seconds_to_ready(worker))
                seconds[f"{source}, until Redis is whole"].append(
                    seconds[source][-1] + stage.wait_for(lambda: answers_lookups(experiment))
                )
                worker.kill()
            del seconds["Redis, until Redis is whole"]
            for source, runs in seconds.items():
                stage.report(f"  ready from {source}", runs, "s", 2, {"a restart": seconds["Redis"]})


def measure_overhead(servers, repeats, count=1_000_000, events=8_000_000):
    """The two programs take turns on the same input."""
    names, rates, closes = stage.names_of(count), defaultdict(list), defaultdict(list)
    with stage.experiment_on(servers) as experiment:
        stage.note(f"{events:,} events by {count:,} individuals")
        stage.send(experiment, names, np.random.default_rng(6).integers(0, count, events))
        for label, program in list(PROGRAMS.items()) * repeats:
            rates[label].append(ingest.run_worker(experiment, program=program))
    with stage.experiment_on(servers) as experiment:
        for label, program in list(PROGRAMS.items()) * repeats:
            worker = experiment.worker(program=program).ready()
            population.respond(experiment, worker, names, count)
            closes[label].append(stage.timed_close(experiment))
            worker.stop()
    for what, runs, unit, digits in (("Ingest", rates, "events/s", 0), ("Close", closes, "s", 2)):
        for label, figures in runs.items():
            stage.report(f"{what}, {label}", figures, unit, digits, {"without": next(iter(runs.values()))})
