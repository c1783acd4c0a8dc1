"""Compares two randomised groups: the policy with a holdout arm, or two holdout arms. See docs/report.md."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from stream_rita.core.arrays import Floats, Ints, Mask
from stream_rita.core.estimates.activity import Activity
from stream_rita.core.estimates.intervals import FEWEST, ROUNDING, Estimate, Interval, Noise

_LEAVERS_SDS = 1  # How far below average those who stopped taking part are assumed to be.
_RECENT = 0.25  # The share of the periods, at the end, in which taking part counts as having stayed.
_MOST_STRATA = 10
_FEWEST_IN_STRATUM = 100
_SUMS = ("total", "outcomes", "responses", "response_total", "active", "uncredited_periods")


def retained_from(period: int) -> int:
    """Those who took part in or after the period that this returns have stayed."""
    return period + 1 - math.ceil(period * _RECENT)


@dataclass(frozen=True, eq=False)
class _Figure:
    """A function of groups' means, with each member's influence on it. Arithmetic is the delta method."""

    value: float
    influences: dict[int, Floats]  # By group.
    magnitude: float  # Of the values that went in.

    def plus(self, other: "_Figure", factor: float = 1) -> "_Figure":
        influences = dict(self.influences)
        for group, influence in other.influences.items():
            influences[group] = influences.get(group, 0) + factor * influence
        magnitude = max(self.magnitude, abs(factor) * other.magnitude)
        return _Figure(self.value + factor * other.value, influences, magnitude)

    def over(self, other: "_Figure") -> "_Figure":
        ratio = self.value / other.value
        gap = self.plus(other, -ratio)
        influences = {group: influence / other.value for group, influence in gap.influences.items()}
        return _Figure(ratio, influences, gap.magnitude / abs(other.value))

    def estimate(self, offset: float = 0) -> Estimate:
        noises = (Noise.of(*member, self.magnitude) for member in self.influences.items())
        value = self.value + offset
        return Estimate(value if abs(value) > ROUNDING * self.magnitude else 0.0, tuple(noises))


@dataclass(frozen=True, eq=False)
class Group:
    """One randomised group at one look. Indexing it gives the adjusted mean of one of `Activity`'s sums."""

    number: int
    measure: str
    sign: int  # 1 where more is better, and -1 where less is.
    sums: dict[str, Floats]  # With an entry for each member.
    adjusted: dict[str, Floats]  # The same, corrected for when they joined.
    weights: Floats
    stayed: Mask

    def __getitem__(self, name: str) -> _Figure:
        values, weights = self.adjusted[name], self.weights / self.weights.mean()
        mean, magnitude = float((weights * values).mean()), float(np.abs(self.sums[name]).max())
        return _Figure(mean, {self.number: weights * (values - mean)}, magnitude)

    def retention(self, z: float) -> Interval:
        """Wilson's interval for the share who stayed."""
        size = float(self.weights.sum() ** 2 / (self.weights**2).sum())  # Unweighted, and as precise.
        share, prior = float(np.average(self.stayed, weights=self.weights)), z**2 / size
        centre, reach = share + prior / 2, math.sqrt(prior * (share * (1 - share) + prior / 4))
        return Interval(share, (centre - reach) / (1 + prior), (centre + reach) / (1 + prior))

    @property
    def size(self) -> int:
        return len(self.sums["total"])

    @cached_property
    def took_part(self) -> int:
        return int(np.count_nonzero(self.sums["active"]))

    @property
    def responded(self) -> bool:
        return bool(self.sums["outcomes"].any())

    @cached_property
    def comparable(self) -> bool:
        counts = ("active", "responses", "outcomes")
        return self.took_part >= FEWEST and all(self[name].value > 0 for name in counts)

    @cached_property
    def score(self) -> _Figure:
        return self["response_total"].over(self["responses"])

    @cached_property
    def varies(self) -> bool:
        """Whether its members differ in what the policy optimises."""
        values = self._own_scores()[0] if self.measure == "mean" else self.sums["total"]
        return bool(np.ptp(values) > ROUNDING * np.abs(values).max())

    def score_spread(self) -> tuple[float, float]:
        """The mean and SD of its members' own mean responses, weighted by their active periods."""
        scores, weights = self._own_scores()
        mean = float(np.average(scores, weights=weights))
        return mean, math.sqrt(np.average((scores - mean) ** 2, weights=weights))

    def _own_scores(self) -> tuple[Floats, Floats]:
        active = self.sums["active"]
        return self.sums["response_total"][active > 0] / active[active > 0], active[active > 0]


