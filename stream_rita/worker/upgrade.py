"""Takes a shard from format 1 to today's format, which has other rules, a history and snapshots."""

from collections.abc import Callable, Iterator
from contextlib import closing

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from stream_rita.backends.control import read_commands
from stream_rita.backends.inbox import WAIT_S, read_batches, read_last
from stream_rita.backends.partitioning import ownership
from stream_rita.backends.ports import Log, Store
from stream_rita.core.arrays import Array
from stream_rita.core.draws import tombstone_of
from stream_rita.core.events.commands import Settings
from stream_rita.core.events.timeline import timeline_of
from stream_rita.core.formats.format1_history import HistoryBuilder
from stream_rita.core.formats.history import History
from stream_rita.core.formats.outputs import Decisions
from stream_rita.core.formats.packing import OLDEST_FORMAT, RULES_VERSION
from stream_rita.core.records import Record
from stream_rita.core.state.index import NO_ROW
from stream_rita.replica.close import Progress
from stream_rita.replica.loading import load
from stream_rita.replica.replica import Replica, Unreproducible
from stream_rita.replica.waits import Wait, for_transaction

_REMEDY = (
    "Nothing was changed. Run the previous release until `stream-rita status` shows a checkpoint of every "
    "shard and nothing left to count, stop it cleanly, and upgrade again."
)


class _Subject(msgspec.Struct, gc=False):
    individual: str


_subject_of = msgspec.json.Decoder(_Subject).decode


def recover_and_compare(replica: Replica) -> Iterator[Progress]:
    """Recovers any replica. Format 1 has no digests, so there the decisions are looked for in their topic."""
    hashes = [np.zeros(0, np.uint64)]
    if replica.rules < RULES_VERSION:
        _complete_timeline(replica)
    try:
        for progress in replica.recover():
            if isinstance(progress, Decisions) and replica.rules < RULES_VERSION:
                # Format 1 did not name the experiment, which is now the last field.
                cut = len(f',"experiment":"{progress.lifecycle.name}"}}')
                hashes += [
                    _hashes([value[:-cut] + b"}" for value in values]) for _, values in progress.encode()
                ]
            yield progress
    except Unreproducible:
        if replica.rules == RULES_VERSION:
            raise
        raise _differs(replica) from None
    if replica.rules < RULES_VERSION and replica.steps_repeated:
        yield from _compare(replica, np.unique(np.concatenate(hashes)))


def is_undecided(log: Log) -> bool:
    """Whether the upgrade can still be refused, so that the previous release must be able to go on."""
    return (last := read_last(log, "journal", 0)) is not None and last.value[0] == OLDEST_FORMAT


def wait_for_other_shards(replica: Replica, store: Store, first_settings: Settings) -> Iterator[Progress]:
    """The previous release cannot read what this one writes, so no shard writes until all have been compared.

    Shard 0 compares them all, and the others wait for its first entry in today's format.
    """
    log = replica.log
    if replica.shard.number == 0:
        for number in range(1, first_settings.project.shards):
            loaded = yield from load(log, store.of_shard(number), first_settings, number)
            if loaded.trailer is None:
                with closing(Replica(log, loaded)) as other:
                    yield from recover_and_compare(other)
        return
    while (last := read_last(log, "journal", 0)) is None or last.value[0] == OLDEST_FORMAT:
        replica.control.fill(20 * WAIT_S)
        yield Wait(
            "upgrade", "Waiting for shard 0 to check the upgrade. Stop every worker of the previous release."
        )


def _complete_timeline(replica: Replica) -> None:
    """Fills in what a checkpoint of format 1 lacks. The next boundary needs the settings that wait for it."""
    timeline = replica.shard.timeline
    whole = timeline_of(
        list(read_commands(replica.log, 0, replica.position.control)), timeline.first_settings
    )
    if whole.recorded and whole.recorded != timeline.recorded:  # The previous release could not read them.
        replica.shard.take_command(Record(0, 0, round((whole.began_s or 0) * 1000), whole.recorded.encode()))
    timeline.first_settings = whole.first_settings
    timeline.fingerprints, timeline.began_s, timeline.source = whole.fingerprints, whole.began_s, whole.source


def upgrade_state(replica: Replica) -> None:
    """Gives out the serial numbers, which format 1 did not have."""
    shard = replica.shard
    # This also marks every record, to be written on top of the old checkpoint, so lookups go on meanwhile.
    shard.state.serials = 0
    shard.number_serially(shard.population.everyone)
    shard.population.changed_tombstones = (
        set(shard.population.tombstones) | shard.population.changed_tombstones
    )


def clear_history(replica: Replica, commit: Callable[[], None]) -> None:
    """Deletes what an interrupted upgrade wrote, as that gave out other serial numbers."""
    log, number = replica.log, replica.shard.number
    if (end := log.ends("history", [number])[number]) > log.starts("history", [number])[number]:
        commit()  # A trim is not fenced. This fails if those records could be a later owner's.
        log.trim("history", number, end)


def history_from_decisions(
    replica: Replica, on_read: Callable[[int, int], object]
) -> Iterator[History | Wait | None]:
    builder = HistoryBuilder(replica.shard)
    for values in _published(replica.log, on_read):
        yield from builder.add(values)
        yield None if values else for_transaction("decisions")


def _published(log: Log, on_read: Callable[[int, int], object] = lambda *_: None) -> Iterator[list[bytes]]:
    partitions = range(log.describe()["decisions"].partitions)
    starts, ends, done = log.starts("decisions", partitions), log.ends("decisions", partitions), 0
    for records in read_batches(log, "decisions", starts, ends):
        on_read(done := done + len(records), sum(ends.values()) - sum(starts.values()))
        yield records.values.tolist()


def _compare(replica: Replica, repeated: Array) -> Iterator[Wait | None]:
    """Each repeated decision must have been published, and each published individual must be known."""
    population, owns = (
        replica.shard.population,
        ownership(replica.shard.number, replica.shard.project.shards),
    )
    found = np.zeros(len(repeated), bool)
    for values in _published(replica.log):
        if len(repeated):
            hashes = _hashes(values)
            places = np.searchsorted(repeated, hashes) % len(repeated)
            found[places[repeated[places] == hashes]] = True
        try:
            names = [_subject_of(value).individual for value in values]
        except msgspec.DecodeError:
            raise _differs(replica) from None
        for name in (names[at] for at in np.flatnonzero(population.find(names) == NO_ROW).tolist()):
            if owns(name) and tombstone_of(population.salt, name) not in population.tombstones:
                raise _differs(replica)
        yield None if values else for_transaction("decisions")
    if not found.all():
        raise _differs(replica)


def _hashes(values: list[bytes]) -> Array:
    return np.fromiter(map(xxh3_64_intdigest, values), np.uint64, len(values))


def _differs(replica: Replica) -> Unreproducible:
    return Unreproducible(
        f"Redis's checkpoint of shard {replica.shard.number} is missing or behind, and under this release's "
        f"rules its journal gives other decisions than were published. {_REMEDY}"
    )
