"""What the pooled policy remembers of each individual, and what it estimates from that."""

from typing import NamedTuple, Self

import numpy as np

from stream_rita.core.arrays import Columns, Floats, Ints
from stream_rita.core.policies.pooled.algebra import cells_of, total
from stream_rita.core.policies.pooled.model import Model

# An upheaval is a period in which everyone's effects change at once.
UPHEAVAL_VARIANCES = 16.0  # It adds this multiple of the effects' variance to older memory.


class Memory(NamedTuple):
    """Holds the policy's stored columns, as tables."""

    weight: Floats  # How many responses the mean was worth, when the arm was last tried.
    mean: Floats
    tried_in: Floats  # The period in which it was last tried.

    @classmethod
    def of(cls, columns: Columns, runs: int) -> Self:
        tables = (columns[name].T.astype(np.float64, order="C") for name in cls._fields)
        return cls(*(table.reshape(len(table), runs, -1) for table in tables))


class Scored(NamedTuple):
    """Holds a `Cohort` as tables, with its scores in the model's units."""

    period: int
    arms: Ints
    scores: Floats
    memory: Memory
    offsets: Floats | None


class Posterior:
    """Holds each individual's estimated score on each arm in one period, and how uncertain it is.

    `offsets` are what their attributes add. The remembered means include that part, so they stay valid when
    the offsets are fitted again.
    """

    def __init__(self, model: Model, memory: Memory, period: int | Floats, offsets: Floats | None) -> None:
        self.noise, ability_variance, drift, effect_variances = model.variances()
        # Effects drift, so the older a mean is, the more variance is added to it.
        staleness = drift * (period - memory.tried_in)
        if model.upheaval.any():
            staleness += (memory.tried_in < model.upheaval) * (UPHEAVAL_VARIANCES * effect_variances)
        self.precisions = memory.weight / (self.noise + memory.weight * staleness)
        # How far each estimate moves from the arm's own mean toward the individual's ability.
        self._shrinkage = 1 / (1 + self.precisions * effect_variances)
        self._on_ability = on_ability = self.precisions * self._shrinkage
        self._ability_variance = 1 / (1 / ability_variance + total(on_ability))
        own = memory.mean if offsets is None else memory.mean - offsets
        ability = self._ability_variance * total(on_ability * own)
        self.expected = memory.mean + self._shrinkage * (ability - own) + model.means
        self.variances = self._shrinkage * effect_variances  # Given the ability.

    def predict(self, cells: Ints) -> tuple[Floats, Floats]:
        """The mean and variance of each individual's next score, less the level."""
        shrinkage = self._shrinkage.take(cells)
        variances = self.variances.take(cells) + shrinkage * shrinkage * self._ability_variance
        return self.expected.take(cells), variances + self.noise

    def slopes(self, cells: Ints) -> Floats:
        """How far each prediction moves with the offset of each arm."""
        shrinkage = self._shrinkage.take(cells)
        slopes = -shrinkage * self._ability_variance * self._on_ability
        slopes.put(cells, slopes.take(cells) + shrinkage)
        return slopes

    def own_weights(self) -> Floats:
        """The share of each estimate that rests on the individual's own responses."""
        return 1 - self._shrinkage * (1 - self._ability_variance * total(self._on_ability))


def remember(model: Model, scored: Scored) -> None:
    """Adds each score to the memory of the arm that it came from. A run without a unit remembers nothing."""
    memory, cells, runs = scored.memory, cells_of(scored.arms), model.unit[:, 0] > 0
    posterior = Posterior(model, memory, scored.period, scored.offsets)
    predicted, variances = posterior.predict(cells)
    errors, kept = model.clipped(scored.scores - model.level - predicted, variances)
    own = predicted + errors - np.broadcast_to(model.means, memory.mean.shape).take(cells)
    weight, mean = posterior.precisions.take(cells) * posterior.noise + 1, memory.mean.take(cells)
    cells = cells[runs]
    memory.mean.put(cells, (mean + (own - mean) / weight)[runs])
    # A clipped score is a fluke or a real change. A lower weight lets the next responses tell which.
    memory.weight.put(cells, (weight * np.maximum(kept, 0.5))[runs])
    memory.tried_in.put(cells, scored.period)
