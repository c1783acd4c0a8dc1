"""The `backup` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stream_rita.cli.common import DEFAULT_CONFIG, ConfigOption, JsonOption, connect, print_json, stages
from stream_rita.core.words import counted_noun

if TYPE_CHECKING:
    from stream_rita.core.formats.backup import Contents


def backup(
    file: Annotated[Path, typer.Argument(help="The file to write. It replaces an earlier backup.")],
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Write the state, settings and history to one file. Workers may keep running."""
    from stream_rita.admin.backup import back_up

    with stages() as on_progress:
        facts = facts_of(back_up(connect(config), file, on_progress))
    if as_json:
        print_json({"file": str(file), "bytes": file.stat().st_size} | facts)
    else:
        typer.echo(f"Wrote {describe(facts)} to {file}.")


def facts_of(contents: "Contents") -> dict[str, Any]:
    from stream_rita.core.events.fields import iso_time

    experiments = len(contents.states[0].timeline.live)
    return {
        "time": iso_time(contents.time_s),
        "individuals": contents.individuals,
        "experiments": experiments,
    }


def describe(facts: dict[str, Any]) -> str:
    individuals = counted_noun(facts["individuals"], "individual")
    return f"{individuals} and {counted_noun(facts['experiments'], 'experiment')}, as of {facts['time']},"
