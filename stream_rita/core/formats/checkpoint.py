"""A shard's individuals as Redis holds them: a record for each individual, and a value for each tombstone.

A record is a `HEAD`, a `CURRENT` for each experiment that the individual is in, their attributes, a section
in each of those experiments' layouts, and their remembered ids. Lookups read only up to the sections.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, repeat
from typing import NamedTuple

import numpy as np

from stream_rita.core.arrays import Array, Ints, runs_of, sizes_of, slices
from stream_rita.core.errors import RitaError
from stream_rita.core.formats.outputs import ppm_of
from stream_rita.core.formats.packing import FORMAT_VERSION, check_version
from stream_rita.core.shard import Shard
from stream_rita.core.state.frozen import FrozenRows
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.members import NO_SLOT, Layout, Members
from stream_rita.core.state.population import Population

# `front` is how many bytes lie before the sections.
HEAD = np.dtype([("version", "u1"), ("front", "<u2"), ("count", "<u2"), ("serial", "<u8")])
CURRENT = np.dtype(
    [("number", "<u2"), ("arm", "u1"), ("reason", "u1"), ("period", "<u4"), ("own_ppm", "<u4")]
)
TOMBSTONE_MARK = b"\xff"  # Never part of UTF-8, so no individual's key starts with it.
CUT_SHORT = "A record in Redis is cut short. Delete the project's keys, and a worker recovers them."
_IN_CURRENT = ("arm", "reason", "period")
_TOMBSTONE = struct.Struct("<Bq")
# Redis serves nobody else while it takes in a chunk, so both its records and its bytes are limited.
_CHUNK, _CHUNK_BYTES = 2_000, 1024 * 1024
_BLOCK_BYTES = 8 * 1024 * 1024  # About how much is packed at a time.

Fields = tuple[list[bytes], list[bytes]]  # Keys and values. An empty value removes its key.


def section_layout(members: Members) -> Layout:
    return np.dtype(
        [(name, members.layout[name]) for name in members.layout.names or () if name not in _IN_CURRENT]
    )


class _Memberships(NamedTuple):
    """One experiment's part of some records."""

    number: int
    layout: Layout  # Of a section.
    positions: Ints  # Among the records, in order.
    members: FrozenRows

    def within(self, part: slice) -> tuple[Ints, Array, Array]:
        """Which of these records have a part, and its `CURRENT` and section for each."""
        some = slice(*self.positions.searchsorted(np.array((part.start, part.stop), self.positions.dtype)))
        count = some.stop - some.start
        currents, sections = np.empty(count, CURRENT), np.empty(count, self.layout)
        if count:
            columns = self.members.read(some)
            currents["number"], currents["own_ppm"] = self.number, ppm_of(columns["ppm"], columns["arm"])
            for name, column in columns.items():
                (currents if name in _IN_CURRENT else sections)[name] = column
        return self.positions[some] - part.start, currents, sections


