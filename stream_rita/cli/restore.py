"""The `restore` command."""

from pathlib import Path
from typing import Annotated

import typer

from stream_rita.cli.backup import describe, facts_of
from stream_rita.cli.common import DEFAULT_CONFIG, ConfigOption, JsonOption, connect, print_json, stages
from stream_rita.core.words import counted_noun

_RELAY_STARTS_AFRESH = (
    "The topic that the relay was reading is not on this cluster, so its position was not restored. "
    "The relay will start at the end of the source topic: start it before the app writes there."
)


def restore(
    file: Annotated[Path, typer.Argument(help="A file that `backup` wrote.")],
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Put a backup into an empty project, on the servers and with the shards of the config."""
    from stream_rita.admin import restore as restoring

    connection = connect(config)
    with stages() as on_progress:
        contents, relay_resumes = restoring.restore(connection, file, on_progress)
    facts, shards = facts_of(contents), connection.config.shards
    notes = [] if relay_resumes else [_RELAY_STARTS_AFRESH]
    if as_json:
        print_json(facts | {"shards": shards, "notes": notes})
    else:
        done = f"Restored {describe(facts)} into {counted_noun(shards, 'shard')}. Start the workers."
        typer.echo("\n".join([done, *notes]))
