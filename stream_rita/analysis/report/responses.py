"""Sums the responses outside the holdout, by individual and by period."""

import numpy as np

from stream_rita.core.arrays import Array, Columns, Ints, grouped, starts_of
from stream_rita.core.closing.summary import PROBABILITY_BINS

NO_ARM = -1


class ResponseSums:
    """Holds sums that do not grow with the number of responses. Give it an `Evidence`'s batches in order."""

    def __init__(self, size: int, arm_count: int, all_arm_count: int) -> None:
        """`all_arm_count` includes the arms that were removed."""
        self._all_arm_count = all_arm_count
        # These three are what `arm_effects` takes. A probability of 1 allowed no other arm, and is left out.
        self.counts = np.zeros(size)
        self.weights, self.totals = np.zeros((2, size, arm_count))
        self.not_drawn = 0  # How many comparable responses had a probability of 1.
        self.ranked_arms = np.full(size, NO_ARM, np.int8)  # Each individual's when they were last ranked.
        self._last_arms = np.full(size, NO_ARM, np.int8)
        self._by_period: list[Columns] = []

    def add(self, rows: Columns) -> None:
        if not len(rows["who"]):
            return
        self._add_draws(rows)
        starts = starts_of(rows["period"])
        at, count = starts.cumsum() - 1, int(np.count_nonzero(starts))
        arms, before = rows["arm"], self._arms_before(rows["who"], rows["arm"])
        if "ranked" in rows:
            self.ranked_arms.put(rows["who"][rows["ranked"]], arms[rows["ranked"]])  # The last one stays.
        # With two arms, one probability gives the other, so all can be shown as that of the first.
        shown = rows["probability"]
        if self._all_arm_count == 2:
            shown = np.where(arms == 0, shown, 1 - shown)
        tenths = np.minimum((shown * PROBABILITY_BINS).round(6).astype(np.int64), PROBABILITY_BINS - 1)

        def table(column: Array, width: int) -> Ints:
            return np.bincount(at * width + column, minlength=count * width).reshape(count, width)

        self._by_period.append(
            {
                "period": rows["period"][starts],
                "arms": table(arms, self._all_arm_count),
                "tenths": table(tenths, PROBABILITY_BINS),
                "followed": table(before != NO_ARM, 2)[:, 1],
                "switched": table((before != NO_ARM) & (before != arms), 2)[:, 1],
            }
        )

    def by_period(self, name: str) -> Array:
        """A row for each period with a response: the `period`, or one of its counts of responses.

        `arms` and `tenths` (of probability) have a column for each. `followed` counts the responses that
        came after another of the same individual, and `switched` those of them on another arm.
        """
        empty = np.zeros(
            {"arms": (0, self._all_arm_count), "tenths": (0, PROBABILITY_BINS)}.get(name, 0), int
        )
        return np.concatenate([empty, *(part[name] for part in self._by_period)])

    def _add_draws(self, rows: Columns) -> None:
        drawn = np.flatnonzero(rows["comparable"] & (rows["probability"] < 1))
        self.not_drawn += int(np.count_nonzero(rows["comparable"])) - len(drawn)
        who, probabilities = rows["who"][drawn], rows["probability"][drawn]
        cells = who * self.weights.shape[1] + rows["arm"][drawn]
        np.add.at(self.counts, who, 1.0)
        np.add.at(self.weights.reshape(-1), cells, 1 / probabilities)
        np.add.at(self.totals.reshape(-1), cells, rows["response"][drawn] / probabilities)

    def _arms_before(self, who: Ints, arms: Ints) -> Ints:
        """For each response, the arm of the same individual's response before it."""
        order = grouped(who)
        who, arms, before = who[order], arms[order], np.empty(len(who), np.int8)
        before[order] = np.where(starts_of(who), self._last_arms[who], np.roll(arms, 1))
        self._last_arms.put(who, arms)
        return before
