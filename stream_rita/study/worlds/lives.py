"""How simulated individuals react to the arms that they get: they practise, learn, and leave."""

from dataclasses import replace

import numpy as np

from stream_rita.core.arrays import Floats, Ints, Mask
from stream_rita.study.worlds.realisation import Period, Realisation, logistic
from stream_rita.study.worlds.world import MOST_PRACTICE

NO_ARM_YET = 255  # As the last arm of someone who has not responded.
_STEADINESS = 4  # The gamma shape of someone's effort in a period, which gives it an SD of half its mean.


class Lives:
    """Holds what one system's choices have done to each individual: skill, rating, and who has left.

    Each period, call `meet` and then `live`. Each system needs a `Lives` of its own. They all make the same
    draws for practice and leaving, so that systems differ by their choices more than by luck.
    """

    def __init__(self, realisation: Realisation, measure: str) -> None:
        self._world = world = realisation.world
        self._measure, self._abilities, size = measure, realisation.abilities, realisation.size
        self.last_arms: Ints = np.full(size, NO_ARM_YET, np.uint8)
        self.left: Mask = np.zeros(size, bool)
        self.skills: Floats = np.zeros(size)
        if not world.behaves:
            return
        self._random, self._answers = realisation.random("lives"), realisation.random("answers")
        self._practice = world.practice * self._random.lognormal(
            -(world.practice_sd**2) / 2, world.practice_sd, size
        )
        traits = self._random.standard_normal((len(world.arms), size))
        self._teaches = world.by_arm("teaches") + world.by_arm("teaches_sd") * traits
        self._ratings = self._abilities + self._rating_errors()

    def meet(self, period: Period) -> Period:
        """The period as these individuals would live it on each arm, given their past."""
        world = self._world
        if not world.behaves:
            return period
        places = np.flatnonzero(~self.left[period.present])
        rows = period.present[places]
        usual, outcomes = self._practise(rows)
        self._next_errors = self._rating_errors()
        met = replace(period, present=rows, outcomes=outcomes, signal=None, noise=None)
        if world.rating and self._measure == "level":
            gains = self._teaches.take(rows, axis=1)
            changes = (self._abilities + self.skills + self._next_errors - self._ratings)[rows] + gains
            return replace(met, expected=gains, responses=changes)

        assert period.signal is not None and period.noise is not None
        signal, noise = period.signal.take(places, axis=1) + self.skills[rows], period.noise[places]
        if world.rating:
            signal -= world.rating.adapts * self._ratings[rows]
        if world.answers is None:
            expected, means = signal, signal + noise / np.sqrt(outcomes)
        else:
            expected, answers = logistic(signal + noise), outcomes * world.answers
            means = self._answers.binomial(answers, expected) / answers
        if self._measure == "mean":
            return replace(met, expected=expected, responses=means)
        return replace(met, expected=expected * usual, responses=means * outcomes)

    def live(self, period: Period, arms: Ints) -> None:
        """Takes the period that `meet` gave, and the arms that those present were on."""
        world, rows = self._world, period.present
        if world.behaves:
            self.skills[rows] += self._teaches[arms, rows]
            self._ratings[rows] = (self._abilities + self.skills + self._next_errors)[rows]
            self.left[rows] = self._random.random(len(self.left))[rows] < self._dropout(rows, arms)
        self.last_arms[rows] = arms

    def _switches(self, rows: Ints, arms: Ints) -> Mask:
        last = self.last_arms[rows]
        switches: Mask = (last != NO_ARM_YET) & (last != arms)
        return switches

    def _practise(self, rows: Ints) -> tuple[Floats, Ints]:
        """The expected and the drawn number of outcomes on each arm. Whoever comes has at least one."""
        world, size = self._world, len(self.left)
        switches = self._switches(rows, np.arange(len(world.arms))[:, None])
        factors = world.by_arm("practice_factor") * np.where(switches, world.switch.practice_factor, 1)
        usual = np.clip(self._practice[rows] * factors, 1, MOST_PRACTICE)
        effort, rounding = self._random.gamma(_STEADINESS, 1 / _STEADINESS, size), self._random.random(size)
        return usual, 1 + ((usual - 1) * effort[rows] + rounding[rows]).astype(np.int64)

    def _dropout(self, rows: Ints, arms: Ints) -> Floats:
        """The probability that each leaves for good after this period."""
        world, switches, weak = self._world, self._switches(rows, arms), self._abilities[rows] < 0
        dropout = world.dropout * world.by_arm("dropout_factor")[arms, 0]
        dropout *= np.where(weak, world.weak_dropout_factor, 1)
        dropout *= np.where(switches, world.switch.dropout_factor, 1)
        staying: Floats = (1 - dropout) * (1 - world.switch.loses_weak * (switches & weak))
        return 1 - staying

    def _rating_errors(self) -> Floats | float:
        rating = self._world.rating
        return self._random.normal(0, rating.error_sd, len(self.left)) if rating else 0.0
