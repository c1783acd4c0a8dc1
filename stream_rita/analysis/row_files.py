"""An experiment's rows on disk, for a live report and for the console. They have serial numbers, and no ids.

Each closed period has one file. A closed period's rows never change, so a later read only adds files.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from stream_rita.analysis.export_files import regrouped
from stream_rita.analysis.rows import RowBuilder
from stream_rita.core.arrays import Array, Columns, grouped, runs_of
from stream_rita.core.formats.history import Block
from stream_rita.runtime.scratch import writing_in

_ROW = np.dtype(
    [
        ("serial", "i8"),
        ("response", "f8"),
        ("rank", "f4"),
        ("outcomes", "u4"),
        ("ppm", "u4"),
        ("decided_in", "u4"),
        ("arm", "u1"),
        ("reason", "u1"),
    ]
)
_BUILT = ["who", "period", *(name for name in _ROW.names or () if name != "serial")]


class RowFiles:
    """Holds a folder with the rows of every period before `open_period`, each sorted by serial number."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.open_period = folder, 1

    def extend(self, builder: RowBuilder, history: Iterable[Block], open_period: int) -> None:
        """Adds the periods up to `open_period`. The history need not have those that are here already."""
        periods = range(self.open_period, open_period)
        with writing_in(self._folder):
            self._folder.mkdir(exist_ok=True)
            if self.open_period > 1:
                with np.load(self._state_path(self.open_period)) as state:
                    builder.resume(dict(state), self.open_period)
            for period in periods:
                self._unsorted_path(period).write_bytes(b"")
            for rows in regrouped(builder.rows(history), _BUILT):
                self._append(rows, builder.state["serial"])
            for period in periods:
                self._sort(period)
            if periods:
                np.savez(self._state_path(open_period), **builder.state)  # type: ignore[arg-type]
            # The state that this started from stays, because the caller may fail and start from it again.
            needed = {self._state_path(self.open_period), self._state_path(open_period)}
            for path in set(self._folder.glob("*.npz")) - needed:
                path.unlink()
        self.open_period = open_period

    def periods(self) -> Iterator[tuple[int, Array]]:
        """The rows stay on disk, and are read as they are used."""
        for period in range(1, self.open_period):
            yield period, self._mapped(period)

    def rows_of(self, serial: int, periods: range) -> Iterator[tuple[int, Array]]:
        """One individual's row in each of these periods, where they have one."""
        for period in (period for period in periods if 1 <= period < self.open_period):
            rows = self._mapped(period)
            at = bisect_left(rows["serial"], serial)  # numpy's own search would first copy the column.
            if at < len(rows) and rows["serial"][at] == serial:
                yield period, rows[at : at + 1].copy()

    def _append(self, rows: Columns, serials: Array) -> None:
        table = np.empty(len(rows["who"]), _ROW)
        if not len(table):
            return
        table["serial"] = serials[rows["who"]]
        for name in _BUILT[2:]:
            table[name] = rows[name]
        order = grouped(rows["period"])
        table, periods = table.take(order), rows["period"][order]
        for run in runs_of(periods):
            with self._unsorted_path(periods[run.start]).open("ab") as file:
                file.write(table[run].data)

    def _sort(self, period: int) -> None:
        """A page that reads the period meanwhile never sees part of a file."""
        path = self._unsorted_path(period)
        table = np.fromfile(path, _ROW)
        if (np.diff(table["serial"]) < 0).any():
            path.write_bytes(table.take(np.argsort(table["serial"])).data)
        path.replace(self._folder / str(period))

    def _mapped(self, period: int) -> Array:
        path = self._folder / str(period)
        return np.asarray(np.memmap(path, _ROW, "r")) if path.stat().st_size else np.zeros(0, _ROW)

    def _unsorted_path(self, period: int) -> Path:
        return self._folder / f"{period}.unsorted"

    def _state_path(self, period: int) -> Path:
        return self._folder / f"{period}.npz"
