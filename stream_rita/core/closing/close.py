"""Closes one period of one experiment on one shard: ballot, decisions, summary."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Floats, Ints, Mask, slices
from stream_rita.core.closing.ranking import Ballot, Pool, cast_ballot, responses_of
from stream_rita.core.closing.summary import PROBABILITY_BINS, Summary, Tally, summarise
from stream_rita.core.draws import CERTAIN
from stream_rita.core.events.timeline import Close
from stream_rita.core.experiment.part import ExperimentPart
from stream_rita.core.formats.history import History
from stream_rita.core.formats.outputs import Decisions, Responses, ppm_of
from stream_rita.core.policies.base import Cohort
from stream_rita.core.policies.context import CODES
from stream_rita.core.state.members import Group, Reason

_CHUNK = 16_384  # Members decided at a time, so that the working columns stay in cache.
_REASON_FOR = {
    "ranked": Reason.policy,
    "too_few": Reason.unranked,
    "paused": Reason.paused,
    "discarded": Reason.discarded,
    "ended": Reason.ended,
    "off": Reason.off,
}


class _Responders(NamedTuple):
    """The members who have a response in the period, with an entry for each in each column."""

    slots: Ints
    counts: Ints
    responses: Floats
    overridden: Mask
    held_out: Mask
    pooled: Mask  # Whether they are ranked, if enough are.


class Closing:
    """The arithmetic of one close.

    Share `ballot` with every shard, `decide` on all their ballots, and `summarise` all their tallies. Members
    store an arm as its id, while ballots, tallies and policies use its position among the arms on offer.
    Columns are read late and in chunks, so that closing many experiments at once takes little memory.
    """

    tally: Tally  # Once it is decided.

    def __init__(self, part: ExperimentPart, close: Close) -> None:
        self.close, self._part, self._experiment = close, part, part.lifecycle.experiment
        self._ids = np.array(part.lifecycle.offered, np.uint8)
        self._positions = np.zeros(len(part.lifecycle.offers), np.uint8)  # By id.
        self._positions[self._ids] = np.arange(len(self._ids))

    @cached_property
    def ballot(self) -> Ballot:
        members, responders = self._part.members, self._responders()
        slots = responders.slots[responders.pooled]
        arms, scores = self._positions[members["arm"][slots]], self._scores(responders)
        return cast_ballot(members, self._part.policy, self.close.period, slots, arms, scores)

    def decide(self, ballots: list[Ballot]) -> Iterator[History | Decisions]:
        """Yields the period's totals and then the decisions. The close is whole only once all are taken."""
        part, state, arm_count = self._part, self._part.state, len(self._ids)
        self._ballots, responders = ballots, self._responders()
        ranks = self._rank(responders)
        self.tally = Tally(
            events=dict(Counter(part.fates) - Counter(state.events_before)),
            enrolled=[],
            expected=[0] * arm_count,
            variance=[0] * arm_count,
            spread=[[0] * PROBABILITY_BINS for _ in range(arm_count)],
            responded=len(responders.slots),
        )
        # After the end everyone is on a chosen arm, and their outcomes would only blur the comparison.
        kept = not self.close.discard and part.lifecycle.ended is None
        yield from part.settle(
            self.close.period, "discarded" if self.close.discard else self._status, kept, ranks
        )
        for chunk in slices(len(ranks), _CHUNK):
            yield self._decide(_Responders._make(column[chunk] for column in responders), ranks[chunk])
        self.tally.enrolled, state.events_before = [state.on_arm[arm] for arm in self._ids], part.fates

    def summarise(self, tallies: list[Tally]) -> Summary:
        pool = Pool(self._ballots)
        self._part.state.summary = summarise(self._experiment, self.close, self._status, pool, tallies)
        return self._part.state.summary

    def _responders(self) -> _Responders:
        members = self._part.members
        slots = members.where("last_period", self.close.period)
        slots = slots[members["count"][slots] > 0]
        counts = members["count"][slots]
        responses = responses_of(members["total"][slots], counts, self._experiment.measure)
        overridden, held_out = (
            members["reason"][slots] == Reason.override,
            members["group"][slots] == Group.holdout,
        )
        return _Responders(
            slots, counts, responses, overridden, held_out, ~(overridden | held_out | self.close.discard)
        )

    def _scores(self, responders: _Responders) -> Floats:
        return responders.responses[responders.pooled] * self._experiment.sign

    def _rank(self, responders: _Responders) -> Floats:
        """Settles the period's status. If it is ranked, the policy also learns about the population."""
        part, pool, ranks = self._part, Pool(self._ballots), np.full(len(responders.slots), np.nan)
        self._status = self._status_of(pool)
        if self._status == "ranked":
            ranks[responders.pooled] = pool.ranks(self._scores(responders))
            part.state.common = part.policy.survey(
                part.state.common, pool.sample(part.policy, self.close.period)
            )
            part.state.favourite = int(self._ids[np.argmax([len(scores) for scores in pool.by_arm])])
        return ranks

    def _status_of(self, pool: Pool) -> str:
        lifecycle = self._part.lifecycle
        for status, holds in (
            ("ended", lifecycle.ended is not None),
            ("discarded", self.close.discard),
            ("off", lifecycle.is_off),
            ("paused", lifecycle.paused),
            ("too_few", len(pool.scores) < self._experiment.min_ranked),
        ):
            if holds:
                return status
        return "ranked"

    def _decide(self, responders: _Responders, ranks: Floats) -> Decisions:
        members, slots, tally = self._part.members, responders.slots, self.tally
        was = members.gather(("arm", "previous_arm", "ppm"), slots)
        responses = np.full(len(slots), np.nan) if self.close.discard else responders.responses
        previous = Responses(was["arm"], ppm_of(was["ppm"], was["arm"]), responses, ranks, responders.counts)

        # Unless they are ranked, everyone keeps their arm.
        arms, ppm = was["arm"].copy(), draws.certain_ppm(was["arm"], len(self._positions))
        reasons = np.full(len(slots), _REASON_FOR[self._status], np.uint8)
        if self._status != "ended":
            held_out = np.flatnonzero(responders.held_out & ~responders.overridden)
            reasons[held_out], ppm[held_out] = Reason.holdout, was["ppm"][held_out]
        reasons[responders.overridden] = Reason.override

        if self._status == "ranked":
            pooled = responders.pooled
            ranked: slice | Ints = slice(None) if pooled.all() else np.flatnonzero(pooled)
            scores = responses[ranked] * self._experiment.sign
            offered, held = self._learn(
                slots[ranked], self._positions[was["arm"][ranked]], scores, ranks[ranked]
            )
            drawn = draws.draw_arms(members["seed"][slots[ranked]], self.close.period + 1, offered)
            arms[ranked], ppm[ranked] = self._ids[drawn], self._part.by_id(offered)
            reasons[ranked] = np.where(held, Reason.caliper, Reason.policy)
            switched = arms != was["arm"]
            tally.switched += int(np.count_nonzero(switched))
            tally.switched_back += int(np.count_nonzero(switched & (arms == was["previous_arm"])))
            tally.held += int(np.count_nonzero(held))
            _tally_probabilities(tally, was["ppm"][ranked], self._ids, offered)
        return self._part.assign(slots, arms, ppm, reasons, self.close.time_s, previous)

    def _learn(self, slots: Ints, arms: Ints, scores: Floats, ranks: Floats) -> tuple[Ints, Mask]:
        """The policy's probabilities after the caliper, and where the caliper changed them."""
        members, policy, common = self._part.members, self._part.policy, self._part.state.common
        memory = members.gather(policy.memory_fields, slots)
        decided = policy.decide(
            common, Cohort(self.close.period, arms, scores, ranks, memory), self._experiment.caliper
        )
        members.scatter({name: column for name, column in memory.items() if name != CODES}, slots)
        return decided


def _tally_probabilities(tally: Tally, drawn_with: Ints, ids: Ints, new: Ints) -> None:
    for position, arm in enumerate(ids):
        ppm = drawn_with[:, arm].astype(np.int64)
        tally.expected[position] += int(ppm.sum())
        tally.variance[position] += int((ppm * (CERTAIN - ppm) // CERTAIN).sum())
        bins = np.minimum(new[:, position] // (CERTAIN // PROBABILITY_BINS), PROBABILITY_BINS - 1)
        tally.spread[position] = (
            tally.spread[position] + np.bincount(bins, minlength=PROBABILITY_BINS)
        ).tolist()
