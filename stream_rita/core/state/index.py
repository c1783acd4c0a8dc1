"""Finds the rows of a whole batch of individuals at once.

A dict waits on memory three times for each lookup, one after the other, which made it the largest cost of
an outcome. Here a batch's waits overlap.
"""

import numpy as np

from stream_rita.core.arrays import Array, Ints

NO_ROW = -1
_ROW_BITS = 0xFFFFFFFF


def _tags(individuals: list[str]) -> Ints:
    """Python keys its hash anew in each process, so nobody can choose individuals that collide."""
    return np.fromiter(map(hash, individuals), np.int64, len(individuals)) & ~_ROW_BITS


class RowIndex:
    """An open-addressed table, at most half full. A slot holds half a hash and the row plus one, or zero."""

    def __init__(self) -> None:
        self._slots, self._used = np.zeros(8, np.int64), 0

    def add(self, individuals: list[str], rows: Ints) -> None:
        entries = _tags(individuals) | (rows + 1)
        self._used += len(entries)
        if 2 * self._used > len(self._slots):
            entries = np.concatenate((self._slots[self._slots != 0], entries))
            self._slots = np.zeros(1 << (2 * self._used).bit_length(), np.int64)
        probe = 0
        while len(entries):
            places = self._places(entries, probe)
            free = self._slots.take(places) == 0
            self._slots[places[free]] = entries[free]  # Of several that want one slot, one wins.
            entries, probe = entries[self._slots.take(places) != entries], probe + 1

    def find(self, individuals: list[str], by_row: Array) -> Ints:
        """`by_row` has the last word on who is where, so a row that is wiped there needs no removal here."""
        tags, rows = _tags(individuals), np.full(len(individuals), NO_ROW)
        wanted = np.fromiter(individuals, object, len(individuals))
        seeking, probe = np.arange(len(individuals)), 0
        while len(seeking):
            entries = self._slots.take(self._places(tags, probe))
            going_on = entries != 0
            alike = np.flatnonzero(going_on & (entries & ~_ROW_BITS == tags))
            candidates, positions = (entries.take(alike) & _ROW_BITS) - 1, seeking.take(alike)
            same = by_row.take(candidates) == wanted.take(positions)
            rows[positions[same]], going_on[alike[same]] = candidates[same], False
            seeking, tags, probe = seeking[going_on], tags[going_on], probe + 1
        return rows

    def _places(self, entries: Ints, probe: int) -> Ints:
        """Triangular steps visit every slot, and keep the longest search short."""
        return ((entries >> 32) + probe * (probe + 1) // 2) & (len(self._slots) - 1)
