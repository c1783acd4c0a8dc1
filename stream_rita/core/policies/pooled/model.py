"""What the pooled policy knows of the population as a whole."""

import math
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from stream_rita.core.arrays import Floats, Mask
from stream_rita.core.policies.base import Common
from stream_rita.core.policies.pooled.algebra import dots, each, matmul, products, total

# Extreme values. A width is a typical distance from the median: 0.67 SD of a normal, or 1 for 0s and 1s.
CLIP_SDS, CLIP_WIDTHS = 3.5, 2.0  # A prediction error is clipped to the larger of these.
FARTHEST = 1e4  # Scores are clipped to this many units, so that they fit a float32.

# The population's parameters, in order: the level, the logs of three variances, then for each arm the log
# of its effects' variance, then each arm's mean.
LEVEL, NOISE, ABILITY, DRIFT, PER_ARM = range(5)
ARM_SPREAD = 0.3  # The prior variance of one arm's log variance around the others'.


class Variances(NamedTuple):
    """Holds a model's variances, in units, as columns with a row for each run."""

    noise: Floats
    ability: Floats
    drift: Floats  # What an effect's variance gains each period.
    effects: Floats  # A column for each arm.


class Model(NamedTuple):
    """Holds the population's parameters, their covariance, and the scale of the scores.

    Every field has a row for each run. Parameters and memory are measured in `unit`s from `origin`. The
    order of the fields is stored format.
    """

    parameters: Floats
    covariance: Floats
    origin: Floats  # The median score of the last sample.
    unit: Floats  # Follows `width`. It is zero until scores have differed.
    width: Floats  # On the scale of the scores.
    surveyed: Floats  # How many scores it has seen.
    repeats: Floats  # How many of them were not an individual's first.
    upheaval: Floats  # The last period in which everyone's effects changed at once, or 0.
    centre: Floats  # The mean of the last sample, less the level.
    scatter: Floats  # The SD of the last sample.

    @classmethod
    def of(cls, common: Common, arms: int, runs: int = 1) -> Self:
        """Reads what `common` wrote. Until something is learned, that is empty and gives the prior."""
        size, width = PER_ARM + 2 * arms, cls.stored_size(arms)
        table = np.array(common[: runs * width] or _prior(arms) * runs).reshape(runs, width)
        covariance = table[:, size : size * (size + 1)].reshape(runs, size, size)
        return cls(table[:, :size], covariance, *table.T[size * (size + 1) :, :, None])

    @classmethod
    def stored_size(cls, arms: int) -> int:
        """How much of a `Common` one run takes. The attributes' terms follow."""
        return len(_prior(arms))

    def common(self) -> Common:
        numbers: Common = np.hstack([field.reshape(len(field), -1) for field in self]).ravel().tolist()
        return numbers

    def of_runs(self, runs: Mask) -> Self:
        return self if runs.all() else type(self)(*(field[runs] for field in self))

    def with_runs(self, runs: Mask, other: Self) -> Self:
        """A copy in which these runs are `other`, which has a row for each of them."""
        if runs.all():
            return other
        merged = type(self)(*(field.copy() for field in self))
        for field, rows in zip(merged, other, strict=True):
            field[runs] = rows
        return merged

    @property
    def arm_count(self) -> int:
        return (len(self.parameters.T) - PER_ARM) // 2

    @property
    def at_variances(self) -> slice:
        return slice(NOISE, PER_ARM + self.arm_count)

    @property
    def at_means(self) -> slice:
        return slice(PER_ARM + self.arm_count, None)

    @property
    def level(self) -> Floats:
        return self.parameters[:, LEVEL, None]

    @property
    def means(self) -> Floats:
        """For each arm, a column with a row for each run."""
        return self.parameters.T[self.at_means, :, None]

    @property
    def uncertainty_of_means(self) -> Floats:
        """The variance of each of `means`."""
        return self.covariance.diagonal(axis1=1, axis2=2).T[self.at_means, :, None]

    def variances(self) -> Variances:
        table = each(math.exp, self.parameters.T[self.at_variances, :, None])
        return Variances(table[0], table[1], table[2], table[3:])

    def moved(self, at: int, by: float | Floats) -> Self:
        parameters = self.parameters.copy()
        parameters[:, at] += by
        return self._replace(parameters=parameters)

    def rearranged(self, sources: list[int | None]) -> Self:
        """The model after a change of arms. `sources` gives each arm's earlier position, or None if new.

        A new arm starts as the average of those that stay, and as uncertain as the prior.
        """
        arms, kept = len(sources), [at for at in sources if at is not None]
        taking = np.zeros((arms, self.arm_count))  # Each arm from the earlier ones.
        for arm, at in enumerate(sources):
            taking[arm, kept if at is None else at] = 1 / len(kept) if at is None else 1
        is_new, centring = np.array([at is None for at in sources]), np.eye(arms) - 1 / arms
        effects, means = slice(PER_ARM, PER_ARM + arms), slice(PER_ARM + arms, None)
        mapping = np.zeros((PER_ARM + 2 * arms, self.parameters.shape[1]))
        mapping[:PER_ARM, :PER_ARM] = np.eye(PER_ARM)
        mapping[effects, PER_ARM : PER_ARM + self.arm_count] = taking
        # The means must add up to 0 again, so the level takes up their average.
        mapping[means, self.at_means] = matmul(centring, taking)
        mapping[LEVEL, self.at_means] = total(taking) / arms
        covariance = products(products(mapping, self.covariance), mapping)
        covariance[:, effects, effects] += np.diag(ARM_SPREAD * is_new)
        covariance[:, means, means] += products(centring * is_new, centring)
        return self._replace(parameters=dots(mapping, self.parameters), covariance=covariance)

    def relaxed(self, share: float | Floats) -> Self:
        """Resets the level's covariance to the prior's, and moves the variances' by this share."""
        prior, shares = self.of([], self.arm_count).covariance, np.zeros(self.parameters.shape)
        shares[:, LEVEL], shares[:, self.at_variances] = 1, np.minimum(share, 1)
        kept, renewed = (roots[:, :, None] * roots[:, None] for roots in np.sqrt((1 - shares, shares)))
        return self._replace(covariance=self.covariance * kept + prior * renewed)

    def in_units(self, distances: Floats) -> Floats:
        """Converts distances between scores. A run that has no unit yet gets zeros."""
        reach = FARTHEST * self.unit
        converted: Floats = np.clip(distances, -reach, reach) / (self.unit + (self.unit == 0))
        return converted

    def clipped(self, errors: Floats, variances: Floats) -> tuple[Floats, Floats]:
        """Prediction errors with the extreme ones clipped, and the share of each that was kept."""
        tolerance = np.maximum(CLIP_SDS * np.sqrt(variances), CLIP_WIDTHS * self.in_units(self.width))
        kept = tolerance / np.maximum(np.abs(errors), tolerance)
        return errors * kept, kept


@cache
def _prior(arms: int) -> tuple[float, ...]:
    """The stored numbers of a model that has seen nothing."""
    effects, means = slice(PER_ARM, PER_ARM + arms), slice(PER_ARM + arms, None)
    parameters = np.concatenate(([0], np.log([0.8, 0.4, 0.001] + [0.8] * arms), np.zeros(arms)))
    covariance = np.diag([100.0, 2, 3, 3] + [ARM_SPREAD] * arms + [0] * arms)
    covariance[effects, effects] += 2  # Arms probably differ little in how much their effects vary.
    covariance[means, means] = np.eye(arms) - 1 / arms  # They add up to 0, which pins down the level.
    others = (float(name == "scatter") for name in Model._fields[2:])
    return (*parameters.tolist(), *covariance.ravel().tolist(), *others)
