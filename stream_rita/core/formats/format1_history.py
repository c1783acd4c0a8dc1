"""Builds `.history` from the `.decisions` of format 1."""

from collections.abc import Iterator
from itertools import groupby

import msgspec
import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Columns, Ints
from stream_rita.core.errors import RitaError
from stream_rita.core.formats.history import UNKNOWN_REASON, History
from stream_rita.core.formats.outputs import Decision
from stream_rita.core.shard import Shard
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.members import Reason

_decode = msgspec.json.Decoder(Decision).decode


class HistoryBuilder:
    """Takes a shard's published decisions, each individual's in order, and gives the history they imply.

    Format 1 published no uncredited totals for a period, so those are zero. Lifetime totals still have them.
    """

    def __init__(self, shard: Shard) -> None:
        self._shard, self._part = shard, shard.experiments[shard.project.name]
        self._arms = self._part.experiment.arms
        self._begun = np.zeros(shard.population.size, bool)  # Whose first decision in the history is made.

    def add(self, values: list[bytes]) -> Iterator[History]:
        try:
            decisions = list(map(_decode, values))
        except msgspec.DecodeError as error:
            raise RitaError(
                f"The decisions topic holds a record that no worker wrote ({error}). Let only workers write "
                "to it, and remove the record with kafka-delete-records.sh."
            ) from None
        population, turns, keyed = self._shard.population, dict[tuple[int, int], int](), []
        rows = population.find([decision.individual for decision in decisions])
        members = self._part.members
        slots = members.slots_of(rows)
        firsts = members["first_period"][slots].tolist() if members.size else slots.tolist()
        for row, first, decision in zip(rows.tolist(), firsts, decisions, strict=True):
            # Whatever is older than their record belongs to a life that was forgotten.
            if row != NO_ROW and decision.period >= first:
                if decision.previous and decision.previous.period < first:
                    decision.previous = None
                # A block has one row for each individual, so a second decision for a period waits its turn.
                turn = turns[row, decision.period] = turns.get((row, decision.period), 0) + 1
                keyed.append((decision.period, turn, row, decision))
        for (period, _), group in groupby(sorted(keyed), lambda each: each[:2]):
            block = [(row, decision) for *_, row, decision in group]
            yield from self._closed(period - 1, [(row, each) for row, each in block if each.previous])
            yield self._decided(period, block)

    def _closed(self, period: int, block: list[tuple[int, Decision]]) -> Iterator[History]:
        """The period that these decisions answer."""
        if not block:
            return
        experiment, rows = self._part.experiment, np.array([row for row, _ in block])
        past = [decision.previous for _, decision in block if decision.previous]
        if (unseen := ~self._begun[rows]).any():  # The decision that they were under has aged out.
            arms = np.array([self._arms.index(each.arm) for each in past])
            ppm = np.zeros((len(rows), len(self._arms)), np.uint32)
            own = np.rint(np.array([each.probability for each in past]) * draws.CERTAIN)
            ppm[np.arange(len(rows)), arms] = own
            ppm[np.arange(len(rows)), arms - 1] = draws.CERTAIN - own
            reasons = np.full(len(rows), UNKNOWN_REASON)
            columns = self._serials(rows) | {"arm": arms, "reason": reasons, "ppm": ppm}
            yield History.of_decisions(experiment.name, period, {k: v[unseen] for k, v in columns.items()})
        counts = np.array([each.outcomes for each in past])
        responses = np.array([each.response for each in past], np.float64)
        ranks = np.array([each.rank for each in past], np.float64)
        totals = self._serials(rows) | {
            "total": np.nan_to_num(responses) * (counts if experiment.measure == "mean" else 1),
            "count": counts,
            "uncredited_total": np.zeros(len(rows)),
            "uncredited_count": np.zeros(len(rows), np.uint8),
            "rank": ranks,
        }
        status = "discarded" if np.isnan(responses).any() else "upgraded"
        yield History.of_totals(experiment.name, period, experiment.metric, status, totals)

    def _decided(self, period: int, block: list[tuple[int, Decision]]) -> History:
        rows = np.array([row for row, _ in block])
        self._begun[rows] = True
        probabilities = np.array([[each.probabilities[arm] for arm in self._arms] for _, each in block])
        columns = self._serials(rows) | {
            "arm": np.array([self._arms.index(each.arm) for _, each in block]),
            "reason": np.array([Reason[each.reason] for _, each in block]),
            "ppm": np.rint(probabilities * draws.CERTAIN).astype(np.uint32),
        }
        return History.of_decisions(self._part.experiment.name, period, columns)

    def _serials(self, rows: Ints) -> Columns:
        return {"serial": self._shard.population["serial"][rows]}
