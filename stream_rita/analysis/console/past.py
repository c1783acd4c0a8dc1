"""One individual's closed periods, for their page."""

import math
from typing import NamedTuple

import numpy as np

from stream_rita.analysis.row_files import RowFiles
from stream_rita.analysis.rows import spelled
from stream_rita.core.formats.checkpoint import HEAD

MOST_PERIODS = 400


class Row(NamedTuple):
    """One individual in one closed period, as in an export."""

    period: int
    arm: str
    probability: float
    response: float | None
    rank: float | None
    outcomes: int
    reason: str | None


def rows_of(files: RowFiles, record: bytes, arms: tuple[str, ...], latest: int) -> list[Row]:
    """The rows of whoever has this record in Redis, from the period `latest` backwards."""
    serial, names, found = int(np.frombuffer(record, HEAD, 1)["serial"][0]), np.array(arms, object), []
    for period, row in files.rows_of(serial, range(latest, latest - MOST_PERIODS, -1)):
        columns = spelled({name: row[name] for name in row.dtype.names or ()}, names)
        values = (columns[name].item() for name in Row._fields[1:])
        found.append(Row._make([period, *(None if _is_nan(value) else value for value in values)]))
    return found


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)
