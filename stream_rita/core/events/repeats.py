"""Remembers each individual's latest event ids, so that an outcome sent twice counts once."""

from collections import deque
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from stream_rita.core.arrays import Array, Ints, grouped, grown, starts_of

REMEMBERED_IDS = 64
_DIGEST = np.dtype(np.uint64)  # Only ever compared, so the byte order does not matter.
_ROWS_AT_ONCE = 1024  # Their rings fit the cache.


class Rings(NamedTuple):
    """A ring of hashes for each row. Its next hash goes at `written` modulo the ring's size."""

    hashes: Array
    written: Ints

    def packed(self, part: slice = slice(None)) -> list[bytes]:
        """Each row's hashes, oldest first."""
        hashes, written = self.hashes[part], self.written[part]
        twice = np.hstack((hashes, hashes)).view(f"V{16 * REMEMBERED_IDS}")[:, 0].tolist()
        ends = 8 * (written % REMEMBERED_IDS + REMEMBERED_IDS)
        starts = ends - 8 * np.minimum(written, REMEMBERED_IDS)
        return [
            ring[start:end] for ring, start, end in zip(twice, starts.tolist(), ends.tolist(), strict=True)
        ]


class LatestIds:
    """It has rows only as far as the last that sent an id, so an experiment without ids pays nothing."""

    def __init__(self) -> None:
        self._hashes, self._written = np.zeros((0, REMEMBERED_IDS), _DIGEST), np.zeros(0, np.int64)

    def __bool__(self) -> bool:
        return len(self._written) > 0

    def find_repeats(self, rows: Ints, ids: list[str | int | None]) -> Ints:
        """The positions whose id is among their row's latest. Remembers the others."""
        given = rows >= 0
        if not all(ids):  # An empty id is no id: taken as one, it would drop every outcome but the first.
            given &= np.array([event_id is not None and event_id != "" for event_id in ids])
        digests = [xxh3_64_digest(f"{event_id}".encode()) for event_id in compress(ids, given.tolist())]
        hashes = np.frombuffer(b"".join(digests), _DIGEST)
        positions = np.flatnonzero(given)
        rows = rows[positions]
        self._reach(rows)
        repeated = self._repeated(rows, hashes)
        self._remember(rows[~repeated], hashes[~repeated])
        return positions[repeated]

    def gather(self, rows: Ints) -> Rings:
        self._reach(rows)
        return Rings(self._hashes.take(rows, axis=0), self._written.take(rows))

    def restore(self, rows: Ints, packed: Sequence[bytes]) -> None:
        if any(packed):
            self._reach(rows)
            whole = b"".join([hashes.ljust(8 * REMEMBERED_IDS, b"\0") for hashes in packed])
            self._hashes[rows] = np.frombuffer(whole, _DIGEST).reshape(-1, REMEMBERED_IDS)
            self._written[rows] = [len(hashes) // 8 for hashes in packed]

    def wipe(self, rows: list[int]) -> None:
        held = [row for row in rows if row < len(self._written)]
        self._hashes[held], self._written[held] = 0, 0

    def _reach(self, rows: Ints) -> None:
        size = int(rows.max(initial=-1)) + 1
        self._hashes, self._written = grown(self._hashes, size), grown(self._written, size)

    def _repeated(self, rows: Ints, hashes: Array) -> Array:
        # Only a hash that is in its ring or twice in this batch can be a repeat, and few are.
        suspect = np.zeros(len(rows), bool)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            hits = np.flatnonzero(self._hashes.take(rows[part], axis=0) == hashes[part, None])
            suspect[start + hits // REMEMBERED_IDS] = True
        pairs = hashes + rows.astype(_DIGEST)
        ordered = np.sort(pairs)
        suspect |= np.isin(pairs, ordered[1:][ordered[1:] == ordered[:-1]])

        # Whether it is one depends on what has pushed it out since, so those rows go one by one.
        repeated, doubted = np.zeros(len(rows), bool), np.unique(rows[suspect])
        latest = {
            row: deque(np.frombuffer(packed, _DIGEST).tolist(), REMEMBERED_IDS)
            for row, packed in zip(doubted.tolist(), self.gather(doubted).packed(), strict=True)
        }
        at = np.flatnonzero(np.isin(rows, doubted))
        for position, row, digest in zip(at.tolist(), rows[at].tolist(), hashes[at].tolist(), strict=True):
            if digest in latest[row]:
                repeated[position] = True
            else:
                latest[row].append(digest)
        return repeated

    def _remember(self, rows: Ints, hashes: Array) -> None:
        order = grouped(rows)
        rows, hashes, counting = rows[order], hashes[order], np.arange(len(rows))
        numbers = self._written.take(rows) + counting - np.maximum.accumulate(counting * starts_of(rows))
        np.add.at(self._written, rows, 1)
        kept = numbers >= self._written.take(rows) - REMEMBERED_IDS
        self._hashes.put((rows * REMEMBERED_IDS + numbers % REMEMBERED_IDS)[kept], hashes[kept])
