"""Sums one experiment's `.history` for each individual. It needs no shard's state and no ids.

It counts those who were forgotten too. The history cannot tell who they are, and someone who deletes their
account has dropped out, which a guardrail should see.
"""

from collections.abc import Mapping
from copy import copy

import numpy as np

from stream_rita.core.arrays import Ints, grown
from stream_rita.core.closing.ranking import responses_of
from stream_rita.core.estimates.activity import NO_GROUP, POLICY, Activity
from stream_rita.core.estimates.guardrails import Assessment, Watched, assess, watched_since
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.formats.history import Block, DecisionBlock, TotalsBlock
from stream_rita.core.settings import MOST_SHARDS, Metric
from stream_rita.core.state.members import Reason

_NEVER = 2**32  # As the period in which someone joined, it leaves them out of every group.


def can_extend(earlier: Lifecycle, later: Lifecycle) -> bool:
    """Whether sums made under the earlier settings still hold. A change of arms or guardrails voids them."""
    return earlier.offers == later.offers and _watched_since(earlier) == _watched_since(later)


def _watched_since(lifecycle: Lifecycle) -> list[tuple[str, int]]:
    return [(name, watched_since(lifecycle.log, name)) for name in lifecycle.experiment.guardrails]


class HistorySums:
    """Holds the sums up to the end of one period. Give it each individual's blocks in order."""

    def __init__(self, lifecycle: Lifecycle, metrics: Mapping[str, Metric], until: int) -> None:
        self._lifecycle, self._experiment, self._until = lifecycle, lifecycle.experiment, until
        self._metrics = {name: metrics[name] for name in self._experiment.guardrails}
        self._since = dict(_watched_since(lifecycle))
        self._groups = np.full(len(lifecycle.offers), NO_GROUP)  # Of each arm's holdout, by its id.
        self._groups[lifecycle.offered] = np.arange(len(lifecycle.offered))
        self._activity = Activity(self._experiment.measure, np.zeros(0, np.int64), np.zeros(0, np.int64))
        # For each metric, everyone's total and number of outcomes, credited or not.
        self._totals = {name: np.zeros((0, 2)) for name in (self._experiment.metric, *self._metrics)}
        self._last_period = np.zeros(0, np.int64)
        # For each shard, one more than the row of each serial number that it gave out.
        self._rows = [np.zeros(0, np.int32)] * MOST_SHARDS
        self._size = 0

    def extend(self, lifecycle: Lifecycle, until: int) -> None:
        """Lets it take the blocks of later periods. Ask `can_extend` first."""
        self._lifecycle, self._experiment, self._until = lifecycle, lifecycle.experiment, until

    def add(self, block: Block) -> None:
        if isinstance(block, DecisionBlock) and block.period <= self._until:
            self._add_decisions(block)
        elif (
            isinstance(block, TotalsBlock)
            and block.metric in self._totals
            and block.period >= self._since.get(block.metric, 1)
            and block.status != "discarded"
            # The part of a period before the end counts in the totals, as it does in the report.
            and block.period <= self._until + (block.status == "ending")
        ):
            self._add_totals(block)

    def assess(self, period: int, joined_from: int = 1) -> Assessment:
        """The look after `period`, once the blocks of no later one have been added."""
        activity, offers = copy(self._activity), self._lifecycle.offers
        activity.joined = np.where(activity.joined > 0, activity.joined, _NEVER)  # Unused rows have 0.
        activity.weigh([(offer.first_period, offer.removed_in) for offer in offers])
        total, outcomes = self._totals[self._experiment.metric].T
        activity.complete(total, outcomes, self._last_period)
        watched = {
            name: Watched(metric, self._totals[name][:, 0], self._totals[name][:, 1], self._since[name])
            for name, metric in self._metrics.items()
        }
        offered_from = [max(offers[arm].first_period, joined_from) for arm in self._lifecycle.offered]
        return assess(self._experiment, activity, watched, period, offered_from)

    def _add_decisions(self, block: DecisionBlock) -> None:
        columns = block.columns
        who, reasons, activity = self._rows_of(columns["serial"]), columns["reason"], self._activity
        new = who[activity.joined[who] == 0]
        activity.joined[new], activity.groups[new] = block.period, POLICY
        held_out = reasons == Reason.holdout
        activity.groups[who[held_out]] = self._groups[columns["arm"][held_out]]
        activity.joined[who[(reasons == Reason.override) | (reasons == Reason.released)]] = _NEVER

    def _add_totals(self, block: TotalsBlock) -> None:
        columns = block.columns
        who = self._rows_of(columns["serial"])
        for at, name in enumerate(("total", "count")):
            self._totals[block.metric][who, at] += columns[name] + columns.get(f"uncredited_{name}", 0)
        if block.metric == self._experiment.metric and block.status != "ending":
            self._last_period[who], answered = block.period, columns["count"] > 0
            totals, counts = columns["total"][answered], columns["count"][answered]
            responses = responses_of(totals, counts, self._experiment.measure)
            self._activity.add(block.period, who[answered], responses, counts)

    def _rows_of(self, serials: Ints) -> Ints:
        """Gives the next rows to those who have none."""
        counts, shards = np.divmod(serials.astype(np.int64), MOST_SHARDS)
        rows = np.empty(len(serials), np.int64)
        for shard in np.unique(shards).tolist():
            own = counts[shards == shard]
            table = self._rows[shard] = grown(self._rows[shard], int(own.max()) + 1)
            new = own[table[own] == 0]
            table[new], self._size = self._size + 1 + np.arange(len(new)), self._size + len(new)
            rows[shards == shard] = table[own] - 1
        self._activity.make_room(self._size)
        self._last_period = grown(self._last_period, self._size)
        self._totals = {name: grown(table, self._size) for name, table in self._totals.items()}
        return rows
