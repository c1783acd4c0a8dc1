"""Finds the rows of many individuals at once.

Each lookup in a dict waits for three cache misses in turn, which made it the largest cost of an outcome.
With numpy, the misses of many lookups overlap.
"""

import numpy as np

from stream_rita.core.arrays import Array, Ints, slices

NO_ROW = -1
_ROW_BITS = 0xFFFFFFFF
# Every entry is negative, so neither of these matches a tag. A search goes on past a removed entry.
_EMPTY, _REMOVED = 0, 1
_CHUNK = 65_536


def _tags(individuals: list[str]) -> Ints:
    """Python keys its hash anew in each process, so nobody can choose individuals that collide."""
    return np.fromiter(map(hash, individuals), np.int64, len(individuals)) & ~_ROW_BITS | np.int64(-(2**63))


class RowIndex:
    """An open-addressed hash table that is at most half full. An entry holds half a hash and a row."""

    def __init__(self) -> None:
        self._slots, self._used = np.zeros(8, np.int64), 0

    def reserve(self, more: int) -> None:
        if 2 * (self._used + more) > len(self._slots):
            entries, self._used = self._slots[self._slots < 0], 0
            self._slots = np.zeros(1 << ((len(entries) + more) * 5 // 2).bit_length(), np.int64)
            for part in slices(len(entries), _CHUNK):
                self._insert(entries[part])

    def add(self, individuals: list[str], rows: Ints) -> None:
        self.reserve(len(rows))
        self._insert(_tags(individuals) | rows)

    def _insert(self, entries: Ints) -> None:
        self._used += len(entries)
        probe = 0
        while len(entries):
            places = self._places(entries, probe)
            free = self._slots.take(places) >= _EMPTY
            self._slots[places[free]] = entries[free]  # Of several that want one slot, one wins.
            entries, probe = entries[self._slots.take(places) != entries], probe + 1

    def remove(self, individuals: list[str], rows: Ints) -> None:
        """All of them must have been added with these rows."""
        entries, probe = _tags(individuals) | rows, 0
        while len(entries):
            places = self._places(entries, probe)
            found = self._slots.take(places) == entries
            self._slots[places[found]] = _REMOVED
            entries, probe = entries[~found], probe + 1

    def find(self, individuals: list[str], by_row: Array) -> Ints:
        """Half a hash can collide, so each match is confirmed against the id column, `by_row`."""
        tags, rows = _tags(individuals), np.full(len(individuals), NO_ROW)
        wanted = np.fromiter(individuals, object, len(individuals))
        seeking, probe = np.arange(len(individuals)), 0
        while len(seeking):
            entries = self._slots.take(self._places(tags, probe))
            going_on = entries != _EMPTY
            alike = np.flatnonzero(entries & ~_ROW_BITS == tags)
            candidates, positions = entries.take(alike) & _ROW_BITS, seeking.take(alike)
            same = by_row.take(candidates) == wanted.take(positions)
            rows[positions[same]], going_on[alike[same]] = candidates[same], False
            seeking, tags, probe = seeking[going_on], tags[going_on], probe + 1
        return rows

    def _places(self, entries: Ints, probe: int) -> Ints:
        """Triangular steps visit every slot, and keep the longest search short."""
        return ((entries >> 32) + probe * (probe + 1) // 2) & (len(self._slots) - 1)
