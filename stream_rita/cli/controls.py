"""The operator's commands. Each is one record on `.control`."""

from typing import TYPE_CHECKING, Annotated

import typer

from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    ExperimentOption,
    JsonOption,
    checked_individual,
    connect,
    print_json,
    printable,
)
from stream_rita.core.errors import RitaError, Unavailable

if TYPE_CHECKING:
    from stream_rita.admin.individuals import Status
    from stream_rita.backends.connection import Connection
    from stream_rita.core.events.commands import Command

_CANNOT_TELL = " Redis cannot say just now whether they are enrolled or were forgotten."
Individual = Annotated[str, typer.Argument(callback=checked_individual)]


def pause(
    config: ConfigOption = DEFAULT_CONFIG, experiment: ExperimentOption = None, as_json: JsonOption = False
) -> None:
    """Stop learning. Everyone keeps their arm, and responses are still published."""
    from stream_rita.core.events.commands import Pause

    _send(
        connect(config),
        Pause(experiment),
        as_json,
        "Paused: closes learn nothing until `stream-rita resume`.",
    )


def resume(
    config: ConfigOption = DEFAULT_CONFIG, experiment: ExperimentOption = None, as_json: JsonOption = False
) -> None:
    """Learn again from the next close."""
    from stream_rita.core.events.commands import Resume

    _send(connect(config), Resume(experiment), as_json, "Resumed.")


def off(
    config: ConfigOption = DEFAULT_CONFIG,
    experiment: ExperimentOption = None,
    why: Annotated[str | None, typer.Option(help="Kept with the experiment's history.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Give everyone the default arm at once, whether or not a worker is running."""
    from stream_rita.core.events.commands import Off

    _send(
        connect(config),
        Off(experiment, why),
        as_json,
        "Off: everyone gets the default arm until `stream-rita on`.",
    )


def on(
    config: ConfigOption = DEFAULT_CONFIG, experiment: ExperimentOption = None, as_json: JsonOption = False
) -> None:
    """Give everyone their own arm back, after `off`."""
    from stream_rita.core.events.commands import On

    _send(connect(config), On(experiment), as_json, "On: everyone has their own arm back.")


def override(
    individual: Individual,
    arm: Annotated[str | None, typer.Argument()] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Hand them back to the experiment.")] = False,
    config: ConfigOption = DEFAULT_CONFIG,
    experiment: ExperimentOption = None,
    as_json: JsonOption = False,
) -> None:
    """Keep one individual on an arm, whatever else holds."""
    from stream_rita.core.events.commands import Override

    if clear == (arm is not None):
        raise typer.BadParameter("give either an ARM or --clear")
    connection, who = connect(config), printable(individual)
    status = _status_of(connection, individual)
    if status == "forgotten":
        raise RitaError(f"Nothing was sent: {who} was forgotten. An `enroll` event brings them back.")
    if arm is None:
        done = (
            f"{who} is not enrolled, so there is no override to clear."
            if status == "unknown"
            else f"{who} is no longer overridden."
        )
    else:
        notes = {"enrolled": "", "unknown": " They were not enrolled, and now are.", None: _CANNOT_TELL}
        done = f"{who} stays on {printable(arm)}.{notes[status]}"
    _send(connection, Override(individual, arm, experiment), as_json, done, individual_was=status)


def forget(
    individual: Individual, config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False
) -> None:
    """Remove an individual's state, and drop their later outcomes."""
    from stream_rita.admin.individuals import erased_by_s
    from stream_rita.core.events.commands import Forget
    from stream_rita.core.events.fields import iso_time

    connection, who = connect(config), printable(individual)
    recorded, status = connection.timeline().recorded, _status_of(connection, individual)
    found = {
        "enrolled": f"Forgetting {who}.",
        "forgotten": f"{who} was already forgotten.",
        "unknown": f"{who} is not enrolled, so check the id's spelling. Any later outcomes are dropped.",
        None: f"Forgetting {who}.{_CANNOT_TELL}",
    }[status]
    gone_by = None if (time_s := erased_by_s(connection, recorded)) is None else iso_time(time_s)
    erasure = (
        f"With a worker running, no topic will hold the id after {gone_by}, unless the app sends it again."
        if gone_by
        else "Kafka keeps their records for good. To let them expire, set retention_days under [topics], "
        "and run `stream-rita apply`."
    )
    _send(
        connection, Forget(individual), as_json, f"{found} {erasure}", individual_was=status, gone_by=gone_by
    )


def end(
    arm: Annotated[str, typer.Option(help='An arm for everyone, or "best" for each their own best so far.')],
    config: ConfigOption = DEFAULT_CONFIG,
    experiment: ExperimentOption = None,
    as_json: JsonOption = False,
) -> None:
    """End the experiment for good, and give everyone their final arm."""
    from stream_rita.core.events.commands import End

    _send(
        connect(config),
        End(arm, experiment),
        as_json,
        "Ended. Keep a worker running, so that newcomers get the final arm.",
    )


def _status_of(connection: "Connection", individual: str) -> "Status | None":
    """None if Redis cannot say, which must not hold a command back."""
    from stream_rita.admin.individuals import look_for

    try:
        return look_for(connection, individual).status
    except Unavailable:
        return None


def _send(connection: "Connection", command: "Command", as_json: bool, done: str, **facts: object) -> None:
    import msgspec

    from stream_rita.core.events.commands import Off, On, Pause, Resume
    from stream_rita.core.events.fields import Problem
    from stream_rita.core.records import Record

    timeline = connection.timeline()
    name = getattr(command, "experiment", None)
    lifecycle = timeline.lifecycles.get(name or timeline.project.name)
    if lifecycle and lifecycle.ended is not None and isinstance(command, Pause | Resume):
        raise RitaError("Nothing was sent: the experiment has ended. To learn again, start a new one.")
    # Whatever the worker would reject is refused here, where somebody is looking.
    if isinstance(problem := timeline.accept(Record(0, 0, 0, command.encode())), Problem):
        raise RitaError(f"Nothing was sent: {problem.detail}.")
    connection.command(command)
    if isinstance(command, Off | On):
        try:
            connection.direct_lookups()
        except Unavailable as error:
            raise RitaError(
                f"The command is recorded, but lookups have not heard of it. {error} A running worker "
                f"tells them "
                "once Redis is back; without one, run this again."
            ) from None
    if as_json:
        print_json({"sent": msgspec.Raw(command.encode()), "period": lifecycle and lifecycle.period, **facts})
    else:
        typer.echo(done)
