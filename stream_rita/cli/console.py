"""The `console` command."""

import secrets
import threading
from typing import Annotated

import typer

from stream_rita.cli.common import DEFAULT_CONFIG, ConfigOption, HostOption, PortOption, study_extra

USUAL_PORT = 8017


def console(
    config: ConfigOption = DEFAULT_CONFIG,
    port: PortOption = USUAL_PORT,
    host: HostOption = "127.0.0.1",
    random_password: Annotated[
        bool, typer.Option("--random-password", help="Unless one is set, make a password up and log it.")
    ] = False,
) -> None:
    """Show the project in a browser: its health, each experiment's verdict, and any individual."""
    import structlog

    from stream_rita.analysis.console.access import address_of, listen_safely
    from stream_rita.config import ConsoleConfig, load_config
    from stream_rita.runtime.logs import set_up_logs
    from stream_rita.runtime.process import stop_on_signals

    loaded, stopping = load_config(config), threading.Event()
    set_up_logs(loaded.name)
    if random_password and loaded.console.password is None:
        password = secrets.token_urlsafe(16)
        loaded = loaded.model_copy(update={"console": ConsoleConfig.model_validate({"password": password})})
        structlog.get_logger().info("Sign in with any name, and this password.", password=password)
    with listen_safely(host, port, loaded.console.password) as listener:
        with study_extra("The console"):
            from stream_rita.analysis.console.service import serve_console
        stop_on_signals(stopping)
        structlog.get_logger().info("Serving the console.", address=address_of(listener))
        serve_console(loaded, listener, stopping)