@dataclass(frozen=True)
class Changes:
    """What changed, as it was at one moment. Another thread can pack it while the shard goes on."""

    individuals: Array
    serials: Array
    ids: Array
    attributes: list[bytes] | None  # None if nobody has any.
    memberships: list[_Memberships]
    others: dict[bytes, bytes]  # Removals and tombstones.

    def chunks(self) -> Iterator[Fields]:
        others = list(self.others.items())
        for part in slices(len(others), _CHUNK):
            some = dict(others[part])
            yield list(some), list(some.values())
        size_bytes = sum(len(each.positions) * each.layout.itemsize for each in self.memberships)
        step = min(max(_BLOCK_BYTES * len(self.individuals) // (size_bytes + 1), 256), 4 * _CHUNK)
        for part in slices(len(self.individuals), step):
            names, values = list(map(str.encode, self.individuals[part].tolist())), self._records(part)
            filled = np.cumsum(sizes_of(values).clip(_CHUNK_BYTES // _CHUNK)) // _CHUNK_BYTES
            yield from ((names[run], values[run]) for run in runs_of(filled))

    def _records(self, part: slice) -> list[bytes]:
        """Lays all but the attributes and ids out in one buffer, and cuts the records from that."""
        heads = np.zeros(part.stop - part.start, HEAD)
        section_bytes = np.zeros(len(heads), np.int64)
        here = [found for each in self.memberships if len((found := each.within(part))[0])]
        for at, _, sections in here:
            heads["count"][at] += 1
            section_bytes[at] += sections.itemsize
        fronts = HEAD.itemsize + CURRENT.itemsize * heads["count"].astype(np.int64)
        ends = np.cumsum(fronts + section_bytes)
        starts, middles = ends - fronts - section_bytes, ends - section_bytes
        buffer = np.empty(ends[-1], np.uint8)
        attributes = self.attributes[part] if self.attributes else None
        heads["version"], heads["serial"] = FORMAT_VERSION, self.serials[part]
        heads["front"] = fronts + (list(map(len, attributes)) if attributes else 0)
        _put(buffer, starts, heads)
        next_current, next_section = starts + HEAD.itemsize, middles.copy()
        for at, currents, sections in here:
            for offsets, items in ((next_current, currents), (next_section, sections)):
                _put(buffer, offsets[at], items)
                offsets[at] += items.itemsize
        packed, ids = buffer.tobytes(), self.ids[part].tolist()
        if not attributes and not any(ids):
            return [packed[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        places = zip(
            starts.tolist(), middles.tolist(), ends.tolist(), attributes or repeat(b""), ids, strict=False
        )
        return [
            b"".join((packed[start:middle], own, packed[middle:end], seen))
            for start, middle, end, own, seen in places
        ]


def _windows(buffer: Array | bytes, size: int) -> Array:
    """An item of this size at every byte, so that one index reads or writes items at any offsets."""
    return np.ndarray(max(len(buffer) - size + 1, 0), f"V{size}", buffer, strides=(1,))


def _put(buffer: Array, offsets: Ints, items: Array) -> None:
    _windows(buffer, items.itemsize)[offsets] = items.view(f"V{items.itemsize}")


def _get(buffer: bytes, offsets: Ints, layout: Layout) -> Array:
    items: Array = _windows(buffer, layout.itemsize)[offsets].view(layout)
    return items


def take_changes(shard: Shard, everything: bool) -> Changes:
    """What changed since the last call, or everything."""
    population = shard.population
    rows = population.everyone if everything else population.where("changed")
    memberships = [
        _memberships(part.lifecycle.number, part.members, rows)
        for part in shard.experiments.values()
        if part.members.size
    ]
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
    individuals, serials, ids = population.gather(("individual", "serial", "ids"), rows).values()
    return Changes(individuals, serials, ids, attributes, memberships, others)


def _memberships(number: int, members: Members, rows: Ints) -> _Memberships:
    slots = members.slots_of(rows)
    positions = np.flatnonzero(slots != NO_SLOT).astype(np.int32)
    return _Memberships(
        number, section_layout(members), positions, members.frozen(slots[positions].astype(np.int32))
    )


def restore_tombstones(population: Population, stored: dict[bytes, bytes]) -> tuple[list[str], list[bytes]]:
    """Adds a chunk's tombstones, and returns its individuals and records. A scan may repeat a key."""
    for key in [key for key in stored if key[0] == TOMBSTONE_MARK[0]]:
        value = stored.pop(key)
        check_version(value[0], "A tombstone in Redis")
        population.tombstones[key[1:]] = _TOMBSTONE.unpack(value)[1]
    individuals, values = list(map(bytes.decode, stored)), list(stored.values())
    if (new := population.find(individuals) == NO_ROW).all():
        return individuals, values
    return list(compress(individuals, new)), list(compress(values, new))


def restore(shard: Shard, stored: dict[bytes, bytes]) -> None:
    """Adds one chunk of a checkpoint to a shard that has its header's state."""
    population = shard.population
    individuals, values = restore_tombstones(population, stored)
    for version in {value[0] for value in values}:
        check_version(version, "A record in Redis")
        if version < FORMAT_VERSION:
            raise RitaError("Redis holds an earlier release's records. Start a worker, which upgrades them.")
    lengths, packed = sizes_of(values), b"".join(values)
    starts = np.cumsum(lengths) - lengths
    _refuse_short(lengths, HEAD.itemsize)
    heads = _get(packed, starts, HEAD)
    counts, fronts = heads["count"].astype(np.int64), heads["front"].astype(np.int64)
    attribute_starts = HEAD.itemsize + CURRENT.itemsize * counts
    _refuse_short(lengths, np.maximum(fronts, attribute_starts))

    # Each membership, with the record that it is in and its place there.
    owners, firsts = np.repeat(np.arange(len(values)), counts), np.cumsum(counts) - counts
    places = np.arange(len(owners)) - firsts[owners]
    currents = _get(packed, starts[owners] + HEAD.itemsize + CURRENT.itemsize * places, CURRENT)
    parts = {part.lifecycle.number: part for part in shard.experiments.values()}
    numbers, which = np.unique(currents["number"], return_inverse=True)
    if not parts.keys() >= set(numbers.tolist()):
        raise RitaError(CUT_SHORT)
    layouts = [section_layout(parts[number].members) for number in numbers.tolist()]
    before = np.concatenate(
        ([0], np.cumsum(np.array([layout.itemsize for layout in layouts], np.int64)[which]))
    )
    id_starts = fronts + before[firsts + counts] - before[firsts]
    _refuse_short(lengths, id_starts)
    offsets = (starts + fronts - before[firsts])[owners] + before[:-1]

    rows = population.extend(individuals)
    population["serial"][rows] = heads["serial"]
    for at, (number, layout) in enumerate(zip(numbers.tolist(), layouts, strict=True)):
        members, some = parts[number].members, np.flatnonzero(which == at)
        added, sections = slice(members.size, members.size + len(some)), _get(packed, offsets[some], layout)
        members.extend(rows[owners[some]])
        for name in members.layout.names or ():
            members[name][added] = currents[name][some] if name in _IN_CURRENT else sections[name]
    for at in np.flatnonzero(fronts > attribute_starts).tolist():
        population.attributes[int(rows[at])] = values[at][attribute_starts[at] : fronts[at]]
    if (lengths > id_starts).any():
        ids = [value[start:] for value, start in zip(values, id_starts.tolist(), strict=True)]
        population["ids"][rows] = np.fromiter(ids, object, len(ids))


def _refuse_short(lengths: Ints, needed: Ints | int) -> None:
    if (lengths < needed).any():
        raise RitaError(CUT_SHORT)
