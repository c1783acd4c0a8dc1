"""The numpy columns that the core passes around, and what several modules do with them."""

from collections.abc import Iterator
from itertools import pairwise, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Columns = dict[str, Array]


def grown(column: Array, size: int) -> Array:
    """The column with room for this many rows. New ones are zeros, which take no memory until written."""
    if size <= len(column):
        return column
    larger = np.zeros((size * 3 // 2, *column.shape[1:]), column.dtype)
    larger[: len(column)] = column
    return larger


def sizes_of(payloads: list[bytes]) -> Ints:
    return np.fromiter(map(len, payloads), np.int64, len(payloads))


def grouped(rows: Ints) -> Ints:
    """A stable `argsort`. Sorting row and position as one number is several times faster."""
    return np.sort(rows.astype(np.int64) << 32 | np.arange(len(rows))) & 0xFFFFFFFF


def slices(size: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def starts_of(rows: Ints) -> Mask:
    """Where each run of equal rows begins."""
    starts = np.ones(len(rows), bool)
    starts[1:] = rows[1:] != rows[:-1]
    return starts


def runs_of(values: Ints) -> Iterator[slice]:
    """Each run of equal values."""
    return starmap(slice, pairwise([*np.flatnonzero(starts_of(values)).tolist(), len(values)]))


def positions_by_group(groups: Ints) -> list[Ints]:
    """The positions that hold each different number, from the lowest number to the highest."""
    order = grouped(groups)
    return [order[run] for run in runs_of(groups[order])]
