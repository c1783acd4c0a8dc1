"""Finds the state that a recovery starts from: the checkpoint, the snapshot, or nothing."""

from collections.abc import Callable, Generator
from contextlib import suppress
from typing import NamedTuple

from stream_rita.backends.partitioning import ownership
from stream_rita.backends.ports import Log, Moved, Stamp, Store
from stream_rita.backends.snapshots import latest_trailer, read_snapshot
from stream_rita.backends.topic_ids import same_topic
from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Settings
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.formats import format1
from stream_rita.core.formats.checkpoint import restore
from stream_rita.core.formats.header import Header, Position
from stream_rita.core.formats.packing import RULES_VERSION
from stream_rita.core.formats.snapshot import Trailer
from stream_rita.core.shard import Shard
from stream_rita.core.state.counts import ShardState
from stream_rita.replica import continuity

# A checkpoint this much older than the snapshot is still used, so that Redis need not be written again.
_CHECKPOINT_GRACE_S = 60.0


class Checkpoint(NamedTuple):
    stamp: Stamp
    header: Header


class Loaded(NamedTuple):
    shard: Shard
    header: Header
    stamp: Stamp | None  # Of the checkpoint, if that is what was loaded.
    trailer: Trailer | None  # Of the latest snapshot, loaded or not.


def checkpoint_in(store: Store) -> Checkpoint | None:
    """Raises Moved while one is being folded in. `Store.scan` gives its records under the same rule."""
    if (stored := store.head()) is None:
        return None
    return Checkpoint(stored.stamp, format1.unpack_header(stored.header))


def load_from_start(first_settings: Settings, number: int) -> Loaded:
    header = Header(Position(), ShardState(Timeline.at_start(first_settings)), 0, 0.0, None, RULES_VERSION)
    return Loaded(empty_shard(number, header), header, None, None)


def load_from_kafka(log: Log, first_settings: Settings, number: int) -> Generator[None, None, Loaded]:
    """The latest snapshot, or else the start of the project."""
    return _from_snapshot(log, first_settings, number, latest_trailer(log, number))


def load(log: Log, store: Store, first_settings: Settings, number: int) -> Generator[None, None, Loaded]:
    """The checkpoint if it is whole and recent, and otherwise what Kafka holds."""
    topics = continuity.current_topics(log, first_settings.project, {})
    trailer = latest_trailer(log, number)

    def is_usable(checkpoint: Checkpoint) -> bool:
        if same_topic(checkpoint.stamp.journal_id, topics["journal"].id):
            return trailer is None or _is_recent(log, number, checkpoint.header, trailer.header)
        # It comes from an old backup of Redis, unless the journal is empty and so was recreated.
        if not log.ends("journal", [number])[number]:
            raise continuity.lost_topic(first_settings.project, "journal")
        return False

    if found := (yield from _from_checkpoint(store, number, is_usable)):
        return found._replace(trailer=trailer)
    return (yield from _from_snapshot(log, first_settings, number, trailer))


def _is_recent(log: Log, number: int, checkpoint: Header, snapshot: Header) -> bool:
    ours, theirs = checkpoint.position, snapshot.position
    if checkpoint.rules < snapshot.rules:
        return False
    if ours.journal >= theirs.journal:
        return True
    return (
        ours.control == theirs.control
        and checkpoint.time_s >= snapshot.time_s - _CHECKPOINT_GRACE_S
        and continuity.reaches(log, "journal", {number: ours.journal})
        # A partition that was added since the checkpoint is needed from its start.
        and continuity.reaches(log, "outcomes", dict.fromkeys(theirs.outcomes, 0) | ours.outcomes)
    )


def _from_checkpoint(
    store: Store, number: int, is_usable: Callable[[Checkpoint], bool]
) -> Generator[None, None, Loaded | None]:
    while True:  # It starts again if the shard's last owner writes meanwhile.
        store.settle()
        with suppress(Moved):
            if (checkpoint := checkpoint_in(store)) is None or not is_usable(checkpoint):
                return None
            header = checkpoint.header
            shard = empty_shard(number, header)
            shard.reserve(header.keys)
            for chunk in store.scan(checkpoint.stamp):
                if header.rules < RULES_VERSION:
                    format1.restore(shard, chunk, header.time_s)
                else:
                    restore(shard, chunk)
                yield
            return Loaded(shard, header, checkpoint.stamp, None) if shard.keys == header.keys else None


def _from_snapshot(
    log: Log, first_settings: Settings, number: int, trailer: Trailer | None
) -> Generator[None, None, Loaded]:
    if trailer is None:
        return load_from_start(first_settings, number)
    header = trailer.header.copied()
    shard = empty_shard(number, header)
    yield from read_snapshot(log, shard, trailer)
    return Loaded(shard, header, None, trailer)


def empty_shard(number: int, header: Header) -> Shard:
    if header.rules > RULES_VERSION:
        raise RitaError("A later release of stream-rita has run this project. Upgrade this one.")
    return Shard(number, header.state, ownership(number, header.state.timeline.project.shards))
