"""What the pooled policy remembers of each individual, and what it estimates from that."""

from typing import NamedTuple, Self

import numpy as np

from stream_rita.core.arrays import Columns, Floats, Ints
from stream_rita.core.policies.base import Cohort
from stream_rita.core.policies.pooled.algebra import cells_of, total
from stream_rita.core.policies.pooled.model import ABILITY, DRIFT, LEVEL, NOISE, Model

# An upheaval is a period in which everyone's effects change at once.
UPHEAVAL_VARIANCES = 16.0  # It adds this multiple of the effects' variance to older memory.


class Memory(NamedTuple):
    """Holds the policy's stored columns, as tables."""

    weight: Floats  # How many responses the mean was worth, when the arm was last tried.
    mean: Floats
    tried_in: Floats  # The period in which it was last tried.

    @classmethod
    def of(cls, columns: Columns) -> Self:
        return cls(*(columns[name].T.astype(np.float64, order="C") for name in cls._fields))


class Posterior:
    """Holds each individual's estimated score on each arm in one period, and how uncertain it is."""

    def __init__(self, model: Model, memory: Memory, period: int | Floats) -> None:
        self.noise, effect_variances = model.variance(NOISE), model.effect_variances
        # Effects drift, so the older a mean is, the more variance is added to it.
        staleness = model.variance(DRIFT) * (period - memory.tried_in)
        if model.upheaval:
            staleness += (memory.tried_in < model.upheaval) * (UPHEAVAL_VARIANCES * effect_variances)
        self.precisions = memory.weight / (self.noise + memory.weight * staleness)
        # How far each estimate moves from the arm's own mean toward the individual's ability.
        self._shrinkage = 1 / (1 + self.precisions * effect_variances)
        on_ability = self.precisions * self._shrinkage
        self._ability_variance = 1 / (1 / model.variance(ABILITY) + total(on_ability))
        ability = self._ability_variance * total(on_ability * memory.mean)
        self.expected = memory.mean + self._shrinkage * (ability - memory.mean) + model.means[:, None]
        self.variances = self._shrinkage * effect_variances  # Given the ability.

    def predict(self, cells: Ints) -> tuple[Floats, Floats]:
        """The mean and variance of each individual's next score, less the level."""
        shrinkage = self._shrinkage.take(cells)
        variances = self.variances.take(cells) + shrinkage * shrinkage * self._ability_variance
        return self.expected.take(cells), variances + self.noise


def remember(model: Model, memory: Memory, cohort: Cohort) -> None:
    """Adds each score to the mean of the arm that it came from."""
    posterior, cells = Posterior(model, memory, cohort.period), cells_of(cohort.arms)
    predicted, variances = posterior.predict(cells)
    errors = model.in_units(cohort.scores) - model.parameters[LEVEL] - predicted
    errors, kept = model.clipped(errors, variances)
    own = predicted + errors - model.means.take(cohort.arms)
    weight, mean = posterior.precisions.take(cells) * posterior.noise + 1, memory.mean.take(cells)
    memory.mean.put(cells, mean + (own - mean) / weight)
    # A clipped score is a fluke or a real change. A lower weight lets the next responses tell which.
    memory.weight.put(cells, weight * np.maximum(kept, 0.5))
    memory.tried_in.put(cells, cohort.period)
