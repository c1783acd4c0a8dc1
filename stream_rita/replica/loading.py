"""Finds the state that a recovery starts from: the checkpoint, the snapshot, or nothing."""

from collections.abc import Callable, Generator
from contextlib import suppress
from copy import deepcopy
from typing import NamedTuple

from stream_rita.backends.partitioning import ownership
from stream_rita.backends.ports import Log, Moved, Stamp, Store
from stream_rita.backends.snapshots import latest_trailer, read_snapshot
from stream_rita.core.errors import RitaError
from stream_rita.core.formats import format1
from stream_rita.core.formats.checkpoint import restore
from stream_rita.core.formats.header import Header, Position
from stream_rita.core.formats.packing import RULES_VERSION, unpack
from stream_rita.core.formats.snapshot import Trailer
from stream_rita.core.settings import Experiment
from stream_rita.core.shard import Shard
from stream_rita.core.state.assignment import ShardState
from stream_rita.core.state.population import Population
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
    return Checkpoint(stored.stamp, unpack(stored.header, Header, "The checkpoint in Redis"))


def load_from_start(first_settings: Experiment, number: int) -> Loaded:
    header = Header(Position(), ShardState.at_start(first_settings), 0, 0.0, None, RULES_VERSION)
    return _loaded(number, header, Population(first_settings), None, None)


def load_from_kafka(log: Log, first_settings: Experiment, number: int) -> Generator[None, None, Loaded]:
    """The latest snapshot, or else the start of the experiment."""
    return _from_snapshot(log, first_settings, number, latest_trailer(log, number))


def load(log: Log, store: Store, first_settings: Experiment, number: int) -> Generator[None, None, Loaded]:
    """The checkpoint if it is whole and recent, and otherwise what Kafka holds."""
    topics = continuity.current_topics(log, first_settings, {})
    trailer = latest_trailer(log, number)

    def is_usable(checkpoint: Checkpoint) -> bool:
        if checkpoint.stamp.journal_id == topics["journal"].id:
            return trailer is None or _is_recent(log, number, checkpoint.header, trailer.header)
        # It comes from an old backup of Redis, unless the journal is empty and so was recreated.
        if not log.ends("journal", [number])[number]:
            raise continuity.lost_topic(first_settings, "journal")
        return False

    if found := (yield from _from_checkpoint(store, is_usable)):
        return _loaded(number, found[0].header, found[1], found[0].stamp, trailer)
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
        and continuity.reaches(log, "outcomes", ours.outcomes)
    )


def _from_checkpoint(
    store: Store, is_usable: Callable[[Checkpoint], bool]
) -> Generator[None, None, tuple[Checkpoint, Population] | None]:
    while True:  # It starts again if the shard's last owner writes meanwhile.
        store.settle()
        with suppress(Moved):
            if (checkpoint := checkpoint_in(store)) is None or not is_usable(checkpoint):
                return None
            header = checkpoint.header
            population = Population(header.state.timeline.experiment)
            population.reserve(header.keys)
            for chunk in store.scan(checkpoint.stamp):
                old = header.rules < RULES_VERSION
                restore(
                    population, format1.converted(chunk, population.layout, header.time_s) if old else chunk
                )
                yield
            whole = len(population) + len(population.tombstones) == header.keys
            return (checkpoint, population) if whole else None


def _from_snapshot(
    log: Log, first_settings: Experiment, number: int, trailer: Trailer | None
) -> Generator[None, None, Loaded]:
    if trailer is None:
        return load_from_start(first_settings, number)
    population = yield from read_snapshot(log, number, trailer)
    return _loaded(number, deepcopy(trailer.header), population, None, trailer)


def _loaded(
    number: int, header: Header, population: Population, stamp: Stamp | None, trailer: Trailer | None
) -> Loaded:
    if header.rules > RULES_VERSION:
        raise RitaError("A later release of stream-rita has run this experiment. Upgrade this one.")
    owns = ownership(number, header.state.timeline.experiment.shards)
    return Loaded(Shard(number, header.state, population, owns), header, stamp, trailer)
