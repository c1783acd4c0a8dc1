"""Turns the history into rows: one for each individual and closed period with a decision or a response."""

from collections.abc import Iterable, Iterator

import numpy as np

from stream_rita.analysis.export_files import earlier_columns, removed_after
from stream_rita.core.arrays import Array, Columns, Floats, Ints, slices
from stream_rita.core.closing.ranking import responses_of
from stream_rita.core.draws import CERTAIN
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.formats.history import UNKNOWN_REASON, Block, DecisionBlock, TotalsBlock
from stream_rita.core.formats.outputs import ppm_of
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.members import Reason
from stream_rita.core.state.serials import SerialIndex

_CHUNK = 50_000
_NO_DECISION = 0  # In place of a period.
_REASONS = np.full(UNKNOWN_REASON + 1, None, object)
_REASONS[list(Reason)] = [reason.name for reason in Reason]
_DECISION = np.dtype([("period", "u4"), ("ppm", "u4"), ("arm", "u1"), ("reason", "u1")], align=True)


class RowBuilder:
    """Holds each individual's latest decision, until a response or a later decision completes its row.

    Its rows are numbers. `who` is a position in the roster, and `arm` is an arm's id.
    """

    def __init__(self, lifecycle: Lifecycle, roster: Columns) -> None:
        self._experiment, self._open_period = lifecycle.experiment, lifecycle.period
        self._first_periods, self._index = roster["first_period"], SerialIndex(roster["serial"])
        self._since, size = 1, len(roster["serial"])  # Rows of periods before `_since` are not made again.
        self._held, self._enrolled = np.zeros(size, _DECISION), np.zeros(size, bool)
        self._removed_after = removed_after(lifecycle.offers)
        # Everyone's totals as they stood when an arm was removed. The roster has only today's.
        self.earlier: Columns = {
            name: np.zeros(size, float if kind == "DOUBLE" else int)
            for period in self._removed_after
            for name, kind in earlier_columns(period).items()
        }
        self.state: Columns = {"serial": roster["serial"], "held": self._held, "enrolled": self._enrolled}
        self.state |= self.earlier

    def resume(self, state: Columns, period: int) -> None:
        """Goes on from the `state` of a builder that had the same arms, and every block before `period`."""
        who, known = self._known(state)
        self._since = period
        for name, column in known.items():
            self.state[name][who] = column

    @property
    def incomplete(self) -> int:
        """How many individuals' first decision in a closed period the history lacks."""
        return int(np.count_nonzero(~self._enrolled & (self._first_periods < self._open_period)))

    def rows(self, history: Iterable[Block]) -> Iterator[Columns]:
        """The history may go on past the closed periods, and past the individuals of the roster."""
        for block in history:
            if block.experiment != self._experiment.name or block.period >= self._open_period:
                continue
            if isinstance(block, DecisionBlock):
                yield from self._decided(block)
            elif (
                isinstance(block, TotalsBlock)
                and block.metric == self._experiment.metric
                and block.status != "ending"
            ):
                yield from self._closed(block)
        for part in slices(len(self._held), _CHUNK):
            yield from self._unanswered(np.arange(part.start, part.stop), self._open_period)

    def _decided(self, block: DecisionBlock) -> Iterator[Columns]:
        who, columns = self._known(block.columns)
        yield from self._unanswered(who, block.period)
        held = np.empty(len(who), _DECISION)
        held["period"], held["arm"], held["reason"] = block.period, columns["arm"], columns["reason"]
        held["ppm"] = ppm_of(columns["ppm"], columns["arm"])
        self._held.put(who, held)
        is_first = (self._first_periods[who] == block.period) & (held["reason"] != UNKNOWN_REASON)
        self._enrolled[who[is_first]] = True

    def _closed(self, block: TotalsBlock) -> Iterator[Columns]:
        who, columns = self._known(block.columns)
        if block.status != "discarded":
            self._add_to_earlier(block.period, who, columns)
        answered = (columns["count"] > 0) & (self._held["period"][who] != _NO_DECISION)
        who, totals, counts = who[answered], columns["total"][answered], columns["count"][answered]
        responses = responses_of(totals, counts, self._experiment.measure)
        if block.status == "discarded":
            responses[:] = np.nan
        yield from self._unanswered(who, block.period)
        periods = np.full(len(who), block.period)
        yield self._rows(who, periods, responses, columns["rank"][answered], counts)
        self._held["period"][who] = _NO_DECISION  # Every response is followed by a new decision.

    def _add_to_earlier(self, period: int, who: Ints, columns: Columns) -> None:
        for last in (last for last in self._removed_after if period <= last):
            total, outcomes, last_period = (self.earlier[name] for name in earlier_columns(last))
            total[who] += columns["total"] + columns["uncredited_total"]
            outcomes[who] += columns["count"].astype(np.int64) + columns["uncredited_count"]
            last_period[who] = period

    def _unanswered(self, who: Ints, period: int) -> Iterator[Columns]:
        """The rows of their decisions from before this period."""
        periods = self._held["period"][who]
        if (older := (periods >= self._since) & (periods < period)).any():
            blank = np.full(np.count_nonzero(older), np.nan)
            yield self._rows(who[older], periods[older], blank, blank, np.zeros(len(blank), np.uint32))

    def _rows(self, who: Ints, periods: Ints, responses: Floats, ranks: Floats, counts: Ints) -> Columns:
        held = self._held.take(who)
        return {
            "who": who,
            "period": periods,
            "arm": held["arm"],
            "ppm": held["ppm"],
            "response": responses,
            "rank": ranks,
            "outcomes": counts,
            "reason": held["reason"],
            "decided_in": held["period"],
        }

    def _known(self, columns: Columns) -> tuple[Ints, Columns]:
        """Their places in the roster, and the columns without anyone who is not in it."""
        who = self._index.find(columns["serial"])
        if (known := who != NO_ROW).all():
            return who, columns
        return who[known], {name: column[known] for name, column in columns.items()}


def spelled(rows: Columns, arms: Array) -> Columns:
    """The rows as an export shows them, with the names of arms and reasons."""
    return rows | {
        "arm": arms[rows["arm"]],
        "probability": rows["ppm"] / CERTAIN,
        "reason": _REASONS[rows["reason"]],
        "decided_in": np.where(rows["reason"] == UNKNOWN_REASON, np.nan, rows["decided_in"]),
    }
