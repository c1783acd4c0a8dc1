"""A shard's state as Redis holds it: a header, and a value for each individual and tombstone."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, repeat

import msgspec
import numpy as np

from stream_rita.core.arrays import Array
from stream_rita.core.errors import RitaError
from stream_rita.core.events.repeats import Rings
from stream_rita.core.formats.journal import FORMAT_VERSION, check_version
from stream_rita.core.settings import Experiment
from stream_rita.core.state.assignment import ShardState
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.population import Population

TOMBSTONE_MARK = b"\xff"  # Never part of UTF-8, so no individual's key starts with it.
_TOMBSTONE = struct.Struct("<Bq")
_CHUNK = 2_000  # Redis serves nobody else while it takes one in.

Fields = tuple[list[bytes], list[bytes]]  # Keys and values. An empty value removes its key.


class Position(msgspec.Struct):
    """The next offset to read in each of a shard's inputs."""

    journal: int = 0
    control: int = 0
    outcomes: dict[int, int] = {}
    peers: dict[int, int] = {}  # In the other shards' journal partitions.
    topic_ids: dict[str, str] = {}


class Header(msgspec.Struct, rename={"state": "standing"}):
    position: Position
    state: ShardState
    keys: int  # Individuals and tombstones.
    time_s: float
    close_duration_s: float | None


class Notice(msgspec.Struct):
    """The little that a lookup needs beside a record. A shard is ready while it has one."""

    experiment: Experiment
    period: int
    final_arm: int | None


@dataclass(frozen=True)
class Changes:
    """A copy of what changed, which another thread can pack and write."""

    individuals: Array
    records: Array
    ids: Rings | None  # None, here and for attributes, if nobody has any.
    attributes: list[bytes] | None
    others: dict[bytes, bytes]  # Removals and tombstones.

    def chunks(self) -> Iterator[Fields]:
        others = list(self.others.items())
        for start in range(0, len(others), _CHUNK):
            keys, values = zip(*others[start : start + _CHUNK], strict=True)
            yield list(keys), list(values)
        opaque = self.records.view(f"V{self.records.itemsize}")
        for start in range(0, len(opaque), _CHUNK):
            part = slice(start, start + _CHUNK)
            packed = opaque[part].tolist()
            if self.ids or self.attributes:
                ids = self.ids.packed(part) if self.ids else repeat(b"")
                packed = list(
                    map(_with_tail, packed, ids, self.attributes[part] if self.attributes else repeat(b""))
                )
            yield list(map(str.encode, self.individuals[part].tolist())), packed


def take_changes(population: Population, everything: bool) -> Changes:
    """What changed since the last call, or everything."""
    rows = population.where("present" if everything else "changed")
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
    ids = population.ids.gather(rows) if population.ids else None
    attributes = (
        list(map(population.attributes.get, rows.tolist(), repeat(b""))) if population.attributes else None
    )
    return Changes(population["individual"][rows], records, ids, attributes, others)


def _with_tail(record: bytes, ids: bytes, attributes: bytes) -> bytes:
    return b"%b%c%b%b" % (record, len(ids) // 8, ids, attributes) if ids or attributes else record


def split_tail(value: bytes, layout: np.dtype[np.void]) -> tuple[bytes, bytes]:
    """The id hashes and the attributes that follow a record."""
    tail = value[layout.itemsize :]
    end = 1 + 8 * tail[0] if tail else 0
    return tail[1:end], tail[end:]


def unpack_records(values: list[bytes], layout: np.dtype[np.void]) -> Array:
    size = layout.itemsize
    packed = b"".join([value[:size] for value in values])
    for version in set(packed[::size]) if len(packed) == size * len(values) else {v[0] for v in values if v}:
        check_version(version, "A record in Redis")
    if len(packed) != size * len(values):
        raise RitaError(
            "A record in Redis is cut short. Delete the experiment's keys, and a worker rebuilds."
        )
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
    rows = population.extend(individuals)
    for name in population.layout.names or ():
        population[name][start : population.size] = records[name]
    if sum(map(len, values)) > records.nbytes:
        ids, attributes = zip(*map(split_tail, values, repeat(population.layout)), strict=True)
        population.ids.restore(rows, ids)
        population.attributes.update(compress(enumerate(attributes, start), attributes))
