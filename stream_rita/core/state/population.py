"""One shard's individuals: a row each, in numpy columns."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Array, Columns, Ints, grown
from stream_rita.core.policies import load_policy
from stream_rita.core.settings import Experiment
from stream_rita.core.state.index import RowIndex


class Reason(IntEnum):
    """Why an individual is on their arm. The numbers are stored format."""

    enrolled = 0
    policy = 1
    caliper = 2
    unranked = 3
    holdout = 4
    paused = 5
    discarded = 6
    override = 7
    released = 8
    ended = 9


def record_layout(experiment: Experiment) -> np.dtype[np.void]:
    """One individual, as stored in Redis."""
    level = [("level", "<f8"), ("level_at_s", "<f8")] if experiment.measure == "level" else []
    return np.dtype(
        [
            ("version", "u1"),
            # The current decision. Lookups read the record up to `ppm`, which no format may move.
            ("arm", "u1"),
            ("reason", "u1"),
            ("period", "<u4"),
            ("ppm", "<u4", len(experiment.arms)),
            ("switched_at_s", "<f8"),
            # What led to it. NaN where there was no response or no rank.
            ("previous_arm", "u1"),
            ("response", "<f8"),
            ("rank", "<f4"),
            # The open period.
            ("total", "<f8"),
            ("count", "<u4"),
            ("uncredited_total", "<f8"),
            ("uncredited_count", "<u4"),
            # Closed periods, credited or not.
            ("lifetime_total", "<f8"),
            ("lifetime_count", "<u4"),
            ("lifetime_uncredited", "<u4"),
            ("first_period", "<u4"),
            ("last_period", "<u4"),  # The last period with a valid outcome, or 0.
            *level,
            *load_policy(experiment).columns(),
            ("serial", "<u8"),  # Stands for the individual in `.history`.
        ]
    )


class Population:
    """A column for each field of the record, and a few that only memory holds. Index it by field name.

    The individuals fill the first `size` rows, and the columns run on past them in zeros.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.salt = experiment.salt
        self.layout = record_layout(experiment)
        self.memory_fields: list[str] = [column[0] for column in load_policy(experiment).columns()]
        self.size = 0
        self._index, self._indexed = RowIndex(), 0  # Later rows are indexed at the next `find`.
        self.attributes: dict[int, bytes] = {}  # By row, as JSON.
        self.tombstones: dict[bytes, int] = {}  # The Kafka timestamp of each forget, by hash.
        # With the `changed` column, these say what the next checkpoint has to write.
        self.removed: set[str] = set()
        self.changed_tombstones: set[bytes] = set()
        self._columns: Columns = {name: np.zeros(0, self.layout[name]) for name in self.layout.names or ()}
        self._columns |= {"individual": np.zeros(0, object), "ids": np.zeros(0, object)}
        self._columns |= {"seed": np.zeros(0, np.uint64), "changed": np.zeros(0, bool)}

    def __getitem__(self, name: str) -> Array:
        return self._columns[name]

    def __len__(self) -> int:
        return self.size

    @property
    def everyone(self) -> Ints:
        return np.arange(self.size)

    def find(self, individuals: list[str]) -> Ints:
        """Their rows, with NO_ROW for those who are not enrolled."""
        if self._indexed < self.size:
            rows, self._indexed = np.arange(self._indexed, self.size), self.size
            self._index.add(self["individual"][rows].tolist(), rows)
        return self._index.find(individuals, self["individual"])

    def where(self, name: str, value: int = True) -> Ints:
        return np.flatnonzero(self[name][: self.size] == value)

    def gather(self, names: Sequence[str], rows: Ints) -> Columns:
        return {name: self[name].take(rows, axis=0) for name in names}

    def scatter(self, columns: Columns, rows: Ints) -> None:
        for name, values in columns.items():
            column = self[name]
            if column.ndim == 1:
                column[rows] = values
            else:  # Whole rows move several times faster as one opaque item each.
                item = f"V{column.strides[0]}"
                column.view(item)[rows, 0] = np.ascontiguousarray(values, column.dtype).view(item)[:, 0]

    def extend(self, individuals: list[str], seeds: Array | None = None) -> Ints:
        """Adds blank rows at the end. Pass the individuals' seeds if they are already known."""
        start, self.size = self.size, self.size + len(individuals)
        self.reserve(self.size)
        added = slice(start, self.size)
        self["individual"][added], self["ids"][added] = individuals, b""
        self["seed"][added] = draws.seeds_of(self.salt, individuals) if seeds is None else seeds
        return np.arange(start, self.size)

    def reserve(self, size: int) -> None:
        for name, column in self._columns.items():
            self._columns[name] = grown(column, size)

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

    def remove(self, rows: list[int]) -> None:
        """Frees these rows by moving the last ones into their places, so other row numbers may change."""
        leaving, size = np.array(rows, np.int64), self.size - len(rows)
        holes, movers = leaving[leaving < size], np.setdiff1d(np.arange(size, self.size), leaving)
        individuals, vacated = self["individual"], np.concatenate((leaving, movers))
        self.removed.update(individuals[leaving])
        vacated = vacated[vacated < self._indexed]
        self._index.remove(individuals[vacated].tolist(), vacated)
        for column in self._columns.values():
            column[holes] = column[movers]
            column[size : self.size] = 0
        for row in rows:
            self.attributes.pop(row, None)
        for hole, mover in zip(holes.tolist(), movers.tolist(), strict=True):
            if mover in self.attributes:
                self.attributes[hole] = self.attributes.pop(mover)
        self.size, self._indexed = size, min(self._indexed, size)
        refilled = holes[holes < self._indexed]
        self._index.add(individuals[refilled].tolist(), refilled)
