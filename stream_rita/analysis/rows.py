"""Turns the history into an export's rows: one for each closed period with a decision or a response."""

from collections.abc import Iterable, Iterator

import numpy as np

from stream_rita.core.arrays import Columns, Floats, Ints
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
    """Holds each individual's latest decision, until a response or a later decision completes its row."""

    def __init__(self, lifecycle: Lifecycle, roster: Columns) -> None:
        self._experiment, self._arms = lifecycle.experiment, np.array(lifecycle.arm_names, object)
        self._open_period, self._roster, self._index = lifecycle.period, roster, SerialIndex(roster["serial"])
        self._held = np.zeros(len(roster["serial"]), _DECISION)
        self._enrolled = np.zeros(len(self._held), bool)

    @property
    def incomplete(self) -> int:
        """How many individuals' first decision the history lacks."""
        return int(np.count_nonzero(~self._enrolled))

    def rows(self, history: Iterable[Block]) -> Iterator[Columns]:
        """The history may go on past the open period, and past the individuals of the roster."""
        for block in (block for block in history if block.experiment == self._experiment.name):
            if isinstance(block, DecisionBlock):
                if block.period <= self._open_period:
                    yield from self._decided(block)
            elif (
                isinstance(block, TotalsBlock)
                and block.metric == self._experiment.metric
                and block.period < self._open_period
                and block.status != "ending"
            ):
                yield from self._closed(block)
        for start in range(0, len(self._held), _CHUNK):
            who = np.arange(start, min(start + _CHUNK, len(self._held)))
            yield from self._unanswered(who, self._open_period)

    def _decided(self, block: DecisionBlock) -> Iterator[Columns]:
        who, columns = self._known(block.columns)
        yield from self._unanswered(who, block.period)
        held = np.empty(len(who), _DECISION)
        held["period"], held["arm"], held["reason"] = block.period, columns["arm"], columns["reason"]
        held["ppm"] = ppm_of(columns["ppm"], columns["arm"])
        self._held[who] = held
        is_first = (self._roster["first_period"][who] == block.period) & (held["reason"] != UNKNOWN_REASON)
        self._enrolled[who[is_first]] = True

    def _closed(self, block: TotalsBlock) -> Iterator[Columns]:
        who, columns = self._known(block.columns)
        answered = (columns["count"] > 0) & (self._held["period"][who] != _NO_DECISION)
        who, totals, counts = who[answered], columns["total"][answered], columns["count"][answered]
        responses = responses_of(totals, counts, self._experiment.measure)
        if block.status == "discarded":
            responses[:] = np.nan
        yield from self._unanswered(who, block.period)
        periods = np.full(len(who), block.period)
        yield self._rows(who, periods, responses, columns["rank"][answered], counts)
        self._held["period"][who] = _NO_DECISION  # Every response is followed by a new decision.

    def _unanswered(self, who: Ints, period: int) -> Iterator[Columns]:
        """The rows of their decisions from before this period."""
        periods = self._held["period"][who]
        if (older := (periods != _NO_DECISION) & (periods < period)).any():
            blank = np.full(np.count_nonzero(older), np.nan)
            yield self._rows(who[older], periods[older], blank, blank, np.zeros(len(blank), np.uint32))

    def _rows(self, who: Ints, periods: Ints, responses: Floats, ranks: Floats, counts: Ints) -> Columns:
        held = self._held[who]
        return {
            "individual": self._roster["individual"][who],
            "period": periods,
            "arm": self._arms[held["arm"]],
            "probability": held["ppm"] / CERTAIN,
            "response": responses,
            "rank": ranks,
            "outcomes": counts,
            "reason": _REASONS[held["reason"]],
            "decided_in": np.where(held["reason"] == UNKNOWN_REASON, np.nan, held["period"]),
        }

    def _known(self, columns: Columns) -> tuple[Ints, Columns]:
        """Their places in the roster, and the columns without anyone who is not in it."""
        who = self._index.find(columns["serial"])
        known = who != NO_ROW
        return who[known], {name: column[known] for name, column in columns.items()}
