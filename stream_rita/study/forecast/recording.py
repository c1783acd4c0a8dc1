"""Prepares a real log for a forecast."""

from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.closing.ranking import responses_of
from stream_rita.core.errors import RitaError
from stream_rita.core.events.crediting import empty_open_period
from stream_rita.core.settings import Experiment
from stream_rita.study.simulation import Simulator
from stream_rita.study.worlds import Attendance
from stream_rita.study.worlds.realisation import individual_names

if TYPE_CHECKING:
    from stream_rita.study.logfile import OutcomeLog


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
                "nothing to forecast from. Check the log's values, the measure, --period and any `range`."
            )
        numbers, places = np.unique(periods, return_inverse=True)
        self.period_numbers: list[int] = numbers.tolist()  # As in the log, where empty periods count too.
        self.attendance = Attendance.of(who, places + 1)
        self.most_values_in_a_period = int(np.bincount(places).max())
        self.individuals = len(self.attendance.original)
        renumbered = np.zeros(len(log.individuals), np.int64)
        renumbered[self.attendance.original] = np.arange(self.individuals)

        # Values and responses are sorted by individual, and then by period.
        cells = renumbered[who] * len(numbers) + places
        order = np.argsort(cells, kind="stable")
        # For each value, how many of the log's values are lower, and how many are equal.
        self.below = np.searchsorted(self.ordered, values[order]).astype(float)
        self.tied = np.searchsorted(self.ordered, values[order], "right") - self.below
        # For each response, where its values start, how many it has, and how many outcomes made it.
        cells, self.starts, self.sizes = np.unique(cells[order], return_index=True, return_counts=True)
        self.outcomes: Ints = np.add.reduceat(outcomes[order], self.starts)
        self.responses = len(cells)
        self.responses_each = np.bincount(cells // len(numbers))  # For each individual.

        self.measure = experiment.measure
        # The simulation sends each response as one outcome, which is its own mean.
        self.experiment = experiment.model_copy(update={"measure": "mean", "range": None})


def _responses(
    experiment: Experiment, who: Ints, periods: Ints, values: Floats
) -> tuple[Ints, Ints, Floats, Ints]:
    """Turns outcomes into responses by the core's rules. Returns who, period, response and outcome count."""
    simulator, found = Simulator(experiment), []
    simulator.enroll(individual_names(0, int(who.max()) + 1))
    members, (numbers, starts) = simulator.part.members, np.unique(periods, return_index=True)
    for number, (start, end) in zip(numbers, pairwise([*starts, len(who)]), strict=True):
        simulator.send(who[start:end], values[start:end])
        rows = np.flatnonzero(members["count"])
        responses = responses_of(members["total"][rows], members["count"][rows], experiment.measure)
        found.append((rows, np.full(len(rows), number), responses, members["count"][rows]))
        empty_open_period(members, rows)
    who, periods, values, outcomes = map(np.concatenate, zip(*found, strict=True))
    return who, periods, values, outcomes
