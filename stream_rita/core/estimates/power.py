"""How many individuals or periods it takes for intervals to lie above zero."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import product

import numpy as np

from stream_rita.core.arrays import Floats
from stream_rita.core.estimates.intervals import FEWEST, Estimate

POWER = 0.8
_MOST_INDIVIDUALS = 10**12
_DRAWS = 20_000


def individuals_needed(
    claims: Sequence[Estimate], shares: Sequence[float], z: float, power: float = POWER
) -> int | None:
    """The fewest individuals with whom the intervals of all claims lie above zero, with this power.

    It takes each claim's value for the truth. `shares` has the share of all individuals that is in a
    claim's first group, and in its second if it has one. None if no number will do.
    """
    errors = _sampling_errors([claim.resized(shares) for claim in claims])

    def is_enough(size: int) -> bool:
        lows = [claim.resized([share * size for share in shares]).interval(z).low for claim in claims]
        return bool((lows + errors / math.sqrt(size) > 0).all(axis=1).mean() >= power)

    sizes = range(math.ceil(FEWEST / min(shares)), _MOST_INDIVIDUALS + 1)
    if not sizes or min(claim.value for claim in claims) <= 0 or not is_enough(sizes[-1]):
        return None
    return sizes[bisect_left(sizes, True, key=is_enough)]


def periods_needed(period: int, error_ratio: float, variance_share: float) -> int | None:
    """The period by which the same individuals bring a mean's variance down to this share of today's.

    `error_ratio` is its standard error at half as many periods, over today's. That tells the part of the
    variance that falls with time from the lasting differences between individuals. It returns None if those
    differences alone exceed the share.
    """
    falling = min((error_ratio**2 - 1) / (period / (period // 2) - 1), 1)
    room = variance_share - (1 - falling)
    return math.ceil(period * falling / room) if room > 0 else None


def _sampling_errors(claims: Sequence[Estimate]) -> Floats:
    """Seeded draws, with a column for each claim. Claims that share a group err together."""
    scales = np.array([claim.error for claim in claims])
    correlations = np.zeros((len(claims), len(claims)))
    noises = [(at, noise) for at, claim in enumerate(claims) for noise in claim.noises if noise.sd]
    for (row, one), (column, other) in product(noises, repeat=2):
        if one.group == other.group:
            together = (one.standardised * other.standardised).mean()
            correlations[row, column] += together * (one.error / scales[row]) * (other.error / scales[column])
    draws = np.random.default_rng(0).multivariate_normal(np.zeros(len(claims)), correlations, _DRAWS)
    errors: Floats = draws * scales
    return errors
