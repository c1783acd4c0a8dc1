"""Prepares a real log for a forecast."""

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.closing.ranking import responses_of
from stream_rita.core.errors import RitaError
from stream_rita.core.events.crediting import settle_period
from stream_rita.core.settings import Experiment
from stream_rita.study.simulation import Simulator
from stream_rita.study.worlds import Attendance
from stream_rita.study.worlds.realisation import individual_names

if TYPE_CHECKING:
    from stream_rita.study.logfile import OutcomeLog


@dataclass(frozen=True, eq=False)
class RecordedPeriod:
    """One period's values, grouped by individual in the order of the attendance."""

    number: int  # In the log, where empty periods count too.
    values: Ints  # How many values each individual has.
    outcomes: Ints  # How many outcomes are behind them.
    below: Ints  # For each value, how many of the log's values are lower.
    through: Ints  # The same, with those that are equal.

    @classmethod
    def of(cls, number: int, who: Ints, values: Floats, outcomes: Ints, ordered: Floats) -> Self:
        order = np.argsort(who, kind="stable")
        _, starts, counts = np.unique(who[order], return_index=True, return_counts=True)
        below, through = (np.searchsorted(ordered, values[order], side) for side in ("left", "right"))
        return cls(number, counts, np.add.reduceat(outcomes[order], starts), below, through)


class Recording:
    """Holds a log's attendance, and the values that planted effects act on.

    With the measure `mean` the values are single outcomes, and otherwise they are responses. Either way, a
    response is the mean of an individual's values in a period. Empty periods are left out, to save time.
    """

    def __init__(self, log: "OutcomeLog", experiment: Experiment) -> None:
        low, high = experiment.range or (-np.inf, np.inf)
        valid = (log.values >= low) & (log.values <= high)
        self.left_out = int(np.count_nonzero(~valid))
        who: Ints = log.who[valid]
        periods: Ints = log.periods[valid]
        values = log.values[valid]
        outcomes: Ints = np.ones(len(who), np.int64)
        if experiment.measure != "mean" and len(who):
            who, periods, values, outcomes = _responses(experiment, who, periods, values)
        self.ordered = np.sort(values)
        if not len(values) or self.ordered[0] == self.ordered[-1]:
            raise RitaError(
                f'With measure "{experiment.measure}" this log has no responses that differ, so there is '
                "nothing to forecast from. Check --value, --measure, --period and any `range` in the config."
            )
        numbers, starts, places = np.unique(periods, return_index=True, return_inverse=True)
        self.attendance = Attendance.of(who, places + 1)
        self.individuals = len(self.attendance.original)
        self.responses = sum(map(len, self.attendance.present))
        renumbered = np.zeros(len(log.individuals), np.int64)
        renumbered[self.attendance.original] = np.arange(self.individuals)
        self.periods = [
            RecordedPeriod.of(number, renumbered[who[part]], values[part], outcomes[part], self.ordered)
            for number, part in zip(numbers.tolist(), _parts(starts), strict=True)
        ]
        self.measure = experiment.measure
        # The simulation sends each response as one outcome, which is its own mean.
        self.experiment = experiment.model_copy(update={"measure": "mean", "range": None})


def _parts(starts: Ints) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([*starts.tolist(), None])]


def _responses(
    experiment: Experiment, who: Ints, periods: Ints, values: Floats
) -> tuple[Ints, Ints, Floats, Ints]:
    """Turns outcomes into responses by the core's rules. Returns who, period, response and outcome count."""
    simulator, found = Simulator(experiment), []
    simulator.shard.enroll(individual_names(0, int(who.max()) + 1))
    population, (numbers, starts) = simulator.shard.population, np.unique(periods, return_index=True)
    for number, part in zip(numbers, _parts(starts), strict=True):
        simulator.send(who[part], values[part])
        rows = np.flatnonzero(population["count"])
        responses = responses_of(population, rows, experiment.measure)
        found.append((rows, np.full(len(rows), number), responses, population["count"][rows]))
        settle_period(population, rows, keep=False)
    who, periods, values, outcomes = map(np.concatenate, zip(*found, strict=True))
    return who, periods, values, outcomes
