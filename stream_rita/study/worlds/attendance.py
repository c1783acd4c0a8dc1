"""A fixed record of who responds when, such as a real log gives."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stream_rita.core.arrays import Ints, Mask


@dataclass(frozen=True, eq=False)
class Attendance:
    """Who responds in each period. Individuals are numbered in the order in which they first do."""

    present: list[Ints]  # For each period, those who respond, ascending.
    original: Ints  # Each individual's number in the source, before renumbering.

    @classmethod
    def of(cls, who: Ints, periods: Ints, last_period: int = 0) -> Self:
        """From pairs of an individual's number and a period, which counts from 1. Pairs may repeat."""
        order = np.argsort(periods, kind="stable")
        given, first, inverse = np.unique(who[order], return_index=True, return_inverse=True)
        arrival = np.argsort(first)
        starts = np.searchsorted(periods[order], np.arange(2, max(periods.max(), last_period) + 1))
        parts = np.split(np.argsort(arrival)[inverse], starts)
        return cls([np.unique(part) for part in parts], given[arrival])

    @classmethod
    def from_matrix(cls, present: Mask) -> Self:
        """From a table with a row for each period and a column for each individual."""
        periods, who = np.nonzero(present)
        return cls.of(who, periods + 1, len(present))

    def repeated(self, copies: int) -> Self:
        """With each individual replaced by this many, who have consecutive numbers and come together."""
        present: list[Ints] = [(each[:, None] * copies + np.arange(copies)).ravel() for each in self.present]
        return type(self)(present, self.original.repeat(copies))
