"""A real log as a world: its own attendance and noise, with individual effects planted in it.

Adding an effect to the values would break their ties, and a policy that ranks would then see even the
smallest effect perfectly. So an effect instead moves a value's place among all the log's values, by a shift
in log-odds (a proportional-odds model). Right-or-wrong answers stay right or wrong, and no effect gives back
the log itself.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.closing.ranking import responses_of
from stream_rita.core.errors import RitaError
from stream_rita.core.events.crediting import settle_period
from stream_rita.core.settings import Experiment
from stream_rita.study.simulation import Simulator
from stream_rita.study.worlds import Attendance, Effect, Period, Realisation, World
from stream_rita.study.worlds.realisation import individual_names, logistic

if TYPE_CHECKING:
    from stream_rita.study.logfile import OutcomeLog

_LOG_ODDS_SD = math.pi / math.sqrt(3)  # Of the logistic distribution; turns effects in SDs into log-odds.


class _Measure:
    """Turns one period's outcomes into responses, by the core's rules."""

    def __init__(self, experiment: Experiment, individuals: int) -> None:
        self._simulator = Simulator(experiment)
        self._simulator.shard.enroll(individual_names(0, individuals))

    def responses(self, who: Ints, values: Floats) -> tuple[Ints, Floats]:
        shard = self._simulator.shard
        self._simulator.send(who, values)
        rows = np.flatnonzero(shard.population["count"])
        responses = responses_of(shard.population, rows, shard.experiment.measure)
        settle_period(shard.population, rows, keep=False)
        return rows, responses


class Recording:
    """The values that effects act on: single outcomes where the measure is their mean, else responses."""

    def __init__(self, log: "OutcomeLog", experiment: Experiment) -> None:
        low, high = experiment.range or (-np.inf, np.inf)
        valid = (log.values >= low) & (log.values <= high)
        self.left_out = int(np.count_nonzero(~valid))
        who, periods, values = log.who[valid], log.periods[valid], log.values[valid]
        if experiment.measure != "mean" and len(who):
            measure = _Measure(experiment, len(log.individuals))
            numbers, starts = np.unique(periods, return_index=True)
            rows, responses = zip(
                *map(measure.responses, np.split(who, starts[1:]), np.split(values, starts[1:])), strict=True
            )
            periods = np.repeat(numbers, list(map(len, rows)))
            who, values = np.concatenate(rows), np.concatenate(responses)
        self.ordered = np.sort(values)
        if not len(values) or self.ordered[0] == self.ordered[-1]:
            raise RitaError(
                f'With measure "{experiment.measure}" this log has no responses that differ, so there is '
                "nothing to forecast from. Check --value, --measure, --period and any `range` in the config."
            )
        self.last_period = int(periods[-1])
        # A period in which nobody responds changes nothing, and would only take time.
        _, self.starts, periods = np.unique(periods, return_index=True, return_inverse=True)
        self.attendance = Attendance.of(who, periods + 1)
        self.responses = sum(map(len, self.attendance.present))
        renumbered = np.zeros(len(log.individuals), np.int64)
        renumbered[self.attendance.original] = np.arange(len(self.attendance.original))
        self.who = renumbered[who]
        # How many values make each response, in the order of `attendance.present`.
        self.outcomes = [
            np.unique(part, return_counts=True)[1] for part in np.split(self.who, self.starts[1:])
        ]
        self.below, self.through = (np.searchsorted(self.ordered, values, side) for side in ("left", "right"))
        # What is left to do with the values is to average them: a lone response is its own mean.
        self.experiment = experiment.model_copy(update={"measure": "mean", "range": None})


class PlantedLog(Realisation):
    """The first arm is better by `advantage` on average, and `spread` is the SD over individuals of the
    difference between two arms. Both are in SDs of the recorded values."""

    def __init__(self, recording: Recording, advantage: float, spread: float, seed: int) -> None:
        names, sd = recording.experiment.arms, spread * _LOG_ODDS_SD / math.sqrt(2)
        lead = recording.experiment.sign * advantage * _LOG_ODDS_SD / 2
        arms = {name: Effect(mean=lead if name == names[0] else -lead, sd=sd) for name in names}
        super().__init__(World(arms=arms, noise_sd=0).attending(recording.attendance), seed)
        self.recording = recording

    def periods(self) -> Iterator[Period]:
        recording, count = self.recording, len(self.recording.ordered)
        # Tied values are spread at random over the places that they share.
        places = self.random("ties").uniform(recording.below, recording.through) / count
        with np.errstate(divide="ignore"):  # The lowest place may be 0, and then stays the lowest.
            log_odds = np.log(places) - np.log1p(-places)
        moved = logistic(log_odds + next(self.effects()).take(recording.who, axis=1))
        values = recording.ordered.take((moved * count).astype(np.int64), mode="clip")

        measure, starts = _Measure(recording.experiment, self.size), recording.starts[1:]
        parts = zip(
            super().periods(), np.split(recording.who, starts), np.split(values, starts, axis=1), strict=True
        )
        for period, who, by_arm in parts:
            responses = np.array([measure.responses(who, under_arm)[1] for under_arm in by_arm])
            # A better arm never gives a worse value, so these also tell the oracle which arm is best.
            yield Period(period.number, period.joining, period.present, responses, responses)
