"""The `run` command, which starts every service of a project on one machine."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Annotated

import typer

from stream_rita.cli.common import DEFAULT_CONFIG, ConfigOption, HostOption
from stream_rita.cli.console import USUAL_PORT, console
from stream_rita.cli.relay import relay
from stream_rita.cli.serve import serve
from stream_rita.cli.worker import worker


def run(
    config: ConfigOption = DEFAULT_CONFIG,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port of lookups.")] = 8016,
    worker_port: Annotated[int, typer.Option(min=0, max=65535, help="The worker's metrics port.")] = 9464,
    relay_port: Annotated[int, typer.Option(min=0, max=65535, help="The relay's metrics port.")] = 9465,
    host: HostOption = "127.0.0.1",
    console_port: Annotated[int, typer.Option(min=0, max=65535, help="The console's port.")] = USUAL_PORT,
    console_host: Annotated[str, typer.Option(help="The console's own address.")] = "127.0.0.1",
) -> None:
    """Run the worker, lookups, the console and, with a [source], the relay. Ctrl-C stops them all."""
    from stream_rita.config import load_config
    from stream_rita.runtime.together import run_together

    loaded = load_config(config)
    # Each entry is a command with its options, and gets a process of its own.
    services: dict[str, Callable[[], object]] = {
        "worker": partial(worker, config, port=worker_port, host=host),
        "serve": partial(serve, config, port=port, host=host),
    }
    if loaded.source:
        services["relay"] = partial(relay, config, port=relay_port, host=host)
    if find_spec("plotly") and find_spec("statsmodels"):
        services["console"] = partial(console, config, port=console_port, host=console_host)
    else:
        typer.echo(
            'The console is left out. For it, run this in your checkout: pip install ".[study]"', err=True
        )
    run_together(loaded.name, services)
