"""A real log as a world: its own attendance and noise, with individual effects planted in it.

Adding an effect to the values would break their ties, and a policy that ranks would then see even the
smallest effect perfectly. So an effect instead moves a value's place among all the log's values, by a shift
in log-odds (a proportional-odds model). Right-or-wrong answers stay right or wrong, and no effect gives back
the log itself.
"""

import math
from collections.abc import Iterator

import numpy as np

from stream_rita.core.arrays import Ints
from stream_rita.study.forecast.recording import Recording
from stream_rita.study.worlds import Effect, Period, Realisation, World

_LOG_ODDS_SD = math.pi / math.sqrt(3)  # Of the logistic distribution; turns effects in SDs into log-odds.


class PlantedLog(Realisation):
    """A recording with seeded effects, in which each of its individuals appears `copies` times.

    The first arm is better by `advantage` on average, and `spread` is the SD over individuals of the
    difference between two arms. Both are in SDs of the recorded values. Each copy has effects of its own.
    """

    def __init__(
        self, recording: Recording, advantage: float, spread: float, seed: int, copies: int = 1
    ) -> None:
        names, sd = recording.experiment.arms, spread * _LOG_ODDS_SD / math.sqrt(2)
        lead = recording.experiment.sign * advantage * _LOG_ODDS_SD / 2
        arms = {name: Effect(mean=lead if name == names[0] else -lead, sd=sd) for name in names}
        super().__init__(World(arms=arms, noise_sd=0).attending(recording.attendance.repeated(copies)), seed)
        self.recording, self._copies = recording, copies

    @property
    def joined(self) -> Ints:
        """The log's number of the period in which each individual joins."""
        numbers = [period.number for period in self.recording.periods]
        return np.repeat(numbers, [len(joining) for joining, _ in self._attend()])

    def logged(self, period: Period) -> tuple[int, Ints]:
        """The period's number in the log, and how many outcomes made each response there."""
        recorded = self.recording.periods[period.number - 1]
        return recorded.number, recorded.outcomes.repeat(self._copies)

    def periods(self) -> Iterator[Period]:
        ordered, random, arm_count = self.recording.ordered, self.random("ties"), len(self.world.arms)
        odds_ratios = np.exp(next(self.effects()))
        recorded_periods = zip(self.recording.periods, self._attend(), strict=True)
        for number, (recorded, (joining, present)) in enumerate(recorded_periods, 1):
            # Tables run over arms, values and copies. Tied values are spread over the places they share.
            below, tied = recorded.below[:, None], (recorded.through - recorded.below)[:, None]
            places = below + tied * random.random((len(below), self._copies))
            ratios = odds_ratios.take(present, axis=1).reshape(arm_count, -1, self._copies)
            raised = ratios.repeat(recorded.values, axis=1) * places
            moved = len(ordered) * raised / (raised + (len(ordered) - places))
            values = ordered.take(moved.astype(np.intp), mode="clip")
            totals = np.add.reduceat(values, recorded.values.cumsum() - recorded.values, axis=1)
            responses = (totals / recorded.values[:, None]).reshape(arm_count, -1)
            # A better arm never gives a worse value, so the responses also tell the oracle which arm is best.
            yield Period(number, joining, present, responses, responses)
