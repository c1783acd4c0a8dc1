"""`System`, which assigns arms in a simulation, and the systems that a policy is compared with."""

from abc import ABC, abstractmethod

import numpy as np

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.settings import Experiment
from stream_rita.study.worlds import Period, Realisation


def highest(table: Floats) -> Ints:
    """The row with the highest value in each column. With few rows, it is much quicker than `argmax`."""
    arms, most = np.zeros(table.shape[1], np.uint8), table[0]
    for arm, row in enumerate(table[1:], 1):
        arms, most = np.maximum(arms, (row > most) * np.uint8(arm)), np.maximum(most, row)
    return arms


class System(ABC):
    """Each period, `choose` is called and then `learn`. Only the oracle may read a period's tables."""

    def __init__(self, realisation: Realisation, experiment: Experiment) -> None:
        self.realisation, self.experiment = realisation, experiment
        self.arm_count = len(experiment.arms)

    @abstractmethod
    def choose(self, period: Period) -> Ints:
        """An arm for each of `period.present`."""

    def learn(self, period: Period, arms: Ints, responses: Floats) -> None:  # noqa: B027
        """Sees how those present responded."""


class Oracle(System):
    """Gives each individual the arm with the best expected response now. It does not look ahead."""

    def choose(self, period: Period) -> Ints:
        return highest(-period.shortfalls(self.experiment.sign))


class SingleArm(System):
    """Gives everyone the same arm throughout, as a holdout does."""

    def __init__(self, arm: int, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        self._arm = arm

    def choose(self, period: Period) -> Ints:
        return np.full(len(period.present), self._arm, np.uint8)


class _Trial(System):
    """Splits everyone evenly between the arms at random, once."""

    def __init__(self, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        split = (np.arange(realisation.size) % self.arm_count).astype(np.uint8)
        self.arms: Ints = realisation.random("trial").permutation(split)

    def choose(self, period: Period) -> Ints:
        return self.arms.take(period.present)


class _Scores:
    """Holds the count, sum and sum of squares of the scores, for each subgroup (a row) and arm (a column)."""

    def __init__(self, subgroups: int, arms: int) -> None:
        self.count, self._total, self._squares = np.zeros((3, subgroups, arms))

    def add(self, subgroups: Ints, arms: Ints, scores: Floats) -> None:
        cells = subgroups.astype(np.intp) * self.count.shape[1] + arms
        for moment, weights in ((self.count, None), (self._total, scores), (self._squares, scores**2)):
            moment += np.bincount(cells, weights, moment.size).reshape(moment.shape)

    def means(self) -> Floats:
        means: Floats = self._total / self.count
        return means

    def errors(self) -> Floats:
        """The standard error of each mean."""
        errors: Floats = np.sqrt(
            np.maximum(self._squares / self.count - self.means() ** 2, 0) / (self.count - 1)
        )
        return errors


class Rct(_Trial):
    """The paper's equation 3: a trial in period 1, then its best arm for everyone, significant or not.

    Least squares on arm indicators gives each arm its mean. The trial goes on until every arm has a response.
    """

    def __init__(self, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        self._subgroups = self.subgroups()
        self._scores = _Scores(int(self._subgroups.max()) + 1, self.arm_count)
        self.winners: Ints | None = None  # For each subgroup.

    def subgroups(self) -> Ints:
        return np.zeros(self.realisation.size, np.uint8)

    def learn(self, period: Period, arms: Ints, responses: Floats) -> None:
        if self.winners is None:
            self._scores.add(self._subgroups[period.present], arms, responses * self.experiment.sign)
            if self._scores.count.all():
                self.winners = winners = self._scores.means().argmax(axis=1).astype(np.uint8)
                self.arms = winners[self._subgroups]


class Moderator(Rct):
    """Equation 7: the same trial with an arm-by-attribute interaction, so each subgroup gets its own arm."""

    def subgroups(self) -> Ints:
        return self.realisation.groups


class LongitudinalRct(_Trial):
    """Equations 4 and 5: everyone keeps their first arm, and all periods go into the estimate."""

    def __init__(self, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        self._totals, self._counts = np.zeros((2, realisation.size))

    def learn(self, period: Period, arms: Ints, responses: Floats) -> None:
        np.add.at(self._totals, period.present, responses)
        np.add.at(self._counts, period.present, 1.0)

    def estimate(self) -> tuple[Floats, Floats]:
        """Each arm's average effect per period, and its standard error clustered by individual.

        Both are NaN for an arm without a response.
        """
        counts = np.bincount(self.arms, self._counts, self.arm_count)
        with np.errstate(invalid="ignore"):
            means = np.bincount(self.arms, self._totals, self.arm_count) / counts
            residuals = self._totals - self._counts * means[self.arms]
            return means, np.sqrt(np.bincount(self.arms, residuals**2, self.arm_count)) / counts


class AttributeBandit(System):
    """Gaussian Thompson sampling with a flat prior, in each subgroup of one attribute.

    That is G, or the world's attribute that explains most, which it is told. A number is cut into quarters.
    """

    def __init__(self, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        self._random = realisation.random("bandit")
        self._groups, attributes = realisation.groups, realisation.world.attributes
        if explaining := {name: each.explains for name, each in attributes.items() if each.explains}:
            name = max(explaining, key=explaining.__getitem__)
            values = realisation.attributes[name] // (1 if attributes[name].values else 25)
            self._groups = np.unique(values, return_inverse=True)[1]
        self._scores = _Scores(int(self._groups.max()) + 1, self.arm_count)

    def choose(self, period: Period) -> Ints:
        groups = self._groups.take(period.present).astype(np.intp)
        samples = self._random.standard_normal((self.arm_count, len(groups)))
        if self._scores.count.min() >= 2:  # Until each mean has a variance, all arms are equally likely.
            for row, means, errors in zip(
                samples, self._scores.means().T, self._scores.errors().T, strict=True
            ):
                row *= errors.take(groups)
                row += means.take(groups)
        return highest(samples)

    def learn(self, period: Period, arms: Ints, responses: Floats) -> None:
        self._scores.add(self._groups.take(period.present), arms, responses * self.experiment.sign)


BASELINES: dict[str, type[System]] = {
    "rct": Rct,
    "longitudinal": LongitudinalRct,
    "moderator": Moderator,
    "bandit": AttributeBandit,
    "oracle": Oracle,
}
