"""The records of `.history`: every decision, and each period's totals, in columns.

It never expires, so it names nobody. An individual appears under a serial number, which only their live
record links to their id. Reading the partitions one after another gives each individual's records in order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np

from stream_rita.core.arrays import Columns
from stream_rita.core.draws import CERTAIN
from stream_rita.core.formats.packing import PIECE_BYTES, Table, from_table, pack, to_table, unpack

UNKNOWN_REASON = 255  # Of a decision that an upgrade knows only from the one after it.


class _Block(msgspec.Struct):
    experiment: str
    period: int
    table: Table  # A row for each individual, with `serial` among its columns.

    @property
    def columns(self) -> Columns:
        return from_table(self.table)


class DecisionBlock(_Block, tag=0):
    """Decisions that hold from `period`: `arm`, `reason`, and `ppm` with a column for each arm."""

    @property
    def columns(self) -> Columns:
        """The last arm's probability is not stored, as it follows from the others."""
        stored = from_table(self.table)
        ppm = stored["ppm"].astype(np.uint32)
        return stored | {"ppm": np.column_stack((ppm, CERTAIN - ppm.sum(axis=1, dtype=np.uint32)))}


class TotalsBlock(_Block, tag=1):
    """What `period` brought: `total`, `count`, `uncredited_total`, `uncredited_count` and `rank`.

    The rank is NaN for anyone who was not ranked. A guardrail has only `total` and `count`.
    """

    metric: str
    # That of the period's summary; "ending" for the part of a period before `end`, which makes no response;
    # or "upgraded" for a period from format 1 that was not discarded.
    status: str


class MembersBlock(_Block, tag=2):
    """Every stored column of an experiment's members, as it was removed from the project."""


Block = DecisionBlock | TotalsBlock | MembersBlock


@dataclass(frozen=True)
class History:
    """Columns on their way to `.history`. Packing waits until someone asks, as a recovery never does."""

    empty: Block  # Says what the columns are.
    columns: Columns

    @classmethod
    def of_decisions(cls, experiment: str, period: int, columns: Columns) -> Self:
        return cls(DecisionBlock(experiment, period, {}), columns | {"ppm": columns["ppm"][:, :-1]})

    @classmethod
    def of_totals(cls, experiment: str, period: int, metric: str, status: str, columns: Columns) -> Self:
        return cls(TotalsBlock(experiment, period, {}, metric, status), columns)

    @classmethod
    def of_members(cls, experiment: str, period: int, columns: Columns) -> Self:
        return cls(MembersBlock(experiment, period, {}), columns)

    def encode(self) -> Iterator[bytes]:
        rows = PIECE_BYTES // max(sum(column[:1].nbytes for column in self.columns.values()), 64)
        for start in range(0, len(self.columns["serial"]), rows):
            part = {name: column[start : start + rows] for name, column in self.columns.items()}
            yield pack(msgspec.structs.replace(self.empty, table=to_table(part)))


def unpack_block(packed: bytes) -> Block:
    block: Block = unpack(packed, Block, "A record of the history")
    return block
