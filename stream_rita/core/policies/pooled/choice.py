"""Turns estimates of the arms into probabilities."""

import numpy as np

from stream_rita.core.arrays import Floats
from stream_rita.core.policies.pooled.algebra import total

# Measured in SDs of the arm's estimate.
SHARPNESS = 12.0  # How fast an arm's probability falls as its estimate trails the best.


def probabilities_for(estimates: Floats, sds: Floats, bounds: tuple[float, float]) -> Floats:
    """Gives each arm the lower bound, and shares out the rest, up to the upper bound."""
    (low, high), arms = bounds, len(estimates)
    spare, room = max(1 - arms * low, 0), high - low
    extra = spare * _shares(estimates, sds)
    if spare > room + 1e-12:
        full = np.zeros(estimates.shape, bool)
        for _ in range(arms - 1):  # Shares what is left among the arms below the bound.
            full |= extra > room + 1e-12
            left = np.maximum(spare - room * full.sum(axis=0), 0)
            extra = np.where(full, room, left * _shares(np.where(full, -np.inf, estimates), sds))
    return low + extra


def _shares(estimates: Floats, sds: Floats) -> Floats:
    """A softmax over the arms."""
    weights: Floats = 1 / (1 + (estimates.max(axis=0) - estimates) * (SHARPNESS / 16) / sds)
    for _ in range(4):  # The 16th power stands in for an exponential.
        weights *= weights
    return weights / total(weights)