def groups_of(activity: Activity, sign: int, period: int, numbers: list[int], since: int) -> dict[int, Group]:
    """These groups at the look after `period`, each with those who joined in or after `since`."""
    rows = np.flatnonzero((activity.joined >= since) & (activity.joined <= period))
    strata = _strata(activity.joined[rows])
    stayed, groups = activity.last_active[rows] >= retained_from(period), activity.groups[rows]
    members = {number: np.flatnonzero(groups == number) for number in numbers}
    found = {
        number: Group(number, activity.measure, sign, {}, {}, activity.weights[rows[own]], stayed[own])
        for number, own in members.items()
    }
    for name in _SUMS:  # One at a time, to save memory.
        values = getattr(activity, name)[rows]
        adjusted = _adjusted(values, strata)
        for number, own in members.items():
            found[number].sums[name], found[number].adjusted[name] = values[own], adjusted[own]
    return found


def _strata(joined: Ints) -> Ints:
    """Cuts the individuals into strata of about equal size, by when they joined."""
    count = min(_MOST_STRATA, len(joined) // _FEWEST_IN_STRATUM)
    if count < 2:
        return np.zeros(len(joined), np.int64)
    return np.searchsorted(np.quantile(joined, np.arange(1, count) / count), joined)


def _adjusted(values: Floats, strata: Ints) -> Floats:
    """Takes out what the stratum predicts. Groups are drawn alike in every stratum, so this adds no bias."""
    if not strata.any():
        return values
    means = np.bincount(strata, values) / np.bincount(strata).clip(1)
    adjusted: Floats = values - (means - values.mean())[strata]
    return adjusted


class Comparison:
    """Estimates of the first group minus the second. Both groups must be `comparable`."""

    def __init__(self, first: Group, second: Group) -> None:
        self.first, self.second, self.measure, self.sign = first, second, first.measure, first.sign

    def reversed(self) -> "Comparison":
        return Comparison(self.second, self.first)

    def difference(self, name: str) -> Estimate:
        """The difference in the mean per individual of one of `Activity`'s sums."""
        return self._less(name).estimate()

    def change(self, *names: str) -> Estimate:
        """The difference in these sums together, as a share of the second group's mean."""
        first, second = (
            reduce(_Figure.plus, (group[name] for name in names)) for group in (self.first, self.second)
        )
        return first.over(second).estimate(offset=-1)

    @cached_property
    def score(self) -> Estimate:
        """The difference in the mean response."""
        return self.first.score.plus(self.second.score, -1).estimate()

    @cached_property
    def optimised(self) -> Estimate:
        """The difference in what the policy optimises: the mean response under `mean`, or else the total."""
        return self.score if self.measure == "mean" else self.difference("total")

    def retention(self, z: float) -> Interval:
        """Newcombe's interval for the difference in the share who stayed."""
        first, second = self.first.retention(z), self.second.retention(z)
        gap = first.estimate - second.estimate
        below = math.hypot(first.estimate - first.low, second.high - second.estimate)
        above = math.hypot(first.high - first.estimate, second.estimate - second.low)
        return Interval(gap, gap - below, gap + above)

    @cached_property
    def gain(self) -> Estimate:
        """`optimised`, turned so that more is better."""
        return self.optimised.times(self.sign)

    @cached_property
    def guarded_gains(self) -> list[Estimate]:
        """The gain, minus the part of it that lower participation could have produced.

        Each period that the first group missed is counted with a poor response. Where that would add to
        a total, leaving cannot have helped, and there is nothing to guard against.
        """
        first, second, sign = self.first, self.second, self.sign
        mean, sd = second.score_spread()
        shortfall = _LEAVERS_SDS * sd
        if self.measure == "mean":
            missed = second["active"].over(first["active"])  # One more than the share that is missing.
            guarded = first.score.plus(second.score, -1).plus(missed, -sign * shortfall)
            return [guarded.estimate(offset=sign * shortfall).times(sign)]
        costs = {"active": shortfall - sign * mean}
        if self.measure == "sum":  # Fewer exercises also make fewer errors.
            costs["outcomes"] = -sign * second["total"].value / second["outcomes"].value
        return [
            self._less("total").plus(self._less(name), sign * cost).estimate().times(sign)
            for name, cost in costs.items()
            if cost > 0
        ]

    def _less(self, name: str) -> _Figure:
        return self.first[name].plus(self.second[name], -1)
