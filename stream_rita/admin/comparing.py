"""Compares a recomputed shard with what Redis and `.history` hold of it."""

from collections.abc import Callable, Generator
from typing import NamedTuple

import msgspec
import numpy as np

from stream_rita.admin.matching import Difference, changed_fields, quoted
from stream_rita.backends.history import read_history
from stream_rita.backends.ports import Log
from stream_rita.core.arrays import Array, Ints
from stream_rita.core.errors import RitaError
from stream_rita.core.experiment.part import ExperimentPart
from stream_rita.core.formats.checkpoint import TOMBSTONE_MARK, take_changes
from stream_rita.core.formats.header import Header
from stream_rita.core.formats.history import DecisionBlock
from stream_rita.core.settings import to_plain
from stream_rita.core.shard import Shard
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.members import Members
from stream_rita.core.state.profile import shard_of_one
from stream_rita.core.state.serials import SerialIndex
from stream_rita.replica.replica import Replica


class StoredShard(NamedTuple):
    """All of one checkpoint."""

    header: Header
    records: dict[bytes, bytes]


def compare_store(replica: Replica, stored: StoredShard) -> None:
    """Raises Difference unless Redis holds exactly this state. It empties `stored.records`."""
    shard, records, count = replica.shard, stored.records, len(stored.records)
    where = f"In Redis, shard {shard.number}"
    for keys, values in take_changes(shard, everything=True).chunks():
        for key, value in zip(keys, values, strict=True):
            if (found := records.pop(key, b"")) != value:
                raise Difference(f"{where}: {_record_difference(shard, key, found, value)}.")
    for key, found in records.items():
        raise Difference(f"{where}: {_record_difference(shard, key, found, b'')}.")

    def plain(header: Header) -> dict[str, object]:
        outcomes = {partition: offset for partition, offset in header.position.outcomes.items() if offset}
        state = msgspec.to_builtins(header.state, enc_hook=to_plain, order="sorted")
        offsets = {"outcomes": sorted(outcomes.items()), "control": header.position.control}
        return {**state, **offsets, "keys": header.keys}

    header, expected = plain(stored.header), plain(Header(replica.position, shard.state, count, 0, 0, 0))
    if header != expected:
        raise Difference(f"{where}: the header is changed: {changed_fields(header, expected)}.")


def _record_difference(shard: Shard, key: bytes, found: bytes, expected: bytes) -> str:
    tombstone = key.startswith(TOMBSTONE_MARK)
    what = f"the tombstone {key[1:].hex()}" if tombstone else f"the record of {quoted(key)}"
    if not found or not expected:
        return f"{what} is {'extra' if found else 'missing'}"

    def fields(value: bytes) -> dict[str, object]:
        one = shard_of_one(shard.state, key.decode(), value)
        named: dict[str, object] = {name: one.population[name][0] for name in ("serial", "ids")}
        for experiment, part in one.experiments.items():
            prefix = "" if experiment == shard.project.name else f"{experiment}."
            named |= {
                prefix + name: part.members[name][0].tolist()
                for name in part.members.layout.names or ()
                if part.members.size
            }
        return named | {"attributes": one.population.attributes.get(0)}

    try:
        return f"{what} is changed" + (
            "" if tombstone else f": {changed_fields(fields(found), fields(expected))}"
        )
    except RitaError:  # It cannot even be read.
        return f"{what} is changed"


class _CurrentDecisions:
    """Holds the current decisions of one experiment's members on all shards, and which the history has."""

    def __init__(self, parts: list[ExperimentPart]) -> None:
        def joined(column_of: Callable[[Members, Ints], Array]) -> Array:
            return np.concatenate([column_of(part.members, part.entered) for part in parts])

        width = max(len(part.lifecycle.offers) for part in parts)
        self.individuals, self._index = joined(Members.individuals), SerialIndex(joined(Members.serials))
        self.periods = joined(lambda members, slots: members["period"][slots])
        self._arms = joined(lambda members, slots: members["arm"][slots])
        self._reasons = joined(lambda members, slots: members["reason"][slots])
        self._ppm = joined(lambda members, slots: _widened(members["ppm"][slots], width))
        self.seen, self.found = np.zeros((2, len(self.periods)), bool)

    def note(self, block: DecisionBlock) -> None:
        columns = block.columns
        rows = self._index.find(columns["serial"])
        known = rows != NO_ROW
        rows, width = rows[known], self._ppm.shape[1]
        same = (self.periods[rows] == block.period) & (self._arms[rows] == columns["arm"][known])
        same &= self._reasons[rows] == columns["reason"][known]
        same &= (self._ppm[rows] == _widened(columns["ppm"][known], width)).all(axis=1)
        self.seen[rows[self.periods[rows] >= block.period]], self.found[rows[same]] = True, True


def _widened(ppm: Array, width: int) -> Array:
    return np.pad(ppm[:, :width], ((0, 0), (0, max(width - ppm.shape[1], 0))))


def compare_history(log: Log, shards: list[Shard]) -> Generator[str, None, int]:
    """Returns how many members have their current decision in `.history`.

    Raises Difference if it has only an older decision of someone. Someone with no decision there entered
    before an upgrade or the loss of the topic, and `export` reports that. An experiment that is off is
    skipped, because it publishes nobody's current decision.
    """
    parts: dict[str, list[ExperimentPart]] = {}
    for name, part in (item for shard in shards for item in shard.experiments.items()):
        if not part.lifecycle.is_off:
            parts.setdefault(name, []).append(part)
    currents = {name: _CurrentDecisions(each) for name, each in parts.items()}
    for block in read_history(log):
        if isinstance(block, DecisionBlock) and block.experiment in currents:
            currents[block.experiment].note(block)
        yield "Reading the history"
    for name, current in currents.items():
        for row in np.flatnonzero(current.seen & ~current.found)[:1]:
            raise Difference(
                f"The history is missing the decision of {current.individuals[row]!r} for period "
                f"{current.periods[row]} of {name}."
            )
    return sum(int(np.count_nonzero(current.found)) for current in currents.values())
