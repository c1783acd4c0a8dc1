"""Finds the individuals behind the serial numbers of `.history`."""

import numpy as np

from stream_rita.core.arrays import Ints
from stream_rita.core.settings import MOST_SHARDS
from stream_rita.core.state.index import NO_ROW


def serials_from(first_count: int, count: int, shard: int) -> Ints:
    """A serial number is a counter and the shard that gave it out, so none is ever used twice."""
    return (first_count + np.arange(count)) * MOST_SHARDS + shard


class SerialIndex:
    """Holds a table from each shard's counter to a position in the given column of serial numbers."""

    def __init__(self, serials: Ints) -> None:
        counts, shards = np.divmod(serials.astype(np.int64), MOST_SHARDS)
        self._sizes = np.zeros(MOST_SHARDS, np.int64)
        np.maximum.at(self._sizes, shards, counts + 1)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._positions = np.full(self._sizes.sum() + 1, NO_ROW)  # The last place is for unknown serials.
        self._positions[self._starts[shards] + counts] = np.arange(len(serials))

    def find(self, serials: Ints) -> Ints:
        """NO_ROW stands for someone who was forgotten, or who came later."""
        counts, shards = np.divmod(serials.astype(np.int64), MOST_SHARDS)
        places = np.where(counts < self._sizes[shards], self._starts[shards] + counts, -1)
        return self._positions[places]
