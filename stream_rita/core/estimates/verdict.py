"""Decides whether one group did better than another, and how many individuals it would take to tell."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import combinations

from stream_rita.core.estimates.activity import POLICY, Activity
from stream_rita.core.estimates.comparison import Comparison, Group, groups_of
from stream_rita.core.estimates.intervals import FEWEST, Interval, critical_value
from stream_rita.core.estimates.power import POWER, individuals_needed

_NEGLIGIBLE = 0.01  # A fall in participation below this share does not by itself stop a verdict.


class Result(StrEnum):
    """How the first group of a comparison did."""

    better = "better"
    worse = "worse"
    too_few = "too_few"  # A group has under FEWEST individuals who took part.
    no_variation = "no_variation"
    unclear = "unclear"  # The difference is within the margin of error.
    took_part_less = "took_part_less"  # It is ahead, and clearly took part less.
    may_have_left = "may_have_left"  # It is ahead, by no more than taking part less could explain.
    took_part_more = "took_part_more"  # It is behind, by no more than taking part more could explain.


def compare(first: Group, second: Group) -> Comparison | None:
    """None if either group is too small."""
    return Comparison(first, second) if first.comparable and second.comparable else None


def result_of(comparison: Comparison | None, z: float) -> Result:
    if comparison is None:
        return Result.too_few
    if not (comparison.first.varies and comparison.second.varies):
        return Result.no_variation
    side = comparison.gain.interval(z).side()
    if side > 0:
        if took_part_less(comparison, z):
            return Result.took_part_less
        return Result.better if _survives(comparison, z) else Result.may_have_left
    if side < 0:
        # A warning of harm is withheld only where there is evidence against it.
        other = comparison.reversed()
        excused = took_part_less(other, z) and not _survives(other, z)
        return Result.took_part_more if excused else Result.worse
    return Result.unclear


def lift_of(comparison: Comparison | None, z: float) -> Interval | None:
    """None if a group is too small, or its values do not vary."""
    if comparison and comparison.first.varies and comparison.second.varies:
        return comparison.optimised.interval(z)
    return None


def took_part_less(comparison: Comparison, z: float) -> bool:
    """Whether the first group clearly took part in fewer periods, or fewer of it stayed."""
    if comparison.measure == "sum" and comparison.sign < 0:
        # A 0 is the best response here, so a better group also has more of them at the end.
        intervals = [comparison.change("responses", "uncredited_periods").interval(z)]
    else:
        intervals = [comparison.change("active", "uncredited_periods").interval(z), comparison.retention(z)]
    return any(interval.high < 0 and interval.estimate < -_NEGLIGIBLE for interval in intervals)


def _survives(comparison: Comparison, z: float) -> bool:
    """Whether the first group is still clearly ahead once lower participation is counted against it."""
    return all(gain.interval(z).low > 0 for gain in comparison.guarded_gains)


@dataclass(frozen=True)
class Judgement:
    """The policy against each holdout arm, at one look."""

    period: int
    z: float
    groups: dict[int, Group]  # By POLICY, and by the number of each arm.
    entrants: list[dict[int, Group]]  # For each arm, the groups of those who joined while it was on offer.
    comparisons: list[Comparison | None]  # This and `results` have an entry for each arm.
    results: list[Result]
    starts: set[int]  # The periods from which its comparisons have data.

    @property
    def lifts(self) -> list[Interval | None]:
        """The policy minus each arm, in what is judged."""
        return [lift_of(comparison, self.z) for comparison in self.comparisons]

    @property
    def helped(self) -> bool | None:
        """True if the policy beat every arm, False if an arm beat it, and None if that cannot be said."""
        if Result.worse in self.results:
            return False
        return all(result == Result.better for result in self.results) or None

    def individuals_needed(self, holdout: float, power: float = POWER) -> int | None:
        """How many individuals in all would show at this look that the policy helped, with this power.

        It takes the estimates for the truth. None if by them the policy does not help.
        """
        claims = []
        for comparison in self.comparisons:
            if comparison is None or took_part_less(comparison, self.z):
                return None
            claims += [comparison.gain, *comparison.guarded_gains]
        return individuals_needed(claims, self._shares(holdout), self.z, power)

    def nearest_verdict(self, holdout: float) -> tuple[bool | None, int | None]:
        """The value of `helped` that the estimates point to, and how many individuals in all it would take.

        While a group is too small it points to None, and the number is enough for a first comparison.
        There is no number once there is a verdict, or where more individuals would not bring one.
        """
        comparisons, shares = list(filter(None, self.comparisons)), self._shares(holdout)
        beyond_more_data = {Result.no_variation, Result.took_part_more, Result.took_part_less}
        if (
            self.helped is not None
            or beyond_more_data.intersection(self.results)
            or any(took_part_less(comparison, self.z) for comparison in comparisons)
        ):
            return self.helped, None
        if any(groups is not self.groups for groups in self.entrants):
            return None, None  # Each comparison has other individuals, so no one number describes them.
        if Result.too_few in self.results:
            enrolled = sum(group.size for group in self.groups.values())
            took_part = sum(group.took_part for group in self.groups.values())
            missing = max(
                (FEWEST - group.took_part) / shares[number != POLICY] for number, group in self.groups.items()
            )
            return None, enrolled + math.ceil(missing * enrolled / took_part) if took_part else None
        worst = min((comparison.gain for comparison in comparisons), key=lambda gain: gain.value)
        if worst.value < 0:
            return False, individuals_needed([worst.times(-1)], shares, self.z)
        return True, self.individuals_needed(holdout)

    def _shares(self, holdout: float) -> tuple[float, float]:
        """The shares of all individuals who are in the policy group, and in one arm's holdout."""
        return 1 - holdout, holdout / len(self.results)


