"""An experiment's rows on disk, sorted by serial number, so that one individual's are quick to find."""

import glob
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stream_rita.analysis.export_files import staging
from stream_rita.backends.files.database import database
from stream_rita.core.formats.checkpoint import HEAD

MOST_ROWS = 400  # Of one individual, on their page.


class Row(NamedTuple):
    """One individual in one closed period, as in an export."""

    period: int
    arm: str
    probability: float
    response: float | None
    rank: float | None
    outcomes: int
    reason: str | None


_COLUMNS = ", ".join(Row._fields)
_SOURCE = "read_parquet($source, hive_partitioning = false)"


def index_rows(exported: Path, out: Path) -> None:
    """Takes an export whose ids are serial numbers. Parquet keeps each row group's lowest and highest one."""
    with staging(out) as directory, database(frugal=True) as db:
        db.execute(
            f"COPY (SELECT individual::BIGINT AS serial, {_COLUMNS} FROM {_SOURCE} ORDER BY serial) "
            "TO $out (FORMAT parquet, COMPRESSION zstd)",
            {"source": glob.escape(str(exported)), "out": str(directory / out.name)},
        )


def rows_of(indexed: Path, record: bytes) -> list[Row]:
    """The latest rows of whoever has this record in Redis, with the latest first."""
    serial = int(np.frombuffer(record, HEAD, 1)["serial"][0])
    with database(frugal=True) as db:
        found = db.execute(
            f"SELECT {_COLUMNS} FROM {_SOURCE} WHERE serial = $serial ORDER BY period DESC LIMIT {MOST_ROWS}",
            {"source": glob.escape(str(indexed)), "serial": serial},
        )
        return list(map(Row._make, found.fetchall()))
