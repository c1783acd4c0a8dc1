"""Closes one period of one experiment on one shard: ballot, decisions, summary."""

from collections import Counter

import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Floats, Ints, Mask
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


class Closing:
    """The arithmetic of one close.

    Share `ballot` with every shard, `decide` on all their ballots, and `summarise` all their tallies. Members
    store an arm as its id, while ballots, tallies and policies use its position among the arms on offer.
    """

    def __init__(self, part: ExperimentPart, close: Close) -> None:
        self.close, self._part, members = close, part, part.members
        self._experiment = experiment = part.lifecycle.experiment
        self._ids = np.array(part.lifecycle.offered, np.uint8)
        self._positions = np.zeros(len(part.lifecycle.offers), np.uint8)  # By id.
        self._positions[self._ids] = np.arange(len(self._ids))
        took_part = members.where("last_period", close.period)
        self._slots = slots = took_part[members["count"][took_part] > 0]
        self._responses = responses_of(members["total"][slots], members["count"][slots], experiment.measure)
        self._overridden = members["reason"][slots] == Reason.override
        self._held_out = members["group"][slots] == Group.holdout
        self._pooled = ~(self._overridden | self._held_out | close.discard)
        self._scores = self._responses[self._pooled] * experiment.sign
        pooled = slots[self._pooled]
        arms = self._positions[members["arm"][pooled]]
        self.ballot = cast_ballot(members, part.policy, close.period, pooled, arms, self._scores)
        self.history: list[History] = []  # The period's totals, once it is decided.

    def decide(self, ballots: list[Ballot]) -> tuple[list[Decisions], Tally]:
        part, state, arm_count = self._part, self._part.state, len(self._ids)
        self._pool = pool = Pool(ballots)
        self._status = self._status_of(pool)
        ranks = np.full(len(self._slots), np.nan)
        if self._status == "ranked":
            ranks[self._pooled] = pool.ranks(self._scores)
            state.common = part.policy.survey(state.common, pool.sample(part.policy, self.close.period))
            state.favourite = int(self._ids[np.argmax([len(scores) for scores in pool.by_arm])])

        fates = part.fates
        tally = Tally(
            events=dict(Counter(fates) - Counter(state.events_before)),
            enrolled=[],
            expected=[0] * arm_count,
            variance=[0] * arm_count,
            spread=[[0] * PROBABILITY_BINS for _ in range(arm_count)],
            responded=len(self._slots),
        )
        chunks = (slice(start, start + _CHUNK) for start in range(0, len(self._slots), _CHUNK))
        decisions = [self._decide(chunk, ranks[chunk], tally) for chunk in chunks]
        tally.enrolled, state.events_before = [state.on_arm[arm] for arm in self._ids], fates
        # After the end everyone is on a chosen arm, and their outcomes would only blur the comparison.
        kept = not self.close.discard and part.lifecycle.ended is None
        self.history = part.settle(
            self.close.period, "discarded" if self.close.discard else self._status, kept, ranks
        )
        return decisions, tally

    def summarise(self, tallies: list[Tally]) -> Summary:
        self._part.state.summary = summarise(self._experiment, self.close, self._status, self._pool, tallies)
        return self._part.state.summary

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

    def _decide(self, chunk: slice, ranks: Floats, tally: Tally) -> Decisions:
        members, slots = self._part.members, self._slots[chunk]
        was = members.gather(("arm", "previous_arm", "ppm", "count"), slots)
        responses = np.full(len(slots), np.nan) if self.close.discard else self._responses[chunk]
        previous = Responses(was["arm"], ppm_of(was["ppm"], was["arm"]), responses, ranks, was["count"])

        # Unless they are ranked, everyone keeps their arm.
        arms, ppm = was["arm"].copy(), draws.certain_ppm(was["arm"], len(self._positions))
        reasons = np.full(len(slots), _REASON_FOR[self._status], np.uint8)
        if self._status != "ended":
            held_out = np.flatnonzero(self._held_out[chunk] & ~self._overridden[chunk])
            reasons[held_out], ppm[held_out] = Reason.holdout, was["ppm"][held_out]
        reasons[self._overridden[chunk]] = Reason.override

        if self._status == "ranked":
            pooled = self._pooled[chunk]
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
        ppm = draws.to_ppm(policy.learn(common, Cohort(self.close.period, arms, scores, ranks, memory)))
        members.scatter({name: column for name, column in memory.items() if name != CODES}, slots)
        if self._experiment.caliper is None:
            return ppm, np.zeros(len(slots), bool)
        merits = policy.merits(common, memory)
        # The current arm's own lead is 0, which never beats a caliper.
        lead = np.maximum.reduce(list(merits.T)) - merits[np.arange(len(slots)), arms]
        staying = draws.to_ppm(policy.staying()).take(arms, axis=0)
        held = (np.round(lead, 9) <= self._experiment.caliper) & (staying != ppm).any(axis=1)
        return np.where(held[:, None], staying, ppm), held


def _tally_probabilities(tally: Tally, drawn_with: Ints, ids: Ints, new: Ints) -> None:
    for position, arm in enumerate(ids):
        ppm = drawn_with[:, arm].astype(np.int64)
        tally.expected[position] += int(ppm.sum())
        tally.variance[position] += int((ppm * (CERTAIN - ppm) // CERTAIN).sum())
        bins = np.minimum(new[:, position] // (CERTAIN // PROBABILITY_BINS), PROBABILITY_BINS - 1)
        tally.spread[position] = (
            tally.spread[position] + np.bincount(bins, minlength=PROBABILITY_BINS)
        ).tolist()
