"""Records a config's settings in `.control`, and gives the topics its retention."""

import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from stream_rita.backends.connection import Connection
from stream_rita.backends.kafka.topic_definitions import DAY_MS, Days
from stream_rita.backends.kafka.topics import retention_ms
from stream_rita.backends.snapshots import latest_trailer
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.commands import Change
from stream_rita.core.events.fields import Refused

SNAPSHOT_PATIENCE_S = 60.0


class Applied(msgspec.Struct):
    changes: list[Change]
    from_next_boundary: list[str]  # The settings among them that wait for it.
    recorded: bool


def apply(connection: Connection, dry_run: bool, on_wait: Callable[[str], object]) -> Applied:
    """Returns what differs. If it is interrupted, running it again finishes the work."""
    timeline, ours = connection.timeline() if dry_run else connection.prepare(), connection.config.settings
    is_first = timeline.recorded is None
    before = timeline.recorded or replace(
        timeline.first_settings, source=None, schedule=None, retention_days=None
    )
    topics = connection.topics
    kept = topics.first_days(topics.settings()) if is_first else before.retention_days
    try:
        wanted = timeline.planned(replace(ours, retention_days=ours.retention_days or kept))
        in_force = timeline.after(wanted).in_force
    except Refused as refused:
        raise RitaError(f"Nothing was changed: {refused}") from None
    changes = wanted.changes_from(before)
    for topic in (change.new for change in changes if change.setting == "source.topic" and change.new):
        if not connection.log.describe_named([topic]):
            raise RitaError(
                f"Nothing was changed: Kafka at {connection.log.clients.servers} has no topic {topic}. "
                "Check source.topic, or create the topic first."
            )
    waiting = {change.setting for change in wanted.changes_from(in_force)}
    later = [change.setting for change in changes if change.setting in waiting]
    recording = not dry_run and (bool(changes) or is_first)
    if recording:
        connection.command(wanted)
        if wanted.changes_from(connection.recorded() or before):
            raise RitaError(
                "Someone else changed the project at the same time, so these settings were refused or "
                "replaced. Run `stream-rita apply --dry-run` to see how the file differs now."
            )
        with suppress(Unavailable):  # A worker also tells the lookups, once Redis is back.
            connection.direct_lookups()
    if not dry_run and ours.retention_days:
        _set_retention(connection, ours.retention_days, on_wait)
    return Applied(changes, later, recording)


def _set_retention(connection: Connection, days: Days, on_wait: Callable[[str], object]) -> None:
    current_ms = retention_ms(connection.topics.settings()["outcomes"])
    if not isinstance(days, str) and (current_ms is None or current_ms > round(days * DAY_MS)):
        deadline = time.monotonic() + SNAPSHOT_PATIENCE_S
        while not _snapshots_cover(connection, round(time.time() * 1000 - days * DAY_MS)):
            if time.monotonic() > deadline or not connection.log.workers():
                raise RitaError(
                    "The settings are recorded, but the topics keep their retention: the new one would "
                    "delete outcomes that no snapshot covers. Start a worker, let it catch up, and apply "
                    "again."
                )
            on_wait("Waiting for a snapshot of the outcomes that will be deleted")
            time.sleep(0.5)
    connection.topics.set_retention(days)


def _snapshots_cover(connection: Connection, time_ms: int) -> bool:
    """Whether every outcome from before this time is in its shard's snapshot."""
    log, partitions = connection.log, range(connection.log.describe()["outcomes"].partitions)
    covered = log.starts("outcomes", partitions)
    for shard in range(connection.config.shards):
        if trailer := latest_trailer(log, shard):
            covered |= trailer.header.position.outcomes
    return all(offset <= covered[p] for p, offset in log.offsets_at("outcomes", partitions, time_ms).items())
