"""Compares a recomputed shard with what Redis and `.history` hold of it."""

from collections.abc import Generator
from typing import NamedTuple

import msgspec
import numpy as np

from stream_rita.admin.matching import Difference, changed_fields, quoted
from stream_rita.backends.history import read_history
from stream_rita.backends.ports import Log
from stream_rita.core.formats.checkpoint import TOMBSTONE_MARK, take_changes, unpack_records
from stream_rita.core.formats.header import Header
from stream_rita.core.formats.history import DecisionBlock
from stream_rita.core.settings import to_plain
from stream_rita.core.shard import Shard
from stream_rita.core.state.index import NO_ROW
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
    for keys, values in take_changes(shard.population, everything=True).chunks():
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

    header, expected = plain(stored.header), plain(Header(replica.position, shard.state, count, 0, 0))
    if header != expected:
        raise Difference(f"{where}: the header is changed: {changed_fields(header, expected)}.")


def _record_difference(shard: Shard, key: bytes, found: bytes, expected: bytes) -> str:
    tombstone, layout = key.startswith(TOMBSTONE_MARK), shard.population.layout
    what = f"the tombstone {key[1:].hex()}" if tombstone else f"the record of {quoted(key)}"
    if not found or not expected:
        return f"{what} is {'extra' if found else 'missing'}"
    if tombstone or len(found) < layout.itemsize or found[0] != expected[0]:
        return f"{what} is changed"

    def fields(value: bytes) -> dict[str, object]:
        record = unpack_records([value], layout)[0]
        named = {name: record[name].tolist() for name in layout.names or ()}
        return named | {"ids and attributes": value[layout.itemsize :]}

    return f"{what} is changed: {changed_fields(fields(found), fields(expected))}"


def compare_history(log: Log, shards: list[Shard]) -> Generator[str, None, int]:
    """Returns how many individuals have their current decision in `.history`.

    Raises Difference if anyone has an older one there and not that. Someone with none at all came before a
    lost topic or an upgrade, and `export` reports them.
    """
    names = ("individual", "serial", "period", "arm", "reason", "ppm")
    current = {
        name: np.concatenate([shard.population[name][: shard.population.size] for shard in shards])
        for name in names
    }
    index = SerialIndex(current["serial"])
    seen, found = np.zeros((2, len(current["serial"])), bool)
    for block in read_history(log):
        if isinstance(block, DecisionBlock):
            columns = block.columns
            rows = index.find(columns["serial"])
            known = rows != NO_ROW
            rows = rows[known]
            same = (current["period"][rows] == block.period) & (
                current["ppm"][rows] == columns["ppm"][known]
            ).all(axis=1)
            for name in ("arm", "reason"):
                same &= current[name][rows] == columns[name][known]
            seen[rows[current["period"][rows] >= block.period]], found[rows[same]] = True, True
        yield "Reading the history"
    for row in np.flatnonzero(seen & ~found)[:1]:
        raise Difference(
            f"The history is missing the decision of {current['individual'][row]!r} for period "
            f"{current['period'][row]}."
        )
    return int(np.count_nonzero(found))
