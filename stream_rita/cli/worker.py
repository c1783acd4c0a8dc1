"""The `worker` command."""

from typing import Annotated

import typer

from stream_rita.cli.common import DEFAULT_CONFIG, ConfigOption, HostOption, PortOption


def worker(
    config: ConfigOption = DEFAULT_CONFIG,
    skip_lost: Annotated[
        bool, typer.Option("--skip-lost", help="Go on although outcomes aged out before they were read.")
    ] = False,
    port: PortOption = 9464,
    host: HostOption = "127.0.0.1",
) -> None:
    """Run the project's experiments, or stand by. Serves /metrics, /healthz and /readyz."""
    from stream_rita.config import load_config
    from stream_rita.runtime.process import run_process
    from stream_rita.worker.metrics import WorkerCollector
    from stream_rita.worker.service import Worker

    service = Worker(load_config(config), skip_lost)
    run_process(service, WorkerCollector(service), service.config.name, host, port)
