"""The pooled policy: estimates each individual's effects, and shrinks them toward the population's.

    score = the period's level + the arm's mean + the individual's ability + their effect of the arm + noise

For each arm, an individual's memory holds a weighted mean of their scores less the first two terms. With
`context`, their attributes set what is expected of their ability and effects. See docs/policies.md.

Tables here are indexed by arm, run and individual. A worker has one run, and a forecast has many that it
plays side by side.

Every shard must get the same bits, however rows are grouped. So code that runs on a shard's rows uses only
arithmetic and square roots, and adds arms up with `total`. The arithmetic is stored format: a recovery must
reproduce it exactly.
"""

import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from stream_rita.core.arrays import Columns, Floats
from stream_rita.core.policies.base import Cohort, Common, FirstProbabilities, Policy, PolicySettings, Sources
from stream_rita.core.policies.context import CODES
from stream_rita.core.policies.pooled.choice import PLAIN, WITH_CONTEXT, probabilities_for
from stream_rita.core.policies.pooled.fitting import fits_for, rescaled
from stream_rita.core.policies.pooled.model import Model
from stream_rita.core.policies.pooled.posterior import Memory, Posterior, Scored, remember
from stream_rita.core.policies.pooled.terms import Term, offsets_of, stored_terms, terms_for

MOST_ARMS = 8


