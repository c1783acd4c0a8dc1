"""The pooled policy: estimates each individual's effects, and shrinks them toward the population's.

    score = the period's level + the arm's mean + the individual's ability + their effect of the arm + noise

For each arm, an individual's memory holds a weighted mean of their scores less the first two terms. With
`context`, their attributes set what is expected of their ability and effects. See docs/policies.md.

Tables here have a row for each arm and a column for each individual. Every shard must get the same bits,
however rows are grouped. So code that runs on a shard's rows uses only arithmetic and square roots, and adds
arms up with `total`. The arithmetic is stored format: a recovery must reproduce it exactly.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from stream_rita.core.arrays import Columns, Floats
from stream_rita.core.policies.base import Cohort, Common, FirstProbabilities, Policy, PolicySettings, Sources
from stream_rita.core.policies.context import CODES
from stream_rita.core.policies.pooled.choice import PLAIN, WITH_CONTEXT, probabilities_for
from stream_rita.core.policies.pooled.fitting import PopulationFit, rescaled
from stream_rita.core.policies.pooled.model import Model
from stream_rita.core.policies.pooled.posterior import Memory, Posterior, remember
from stream_rita.core.policies.pooled.terms import Term, offsets_of, stored_terms, terms_for

MOST_ARMS = 8


class Pooled(Policy):
    """Fits the population in `survey`, and sets each individual's probabilities in `learn`."""

    sample_size = 2048
    takes_context = True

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
        self._temper = PLAIN if experiment.context is None else WITH_CONTEXT
        self._context = experiment.context or ()
        if self._context:  # Each of an attribute's values needs its share of the sample.
            self.sample_size *= 4

    def columns(self) -> list[tuple[Any, ...]]:
        memory = [("weight", "<f4", self._arms), ("mean", "<f4", self._arms), ("tried_in", "<u4", self._arms)]
        return [*memory, (CODES, "<f8", len(self._context))] if self._context else memory

    def rearranged(
        self, common: Common, memory: Columns, sources: list[int | None]
    ) -> tuple[Common, Columns]:
        _, arranged = super().rearranged([], {name: memory[name] for name in Memory._fields}, sources)
        return _rearranged(common, memory["mean"].shape[1], sources), arranged

    def survey(self, common: Common, sample: Cohort) -> Common:
        model = rescaled(Model.of(common, self._arms), sample.scores)
        if not model.unit:
            return common
        fit = PopulationFit(model, sample, self._offsets(common, sample.memory))
        model, terms = fit.update(model), []
        if self._context:
            codes = sample.memory[CODES][fit.rows]
            terms = fit.term_fit(model).update(self._context, self._terms(common), codes)
        return _stored(model, terms)

    def learn(self, common: Common, cohort: Cohort) -> Floats:
        model, memory = Model.of(common, self._arms), Memory.of(cohort.memory)
        offsets = self._offsets(common, cohort.memory)
        if model.unit:
            remember(model, memory, cohort, offsets)
            for name, table in memory._asdict().items():
                cohort.memory[name].T[:] = table
        posterior = Posterior(model, memory, cohort.period + 1, offsets)
        return self._probabilities(*self._hopes(model, posterior))

    def first_probabilities(self, common: Common, arms: tuple[str, ...]) -> FirstProbabilities | None:
        if self.experiment.context is None or not common:
            return None
        if arms != self.experiment.arms:
            sources = [arms.index(arm) if arm in arms else None for arm in self.experiment.arms]
            common = _rearranged(common, len(arms), sources)
        model, terms = Model.of(common, self._arms), self._terms(common)
        blank = Memory(*np.zeros((3, self._arms, 1)))
        hopes, sds = self._hopes(model, Posterior(model, blank, 0, None))
        return lambda codes: self._probabilities(hopes + offsets_of(terms, codes, self._arms), sds)

    def for_lookups(self, common: Common) -> Common:
        if self.experiment.context is None or not common:
            return []
        return _stored(
            Model.of(common, self._arms), (term for _, term in self._terms(common) if term.matters)
        )

    def sources(self, common: Common, memory: Columns) -> Sources | None:
        if not common or (offsets := self._offsets(common, memory)) is None:
            return None
        model, posterior = self._as_last_seen(common, memory)
        own = posterior.expected - model.means[:, None] - offsets
        return Sources(offsets.T * model.unit, own.T * model.unit, posterior.own_weights().T)

    def merits(self, common: Common, memory: Columns) -> Floats:
        model, posterior = self._as_last_seen(common, memory)
        sds = (posterior.expected - model.centre) / model.scatter
        cubic = sds * (1 + 0.2 * sds * sds)  # With the next line, this is the normal CDF to within 0.01.
        shares: Floats = 0.5 + 0.5 * cubic / np.sqrt(cubic * cubic + math.pi / 2)
        return shares.T

    def staying(self) -> Floats:
        return self._probabilities(np.eye(self._arms), np.array(1e-9))

    def _probabilities(self, estimates: Floats, sds: Floats) -> Floats:
        return probabilities_for(estimates, sds, self._temper.sharpness, self.experiment.bounds).T

    def _terms(self, common: Common) -> list[tuple[int, Term]]:
        return terms_for(self._context, common[Model.stored_size(self._arms) :], self._arms)

    def _offsets(self, common: Common, memory: Columns) -> Floats | None:
        return offsets_of(self._terms(common), memory[CODES], self._arms) if self._context else None

    def _as_last_seen(self, common: Common, memory: Columns) -> tuple[Model, Posterior]:
        model, tables = Model.of(common, self._arms), Memory.of(memory)
        return model, Posterior(model, tables, tables.tried_in.max(axis=0), self._offsets(common, memory))

    def _hopes(self, model: Model, posterior: Posterior) -> tuple[Floats, Floats]:
        """Each arm's estimate, raised by its uncertainty, and its SD."""
        sds = np.sqrt(posterior.variances + np.abs(model.covariance.diagonal()[model.at_means, None]))
        return posterior.expected + self._temper.optimism * sds, sds


def _stored(model: Model, terms: Iterable[Term]) -> Common:
    return model.common() + [number for term in terms for number in term.common()]


def _rearranged(common: Common, arms: int, sources: list[int | None]) -> Common:
    if not common:
        return common
    terms = stored_terms(common[Model.stored_size(arms) :], arms)
    return _stored(Model.of(common, arms).rearranged(sources), (term.rearranged(sources) for term in terms))


POLICY = Pooled
