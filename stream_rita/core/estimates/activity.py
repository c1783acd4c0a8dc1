"""What each individual did in an experiment, summed from its periods. Groups are compared on these sums."""

from collections.abc import Sequence

import numpy as np

from stream_rita.core.arrays import Array, Floats, Ints, grown

POLICY = -1  # As a group. A holdout member's group is the number of their arm.
NO_GROUP = -2  # Held out on an arm that was later removed.


class Activity:
    """A column for each sum, and a row for each individual. Give it the periods in order."""

    def __init__(self, measure: str, groups: Ints, joined: Ints) -> None:
        """`joined` is the period in which each individual enrolled."""
        self.measure, self.groups, self.joined = measure, groups, joined
        size = len(groups)
        # For each individual, in proportion to one over the probability of their group when they joined.
        self.weights: Floats = np.ones(size)
        self.total: Floats = np.zeros(size)  # Of the values of all outcomes.
        self.outcomes: Floats = np.zeros(size)
        self.responses: Floats = np.zeros(size)  # How many periods had a response.
        self.response_total: Floats = np.zeros(size)
        self.active: Floats = np.zeros(size)  # How many periods they took part in.
        self.uncredited_periods: Floats = np.zeros(size)  # Periods with only uncredited outcomes.
        self.last_active: Ints = np.zeros(size, np.int64)  # Their last active period, or 0.

    def make_room(self, size: int) -> None:
        """Lengthens every column with zeros, to at least this many rows."""
        vars(self).update(
            {name: grown(column, size) for name, column in vars(self).items() if name != "measure"}
        )

    def of_other_metric(self, measure: str, total: Floats, outcomes: Array) -> "Activity":
        """The same individuals in a metric that is known only by its totals. Each gives one response."""
        other = Activity(measure, self.groups, self.joined)
        other.weights, other.last_active = self.weights, self.last_active
        other.complete(total, outcomes, self.last_active)
        return other

    def weigh(self, offers: Sequence[tuple[int, int | None]]) -> None:
        """Sets `weights`, given the periods in which each arm was first on offer and was removed.

        The holdout is split over the arms on offer. So each arm gets fewer of those who join while there are
        many arms, and each of them must count for more.
        """
        on_offer = np.sum(
            [(self.joined >= first) & (self.joined < (last or np.inf)) for first, last in offers], 0
        )
        self.weights = np.where(self.groups == POLICY, 1.0, np.maximum(on_offer, 1))

    def add(self, period: int, who: Ints, responses: Floats, outcomes: Array | int = 1) -> None:
        """One period's responses, and how many outcomes made each. Nobody is in `who` twice."""
        self.total[who] += responses * outcomes if self.measure == "mean" else responses
        self.outcomes[who] += outcomes
        self.responses[who] += 1
        self.response_total[who] += responses
        if self.measure == "sum":
            # Apps send a 0 on delivery, also to those who have left. So a 0 only counts as taking part
            # once something else follows it.
            who = who[responses != 0]
        self.active[who], self.last_active[who] = self.responses[who], period

    def complete(self, total: Floats, outcomes: Array, last_period: Ints) -> None:
        """Adds the uncredited outcomes, given everyone's total and count over all valid outcomes.

        Mostly those who switch arms have uncredited outcomes, so leaving them out would flatter a policy.
        `last_period` is that of the last outcome, or 0 where it is not known. No column is changed in place,
        so calling this on a shallow copy leaves the original able to take more periods.
        """
        # Their periods are not known, so they are taken to come at the individual's usual number a period.
        self.uncredited_periods = (outcomes - self.outcomes) * self.responses / np.maximum(self.outcomes, 1)
        unseen = (self.responses == 0) & (outcomes > 0)
        self.responses = np.where(unseen, 1, self.responses)
        if self.measure == "mean":
            # The other outcomes count toward an individual's mean by their share of all outcomes.
            credited = self.outcomes * self.response_total + self.responses * (total - self.total)
            self.response_total = credited / np.maximum(outcomes, 1)
        else:
            self.response_total = total
        self.active = np.where(unseen & ((total != 0) | (self.measure != "sum")), 1, self.active)
        if self.measure != "sum":
            self.last_active = np.where(last_period > 0, last_period, self.last_active)
        self.total, self.outcomes = total, outcomes.astype(np.float64)
