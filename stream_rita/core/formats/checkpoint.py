"""A shard's individuals as Redis holds them: a value for each individual, and one for each tombstone."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, pairwise, repeat

import msgspec
import numpy as np

from stream_rita.core.arrays import Array
from stream_rita.core.errors import RitaError
from stream_rita.core.formats.packing import FORMAT_VERSION, check_version
from stream_rita.core.settings import Experiment
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.population import Population

TOMBSTONE_MARK = b"\xff"  # Never part of UTF-8, so no individual's key starts with it.
CUT_SHORT = "A record in Redis is cut short. Delete the experiment's keys, and a worker recovers them."
_TOMBSTONE = struct.Struct("<Bq")
_LENGTH = struct.Struct("<I")
# Redis serves nobody else while it takes in a chunk, so both its records and their tails are limited.
_CHUNK, _CHUNK_TAIL_BYTES = 2_000, 1024 * 1024

Fields = tuple[list[bytes], list[bytes]]  # Keys and values. An empty value removes its key.


class Notice(msgspec.Struct):
    """The little that a lookup needs beside a record. A shard is ready for lookups while Redis has one."""

    experiment: Experiment
    period: int
    final_arm: int | None


@dataclass(frozen=True)
class Changes:
    """A copy of what changed, which another thread can pack and write."""

    individuals: Array
    records: Array
    ids: Array
    attributes: list[bytes] | None  # None if nobody has any.
    others: dict[bytes, bytes]  # Removals and tombstones.

    def chunks(self) -> Iterator[Fields]:
        others = list(self.others.items())
        for start in range(0, len(others), _CHUNK):
            keys, values = zip(*others[start : start + _CHUNK], strict=True)
            yield list(keys), list(values)
        opaque = self.records.view(f"V{self.records.itemsize}")
        for start in range(0, len(opaque), _CHUNK):
            part = slice(start, start + _CHUNK)
            names, packed = list(map(str.encode, self.individuals[part].tolist())), opaque[part].tolist()
            edges = [0, len(packed)]
            if any(ids := self.ids[part].tolist()) or self.attributes:
                attributes = self.attributes[part] if self.attributes else repeat(b"")
                packed = list(map(with_tail, packed, ids, attributes))
                filled = np.cumsum(list(map(len, packed))) // _CHUNK_TAIL_BYTES
                edges[1:1] = (np.flatnonzero(np.diff(filled)) + 1).tolist()
            yield from ((names[first:end], packed[first:end]) for first, end in pairwise(edges))


def take_changes(population: Population, everything: bool) -> Changes:
    """What changed since the last call, or everything."""
    rows = population.everyone if everything else population.where("changed")
    records = np.empty(len(rows), population.layout)
    for start in range(0, len(rows), _CHUNK):  # A chunk of records stays in cache from field to field.
        part = slice(start, start + _CHUNK)
        for name, column in population.gather(population.layout.names or (), rows[part]).items():
            records[name][part] = column
    records["version"] = FORMAT_VERSION

    removed = list(population.removed)
    others = {name.encode(): b"" for name in compress(removed, population.find(removed) == NO_ROW)}
    for tombstone in population.tombstones if everything else population.changed_tombstones:
        when = population.tombstones.get(tombstone)
        others[TOMBSTONE_MARK + tombstone] = b"" if when is None else _TOMBSTONE.pack(FORMAT_VERSION, when)
    population["changed"][rows] = False
    population.removed, population.changed_tombstones = set(), set()
    attributes = (
        list(map(population.attributes.get, rows.tolist(), repeat(b""))) if population.attributes else None
    )
    return Changes(population["individual"][rows], records, population["ids"][rows], attributes, others)


def with_tail(record: bytes, ids: bytes, attributes: bytes) -> bytes:
    return b"".join((record, _LENGTH.pack(len(ids)), ids, attributes)) if ids or attributes else record


def split_tail(value: bytes, layout: np.dtype[np.void]) -> tuple[bytes, bytes]:
    """The remembered ids and the attributes that follow a record."""
    start = layout.itemsize + _LENGTH.size
    end = start + int.from_bytes(value[layout.itemsize : start], "little")
    return value[start:end], value[end:]


def unpack_records(values: list[bytes], layout: np.dtype[np.void]) -> Array:
    size = layout.itemsize
    packed = b"".join([value[:size] for value in values])
    whole = len(packed) == size * len(values)
    for version in set(packed[::size]) if whole else {value[0] for value in values if value}:
        check_version(version, "A record in Redis")
        if version < FORMAT_VERSION:
            raise RitaError("Redis holds an earlier release's records. Start a worker, which upgrades them.")
    if not whole:
        raise RitaError(CUT_SHORT)
    return np.frombuffer(packed, layout)


def restore(population: Population, stored: dict[bytes, bytes]) -> None:
    """Adds one chunk of a checkpoint. A scan may repeat a key, which is then skipped."""
    for key in [key for key in stored if key[0] == TOMBSTONE_MARK[0]]:
        value = stored.pop(key)
        check_version(value[0], "A tombstone in Redis")
        population.tombstones[key[1:]] = _TOMBSTONE.unpack(value)[1]
    individuals, values = list(map(bytes.decode, stored)), list(stored.values())
    if not (new := population.find(individuals) == NO_ROW).all():
        individuals, values = list(compress(individuals, new)), list(compress(values, new))

    records, start = unpack_records(values, population.layout), population.size
    population.extend(individuals)
    for name in population.layout.names or ():
        population[name][start : population.size] = records[name]
    if sum(map(len, values)) > records.nbytes:
        ids, attributes = zip(*map(split_tail, values, repeat(population.layout)), strict=True)
        population["ids"][start : population.size] = np.fromiter(ids, object, len(ids))
        population.attributes.update(compress(enumerate(attributes, start), attributes))
