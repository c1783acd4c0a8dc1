"""Keeps some rows of a table as they were, for another thread to read while the table goes on changing."""

import threading
from collections.abc import Collection

import numpy as np

from stream_rita.core.arrays import Array, Columns, Ints


class FrozenRows:
    """Holds a copy of the columns that change all the time, and shares the others with the table.

    A copy of everything would double a worker's memory after each close. The table must call `save` before
    it changes anything in a shared column.
    """

    def __init__(self, columns: Columns, changing: Collection[str], rows: Ints) -> None:
        self._rows, self._lock = rows, threading.Lock()
        self._shared = {name: column for name, column in columns.items() if name not in changing}
        self._copied = {name: _copy(column, rows) for name, column in columns.items() if name in changing}
        # The rows that `save` was called for, by their places in `rows`, and their shared columns then.
        self._saved_at: Ints = np.zeros(0, np.int64)
        self._saved = self._gather(self._saved_at)

    def read(self, part: slice) -> Columns:
        """Takes places in the `rows` that it was made with."""
        with self._lock:
            found = self._gather(part)
            saved = np.flatnonzero((self._saved_at >= part.start) & (self._saved_at < part.stop))
            for name, column in found.items() if len(saved) else ():
                column[self._saved_at[saved] - part.start] = self._saved[name][saved]
            return found | {name: column[part] for name, column in self._copied.items()}

    def save(self, rows: Ints | None = None) -> None:
        """Copies these rows of the shared columns, or all of them."""
        if not self._shared:
            return
        if rows is None:
            everything = self.read(slice(0, len(self._rows)))
            with self._lock:
                self._copied, self._shared = everything, {}
            return
        places = np.setdiff1d(np.flatnonzero(np.isin(self._rows, rows)), self._saved_at)
        more = self._gather(places)
        with self._lock:
            self._saved_at = np.concatenate((self._saved_at, places))
            self._saved = {name: np.concatenate((self._saved[name], more[name])) for name in more}

    def _gather(self, places: slice | Ints) -> Columns:
        rows = self._rows[places].astype(np.intp)
        return {name: column.take(rows, axis=0) for name, column in self._shared.items()}


def _copy(column: Array, rows: Ints) -> Array:
    """A close leaves most of these columns empty, and then one zero stands for all of a column's rows."""
    copy = column.take(rows, axis=0)
    return copy if copy.view(np.uint8).any() else np.broadcast_to(copy.dtype.type(0), copy.shape)
