"""How long the console's pages take, with many experiments and with a long history.

python -m benchmarks.console [many] [large]
"""

import argparse
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from benchmarks import stage
from stream_rita.local import local_servers
from tests.support.commands import LiveProject
from tests.support.console import chromium, get

_PATIENCE_S = 3600


@contextmanager
def played(servers, experiments, individuals, periods):
    """Everyone is in every experiment, and responds in every period."""
    design = {"arms": ["A", "B"], "metric": "value", "holdout": 0.1, "enroll": "outcome"}
    designs, metrics = {f"e{number}": design for number in range(experiments)}, {"value": {"measure": "mean"}}
    tables = {"kafka": stage.SHIPPED_SESSIONS, "topics": {"partitions": 12}}
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(LiveProject(servers, Path(folder), designs, metrics, tables=tables)) as project,
    ):
        worker = project.worker().ready()
        names = stage.names_of(individuals)
        for period in range(1, periods + 1):
            stage.note(f"period {period} of {periods}")
            stage.send(project, names, np.arange(individuals))
            project.boundary(experiment="*")
            stage.wait_for(lambda due=period * experiments: len(project.read("periods")) >= due, every_s=0.5)
        stage.wait_for_redis(worker)
        yield project, names


def measure(servers, repeats, experiments, individuals, periods):
    print(f"{experiments} experiments, {individuals:,} individuals, {periods} periods", flush=True)
    with played(servers, experiments, individuals, periods) as (project, names):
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
        console.stop()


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
