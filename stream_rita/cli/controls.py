"""The commands `pause`, `resume`, `off`, `on`, `forget` and `end`. Each writes one record to `.control`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    ExperimentOption,
    JsonOption,
    checked_individual,
    chosen,
    command_for,
    connect,
    print_json,
    printable,
)
from stream_rita.core.errors import RitaError, Unavailable

if TYPE_CHECKING:
    from stream_rita.backends.connection import Connection
    from stream_rita.core.events.commands import Command, End, Off, On, Pause, Resume
    from stream_rita.core.events.timeline import Timeline

CANNOT_TELL = " Redis cannot say just now whether they are enrolled or were forgotten."


def pause(
    config: ConfigOption = DEFAULT_CONFIG, experiment: ExperimentOption = None, as_json: JsonOption = False
) -> None:
    """Stop learning. Everyone keeps their arm, and responses are still published."""
    from stream_rita.core.events.commands import Pause

    done = f"Paused: closes learn nothing until {command_for('resume', experiment)}."
    _send_to(config, Pause(experiment), as_json, done)


def resume(
    config: ConfigOption = DEFAULT_CONFIG, experiment: ExperimentOption = None, as_json: JsonOption = False
) -> None:
    """Learn again from the next close."""
    from stream_rita.core.events.commands import Resume

    _send_to(config, Resume(experiment), as_json, "Resumed.")


def off(
    config: ConfigOption = DEFAULT_CONFIG,
    experiment: ExperimentOption = None,
    why: Annotated[str | None, typer.Option(help="A reason, which the experiment's log keeps.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Give everyone the default arm at once, whether or not a worker is running."""
    from stream_rita.core.events.commands import Off

    done = f"Off: everyone gets the default arm until {command_for('on', experiment)}."
    _send_to(config, Off(experiment, why), as_json, done)


def on(
    config: ConfigOption = DEFAULT_CONFIG, experiment: ExperimentOption = None, as_json: JsonOption = False
) -> None:
    """Give everyone their own arm back, after `off`."""
    from stream_rita.core.events.commands import On

    _send_to(config, On(experiment), as_json, "On: everyone has their own arm back.")


def forget(
    individual: Annotated[str, typer.Argument(callback=checked_individual)],
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Remove an individual from every experiment, and drop their later outcomes."""
    from msgspec import Raw

    from stream_rita.backends.individuals import erased_by_s, statuses_of
    from stream_rita.core.events.commands import Forget
    from stream_rita.core.events.fields import iso_time

    connection, who = connect(config), printable(individual)
    timeline, status = connection.timeline(), statuses_of(connection, [individual])[individual]
    found = {
        "enrolled": f"Forgetting {who}.",
        "forgotten": f"{who} was already forgotten.",
        "unknown": f"{who} is not enrolled, so check the id's spelling. Any later outcomes are dropped.",
        None: f"Forgetting {who}.{CANNOT_TELL}",
    }[status]
    gone_by = None if (time_s := erased_by_s(connection, timeline.recorded)) is None else iso_time(time_s)
    erasure = (
        f"With a worker running, no topic will hold the id after {gone_by}, unless the app sends it again."
        if gone_by
        else "Kafka keeps their records for good. To let them expire, set retention_days under [topics], "
        "and run `stream-rita apply`."
    )
    connection.command(command := Forget(individual))
    if as_json:
        period = own.period if (own := timeline.lifecycles.get(timeline.project.name)) else None
        facts = {"period": period, "individual_was": status, "gone_by": gone_by}
        print_json({"sent": Raw(command.encode()), **facts})
    else:
        typer.echo(f"{found} {erasure}")


def end(
    arm: Annotated[str, typer.Option(help='An arm for everyone, or "best" for each one\'s best so far.')],
    config: ConfigOption = DEFAULT_CONFIG,
    experiment: ExperimentOption = None,
    as_json: JsonOption = False,
) -> None:
    """End the experiment for good, and give everyone their final arm."""
    from stream_rita.core.events.commands import End

    done = "Ended. Keep a worker running, so that newcomers get the final arm."
    _send_to(config, End(arm, experiment), as_json, done)


def _send_to(config: Path, command: "Pause | Resume | Off | On | End", as_json: bool, done: str) -> None:
    """Sends a command for one experiment, and prints `done`."""
    from msgspec import Raw

    from stream_rita.core.events.commands import End, Off, On, Pause, Resume

    connection = connect(config)
    timeline = connection.timeline()
    lifecycle = chosen(timeline, command.experiment)
    if lifecycle.ended is not None and isinstance(command, Pause | Resume):
        raise RitaError("Nothing was sent: the experiment has ended. To learn again, start a new one.")
    refuse_if_rejected(timeline, command)
    connection.command(command)
    if isinstance(command, Off | On):
        _tell_lookups(connection)
    if isinstance(command, On) and not lifecycle.is_off:
        done = "It was not off, so nothing changes."
    elif isinstance(command, Resume | End) and lifecycle.is_off:
        switch_on = command_for("on", command.experiment)
        done += f" The experiment is off, so everyone gets the default arm until {switch_on}."
    if as_json:
        print_json({"sent": Raw(command.encode()), "period": lifecycle.period})
    else:
        typer.echo(done)


def refuse_if_rejected(timeline: "Timeline", command: "Command") -> None:
    """Refuses here what a worker would reject later, when nobody is looking."""
    from stream_rita.core.events.fields import Refused

    try:
        timeline.after(command)
    except Refused as refused:
        raise RitaError(f"Nothing was sent: {refused}") from None


def _tell_lookups(connection: "Connection") -> None:
    """Updates Redis directly, because the kill switch must work while no worker runs."""
    try:
        connection.direct_lookups()
    except Unavailable as error:
        raise RitaError(
            f"The command is recorded, but lookups have not heard of it. {error} "
            "A running worker tells them once Redis is back; without one, run this again."
        ) from None
