"""The policy's immediate effect: its responses against those that one arm would have given in that period.

The estimator is doubly robust (Dudík, Langford and Li 2011). Each response is predicted from the same
individual's earlier ones, and the prediction is corrected by the arm's logged probability. A poor
prediction only widens the interval. What an arm does to later periods is left out.
"""

import math

import numpy as np

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.estimates.activity import POLICY
from stream_rita.core.estimates.intervals import FEWEST, Estimate, Noise

# An individual's past is shrunk toward everyone's as if it held this many more responses, all average.
_ABILITY_PRIOR = 1
_ARM_PRIOR = 2


class ImmediateEffect:
    """Sums for each individual of the policy group. Give it the periods in order."""

    def __init__(self, size: int, arm_count: int) -> None:
        self._counts, self._residuals, self._gains = np.zeros((3, arm_count, size))
        self._drawn = np.zeros(size)
        self._level: float | None = None  # The mean response in the last period.
        self._magnitude = 0.0

    def add(self, who: Ints, arms: Ints, probabilities: Floats, responses: Floats) -> None:
        """One period's responses, each with the probability of the arm received. Nobody is in `who` twice."""
        if not len(who):
            return
        self._magnitude = max(self._magnitude, float(np.abs(responses).max()))
        # A response must have no part in its own prediction, so the period's level is that of the others.
        others, count = responses.sum() - responses, len(who) - 1
        if self._level is not None:
            others, count = others + self._level, count + 1
        self._level = float(responses.mean())
        if not count:
            return
        residuals = responses - others / count

        counts, sums = self._counts.take(who, axis=1), self._residuals.take(who, axis=1)
        ability = sums.sum(axis=0) / (counts.sum(axis=0) + _ABILITY_PRIOR)
        drawn = probabilities < 1  # Otherwise no other arm could have been received.
        self._drawn[who] += drawn
        for arm, (own_counts, own_sums) in enumerate(zip(counts, sums, strict=True)):
            predicted, received = (own_sums + _ARM_PRIOR * ability) / (own_counts + _ARM_PRIOR), arms == arm
            self._gains[arm][who] += drawn * (1 - received / probabilities) * (residuals - predicted)
            self._counts[arm][who] = own_counts + received
            self._residuals[arm][who] = own_sums + received * residuals

    def estimates(self) -> list[Estimate | None]:
        """Per response, the policy minus everyone on each arm. None where there is too little to go on."""
        rows = np.flatnonzero(self._drawn)
        return [self._against(arm, rows) for arm in range(len(self._counts))]

    def _against(self, arm: int, rows: Ints) -> Estimate | None:
        if np.count_nonzero(self._counts[arm, rows]) < FEWEST:
            return None
        gains, drawn = self._gains[arm, rows], self._drawn[rows]
        value = float(gains.sum() / drawn.sum())
        noise = Noise.of(POLICY, (gains - value * drawn) / drawn.mean(), self._magnitude)
        return Estimate(value, (noise,)) if noise.sd else None


def contradicts(lasting: Estimate, immediate: Estimate, z: float) -> bool:
    """Whether the holdout's difference in mean response and the immediate effect clearly disagree."""
    lower, higher = sorted((lasting.interval(z), immediate.interval(z)), key=lambda each: each.estimate)
    margin = math.hypot(lower.high - lower.estimate, higher.estimate - higher.low)
    return higher.estimate - lower.estimate > margin
