"""The report's figures on the policy: against each holdout arm, and within single periods."""

import math
from copy import copy
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from stream_rita.analysis.export_files import Manifest, earlier_columns, guardrail_columns
from stream_rita.analysis.report.evidence import Evidence
from stream_rita.core.arrays import Columns, Ints, runs_of
from stream_rita.core.estimates.activity import POLICY, Activity
from stream_rita.core.estimates.comparison import Comparison, groups_of, retained_from
from stream_rita.core.estimates.guardrails import Guardrail, Watched, assess, figure_name, watched_since
from stream_rita.core.estimates.immediate import ImmediateEffect, contradicts
from stream_rita.core.estimates.intervals import Estimate, Interval
from stream_rita.core.estimates.power import periods_needed
from stream_rita.core.estimates.verdict import (
    Judgement,
    Result,
    between_arms,
    compare,
    judge,
    lift_of,
    result_of,
    took_part_less,
    widest_z,
)
from stream_rita.core.events.lifecycle import Offer
from stream_rita.core.settings import Experiment


@dataclass(frozen=True)
class GroupMeans:
    """The policy group, or those held out on one arm. Its means are plain ones, and None if it is empty."""

    holdout_arm: str | None
    individuals: int
    took_part: int  # How many of them did so in any period.
    score: float | None  # The mean response.
    total: float | None
    outcomes: float | None
    active_periods: float | None
    retention: float | None
    uncredited_share: float | None


@dataclass(frozen=True)
class Versus:
    """One group minus those held out on `arm`. The intervals are None if either group is too small."""

    holdout_arm: str | None  # That of the first group, or None for the policy.
    arm: str
    result: Result
    took_part_less: bool = False
    score: Interval | None = None
    total: Interval | None = None
    outcomes: Interval | None = None
    participation: Interval | None = None  # In active periods, as a share of the second group's.
    retention: Interval | None = None
    lift: Interval | None = None  # In what `result` is on: `score`, `total`, or the metric of a `judge`.


@dataclass(frozen=True)
class Look:
    """The policy against each arm, as it stood after a period."""

    period: int
    versus: list[Versus]


@dataclass(frozen=True)
class Outlook:
    """What a verdict would take, if the differences are as large as they look."""

    helped: bool | None  # The verdict that would come. None if this is only enough for a first interval.
    more_individuals: int
    joining: bool  # Whether anyone has joined lately.
    more_periods: int | None  # For that many to join, or else for those present to be enough, if they can be.


@dataclass(frozen=True)
class Holdout:
    period: int  # The last that the totals cover.
    z: float  # How many standard errors the intervals of `versus` reach.
    alpha: float  # How often such an interval would miss at this one look.
    retained_from: int  # Retention is the share who took part in or after this period.
    overridden: int  # How many individuals are in no group, because they were overridden.
    groups: list[GroupMeans]  # The policy's is first.
    judged_on: str  # What the verdict is on, in words.
    sign: int  # 1 where more of that is better, and -1 where less is.
    helped: bool | None
    versus: list[Versus]  # The policy against each arm. This and `between` are empty without a holdout.
    between: list[Versus]  # Each pair of holdout arms, with the one that is ahead first.
    outlook: Outlook | None
    guardrails: list[Guardrail]  # Participation is first.
    # These are on the policy's own metric, because an export has a judge only as today's totals.
    removed: list[Look]  # The policy against each removed arm, after its last whole period on offer.


@dataclass(frozen=True)
class Immediate:
    """Per response, the policy minus what this arm would have given in the same period."""

    arm: str
    effect: Interval | None
    contradicted: bool  # Whether the holdout shows a clearly different effect.


