"""How long the console's pages take, with many experiments and with a long history.

python -m benchmarks.console [many] [large]

The periods are played in the worker's core, and restored into Kafka from a backup, which saves most of the
time.
A real worker then closes one more.
"""

import argparse
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from benchmarks import stage
from stream_rita.admin.backup_file import writing
from stream_rita.admin.restore import restore
from stream_rita.core.events.commands import Boundary
from stream_rita.core.events.crediting import credit
from stream_rita.core.formats.backup import Contents, Individuals, Past
from stream_rita.core.formats.packing import RULES_VERSION
from stream_rita.core.formats.snapshot import chunks_of
from stream_rita.core.records import Record
from stream_rita.core.shard import Shard
from stream_rita.local import local_servers
from tests.support.browser import chromium
from tests.support.commands import LiveProject
from tests.support.console import get

_PATIENCE_S = 3600


def _play(shard, settings, names, periods):
    """Yields what goes to the history. Everyone is in every experiment, and responds in every period."""
    random, everyone, began_s = np.random.default_rng(0), np.arange(len(names)), time.time() - periods
    shard.take_command(Record(0, 0, int(1000 * began_s), settings.encode()))
    shard.add(names)
    for part in shard.experiments.values():
        yield part.enter(everyone, lambda _: []).history
    for period in range(1, periods + 1):
        stage.note(f"period {period} of {periods}")
        times_s = np.full(len(names), began_s + period - 0.5)
        for part in shard.experiments.values():
            credit(part.members, part.lifecycle, everyone, random.random(len(names)), times_s, None)
        boundary = Record(0, period, int(1000 * (began_s + period)), Boundary(experiment="*").encode())
        for close in shard.take_command(boundary).closings:
            yield from (getattr(each, "history", each) for each in close.decide([close.ballot]))
            close.summarise([close.tally])


@contextmanager
def played(servers, experiments, individuals, periods):
    design = {"arms": ["A", "B"], "metric": "value", "holdout": 0.1, "enroll": "outcome"}
    designs, metrics = {f"e{number}": design for number in range(experiments)}, {"value": {"measure": "mean"}}
    tables = {"kafka": stage.SHIPPED_SESSIONS, "topics": {"partitions": 12}}
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(LiveProject(servers, Path(folder), designs, metrics, tables=tables)) as project,
    ):
        settings, names = project.connection.config.settings, stage.names_of(individuals)
        shard, backup = Shard.at_start(settings), Path(folder, "played.backup")
        with writing(backup) as file:
            for history in _play(shard, settings, names, periods):
                for block in history.encode():
                    file.add(Past(block))
            for chunk in chunks_of(shard):
                file.add(Individuals(0, chunk))
            file.finish(Contents(time.time(), RULES_VERSION, [shard.state], individuals, b"{}"))
        del shard
        stage.note("restoring")
        restore(project.connection, backup, lambda *_: None)
        backup.unlink()
        yield project, names


def _children_cpu_s(service):
    """Of the child processes that have ended, which do all the reading of the history."""
    process = stage.process_of(service)
    stage.wait_for(lambda: len(process.children()) <= 1, 0.2)  # Python's resource tracker stays.
    return process.cpu_times().children_user + process.cpu_times().children_system


def _wait_for_guardrails(worker, experiments, period):
    stage.wait_for(lambda: worker.metric("rita_verdict_period") == [period] * experiments, 1, _PATIENCE_S)


def measure(servers, repeats, experiments, individuals, periods):
    print(f"{experiments} experiments, {individuals:,} individuals, {periods} periods", flush=True)
    with played(servers, experiments, individuals, periods) as (project, names):
        worker = project.worker()
        stage.seconds_to_ready(worker)
        stage.wait_for_redis(worker)
        _wait_for_guardrails(worker, experiments, periods)
        stage.report("The worker's first check", checking_s := _children_cpu_s(worker), "s of CPU", 1)

        console, began = project.start("console"), time.perf_counter()
        address, busy = f"http://127.0.0.1:{console.port}", []
        stage.wait_for(lambda: console.get("/")[0] == 200)

        def is_done():
            seconds, front = _answered(address)
            assert "could not be worked out" not in front, console.log
            busy.append(seconds)
            return "Being worked out" not in front

        stage.note("working out the findings")
        stage.wait_for(is_done, every_s=1, timeout_s=_PATIENCE_S)
        stage.report("From the start to every verdict", time.perf_counter() - began, "s", 1)
        stage.report("  the analysis", studying_s := _children_cpu_s(console), "s of CPU", 1)
        stage.report("  the front page meanwhile", [1000 * each for each in busy], "ms")

        chosen = np.random.default_rng(0).choice(len(names), repeats + 1)
        pages = {
            "Front page": ["/"] * (repeats + 1),
            "Experiment": ["/experiments/e0"] * (repeats + 1),
            "Individual": [f"/individual?id={names[number]}" for number in chosen],
        }
        for label, paths in pages.items():
            stage.report(f"{label}, answered", [1000 * _answered(address + path)[0] for path in paths], "ms")
        with chromium() as browser:
            for label, paths in pages.items():
                with closing(browser.new_context(base_url=address)) as context:
                    page = context.new_page()
                    texts, charts = zip(*(_shown_ms(page, path) for path in paths), strict=True)
                stage.report(f"{label}, readable in Chromium", texts, "ms")
                if label != "Front page":
                    stage.report("  with every chart, on a first visit", charts[0], "ms")
                    stage.report("  with every chart, on later visits", charts[1:], "ms")

        stage.note("closing one more period")
        stage.send(project, names, np.arange(individuals))
        project.boundary(experiment="*")
        _wait_for_guardrails(worker, experiments, periods + 1)
        last = f"{address}/experiments/e{experiments - 1}"
        stage.wait_for(lambda: f"reach period {periods + 1}." in _answered(last)[1], 1, _PATIENCE_S)
        stage.report("After a close, the worker's check", _children_cpu_s(worker) - checking_s, "s of CPU", 1)
        stage.report("  the console's analysis", _children_cpu_s(console) - studying_s, "s of CPU", 1)
        console.stop()
        worker.stop()


def _answered(url):
    began = time.perf_counter()
    status, text = get(url)
    assert status == 200, text
    return time.perf_counter() - began, text


def _shown_ms(page, path):
    """By the page's own clock, from the navigation until its text is painted, and until its charts are."""
    page.goto(path)
    return page.evaluate("""async () => {
        const painted = () => performance.getEntriesByName("first-contentful-paint")[0];
        while (!painted() || document.querySelector(".plot:not(.js-plotly-plot)")) {
            await new Promise(requestAnimationFrame);
        }
        return [painted().startTime, performance.now()];
    }""")


SIZES = {"many": (100, 5_000, 10), "large": (1, 1_000_000, 60)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.console", description=__doc__)
    parser.add_argument("sizes", nargs="*", help=f"from {', '.join(SIZES)}; by default both")
    parser.add_argument("--size", type=int, nargs=3, metavar=("EXPERIMENTS", "INDIVIDUALS", "PERIODS"))
    parser.add_argument("--repeats", type=int, default=10)
    options = parser.parse_args()
    sizes = [options.size] if options.size else [SIZES[name] for name in options.sizes or SIZES]
    with local_servers() as started:
        for size in sizes:
            measure(started, options.repeats, *size)
