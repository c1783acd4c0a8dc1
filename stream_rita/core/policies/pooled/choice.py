"""Turns estimates of the arms into probabilities."""

from typing import NamedTuple

import numpy as np

from stream_rita.core.arrays import Floats
from stream_rita.core.policies.pooled.algebra import total


class Exploration(NamedTuple):
    """Holds the two constants that set how much is explored. Both are relative to an estimate's SD."""

    optimism: float  # Added to the estimate, so that an uncertain arm gets tried.
    sharpness: float  # How fast an arm's probability falls as its estimate trails the best.


PLAIN = Exploration(0.5, 12.0)  # Without `context`. Running experiments must keep deciding by these.
WITH_CONTEXT = Exploration(0.7, 60.0)


def probabilities_for(
    estimates: Floats, sds: Floats, sharpness: float, bounds: tuple[float, float]
) -> Floats:
    """Gives each arm the lower bound, and shares out the rest, up to the upper bound."""
    (low, high), arms = bounds, len(estimates)
    spare, room = max(1 - arms * low, 0), high - low
    extra = spare * _shares(estimates, sds, sharpness)
    if spare > room + 1e-12:
        full = np.zeros(estimates.shape, bool)
        for _ in range(arms - 1):  # Shares what is left among the arms below the bound.
            full |= extra > room + 1e-12
            left = np.maximum(spare - room * full.sum(axis=0), 0)
            extra = np.where(full, room, left * _shares(np.where(full, -np.inf, estimates), sds, sharpness))
    return low + extra


def _shares(estimates: Floats, sds: Floats, sharpness: float) -> Floats:
    """A softmax over the arms."""
    weights: Floats = 1 / (1 + (estimates.max(axis=0) - estimates) * (sharpness / 16) / sds)
    for _ in range(4):  # The 16th power stands in for an exponential.
        weights *= weights
    return weights / total(weights)
