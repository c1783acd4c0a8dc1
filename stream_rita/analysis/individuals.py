"""Everyone's record from Redis, as of one boundary, while workers go on writing."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from stream_rita.backends.connection import Connection, refuse_fixed_changes
from stream_rita.backends.inbox import read_batches
from stream_rita.backends.ports import Moved
from stream_rita.backends.redis.store import RedisStore
from stream_rita.backends.watching import wait_for_checkpoints
from stream_rita.core.errors import Unavailable
from stream_rita.core.events.commands import Forget
from stream_rita.core.events.decoding import decode_events
from stream_rita.core.formats.checkpoint import restore
from stream_rita.core.formats.header import Header
from stream_rita.core.formats.packing import unpack
from stream_rita.core.records import Records, Topic
from stream_rita.core.state.assignment import ShardState
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.population import Population

PATIENCE_S = 60.0
_RETRY_S = 0.1

OnProgress = Callable[[str, int, int], object]  # What is being done, how much of it is, and of how much.


@dataclass(frozen=True)
class Snapshot:
    state: ShardState  # Shard 0's. All agree on the open period and on the end.
    populations: list[Population]
    behind: int  # Boundaries in `.control` that Redis does not show yet.


class _Moved(Exception):
    """Redis changed under the reader in a way that matters."""


def take_snapshot(
    connection: Connection, on_progress: OnProgress, patience_s: float = PATIENCE_S
) -> Snapshot:
    """Lifetime totals change only at a boundary or the end, so other checkpoints may pass during the read."""
    period = connection.timeline().period
    if connection.log.workers():
        wait_for_checkpoints(connection, period - 1)
    deadline = time.monotonic() + patience_s
    while True:
        try:
            shards = [_read_shard(connection, store, on_progress) for store in connection.stores]
            if len({_moment(header) for header, _ in shards}) > 1:
                raise _Moved("its shards are not in the same period")
            break
        except _Moved as moved:
            if time.monotonic() >= deadline or not connection.log.workers():
                raise Unavailable(
                    f"Redis is not ready: {moved}. Start `stream-rita worker` if none is running, and try "
                    "again when `stream-rita status` shows no lag and no period is about to close."
                ) from None
            time.sleep(_RETRY_S)
    for header, population in shards:
        rows = population.find(list(set(_forgotten_since(connection, header))))
        population.remove(rows[rows != NO_ROW].tolist())
    state = shards[0][0].state
    return Snapshot(state, [population for _, population in shards], max(period - state.timeline.period, 0))


def _moment(header: Header) -> tuple[int, int | None]:
    return header.state.timeline.period, header.state.ended_in


def _read_shard(
    connection: Connection, store: RedisStore, on_progress: OnProgress
) -> tuple[Header, Population]:
    header, epoch = _settled(store)
    refuse_fixed_changes(connection.config.experiment, header.state.timeline.experiment)
    ids = {str(topic): info.id for topic, info in connection.log.describe().items()}
    if not header.position.topic_ids.items() <= ids.items():
        raise _Moved("it holds the state of other topics with this experiment's name")
    population = Population(header.state.timeline.experiment)
    for chunk in store.scan():
        _refuse_unready(store)
        restore(population, chunk)
        on_progress("Individuals", len(population), header.keys)
    after, epoch_after = _settled(store)
    if (_moment(after), epoch_after) != (_moment(header), epoch):
        raise _Moved("a period closed, or a worker restarted, during each attempt to read it")
    if len(population) + len(population.tombstones) < header.keys:
        raise _Moved("it has lost records")
    return header, population


def _settled(store: RedisStore) -> tuple[Header, int]:
    """The header of a checkpoint that is folded in whole, and its writer's epoch."""
    while True:
        _refuse_unready(store)
        with suppress(Moved):
            if stored := store.head():
                return unpack(stored.header, Header, "The checkpoint in Redis"), stored.stamp.epoch
        store.settle()


def _refuse_unready(store: RedisStore) -> None:
    if store.look_up([])[0] is None:
        raise _Moved("it has no complete checkpoint of this experiment")


def _forgotten_since(connection: Connection, header: Header) -> Iterator[str]:
    """Those whom Kafka has been asked to forget since this checkpoint, even if no worker has seen it."""
    timeline, log = header.state.timeline, connection.log

    def unread(topic: Topic, offsets: dict[int, int]) -> Iterator[Records]:
        starts = {p: max(start, offsets[p]) for p, start in log.starts(topic, offsets).items()}
        return filter(len, read_batches(log, topic, starts, log.ends(topic, offsets)))

    ahead = copy.copy(timeline)
    for records in unread("control", {0: header.position.control}):
        effects = map(ahead.accept, records.rows())
        yield from (str(effect.individual) for effect in effects if isinstance(effect, Forget))
    for records in unread("outcomes", header.position.outcomes):
        events = decode_events(records.values.tolist(), records.timestamps_ms, timeline.experiment)
        yield from (events.individuals[at] for at in events.forgets - events.problems.keys())
