"""What many experiments cost in one project: at rest, in memory, in ingest and in a close."""

import json
import time
import urllib.error
import urllib.request

import numpy as np

from benchmarks import ingest, population, stage

METRICS = {"correct": {"measure": "mean"}}
IDLE_S = 30


def tables_with(count):
    design = {"arms": ["A", "B"], "holdout": 0.1}
    return {"metrics": METRICS, "experiments": {f"e{number}": design for number in range(count)}}


def exposure_to(count):
    arms = json.dumps({f"e{number}": "A" for number in range(count)}).encode()
    return lambda name, *_: b'{"type":"enroll","individual":"%b","arms":%b}' % (name.encode(), arms)


def outcome(name, value, _):
    return b'{"individual":"%b","values":{"correct":%.3f}}' % (name.encode(), value)


def has_flag(server, flag):
    url = f"http://127.0.0.1:{server.port}/ofrep/v1/evaluate/flags/{flag}"
    try:
        with urllib.request.urlopen(url, b'{"context": {"targetingKey": "u1"}}'):
            return True
    except urllib.error.HTTPError:
        return False


def measure_idle(servers, repeats, count=100, individuals=1_000):
    with stage.experiment_on(servers, tables=tables_with(count) | {"schedule": {"cron": "0 3 * * *"}}) as app:
        worker, server = app.worker().ready(), app.start("serve")
        stage.send(app, stage.names_of(individuals), np.arange(individuals), exposure_to(count))
        stage.wait_for_records(worker, individuals)
        stage.timed_close(app)
        has_flag(server.ready(), "e0")
        time.sleep(12)  # The worker writes a snapshot, and hands freed memory back.
        processes = [stage.process_of(worker), stage.process_of(server)]
        processes += [child for process in processes for child in process.children(recursive=True)]

        def cpu_s():
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        before_s = cpu_s()
        time.sleep(IDLE_S)
        stage.report(
            f"Worker and lookup, {count} idle experiments",
            100 * (cpu_s() - before_s) / IDLE_S,
            "% of a core",
            1,
        )
        stage.report("  memory", sum(process.memory_info().rss for process in processes) / 1e6, "MB")
        stage.report("  threads", sum(process.num_threads() for process in processes), "threads")

        seconds = []
        for added in range(count, count + repeats):
            began_s = time.perf_counter()
            app.run("apply", config=app.config_file(tables_with(added + 1)))
            stage.wait_for(lambda flag=f"e{added}": has_flag(server, flag))
            seconds.append(time.perf_counter() - began_s)
        stage.report("From starting `apply` to a new flag's first answer", seconds, "s", 2)


def resident_at_rest(worker):
    stage.wait_for_redis(worker)
    time.sleep(20)  # The worker writes a snapshot, and hands freed memory back.
    return stage.process_of(worker).memory_info().rss


def measure_twenty(servers, repeats, count=20, individuals=200_000, events=4_000_000):
    names, everyone = stage.names_of(individuals), np.arange(individuals)
    with stage.experiment_on(servers, tables=tables_with(1)) as app:
        worker, resident = app.worker().ready(), []
        for step, (declared, entered) in enumerate([(1, 1), (count, 1), (count, count)], 1):
            app.run("apply", config=app.config_file(tables_with(declared)))
            stage.send(app, names, everyone, exposure_to(entered))
            stage.send(app, names, everyone, outcome)
            stage.wait_for_records(worker, 2 * step * individuals)
            stage.timed_close(app)
            resident.append(resident_at_rest(worker))
        for label, size in (("not entered", resident[1]), ("entered", resident[2])):
            each = (size - resident[0]) / individuals / (count - 1)
            stage.report(f"Worker, for each individual and experiment {label}", each, "bytes", 1)

        closes, floors = [], []
        for _ in range(repeats):
            before = stage.records_of(worker)
            stage.send(app, names, everyone, outcome)
            stage.wait_for_records(worker, before + individuals)
            stage.wait_for_redis(worker)
            closes.append(stage.timed_close(app))
            resident_at_rest(worker)
            # A quarter of the decisions stand for all, which would overfill the producer's queue.
            floors.append(population.bare_produce(app, names * 5) * count / 5)
        stage.report(f"Bare produce() of {count * individuals:,} decisions", floors, "s", 2)
        stage.report(f"Close {count} experiments of {individuals:,}", closes, "s", 2, {"produce()": floors})

    rates = {}
    for declared in (1, count):
        tables = tables_with(declared)
        tables["experiments"] = {
            name: each | {"enroll": "outcome"} for name, each in tables["experiments"].items()
        }
        with stage.experiment_on(servers, tables=tables) as app:
            stage.send(app, names, np.random.default_rng(7).integers(0, individuals // 10, events), outcome)
            rates[declared] = [ingest.run_worker(app) for _ in range(repeats)]
        stage.report(
            f"Ingest, everyone in {declared} of them", rates[declared], "events/s", 0, {"one": rates[1]}
        )
