"""Records as they come from a topic, in columns."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from stream_rita.core.arrays import Array, Ints, Mask

Topic = Literal["outcomes", "control", "decisions", "periods", "rejected", "journal", "snapshots", "history"]


class Record(NamedTuple):
    partition: int
    offset: int
    timestamp_ms: int
    value: bytes
    stamped: bool = True  # Whether the broker, and not the producer, gave the timestamp.


@dataclass(frozen=True)
class Records:
    partitions: Ints
    offsets: Ints
    timestamps_ms: Ints
    values: Array  # Of bytes; a null value is empty.
    stamped: Mask

    @classmethod
    def of(cls, records: list[Record]) -> Self:
        numbers = np.array([record[:3] for record in records], np.int64).reshape(-1, 3)
        values = np.fromiter((record.value for record in records), object, len(records))
        return cls(
            numbers[:, 0],
            numbers[:, 1],
            numbers[:, 2],
            values,
            np.array([record.stamped for record in records], bool),
        )

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        if len(parts) < 2:
            return parts[0] if parts else cls.of([])
        return cls(*map(np.concatenate, zip(*(part._columns for part in parts), strict=True)))

    @classmethod
    def merge(cls, partitions: list[Self]) -> Self:
        """Interleaves partitions by timestamp, each in its own order even where its clock stepped back."""
        if len(partitions) < 2:
            return cls.join(partitions)
        clock = np.concatenate([np.maximum.accumulate(part.timestamps_ms) for part in partitions])
        return cls.join(partitions)[np.argsort(clock, kind="stable")]

    @property
    def _columns(self) -> tuple[Array, ...]:
        return self.partitions, self.offsets, self.timestamps_ms, self.values, self.stamped

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, which: slice | Array) -> Self:
        return type(self)(*(column[which] for column in self._columns))

    def capped(self, latest_ms: int) -> Self:
        """A producer's clock may be far ahead, so none of the timestamps that producers gave is later."""
        capped = np.where(self.stamped, self.timestamps_ms, np.minimum(self.timestamps_ms, latest_ms))
        return replace(self, timestamps_ms=capped)

    def rows(self) -> list[Record]:
        return list(map(Record, *(column.tolist() for column in self._columns)))
