"""A table in numpy columns, which grows at its end and fills its holes from there."""

from collections.abc import Sequence

import numpy as np

from stream_rita.core.arrays import Array, Columns, Ints, grown


class Rows:
    """Index it by name for a column. The first `size` rows are in use, and the rest are zeros."""

    def __init__(self, columns: Columns) -> None:
        self._columns, self.size = columns, 0

    def __getitem__(self, name: str) -> Array:
        return self._columns[name]

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __len__(self) -> int:
        return self.size

    @property
    def everyone(self) -> Ints:
        return np.arange(self.size)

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

    def reserve(self, size: int) -> None:
        for name, column in self._columns.items():
            self._columns[name] = grown(column, size)

    def _add_rows(self, count: int) -> slice:
        start, self.size = self.size, self.size + count
        self.reserve(self.size)
        return slice(start, self.size)

    def _moves(self, leaving: Ints) -> tuple[Ints, Ints]:
        """The holes that these rows leave, and the last rows, which fill them."""
        size = self.size - len(leaving)
        return leaving[leaving < size], np.setdiff1d(np.arange(size, self.size), leaving)

    def _move(self, holes: Ints, movers: Ints, size: int) -> None:
        for column in self._columns.values():
            column[holes] = column[movers]
            column[size : self.size] = 0
        self.size = size