class PolicySums:
    """Holds what each individual has done so far. Give it an experiment's batches in order, and `assess`."""

    def __init__(self, evidence: Evidence, manifest: Manifest) -> None:
        self._people, self._all_arms, self._manifest = evidence.people, evidence.all_arms, manifest
        settings, offers = manifest.experiment, manifest.offers
        # Totals stop at the end, so a later report repeats the look after the last whole period.
        self._period = manifest.ended_in - 1 if manifest.ended_in else manifest.periods
        self._activity = Activity(settings.measure, self._people["group"], self._people["first_period"])
        self._activity.weigh([(offer.first_period, offer.removed_in) for offer in offers] or [(1, None)])
        self._immediate = ImmediateEffect(len(self._activity.groups), len(settings.arms))
        first_periods = {offer.name: offer.first_period for offer in offers}
        self._offered_from = [first_periods.get(arm, 1) for arm in settings.arms]
        self._removed: dict[str, Look] = {}
        self._halfway: list[float | None] = []  # The standard error at half the periods, once it is reached.

    def add(self, rows: Columns) -> None:
        for run in runs_of(rows["period"]):
            if (period := int(rows["period"][run.start])) <= self._period:
                self._add_period(period, {name: column[run] for name, column in rows.items()})

    def _add_period(self, period: int, rows: Columns) -> None:
        settings, activity, half = self._manifest.experiment, self._activity, self._period // 2
        self._look_at_removed(before=period)
        if period > half and not self._halfway:
            judgement = judge(activity, len(settings.arms), settings.sign, half, self._offered_from)
            self._halfway.append(_score_error(judgement))
        activity.add(period, rows["who"], rows["response"], rows["outcomes"])
        on_policy = np.flatnonzero((activity.groups[rows["who"]] == POLICY) & rows["comparable"])
        self._immediate.add(*(rows[name][on_policy] for name in ("who", "arm", "probability", "response")))

    def _look_at_removed(self, before: float) -> None:
        """Compares each removed arm once its last whole period has been added, and no later one."""
        settings = self._manifest.experiment
        for offer in self._manifest.offers if settings.holdout else ():
            if offer.removed_in and offer.removed_in <= before and offer.name not in self._removed:
                then, last = copy(self._activity), offer.removed_in - 1
                then.complete(*(self._people[name] for name in earlier_columns(last)))
                self._removed[offer.name] = _removed(then, settings, self._all_arms, offer, last)

    def assess(self) -> tuple[Holdout, list[Immediate]]:
        manifest, people, activity, period = self._manifest, self._people, self._activity, self._period
        settings, arms = manifest.experiment, manifest.experiment.arms
        held_out = arms if settings.holdout else ()
        self._look_at_removed(before=math.inf)
        # After the end `last_period` goes on moving, so only the responses tell who had stayed until then.
        activity.complete(
            people["total"], people["outcomes"], people["last_period"] * (not manifest.ended_in)
        )

        watched = {}
        for name, metric in manifest.guardrails.items():
            total, outcomes = guardrail_columns(name)
            watched[name] = Watched(
                metric, people[total], people[outcomes], watched_since(manifest.log, name)
            )
        assessment = assess(settings, activity, watched, period, self._offered_from)
        optimised, judgement = assessment.optimised, assessment.verdict
        judged = watched[settings.judge].metric if settings.judge else settings
        halfway_error = None if settings.judge else next(iter(self._halfway), None)
        holdout = Holdout(
            period=manifest.ended_in or period,
            z=judgement.z,
            alpha=2 * NormalDist().cdf(-judgement.z),
            retained_from=retained_from(period),
            overridden=manifest.individuals - len(activity.groups),
            groups=[
                _group(number, arm, activity, people["uncredited"], period)
                for number, arm in enumerate((None, *held_out), POLICY)
            ],
            judged_on=figure_name(judged.measure, settings.judge),
            sign=judged.sign,
            helped=judgement.helped,
            versus=_against(held_out, optimised, judgement),
            between=_between(arms, optimised, judgement) if held_out else [],
            outlook=_outlook(judgement, settings, activity.joined, period, halfway_error)
            if held_out
            else None,
            guardrails=assessment.guardrails if held_out else [],
            removed=list(self._removed.values()),
        )
        effects = zip(arms, self._immediate.estimates(), optimised.comparisons, strict=True)
        return holdout, [_immediate(*effect, optimised.z) for effect in effects]


