"""Closes one period on one shard: ballot, decisions, summary."""

from collections import Counter

import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Floats, Ints, Mask
from stream_rita.core.closing.ranking import Ballot, Pool, cast_ballot, responses_of
from stream_rita.core.closing.summary import PROBABILITY_BINS, Summary, Tally, summarise
from stream_rita.core.draws import CERTAIN
from stream_rita.core.events.crediting import add_to_lifetime, empty_open_period, open_totals
from stream_rita.core.events.timeline import Close
from stream_rita.core.formats.history import History
from stream_rita.core.formats.outputs import Decisions, Responses, ppm_of
from stream_rita.core.policies import load_policy
from stream_rita.core.policies.base import Cohort
from stream_rita.core.state.assignment import ShardState, assign
from stream_rita.core.state.population import Population, Reason

_CHUNK = 16_384  # Rows decided at a time, so that the working columns stay in cache.
_REASON_FOR = {
    "ranked": Reason.policy,
    "too_few": Reason.unranked,
    "paused": Reason.paused,
    "discarded": Reason.discarded,
    "ended": Reason.ended,
}


class Closing:
    """The arithmetic of one close. Share `ballot` with every shard, `decide` on all their ballots, and
    `summarise` all their tallies."""

    def __init__(self, population: Population, state: ShardState, close: Close) -> None:
        self.close, self._population, self._state = close, population, state
        self._experiment = experiment = state.timeline.experiment
        self._policy = load_policy(experiment)
        self._took_part = population.where("last_period", close.period)
        self._rows = rows = self._took_part[population["count"][self._took_part] > 0]
        self._responses = responses_of(
            population["total"][rows], population["count"][rows], experiment.measure
        )
        self._overridden = population["reason"][rows] == Reason.override
        self._held_out = draws.held_out(population["seed"][rows], experiment.holdout)
        self._pooled = ~(self._overridden | self._held_out | close.discard)
        self._scores = self._responses[self._pooled] * experiment.sign
        self.ballot = cast_ballot(population, self._policy, close.period, rows[self._pooled], self._scores)

    def decide(self, ballots: list[Ballot]) -> tuple[list[Decisions], Tally]:
        """Afterwards `history` holds the period's totals."""
        state, arm_count = self._state, len(self._experiment.arms)
        self._pool = pool = Pool(ballots)
        self._status = self._status_of(pool)
        ranks = np.full(len(self._rows), np.nan)
        if self._status == "ranked":
            ranks[self._pooled] = pool.ranks(self._scores)
            sample = pool.sample(self._policy, self.close.period)
            state.common = self._policy.survey(state.common, sample)
            state.favourite = int(np.argmax([len(scores) for scores in pool.by_arm]))

        tally = Tally(
            events=dict(Counter(state.events) - Counter(state.events_before)),
            enrolled=[],
            expected=[0] * arm_count,
            variance=[0] * arm_count,
            spread=[[0] * PROBABILITY_BINS for _ in range(arm_count)],
            responded=len(self._rows),
        )
        parts = (slice(start, start + _CHUNK) for start in range(0, len(self._rows), _CHUNK))
        decisions = [self._decide(part, ranks[part], tally) for part in parts]
        tally.enrolled, state.events_before = state.on_arm, dict(state.events)
        self.history = self._settle(ranks)
        return decisions, tally

    def _settle(self, ranks: Floats) -> History:
        """Moves the period's outcomes to the lifetime totals and the history."""
        population, rows = self._population, self._took_part
        totals = open_totals(population, rows) | {"rank": np.full(len(rows), np.nan)}
        totals["rank"][totals["count"] > 0] = ranks
        # After the end everyone is on a chosen arm, and their outcomes would only blur the comparison.
        if self._status not in ("discarded", "ended"):
            add_to_lifetime(population, rows, totals)
        empty_open_period(population, rows)
        return History.of_totals(self._experiment.name, self.close.period, self._status, totals)

    def summarise(self, tallies: list[Tally]) -> Summary:
        self._state.summary = summarise(self._experiment, self.close, self._status, self._pool, tallies)
        return self._state.summary

    def _status_of(self, pool: Pool) -> str:
        timeline = self._state.timeline
        if timeline.ended is not None:
            return "ended"
        if self.close.discard:
            return "discarded"
        if timeline.paused:
            return "paused"
        return "ranked" if len(pool.scores) >= self._experiment.min_ranked else "too_few"

    def _decide(self, part: slice, ranks: Floats, tally: Tally) -> Decisions:
        population, rows, arm_count = self._population, self._rows[part], len(self._experiment.arms)
        was = population.gather(("arm", "previous_arm", "ppm", "count"), rows)
        responses = np.full(len(rows), np.nan) if self.close.discard else self._responses[part]
        previous = Responses(was["arm"], ppm_of(was["ppm"], was["arm"]), responses, ranks, was["count"])

        # Unless they are ranked, everyone keeps their arm.
        arms, ppm = was["arm"].copy(), draws.certain_ppm(was["arm"], arm_count)
        reasons = np.full(len(rows), _REASON_FOR[self._status], np.uint8)
        if self._status != "ended":
            held_out = np.flatnonzero(self._held_out[part] & ~self._overridden[part])
            reasons[held_out], ppm[held_out] = Reason.holdout, draws.even_ppm(1, arm_count)
        reasons[self._overridden[part]] = Reason.override

        if self._status == "ranked":
            pooled = self._pooled[part]
            ranked: slice | Ints = slice(None) if pooled.all() else np.flatnonzero(pooled)
            scores = responses[ranked] * self._experiment.sign
            ppm[ranked], held = self._learn(rows[ranked], was["arm"][ranked], scores, ranks[ranked])
            seeds = population["seed"][rows[ranked]]
            arms[ranked] = draws.draw_arms(seeds, self.close.period + 1, ppm[ranked])
            reasons[ranked] = np.where(held, Reason.caliper, Reason.policy)
            switched = arms != was["arm"]
            tally.switched += int(np.count_nonzero(switched))
            tally.switched_back += int(np.count_nonzero(switched & (arms == was["previous_arm"])))
            tally.held += int(np.count_nonzero(held))
            _tally_probabilities(tally, was["ppm"][ranked], ppm[ranked])
        return assign(population, self._state, rows, arms, ppm, reasons, self.close.time_s, previous)

    def _learn(self, rows: Ints, arms: Ints, scores: Floats, ranks: Floats) -> tuple[Ints, Mask]:
        """The policy's probabilities after the caliper, and where the caliper changed them."""
        population, policy, common = self._population, self._policy, self._state.common
        memory = population.gather(population.memory_fields, rows)
        ppm = draws.to_ppm(policy.learn(common, Cohort(self.close.period, arms, scores, ranks, memory)))
        population.scatter(memory, rows)
        if self._experiment.caliper is None:
            return ppm, np.zeros(len(rows), bool)
        merits = policy.merits(common, memory)
        # The current arm's own lead is 0, which never beats a caliper.
        lead = np.maximum.reduce(list(merits.T)) - merits[np.arange(len(rows)), arms]
        staying = draws.to_ppm(policy.staying()).take(arms, axis=0)
        held = (np.round(lead, 9) <= self._experiment.caliper) & (staying != ppm).any(axis=1)
        return np.where(held[:, None], staying, ppm), held


def _tally_probabilities(tally: Tally, drawn_with: Ints, new: Ints) -> None:
    for arm in range(new.shape[1]):
        chance = drawn_with[:, arm].astype(np.int64)
        tally.expected[arm] += int(chance.sum())
        tally.variance[arm] += int((chance * (CERTAIN - chance) // CERTAIN).sum())
        bins = np.minimum(new[:, arm] // (CERTAIN // PROBABILITY_BINS), PROBABILITY_BINS - 1)
        tally.spread[arm] = (tally.spread[arm] + np.bincount(bins, minlength=PROBABILITY_BINS)).tolist()
