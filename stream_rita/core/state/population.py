"""One shard's individuals: what all experiments share of each, in a row of numpy columns."""

import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Ints
from stream_rita.core.state.index import RowIndex
from stream_rita.core.state.rows import Rows

_CHUNK = 65_536


class Population(Rows):
    """Holds each individual's id, serial number, recent event ids and attributes, and the tombstones."""

    def __init__(self, salt: str) -> None:
        kinds = {"individual": object, "ids": object, "serial": np.uint64, "changed": bool}
        super().__init__({name: np.zeros(0, kind) for name, kind in kinds.items()})
        self.salt = salt
        self._index, self._indexed = RowIndex(), 0  # Later rows are indexed at the next `find`.
        self.attributes: dict[int, bytes] = {}  # By row, as JSON.
        self.tombstones: dict[bytes, int] = {}  # The Kafka timestamp of each forget, by hash.
        # With the `changed` column, these say what the next checkpoint has to write.
        self.removed: set[str] = set()
        self.changed_tombstones: set[bytes] = set()

    def find(self, individuals: list[str]) -> Ints:
        """Their rows, with NO_ROW for those who have none."""
        if self._indexed < self.size:
            self._index.reserve(self.size - self._indexed)
            for start in range(self._indexed, self.size, _CHUNK):
                rows = np.arange(start, min(start + _CHUNK, self.size))
                self._index.add(self["individual"][rows].tolist(), rows)
            self._indexed = self.size
        return self._index.find(individuals, self["individual"])

    def extend(self, individuals: list[str]) -> Ints:
        """Adds blank rows at the end."""
        added = self._add_rows(len(individuals))
        self["individual"][added], self["ids"][added] = individuals, b""
        return np.arange(added.start, added.stop)

    def bury(self, individual: str, timestamp_ms: int) -> None:
        """Leaves a tombstone. The caller removes the individual's row."""
        tombstone = draws.tombstone_of(self.salt, individual)
        self.tombstones[tombstone] = max(timestamp_ms, self.tombstones.get(tombstone, 0))
        self.changed_tombstones.add(tombstone)

    def may_enter(self, individual: str, enrolled_at_ms: int | None) -> bool:
        """False for someone forgotten, unless they enrol again, which lifts the tombstone.

        An enrolment older than the forget can be read after it from another partition, and lifts nothing.
        """
        if not self.tombstones:
            return True
        tombstone = draws.tombstone_of(self.salt, individual)
        if tombstone not in self.tombstones:
            return True
        if enrolled_at_ms is None or enrolled_at_ms < self.tombstones[tombstone]:
            return False
        del self.tombstones[tombstone]
        self.changed_tombstones.add(tombstone)
        return True

    def remove(self, rows: list[int]) -> tuple[Ints, Ints]:
        """Frees these rows by moving the last ones into their places. Returns the places, and who moved."""
        leaving = np.array(rows, np.int64)
        holes, movers = self._moves(leaving)
        individuals, vacated = self["individual"], np.concatenate((leaving, movers))
        self.removed.update(individuals[leaving])
        vacated = vacated[vacated < self._indexed]
        self._index.remove(individuals[vacated].tolist(), vacated)
        self._move(holes, movers, self.size - len(rows))
        for row in rows:
            self.attributes.pop(row, None)
        for hole, mover in zip(holes.tolist(), movers.tolist(), strict=True):
            if mover in self.attributes:
                self.attributes[hole] = self.attributes.pop(mover)
        self._indexed = min(self._indexed, self.size)
        refilled = holes[holes < self._indexed]
        self._index.add(individuals[refilled].tolist(), refilled)
        return holes, movers
