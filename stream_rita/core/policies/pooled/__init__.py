"""The pooled policy: estimates each individual's effects, and shrinks them toward the population's.

    score = the period's level + the arm's mean + the individual's ability + their effect of the arm + noise

For each arm, an individual's memory holds a weighted mean of their scores less the first two terms.
See docs/policies.md.

Tables here have a row for each arm and a column for each individual. Every shard must get the same bits,
however rows are grouped. So code that runs on a shard's rows uses only arithmetic and square roots, and adds
arms up with `total`. The arithmetic is stored format: a recovery must reproduce it exactly.
"""

import math
from typing import Any

import numpy as np

from stream_rita.core.arrays import Columns, Floats
from stream_rita.core.policies.base import Cohort, Common, Policy, PolicySettings
from stream_rita.core.policies.pooled.choice import probabilities_for
from stream_rita.core.policies.pooled.fitting import PopulationFit, rescaled
from stream_rita.core.policies.pooled.model import Model
from stream_rita.core.policies.pooled.posterior import Memory, Posterior, remember

MOST_ARMS = 8
OPTIMISM = 0.5  # This many SDs are added to an estimate, so that an uncertain arm gets tried.


class Pooled(Policy):
    """Fits the population in `survey`, and sets each individual's probabilities in `learn`."""

    sample_size = 2048

    def __init__(self, experiment: PolicySettings) -> None:
        self._arms = arms = len(experiment.arms)
        low, high = experiment.bounds
        if arms > MOST_ARMS:
            raise ValueError(
                f"the pooled policy takes up to {MOST_ARMS} arms, and arms names {arms}; drop some"
            )
        if not low <= 1 / arms <= high:
            raise ValueError(
                f"no {arms} probabilities within bounds [{low:g}, {high:g}] add up to 1; "
                f"keep the lower bound at or below 1/{arms}, and the upper at or above it"
            )
        super().__init__(experiment)

    def columns(self) -> list[tuple[Any, ...]]:
        return [("weight", "<f4", self._arms), ("mean", "<f4", self._arms), ("tried_in", "<u4", self._arms)]

    def rearranged(
        self, common: Common, memory: Columns, sources: list[int | None]
    ) -> tuple[Common, Columns]:
        if common:
            common = Model.of(common, memory["mean"].shape[1]).rearranged(sources).common()
        return common, super().rearranged([], memory, sources)[1]

    def survey(self, common: Common, sample: Cohort) -> Common:
        model = rescaled(Model.of(common, self._arms), sample.scores)
        return PopulationFit(model, sample).update(model).common() if model.unit else common

    def learn(self, common: Common, cohort: Cohort) -> Floats:
        model, memory = Model.of(common, self._arms), Memory.of(cohort.memory)
        if model.unit:
            remember(model, memory, cohort)
            for name, table in memory._asdict().items():
                cohort.memory[name].T[:] = table
        posterior = Posterior(model, memory, cohort.period + 1)
        sds = np.sqrt(posterior.variances + np.abs(model.covariance.diagonal()[model.at_means, None]))
        return probabilities_for(posterior.expected + OPTIMISM * sds, sds, self.experiment.bounds).T

    def merits(self, common: Common, memory: Columns) -> Floats:
        model, tables = Model.of(common, self._arms), Memory.of(memory)
        expected = Posterior(model, tables, tables.tried_in.max(axis=0)).expected
        sds = (expected - model.centre) / model.scatter
        cubic = sds * (1 + 0.2 * sds * sds)  # With the next line, this is the normal CDF to within 0.01.
        shares: Floats = 0.5 + 0.5 * cubic / np.sqrt(cubic * cubic + math.pi / 2)
        return shares.T

    def staying(self) -> Floats:
        return probabilities_for(np.eye(self._arms), np.array(1e-9), self.experiment.bounds).T


POLICY = Pooled
