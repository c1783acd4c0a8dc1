"""Plays one policy on many planted logs at once.

Closing a period of a few dozen individuals spends nearly all its time on the overhead of calling numpy, so a
forecast's runs share each call. They decide exactly as the worker's core would, without the bookkeeping that
a forecast does not need: no holdout, controls, history or summaries.
"""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from stream_rita.core import draws
from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.closing.ranking import responses_of
from stream_rita.core.formats.outputs import ppm_of
from stream_rita.core.policies import load_policy
from stream_rita.core.policies.base import Cohort, Common
from stream_rita.core.policies.context import CODES, codes_of
from stream_rita.core.settings import Experiment
from stream_rita.core.state.rows import Rows
from stream_rita.study.forecast.planting import PlantedLog
from stream_rita.study.worlds import Period
from stream_rita.study.worlds.lives import NO_ARM_YET


class Runs:
    """Holds everyone's current decision and memory, and each run's results so far.

    Its tables have a row for each log, and a column for each of those present.
    """

    def __init__(self, logs: Sequence[PlantedLog], experiment: Experiment) -> None:
        policy, size = load_policy(experiment).side_by_side(len(logs)), len(logs) * logs[0].size
        assert policy is not None, "the caller asks the policy how many logs it can take"
        self.experiment, self._policy, self._common = experiment, policy, Common()
        self._first_rows = np.arange(0, size, logs[0].size)[:, None]
        self._seeds = draws.seeds_of(experiment.salt, [name for log in logs for name in log.names])
        self._arms, self._last_arms = np.full((2, size), NO_ARM_YET, np.uint8)
        self._ppm = np.zeros(size, np.uint32)  # Of the current arm.
        layout = np.dtype(policy.columns())
        self._memory = Rows({name: np.zeros(size, layout[name]) for name in policy.memory_fields})
        if experiment.context:
            people = (person for log in logs for person in log.attributes_of(range(log.size)))
            self._memory[CODES][:] = codes_of(experiment.context, people)
        self.totals, self.switches = np.zeros((2, len(logs)))

    def play(self, period: Period) -> tuple[Ints, Floats, Floats]:
        """Returns the arms that those present were on, each arm's probability, and their responses."""
        if period.joining:
            self._enroll((self._first_rows + np.array(period.joining)).ravel())
        rows = self._first_rows + period.present
        arms, before, ppm = self._arms.take(rows), self._last_arms.take(rows), self._ppm.take(rows)
        responses, self._last_arms[rows] = period.under(arms), arms
        self.totals += responses.sum(axis=1)
        self.switches += np.count_nonzero((arms != before) & (before != NO_ARM_YET), axis=1)
        if len(period.present) >= self.experiment.min_ranked:
            self._close(period.number, rows, responses_of(responses, np.array(1), "mean"))
        else:
            self._ppm[rows] = draws.CERTAIN
        return arms, ppm / draws.CERTAIN, responses

    def _enroll(self, rows: Ints) -> None:
        if probabilities := self._policy.first_probabilities(self._common, self.experiment.arms):
            codes = self._memory[CODES][rows] if self.experiment.context else np.zeros((len(rows), 0))
            self._draw(rows, draws.FIRST_DRAW, draws.to_ppm(probabilities(codes)))
        else:
            self._draw(rows, draws.FIRST_DRAW, draws.even_ppm(len(rows), len(self.experiment.arms)))

    def _close(self, period: int, rows: Ints, responses: Floats) -> None:
        policy, scores = self._policy, responses * self.experiment.sign
        ranks = rankdata(scores, axis=1) / scores.shape[1]

        def cohort(places: Ints) -> Cohort:
            some = rows.take(places)
            memory = self._memory.gather(policy.memory_fields, some)
            return Cohort(period, self._arms.take(some), scores.take(places), ranks.take(places), memory)

        if policy.sample_size:
            tickets = draws.mix(self._seeds.take(rows), draws.SAMPLE_DRAW + period)
            chosen = (
                tickets.argsort()[:, : policy.sample_size] + np.arange(0, rows.size, rows.shape[1])[:, None]
            )
            self._common = policy.survey(self._common, cohort(chosen.ravel()))
        everyone = cohort(np.arange(rows.size))
        ppm, _ = policy.decide(self._common, everyone, self.experiment.caliper)
        self._memory.scatter(everyone.memory, rows.ravel())
        self._draw(rows.ravel(), period + 1, ppm)

    def _draw(self, rows: Ints, draw: int, ppm: Ints) -> None:
        self._arms[rows] = arms = draws.draw_arms(self._seeds.take(rows), draw, ppm)
        self._ppm[rows] = ppm_of(ppm, arms)
