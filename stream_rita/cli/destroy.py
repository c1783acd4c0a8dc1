"""The `destroy` command."""

from typing import Annotated

import typer

from stream_rita.cli.common import DEFAULT_CONFIG, ConfigOption, JsonOption, connect, print_json
from stream_rita.core.errors import RitaError
from stream_rita.core.words import counted_noun


def destroy(
    config: ConfigOption = DEFAULT_CONFIG,
    confirm: Annotated[
        str | None, typer.Option(metavar="NAME", help="The name, in place of typing it.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Delete the project's topics, its relay's offsets and its Redis keys, for good."""
    from stream_rita.backends.kafka.relay_position import delete_bookmarks, delete_relay_group
    from stream_rita.backends.redis.client import connect_redis
    from stream_rita.backends.redis.store import RedisStore
    from stream_rita.core.settings import MOST_SHARDS

    connection = connect(config)
    name = connection.config.name
    if confirm is None:
        confirm = typer.prompt(f"This deletes all of {name}. Type its name to go on", err=True)
    if confirm != name:
        raise RitaError(f"That is not {name}, so nothing was deleted.")
    client = connect_redis(connection.config)
    if connection.log.workers():
        raise RitaError(f"Workers are still running {name}, so nothing was deleted. Stop them first.")
    if not delete_relay_group(connection.log):
        raise RitaError(f"Relays are still feeding {name}, so nothing was deleted. Stop them first.")
    # Every possible shard, in case this config's count is not the one that the project had.
    keys = sum(RedisStore(client, name, shard).delete() for shard in range(MOST_SHARDS))
    topics = delete_bookmarks(connection.log) + connection.topics.delete()
    if as_json:
        print_json({"topics": topics, "keys": keys})
    else:
        typer.echo(f"Deleted {counted_noun(len(topics), 'topic')} and {counted_noun(keys, 'Redis key')}.")