def share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _group(number: int, arm: str | None, activity: Activity, uncredited: Ints, period: int) -> GroupMeans:
    members = np.flatnonzero((activity.groups == number) & (activity.joined <= period))
    count, outcomes = len(members), activity.outcomes[members].sum()
    return GroupMeans(
        holdout_arm=arm,
        individuals=count,
        took_part=int(np.count_nonzero(activity.active[members])),
        score=share(activity.response_total[members].sum(), activity.responses[members].sum()),
        total=share(activity.total[members].sum(), count),
        outcomes=share(outcomes, count),
        active_periods=share(activity.active[members].sum(), count),
        retention=share((activity.last_active[members] >= retained_from(period)).sum(), count),
        uncredited_share=share(uncredited[members].sum(), outcomes),
    )


def _versus(first: str | None, second: str, comparison: Comparison | None, z: float) -> Versus:
    result = result_of(comparison, z)
    if comparison is None:
        return Versus(first, second, result)
    varies = result != Result.no_variation
    return Versus(
        first,
        second,
        result,
        took_part_less=took_part_less(comparison, z),
        score=comparison.score.interval(z) if varies else None,
        total=comparison.difference("total").interval(z) if varies else None,
        outcomes=comparison.difference("outcomes").interval(z),
        participation=comparison.change("active").interval(z),
        retention=comparison.retention(z),
        lift=lift_of(comparison, z),
    )


def _against(arms: tuple[str, ...], optimised: Judgement, verdict: Judgement) -> list[Versus]:
    lifts, results = verdict.lifts, verdict.results
    return [
        replace(_versus(None, arm, comparison, optimised.z), result=result, lift=lift)
        for arm, comparison, result, lift in zip(arms, optimised.comparisons, results, lifts, strict=False)
    ]


def _between(arms: tuple[str, ...], optimised: Judgement, verdict: Judgement) -> list[Versus]:
    (own, own_z), (pairs, z), found = between_arms(optimised), between_arms(verdict), []
    own |= {(second, first): each and each.reversed() for (first, second), each in own.items()}
    for (first, second), judged in pairs.items():
        versus = _versus(arms[first], arms[second], own[first, second], own_z)
        found.append(replace(versus, result=result_of(judged, z), lift=lift_of(judged, z)))
    return found


def _removed(
    activity: Activity, settings: Experiment, arms: tuple[str, ...], offer: Offer, last: int
) -> Look:
    """`activity` must reach to the end of the period `last`, and no further."""
    number, start = arms.index(offer.name), offer.first_period
    groups = groups_of(activity, settings.sign, last, [POLICY, number], start)
    z = widest_z(last, [start], len(arms), settings.measure)
    return Look(last, [_versus(None, offer.name, compare(groups[POLICY], groups[number]), z)])


def _immediate(arm: str, effect: Estimate | None, comparison: Comparison | None, z: float) -> Immediate:
    if effect is None:
        return Immediate(arm, None, False)
    return Immediate(arm, effect.interval(z), bool(comparison and contradicts(comparison.score, effect, z)))


def _outlook(
    judgement: Judgement, settings: Experiment, joined: Ints, period: int, halfway_error: float | None
) -> Outlook | None:
    """None if there is a verdict already, or if more individuals would not bring one."""
    helped, needed = judgement.nearest_verdict(settings.holdout)
    if needed is None:
        return None
    enrolled = int(np.count_nonzero(joined <= period))
    more = max(needed - enrolled, 1)
    # Whoever was there already joined in period 1, which says nothing about the rate of joining.
    since = max(retained_from(period), 2)
    if newcomers := int(np.count_nonzero((joined >= since) & (joined <= period))):
        return Outlook(helped, more, True, math.ceil(more * (period + 1 - since) / newcomers))
    error, periods = _score_error(judgement), None
    if error and halfway_error:
        periods = periods_needed(period, halfway_error / error, enrolled / (enrolled + more))
    return Outlook(helped, more, False, periods and max(periods - period, 1))


def _score_error(judgement: Judgement) -> float | None:
    """The standard error of the policy's difference in mean response, on average over the arms."""
    errors = [comparison.score.error for comparison in judgement.comparisons if comparison]
    return float(np.mean(errors)) if len(errors) == len(judgement.comparisons) else None
