"""The `demo` command, which runs everything on this machine."""

import logging
import os
import shlex
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_rita.cli.common import connect, study_extra
from stream_rita.cli.init import write_new
from stream_rita.cli.replay import describe_result, play_world
from stream_rita.cli.report import DEFAULT_OUT, describe_report, make_report
from stream_rita.core.errors import RitaError

if TYPE_CHECKING:
    from stream_rita.backends.connection import Connection
    from stream_rita.config import Config


def demo(
    keep: Annotated[
        bool,
        typer.Option("--keep", help="Then play three more experiments, and take your events, until Ctrl-C."),
    ] = False,
    individuals: Annotated[int, typer.Option(min=2, max=10_000_000)] = 10_000,
    periods: Annotated[int, typer.Option(min=1, max=100_000)] = 60,
) -> None:
    """Start Kafka, Redis and a worker on this machine, run the paper's World 4 through them, and report."""
    from stream_rita.config import ENV_PREFIX
    from stream_rita.local import local_servers
    from stream_rita.study import showcase
    from stream_rita.study.replay import Feed
    from stream_rita.study.worlds import PAPER_WORLDS, Realisation

    # Variables override the demo's config, and could send its simulated individuals to real servers.
    overrides = [name for name in os.environ if name.upper().startswith(ENV_PREFIX)]
    for name in overrides:
        del os.environ[name]
    typer.echo("Starting Kafka and Redis.", err=True)
    with local_servers() as servers, tempfile.TemporaryDirectory(prefix="stream-rita-") as directory:
        path = Path(directory, "rita.toml")
        write_new(path, showcase.project_text(servers.bootstrap, servers.redis_url, keep))
        connection = connect(path)
        with _worker_running(connection.config) as port, _console_running(connection.config):
            typer.echo(f"World 4: {individuals:,} individuals, and neither arm is best for all.", err=True)
            realisation = Realisation(PAPER_WORLDS[4].but(individuals=individuals, periods=periods), seed=0)
            with closing(Feed(connection, rate=None, append=False)) as feed:
                typer.echo(describe_result(play_world(feed, realisation, outcomes_each=1)))
            typer.echo(write_report(connection))
            if keep:
                typer.echo(_invitation(path, servers.bootstrap, port, overrides, realisation.names[0]))
                showcase.play(connection, realisation)
                threading.Event().wait()


def write_report(source: "Connection | Path") -> str:
    """Writes to a name that no file has. The demo has already run, so a failure here is not an error."""
    names = chain([DEFAULT_OUT], (DEFAULT_OUT.with_stem(f"{DEFAULT_OUT.stem}-{n}") for n in count(2)))
    out = next(name for name in names if not os.path.lexists(name))
    typer.echo("Writing the report.", err=True)
    try:
        return f"{describe_report(make_report(source, out))}\nWrote {out}. Open it in a browser."
    except RitaError as error:
        return f"No report was written. {error}"


@contextmanager
def _worker_running(config: "Config") -> Iterator[int]:
    """Yields the port of its metrics."""
    import structlog

    from stream_rita.runtime.logs import set_up_logs
    from stream_rita.runtime.monitoring import serve_monitoring
    from stream_rita.worker.metrics import WorkerCollector
    from stream_rita.worker.service import Worker

    set_up_logs(config.name)
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    service = Worker(config)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(service.run)
        try:
            yield serve_monitoring("127.0.0.1", 0, WorkerCollector(service), service)
        finally:
            service.stopping.set()
            running.result()


@contextmanager
def _console_running(config: "Config") -> Iterator[None]:
    from stream_rita.analysis.console.access import address_of, listen_safely

    stopping = threading.Event()
    with listen_safely("127.0.0.1", 0, None) as listener, ThreadPoolExecutor(1) as pool:
        running = None
        try:
            with study_extra("The console"):
                from stream_rita.analysis.console.service import serve_console
        except RitaError as error:
            typer.echo(f"The demo goes on without its console. {error}")
        else:
            typer.echo(f"Watch it in the console, at {address_of(listener)}")
            running = pool.submit(serve_console, config, listener, stopping)
        try:
            yield
        finally:
            stopping.set()
            if running:
                running.result()


def _invitation(config: Path, bootstrap: str, port: int, overrides: list[str], example: str) -> str:
    send = (
        f'from confluent_kafka import Producer; p = Producer({{"bootstrap.servers": "{bootstrap}"}}); '
        'p.produce("demo.outcomes", b"""{"individual": "me", "value": 0.9}"""); p.flush()'
    )
    option = f"--config {shlex.quote(str(config))}"
    return "\n".join(
        [
            "\nThe console now shows three more experiments: one helps, one makes no difference, and "
            "one harms.",
            f"Look up an individual there, such as {example}.",
            "Everything stays up until Ctrl-C. To send an event of your own, in another terminal:",
            *([f"  unset {shlex.join(overrides)}"] if overrides else []),
            f"  {shlex.join([sys.executable, '-c', send])}",
            f"  stream-rita close {option}",
            f"  stream-rita show me {option}",
            f"Metrics are at http://127.0.0.1:{port}/metrics",
        ]
    )
