"""The `close` command, which ends the open period."""

from typing import Annotated

import typer

from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    ExperimentOption,
    JsonOption,
    chosen,
    connect,
    describe_period,
    print_json,
    progress_bars,
)


def close(
    config: ConfigOption = DEFAULT_CONFIG,
    experiment: ExperimentOption = None,
    every: Annotated[bool, typer.Option("--all", help="Close the period of every experiment.")] = False,
    discard: Annotated[bool, typer.Option("--discard", help="Learn nothing from this period.")] = False,
    wait: Annotated[bool, typer.Option(help="Wait for the summary, if a worker is running.")] = True,
    without_relay: Annotated[
        bool, typer.Option("--without-relay", help="Do not wait for the relay to pass the app's events.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Close the open period, once the relay has passed what the app's topic holds now."""
    from stream_rita.admin.close import close_periods
    from stream_rita.core.events.commands import ALL

    if every and experiment is not None:
        raise typer.BadParameter("give either --experiment or --all")

    with progress_bars() as bars:
        bars.add_task("Closing", total=None)

        def say(waiting_for: str) -> None:
            remedy = "If none runs, start `stream-rita relay`, or press Ctrl-C and pass --without-relay."
            bars.console.print(waiting_for, remedy, markup=False, highlight=False, soft_wrap=True)

        connection = connect(config)
        timeline = connection.prepare()
        which = ALL if every else chosen(timeline, experiment).name
        closed = close_periods(connection, which, discard, wait, without_relay, say)
    if as_json:
        print_json(closed if every else closed[0])
        return
    if not closed:
        typer.echo("The project has no experiments to close.")
    for each in closed:
        which = f"period {each.period}" + f" of {each.experiment}" * bool(every or experiment)
        if each.summary:
            typer.echo(f"Closed {which}: {describe_period(each.summary)}")
        else:
            typer.echo(f"Sent the boundary of {which}." + " It closes once a worker reads it." * wait)
