"""Estimates with their sampling error, and intervals that hold however often one looks at them.

The worker uses these too, so they need nothing from the `study` extra.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np

from stream_rita.core.arrays import Floats

ALPHA = 0.05
FEWEST = 30  # Individuals in a group, below which a mean is too far from normal for an interval.
ROUNDING = 1e-12  # A spread below this share of the values is floating-point error.
_HALF_SPENT_AT = 30  # Under `level`, the period by which half of ALPHA is spent.
_PRIOR_PERIODS = 2  # Tunes the boundary, which is lowest after about eight times as many periods.


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float

    def side(self, sign: int = 1) -> int:
        """1 if all of it is in the direction of `sign`, -1 if all of it is against, and otherwise 0."""
        return sign * ((self.low > 0) - (self.high < 0))


def critical_value(period: int, comparisons: int = 1, measure: str = "mean") -> float:
    """How many standard errors an interval reaches at the look after this period.

    This is the normal mixture boundary of Robbins (1970), with periods as its clock. Over all looks, an
    interval ever misses with a probability of at most ALPHA, half of it on each side. With more than two
    `comparisons` it widens, so that a miss on one given side in any of them also stays within ALPHA.
    """
    alpha, time = ALPHA * min(1, 2 / comparisons), max(period, 1) / _PRIOR_PERIODS
    if measure == "level":
        # A level's error does not build up: each look brings a fresh one. So each spends a share of alpha.
        share = _HALF_SPENT_AT / ((_HALF_SPENT_AT + period - 1) * (_HALF_SPENT_AT + period))
        return -NormalDist().inv_cdf(alpha * share / 2)
    return math.sqrt((1 + 1 / time) * math.log((1 + time) / alpha**2))


def t_quantile(z: float, freedom: float) -> float:
    """Student's t with the same tail as the normal `z`, by Wallace's (1959) formula, which errs wide."""
    return math.sqrt(freedom * math.expm1((z * (8 * freedom + 3) / (8 * freedom + 1)) ** 2 / freedom))


@dataclass(frozen=True, eq=False)
class Noise:
    """How the members of one group vary in their influence on an estimate."""

    group: int
    size: float
    sd: float
    skewness: float
    kurtosis: float
    standardised: Floats  # Each member's influence, in SDs. It tells how two estimates err together.

    @classmethod
    def of(cls, group: int, influences: Floats, magnitude: float) -> Self:
        """`magnitude` is that of the values behind the influences, and tells rounding from variation."""
        size, centred = len(influences), influences - influences.mean()
        unit = float(np.abs(centred).max())  # Keeps the squares finite.
        if unit <= ROUNDING * magnitude:
            return cls(group, size, 0, 0, 3, np.zeros(size))
        spread = float((centred / unit).std()) * unit
        standardised = centred / spread
        squares = standardised * standardised
        skewness, kurtosis = float((squares * standardised).mean()), float((squares * squares).mean())
        return cls(group, size, spread * math.sqrt(size / (size - 1)), skewness, kurtosis, standardised)

    @property
    def error(self) -> float:
        return self.sd / math.sqrt(self.size)


@dataclass(frozen=True)
class Estimate:
    """A figure, and the noise that each of the independent groups behind it adds."""

    value: float
    noises: tuple[Noise, ...]

    @property
    def error(self) -> float:
        return math.hypot(*(noise.error for noise in self.noises))

    def times(self, sign: int) -> Self:
        """The estimate of the figure times 1 or -1."""
        noises = (
            replace(noise, skewness=noise.skewness * sign, standardised=noise.standardised * sign)
            for noise in self.noises
        )
        return replace(self, value=self.value * sign, noises=tuple(noises))

    def resized(self, sizes: Sequence[float]) -> Self:
        """The same figure, had it come from groups of these sizes."""
        noises = (replace(noise, size=size) for noise, size in zip(self.noises, sizes, strict=True))
        return replace(self, noises=tuple(noises))

    def at_larger_spread(self) -> Self:
        """For one group minus another: as if each varied as much as the one that varies more.

        A small group may by luck have had none of a rare event, and its own spread then says too little.
        """
        lesser, larger = sorted(self.noises, key=lambda noise: noise.sd)
        return replace(self, noises=(larger, replace(larger, size=lesser.size, skewness=-larger.skewness)))

    def interval(self, z: float) -> Interval:
        """Welch's interval at the level of `z`, widened for heavy tails and on the side of any skew."""
        error = self.error
        if not error:
            return Interval(self.value, self.value, self.value)
        skewness = unsteadiness = 0.0
        for noise in self.noises:
            share = noise.error / error
            skewness += share**3 * noise.skewness / math.sqrt(noise.size)
            # Satterthwaite's degrees of freedom. Heavy tails make a group's variance less certain.
            kurtosis = min(noise.kurtosis, noise.size)  # No group of this size can show more.
            unsteadiness += share**4 * max(kurtosis - 1, 2) / 2 / (noise.size - 1)
        quantile = t_quantile(z, 1 / unsteadiness)
        stretch = skewness * (2 * z**2 + 1) / 6  # The first Cornish-Fisher term.
        return Interval(
            self.value,
            self.value + (min(stretch, 0) - quantile) * error,
            self.value + (max(stretch, 0) + quantile) * error,
        )
