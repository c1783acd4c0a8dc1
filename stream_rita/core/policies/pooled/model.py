"""What the pooled policy knows of the population as a whole."""

import math
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from stream_rita.core.arrays import Floats
from stream_rita.core.policies.base import Common
from stream_rita.core.policies.pooled.algebra import products, total

# Extreme values. A width is a typical distance from the median: 0.67 SD of a normal, or 1 for 0s and 1s.
CLIP_SDS, CLIP_WIDTHS = 3.5, 2.0  # A prediction error is clipped to the larger of these.
FARTHEST = 1e4  # Scores are clipped to this many units, so that they fit a float32.

# The population's parameters, in order: the level, the logs of three variances, then for each arm the log
# of its effects' variance, then each arm's mean.
LEVEL, NOISE, ABILITY, DRIFT, PER_ARM = range(5)
ARM_SPREAD = 0.3  # The prior variance of one arm's log variance around the others'.


@dataclass(frozen=True)
class Model:
    """Holds the population's parameters, their covariance, and the scale of the scores.

    Parameters and memory are measured in `unit`s from `origin`. The order of the fields is stored format.
    """

    parameters: Floats
    covariance: Floats
    origin: float = 0.0  # The median score of the last sample.
    unit: float = 0.0  # Follows `width`. It is zero until scores have differed.
    width: float = 0.0  # On the scale of the scores.
    surveyed: float = 0.0  # How many scores it has seen.
    repeats: float = 0.0  # How many of them were not an individual's first.
    upheaval: float = 0.0  # The period of the last one.
    centre: float = 0.0  # The mean of the last sample, less the level.
    scatter: float = 1.0  # The SD of the last sample.

    @classmethod
    def prior(cls, arms: int) -> Self:
        effects, means = slice(PER_ARM, PER_ARM + arms), slice(PER_ARM + arms, None)
        parameters = np.concatenate(([0], np.log([0.8, 0.4, 0.001] + [0.8] * arms), np.zeros(arms)))
        covariance = np.diag([100.0, 2, 3, 3] + [ARM_SPREAD] * arms + [0] * arms)
        covariance[effects, effects] += 2  # Arms probably differ little in how much their effects vary.
        covariance[means, means] = np.eye(arms) - 1 / arms  # They add up to 0, which pins down the level.
        return cls(parameters, covariance)

    @classmethod
    def of(cls, common: Common, arms: int) -> Self:
        if not common:
            return cls.prior(arms)
        size = PER_ARM + 2 * arms
        table = np.reshape(common[: size * (size + 1)], (size + 1, size))
        return cls(table[0], table[1:], *common[table.size : cls.stored_size(arms)])

    @classmethod
    def stored_size(cls, arms: int) -> int:
        """How much of a `Common` it takes. The attributes' terms follow."""
        size = PER_ARM + 2 * arms
        return size * (size + 1) + len(fields(cls)) - 2

    def common(self) -> Common:
        parameters, covariance, *numbers = vars(self).values()
        return [*parameters.tolist(), *covariance.ravel().tolist(), *map(float, numbers)]

    @property
    def arm_count(self) -> int:
        return (len(self.parameters) - PER_ARM) // 2

    @property
    def at_variances(self) -> slice:
        return slice(NOISE, PER_ARM + self.arm_count)

    @property
    def at_means(self) -> slice:
        return slice(PER_ARM + self.arm_count, None)

    @property
    def means(self) -> Floats:
        return self.parameters[self.at_means]

    @property
    def effect_variances(self) -> Floats:
        """The variance of each arm's effects, as a column."""
        return np.array([[self.variance(PER_ARM + arm)] for arm in range(self.arm_count)])

    def variance(self, at: int) -> float:
        return math.exp(self.parameters[at])

    def moved(self, at: int, by: float) -> Self:
        parameters = self.parameters.copy()
        parameters[at] += by
        return replace(self, parameters=parameters)

    def rearranged(self, sources: list[int | None]) -> Self:
        """For other arms.

        A new one starts as the average of those that stay, with the prior's uncertainty.
        """
        arms, kept = len(sources), [at for at in sources if at is not None]
        taking = np.zeros((arms, self.arm_count))  # Each arm from the earlier ones.
        for arm, at in enumerate(sources):
            taking[arm, kept if at is None else at] = 1 / len(kept) if at is None else 1
        prior, is_new = self.prior(arms), np.array([at is None for at in sources])
        effects, centring = slice(PER_ARM, PER_ARM + arms), np.eye(arms) - 1 / arms
        mapping = np.zeros((len(prior.parameters), len(self.parameters)))
        mapping[:PER_ARM, :PER_ARM] = np.eye(PER_ARM)
        mapping[effects, PER_ARM : PER_ARM + self.arm_count] = taking
        # The means must add up to 0 again, so the level takes up their average.
        mapping[prior.at_means, self.at_means] = products(centring, taking.T)
        mapping[LEVEL, self.at_means] = total(taking) / arms
        covariance = products(products(mapping, self.covariance), mapping)
        covariance[effects, effects] += np.diag(ARM_SPREAD * is_new)
        covariance[prior.at_means, prior.at_means] += products(centring * is_new, centring)
        return replace(self, parameters=products(mapping, self.parameters), covariance=covariance)

    def relaxed(self, share: float) -> Self:
        """Resets the level's covariance to the prior's, and moves the variances' by this share."""
        prior, shares = self.prior(self.arm_count).covariance, np.zeros(len(self.parameters))
        shares[LEVEL], shares[self.at_variances] = 1, min(share, 1)
        kept, renewed = np.sqrt(1 - shares), np.sqrt(shares)
        covariance = self.covariance * np.outer(kept, kept) + prior * np.outer(renewed, renewed)
        return replace(self, covariance=covariance)

    def in_units(self, scores: Floats) -> Floats:
        reach = FARTHEST * self.unit
        return np.clip(scores - self.origin, -reach, reach) / self.unit

    def clipped(self, errors: Floats, variances: Floats) -> tuple[Floats, Floats]:
        """Prediction errors with the extreme ones clipped, and the share of each that was kept."""
        tolerance = np.maximum(CLIP_SDS * np.sqrt(variances), CLIP_WIDTHS * self.width / self.unit)
        kept = tolerance / np.maximum(np.abs(errors), tolerance)
        return errors * kept, kept