def widest_z(
    period: int, starts: Iterable[int], comparisons: int, measure: str = "mean", since: int = 1
) -> float:
    """The largest critical value among comparisons that begin in the periods `starts`.

    The first looks at new data err the most, so each comparison counts periods from its own start, or from
    `since` if the metric has been counted only from then on.
    """
    ages = [age for start in starts if (age := period + 1 - max(start, since)) > 0]
    return max(critical_value(age, comparisons, measure) for age in ages or [1])


def entrants_of(
    activity: Activity, arm_count: int, sign: int, period: int, starts: Iterable[int]
) -> dict[int, dict[int, Group]]:
    """For each of these periods, the groups of those who joined from then on."""
    numbers = [POLICY, *range(arm_count)]
    return {start: groups_of(activity, sign, period, numbers, start) for start in set(starts)}


def judge(
    activity: Activity,
    arm_count: int,
    sign: int,
    period: int,
    offered_from: Sequence[int] = (),
    since: int = 1,
) -> Judgement:
    """The look after `period`. `sign` is 1 where more is better, and -1 where less is.

    `offered_from` has the first period of each arm, if some were added later. `since` is the first period
    in which the metric was counted.
    """
    offered_from = offered_from or [1] * arm_count
    by_start = entrants_of(activity, arm_count, sign, period, [1, *offered_from])
    entrants = [by_start[first] for first in offered_from]
    starts = {max(first, since) for first in offered_from}
    comparisons = [compare(groups[POLICY], groups[arm]) for arm, groups in enumerate(entrants)]
    z = widest_z(period, starts, arm_count, activity.measure)
    results = [result_of(comparison, z) for comparison in comparisons]
    return Judgement(period, z, by_start[1], entrants, comparisons, results, starts)


def between_arms(judgement: Judgement) -> tuple[dict[tuple[int, int], Comparison | None], float]:
    """Each pair of holdout arms, with the one that is ahead first, and the z for their intervals."""
    pairs: dict[tuple[int, int], Comparison | None] = {}
    for first, second in combinations(range(len(judgement.results)), 2):
        # Those who joined while both were on offer.
        groups = min(
            judgement.entrants[first], judgement.entrants[second], key=lambda each: each[POLICY].size
        )
        comparison = compare(groups[first], groups[second])
        if comparison and comparison.gain.value < 0:
            pairs[second, first] = comparison.reversed()
        else:
            pairs[first, second] = comparison
    # Either arm of a pair could wrongly come out ahead.
    z = widest_z(judgement.period, judgement.starts, 2 * len(pairs), judgement.groups[POLICY].measure)
    return pairs, z
