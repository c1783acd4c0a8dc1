"""The operator's commands. Each is one record on `.control`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    checked_individual,
    connect,
    print_json,
    printable,
)
from stream_rita.core.errors import RitaError

if TYPE_CHECKING:
    from stream_rita.core.events.commands import Command

Individual = Annotated[str, typer.Argument(callback=checked_individual)]


def pause(config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False) -> None:
    """Stop learning. Arms stand, and responses are still published."""
    from stream_rita.core.events.commands import Pause

    _send(config, Pause(), as_json, "Paused: closes learn nothing until `stream-rita resume`.")


def resume(config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False) -> None:
    """Learn again from the next close."""
    from stream_rita.core.events.commands import Resume

    _send(config, Resume(), as_json, "Resumed.")


def override(
    individual: Individual,
    arm: Annotated[str | None, typer.Argument()] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Hand them back to the experiment.")] = False,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Keep one individual on an arm, whatever else holds."""
    from stream_rita.core.events.commands import Override

    if clear == (arm is not None):
        raise typer.BadParameter("give either an ARM or --clear")
    what = "is no longer overridden"
    if arm is not None:
        what = f"stays on {printable(arm)}, unless they were forgotten"
    _send(config, Override(individual, arm), as_json, f"{printable(individual)} {what}.")


def forget(
    individual: Individual, config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False
) -> None:
    """Remove an individual's state, and drop their later outcomes."""
    from stream_rita.core.events.commands import Forget

    done = f"Forgetting {printable(individual)}. Their records stay in Kafka until they age out."
    _send(config, Forget(individual), as_json, done)


def end(
    arm: Annotated[str, typer.Option(help='An arm for everyone, or "best" for each their own best so far.')],
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """End the experiment for good, and give everyone their final arm."""
    from stream_rita.core.events.commands import End

    _send(config, End(arm), as_json, "Ended. Keep a worker running, so that newcomers get the final arm.")


def _send(config: Path, command: "Command", as_json: bool, done: str) -> None:
    import msgspec

    from stream_rita.core.events.commands import Pause, Resume
    from stream_rita.core.events.fields import Problem
    from stream_rita.core.records import Record

    connection = connect(config)
    timeline = connection.timeline()
    if timeline.ended is not None and isinstance(command, Pause | Resume):
        raise RitaError("Nothing was sent: the experiment has ended. To learn again, start a new one.")
    # Whatever the worker would reject is refused here, where somebody is looking.
    if isinstance(problem := timeline.accept(Record(0, 0, 0, command.encode())), Problem):
        raise RitaError(f"Nothing was sent: {problem.detail}.")
    connection.command(command)
    if as_json:
        print_json({"sent": msgspec.Raw(command.encode()), "period": timeline.period})
    else:
        typer.echo(done)