class Pooled(Policy):
    """Fits the population in `survey`, and sets each individual's probabilities in `learn`."""

    sample_size = 2048
    takes_context = True

    def __init__(self, experiment: PolicySettings, runs: int = 1) -> None:
        self._arms = arms = len(experiment.arms)
        self._runs = runs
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
        self._exploration = PLAIN if experiment.context is None else WITH_CONTEXT
        self._context = experiment.context or ()
        if self._context:  # The sample is divided among each attribute's values, so it must be larger.
            self.sample_size *= 4

    def columns(self) -> list[tuple[Any, ...]]:
        memory = [("weight", "<f4", self._arms), ("mean", "<f4", self._arms), ("tried_in", "<u4", self._arms)]
        return [*memory, (CODES, "<f8", len(self._context))] if self._context else memory

    def side_by_side(self, runs: int) -> Self | None:
        # Attributes' terms differ in size from run to run, so they cannot share tables.
        return None if self._context and runs > 1 else type(self)(self.experiment, runs)

    def rearranged(
        self, common: Common, memory: Columns, sources: list[int | None]
    ) -> tuple[Common, Columns]:
        _, arranged = super().rearranged([], {name: memory[name] for name in Memory._fields}, sources)
        return _rearranged(common, memory["mean"].shape[1], sources), arranged

    def survey(self, common: Common, sample: Cohort) -> Common:
        model, terms = rescaled(self._model(common), sample.scores.reshape(self._runs, -1)), []
        if not model.unit.any():
            return common
        for runs, fit in fits_for(model, self._scored(common, model, sample)):
            model = model.with_runs(runs, fit.update(model.of_runs(runs)))
            if self._context:
                codes = sample.memory[CODES][fit.rows[0]]
                terms = fit.term_fit(model).update(self._context, self._terms(common), codes)
        return _stored(model, terms)

    def learn(self, common: Common, cohort: Cohort) -> Floats:
        model = self._model(common)
        scored = self._scored(common, model, cohort)
        remember(model, scored)
        for name, table in scored.memory._asdict().items():
            cohort.memory[name][:] = _by_individual(table)
        posterior = Posterior(model, scored.memory, cohort.period + 1, scored.offsets)
        return self._probabilities(*self._optimistic(model, posterior))

    def first_probabilities(self, common: Common, arms: tuple[str, ...]) -> FirstProbabilities | None:
        if self.experiment.context is None or not common:
            return None
        if arms != self.experiment.arms:
            sources = [arms.index(arm) if arm in arms else None for arm in self.experiment.arms]
            common = _rearranged(common, len(arms), sources)
        model, terms = self._model(common), self._terms(common)
        blank = Memory(*np.zeros((3, self._arms, self._runs, 1)))
        estimates, sds = self._optimistic(model, Posterior(model, blank, 0, None))
        return lambda codes: self._probabilities(estimates + self._added_by(terms, codes), sds)

    def for_lookups(self, common: Common) -> Common:
        if self.experiment.context is None or not common:
            return []
        return _stored(self._model(common), (term for _, term in self._terms(common) if term.matters))

    def sources(self, common: Common, memory: Columns) -> Sources | None:
        if not common or (offsets := self._offsets(common, memory)) is None:
            return None
        model, posterior = self._as_last_seen(common, memory)
        own = posterior.expected - model.means - offsets
        tables = offsets * model.unit, own * model.unit, posterior.own_weights()
        return Sources(*map(_by_individual, tables))

    def merits(self, common: Common, memory: Columns) -> Floats:
        model, posterior = self._as_last_seen(common, memory)
        sds = (posterior.expected - model.centre) / model.scatter
        cubic = sds * (1 + 0.2 * sds * sds)  # With the next line, this is the normal CDF to within 0.01.
        return _by_individual(0.5 + 0.5 * cubic / np.sqrt(cubic * cubic + math.pi / 2))

    def staying(self) -> Floats:
        return self._probabilities(np.eye(self._arms), np.array(1e-9))

    def _probabilities(self, estimates: Floats, sds: Floats) -> Floats:
        return _by_individual(
            probabilities_for(estimates, sds, self._exploration.sharpness, self.experiment.bounds)
        )

    def _model(self, common: Common) -> Model:
        return Model.of(common, self._arms, self._runs)

    def _terms(self, common: Common) -> list[tuple[int, Term]]:
        return terms_for(self._context, common[self._runs * Model.stored_size(self._arms) :], self._arms)

    def _added_by(self, terms: list[tuple[int, Term]], codes: Floats) -> Floats:
        return offsets_of(terms, codes, self._arms).reshape(self._arms, self._runs, -1)

    def _offsets(self, common: Common, memory: Columns) -> Floats | None:
        return self._added_by(self._terms(common), memory[CODES]) if self._context else None

    def _scored(self, common: Common, model: Model, cohort: Cohort) -> Scored:
        arms, scores = cohort.arms.reshape(self._runs, -1), cohort.scores.reshape(self._runs, -1)
        memory, offsets = Memory.of(cohort.memory, self._runs), self._offsets(common, cohort.memory)
        return Scored(cohort.period, arms, model.in_units(scores - model.origin), memory, offsets)

    def _as_last_seen(self, common: Common, memory: Columns) -> tuple[Model, Posterior]:
        """The model, and each individual's estimates as of their last response."""
        model, tables = self._model(common), Memory.of(memory, self._runs)
        return model, Posterior(model, tables, tables.tried_in.max(axis=0), self._offsets(common, memory))

    def _optimistic(self, model: Model, posterior: Posterior) -> tuple[Floats, Floats]:
        """Each arm's estimate, raised by its uncertainty, and its SD."""
        sds = np.sqrt(posterior.variances + np.abs(model.uncertainty_of_means))
        return posterior.expected + self._exploration.optimism * sds, sds


def _by_individual(table: Floats) -> Floats:
    """With a row for each individual and a column for each arm, as the worker has its tables."""
    return table.reshape(len(table), -1).T


def _stored(model: Model, terms: Iterable[Term]) -> Common:
    return model.common() + [number for term in terms for number in term.common()]


def _rearranged(common: Common, arms: int, sources: list[int | None]) -> Common:
    if not common:
        return common
    terms = stored_terms(common[Model.stored_size(arms) :], arms)
    return _stored(Model.of(common, arms).rearranged(sources), (term.rearranged(sources) for term in terms))


POLICY = Pooled
