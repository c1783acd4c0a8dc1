"""The arms against each other within one period, from responses weighted by their logged probabilities."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from stream_rita.core.arrays import Array, Floats
from stream_rita.core.estimates.intervals import ALPHA, FEWEST, ROUNDING, Interval

_BALANCE_ALPHA = 0.001


@dataclass(frozen=True)
class Contrast:
    """One arm against the reference arm."""

    difference: Interval  # Horvitz and Thompson's: the weighted sums, over the number of responses.
    standard_error: float
    normalised_difference: Interval  # Hájek's: of the weighted means. Adding a constant leaves it as it is.
    ratio: Interval | None  # Of the weighted means, where both are clearly above zero.


@dataclass(frozen=True)
class ArmEffects:
    means: list[float]
    contrasts: list[Contrast]  # For each arm after the first, which is the reference.


def arm_effects(counts: Array, weights: Floats, sums: Floats) -> ArmEffects | None:
    """Least squares weighted by 1 / probability, with errors clustered by individual.

    Takes each individual's number of responses and, a column an arm, their sums of weight and of weight
    times response, which give the same fit as the responses. None for too few individuals or no variation.
    """
    arm_count = weights.shape[1]
    if arm_count < 2 or np.count_nonzero(weights, axis=0).min() < FEWEST:
        return None
    counts, weights, sums = (column[counts > 0] for column in (counts, weights, sums))
    unit = float(np.abs(sums).max()) or 1.0
    sums, size, cells = sums / unit, len(counts), np.count_nonzero(weights)
    # With one indicator for each arm, the fit is each arm's weighted mean.
    means = sums.sum(axis=0) / weights.sum(axis=0)
    influences = (sums - weights * means) / weights.sum(axis=0)
    covariance = influences.T @ influences * size / (size - 1) * (cells - 1) / (cells - arm_count)
    quantile = stats.t.isf(ALPHA / 2 / (arm_count - 1), size - 1)
    reach = np.array([0, -quantile, quantile])
    positive = means > quantile * np.sqrt(covariance.diagonal().clip(0))

    def error_of(arm: int, slopes: Floats) -> float:
        gradient = slopes[[0, arm]] * (-1, 1)
        return float(np.sqrt(max(gradient @ covariance[np.ix_([0, arm], [0, arm])] @ gradient, 0)))

    contrasts = []
    for arm in range(1, arm_count):
        normalised_error, ratio = error_of(arm, np.ones(arm_count)), None
        if normalised_error <= ROUNDING * np.abs(means).max():
            return None
        if positive[0] and positive[arm]:  # The delta method, on the log of the ratio.
            log_error = error_of(arm, 1 / np.where(positive, means, 1))
            ratio = Interval(*(means[arm] / means[0] * np.exp(reach * log_error)).tolist())
        gaps = (sums[:, arm] - sums[:, 0]) / counts.sum()
        gap = gaps.sum()
        error = np.linalg.norm(gaps - gap * counts / counts.sum()) * np.sqrt(size / (size - 1))
        contrasts.append(
            Contrast(
                difference=Interval(*((gap + reach * error) * unit).tolist()),
                standard_error=float(error * unit),
                normalised_difference=Interval(
                    *((means[arm] - means[0] + reach * normalised_error) * unit).tolist()
                ),
                ratio=ratio,
            )
        )
    return ArmEffects((means * unit).tolist(), contrasts)


def is_balanced(weights: Floats) -> bool:
    """Whether the arms' weights add up alike, as they do when each stands for the same responses.

    They do not if the probabilities are wrong, or if the arm decides whether there is a response.
    """
    gaps = weights[:, 1:] - weights[:, :1]
    limit = stats.norm.isf(_BALANCE_ALPHA / 2 / gaps.shape[1])
    return bool((np.abs(gaps.sum(axis=0)) <= limit * np.sqrt((gaps * gaps).sum(axis=0))).all())
