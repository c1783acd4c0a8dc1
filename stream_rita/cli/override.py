"""The `override` command, for one individual or for a file of them."""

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
    listed,
    print_json,
    printable,
)
from stream_rita.cli.controls import CANNOT_TELL, refuse_if_rejected
from stream_rita.core.errors import RitaError
from stream_rita.core.words import counted_noun

if TYPE_CHECKING:
    from stream_rita.backends.individuals import Enrolment
    from stream_rita.core.events.lifecycle import Lifecycle


def override(
    individual: Annotated[str | None, typer.Argument(help="Leave it out with --file.")] = None,
    arm: Annotated[str | None, typer.Argument(help="Leave it out with --clear.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove their override.")] = False,
    file: Annotated[Path | None, typer.Option(help="Many individuals, with one id on each line.")] = None,
    column: Annotated[
        str | None, typer.Option(metavar="COL", help="The file is a table, and this is its column of ids.")
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    experiment: ExperimentOption = None,
    as_json: JsonOption = False,
) -> None:
    """Keep individuals on an arm, whatever the policy would draw."""
    from msgspec import Raw

    from stream_rita.admin.overrides import read_ids, send_overrides
    from stream_rita.backends.individuals import statuses_of
    from stream_rita.core.events.commands import Override

    words = [word for word in (individual, arm) if word is not None]
    if len(words) != (file is None) + (not clear):
        raise typer.BadParameter("give either an INDIVIDUAL or --file, and either an ARM or --clear")
    if column is not None and file is None:
        raise typer.BadParameter("--column goes with --file")
    individuals = read_ids(file, column) if file else [checked_individual(words[0])]
    arm, connection = None if clear else words[-1], connect(config)
    timeline = connection.timeline()
    lifecycle = chosen(timeline, experiment)
    refuse_if_rejected(timeline, Override(individuals[0], arm, experiment))
    statuses = statuses_of(connection, individuals)
    forgotten = [who for who, status in statuses.items() if status == "forgotten"]
    unknown = [who for who, status in statuses.items() if status == "unknown"]
    overrides = [Override(who, arm, experiment) for who, status in statuses.items() if status != "forgotten"]
    if not overrides:
        were = "was" if len(forgotten) == 1 else "were"
        raise RitaError(
            f"Nothing was sent: {listed(forgotten)} {were} forgotten. An `enroll` event brings them back."
        )
    send_overrides(connection, overrides)

    note = CANNOT_TELL * (None in statuses.values())
    if lifecycle.is_off:
        note += f" The experiment is off, so they get its default arm until {command_for('on', experiment)}."
    if as_json and file:
        facts = {"unknown": unknown, "forgotten": forgotten}
        print_json({"overrides": len(overrides), "period": lifecycle.period, **facts})
    elif as_json:
        sent, was = Raw(overrides[0].encode()), statuses[individuals[0]]
        print_json({"sent": sent, "period": lifecycle.period, "individual_was": was})
    elif file:
        typer.echo(_describe_many(len(overrides), arm, unknown, forgotten) + note)
    else:
        typer.echo(_describe_one(printable(individuals[0]), arm, statuses[individuals[0]], lifecycle) + note)


def _describe_one(who: str, arm: str | None, status: "Enrolment | None", lifecycle: "Lifecycle") -> str:
    if arm is None:
        if status == "unknown":
            return f"{who} is not enrolled, so there is no override to clear."
        return f"{who} is no longer overridden."
    done, settings = f"{who} is kept on {printable(arm)}.", lifecycle.experiment
    if status != "unknown":
        return done
    if settings.enroll == "outcome" and settings.traffic == 1 and not (settings.eligible or lifecycle.is_off):
        return f"{done} They were not enrolled, and now are."
    return f"{done} The project has no record of them, so check the id's spelling."


def _describe_many(count: int, arm: str | None, unknown: list[str], forgotten: list[str]) -> str:
    whom = counted_noun(count, "individual")
    done = f"Cleared any override of {whom}." if arm is None else f"Put {whom} on {printable(arm)}."
    if unknown:
        done += (
            f" The project had no record of {len(unknown):,}, so check the spelling: {listed(unknown, 5)}."
        )
    if forgotten:
        done += f" Left out as forgotten: {listed(forgotten, 5)}."
    return done
