"""The `stream-rita` command. Each module imports what it needs when it runs, so that `--help` is quick."""

import faulthandler
import signal
import sys

import typer

from stream_rita.cli import (
    apply,
    backup,
    close,
    console,
    controls,
    demo,
    destroy,
    export,
    init,
    override,
    relay,
    replay,
    report,
    restore,
    run,
    serve,
    show,
    simulate,
    status,
    verify,
    worker,
)
from stream_rita.core.errors import RitaError

app = typer.Typer(
    help="Gives each individual the arm that works for them, on Kafka and Redis.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # It would print local variables, and so secrets.
)
for command in (
    demo.demo,
    init.init,
    run.run,
    worker.worker,
    relay.relay,
    serve.serve,
    console.console,
    apply.apply,
    close.close,
    status.status,
    show.show,
    verify.verify,
    controls.pause,
    controls.resume,
    controls.off,
    controls.on,
    override.override,
    controls.forget,
    controls.end,
    backup.backup,
    restore.restore,
    destroy.destroy,
    replay.replay,
    simulate.simulate,
    export.export,
    report.report,
):
    app.command()(command)


def main() -> None:
    faulthandler.enable()  # A crash inside a C library would otherwise print nothing.
    # SIGTERM raises, as Ctrl-C does, so that every command can stop what it started.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="stream-rita")
    except RitaError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(1)
    except ModuleNotFoundError as error:
        if error.name not in ("duckdb", "rattler"):
            raise
        typer.echo(
            f"Error: This command needs {error.name}, which the image leaves out. "
            "Run it from a plain install, or see docs/deploy.md for the `tools` image.",
            err=True,
        )
        sys.exit(1)
