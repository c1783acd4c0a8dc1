"""Reaches the verdict, checks the guardrails, and says whether to switch off. See docs/guardrails.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from stream_rita.core.arrays import Array, Floats
from stream_rita.core.estimates.activity import POLICY, Activity
from stream_rita.core.estimates.comparison import Comparison, Group
from stream_rita.core.estimates.intervals import FEWEST, Interval
from stream_rita.core.estimates.verdict import (
    Judgement,
    Result,
    compare,
    entrants_of,
    judge,
    result_of,
    took_part_less,
    widest_z,
)
from stream_rita.core.events.lifecycle import LogEntry
from stream_rita.core.settings import Experiment, Metric

_ALWAYS_TESTED = 3  # The verdict, active periods and retention.
_FIGURES = {"mean": "mean score", "sum": "total per individual", "level": "change in level per individual"}


class State(StrEnum):
    harm = "harm"
    no_harm = "no_harm"  # No harm is shown, which does not prove that there is none.
    too_few = "too_few"


class Watched(NamedTuple):
    """A guardrail's metric, and each individual's sum and number of its outcomes."""

    metric: Metric
    total: Floats
    outcomes: Array
    since: int  # The period in which it became a guardrail.


@dataclass(frozen=True)
class Check:
    """The policy minus one holdout arm, in one guardrail."""

    arm: str
    state: State
    difference: Interval | None = None  # For participation: in active periods, as a share of the arm's.
    retention: Interval | None = None  # Only for participation.


@dataclass(frozen=True)
class Guardrail:
    metric: str | None  # None for participation.
    figure: str  # What is compared, in words.
    sign: int  # 1 where more is better, and -1 where less is.
    state: State  # The worst of `versus`.
    versus: list[Check]

    @property
    def name(self) -> str:
        return self.metric or "participation"


@dataclass(frozen=True)
class Assessment:
    """One look at an experiment."""

    optimised: Judgement  # On the policy's own metric.
    verdict: Judgement  # The same, unless there is a `judge`.
    guardrails: list[Guardrail]  # Participation is first.
    harm: str | None  # Why the experiment should be switched off, if it should.


def figure_name(measure: str, metric: str | None = None) -> str:
    """What groups are compared on. `metric` is None for the policy's own."""
    return _FIGURES[measure] + (f" in {metric}" if metric else "")


def watched_since(log: Sequence[LogEntry], metric: str) -> int:
    """The period in which this metric last became a guardrail."""
    changes = (entry for entry in log if entry.what == "guardrails")
    return max((each.period for each in changes if metric in each.new and metric not in each.old), default=1)


def assess(
    experiment: Experiment,
    activity: Activity,
    watched: Mapping[str, Watched],
    period: int,
    offered_from: Sequence[int],
) -> Assessment:
    """The look after `period`. Each arm is compared among those who joined from its `offered_from` on."""
    arms = experiment.arms
    tests = len(arms) * (_ALWAYS_TESTED + len(watched))

    def of_metric(name: str, metric: Metric, total: Floats, outcomes: Array, since: int) -> Guardrail:
        own = activity.of_other_metric(metric.measure, total, outcomes)
        entrants = entrants_of(own, len(arms), metric.sign, period, offered_from)
        z = widest_z(period, offered_from, tests, metric.measure, since)
        checks = [
            _check(arm, entrants[first][POLICY], entrants[first][number], z)
            for number, (arm, first) in enumerate(zip(arms, offered_from, strict=True))
        ]
        return _guardrail(name, figure_name(metric.measure, name), metric.sign, checks)

    # These come first, so that each one's groups are freed before the verdict's are made.
    guardrails = [of_metric(name, *each) for name, each in watched.items()]
    verdict = optimised = judge(activity, len(arms), experiment.sign, period, offered_from)
    z = widest_z(period, offered_from, tests)
    checks = [_participation(arm, each, z) for arm, each in zip(arms, optimised.comparisons, strict=True)]
    guardrails.insert(0, _guardrail(None, "participation", 1, checks))
    if experiment.judge:
        metric, total, outcomes, since = watched[experiment.judge]
        own = activity.of_other_metric(metric.measure, total, outcomes)
        verdict = _unless_people_left(
            judge(own, len(arms), metric.sign, period, offered_from, since), optimised
        )

    reasons = list(guardrails)
    if verdict is optimised:  # A judge is among the guardrails already.
        z = widest_z(period, offered_from, tests, experiment.measure)
        checks = [_verdict(arm, each, z) for arm, each in zip(arms, optimised.comparisons, strict=True)]
        figure = figure_name(experiment.measure)
        reasons.append(_guardrail(experiment.metric, figure, experiment.sign, checks))
    harms = [describe_harm(each) for each in reasons if _is_lessened_by_off(each, experiment.default_arm)]
    return Assessment(optimised, verdict, guardrails, harms[0] if harms else None)


def describe_harm(guardrail: Guardrail) -> str:
    """Such as "participation is lower under the policy than on A"."""
    arms = " and ".join(check.arm for check in guardrail.versus if check.state == State.harm)
    subject = f"the {guardrail.figure}" if guardrail.metric else guardrail.figure
    return f"{subject} is {'lower' if guardrail.sign > 0 else 'higher'} under the policy than on {arms}"


def _is_lessened_by_off(guardrail: Guardrail, default_arm: str) -> bool:
    """Whether it shows harm that switching off would lessen.

    A policy that still explores falls behind the best arm. If the default arm is further behind, giving
    it to everyone would do more harm.
    """
    default = next(check for check in guardrail.versus if check.arm == default_arm)
    gaps = filter(None, (default.difference, default.retention))
    return guardrail.state == State.harm and any(gap.estimate * guardrail.sign < 0 for gap in gaps)


def _guardrail(metric: str | None, figure: str, sign: int, checks: list[Check]) -> Guardrail:
    states = {check.state for check in checks}
    worst = next(state for state in (State.harm, State.too_few, State.no_harm) if state in states)
    return Guardrail(metric, figure, sign, worst, checks)


def _state(is_harmed: bool) -> State:
    return State.harm if is_harmed else State.no_harm


def _participation(arm: str, comparison: Comparison | None, z: float) -> Check:
    if comparison is None:
        return Check(arm, State.too_few)
    change = comparison.change("active").interval(z)
    return Check(arm, _state(took_part_less(comparison, z)), change, comparison.retention(z))


def _verdict(arm: str, comparison: Comparison | None, z: float) -> Check:
    if comparison is None:
        return Check(arm, State.too_few)
    return Check(arm, _state(result_of(comparison, z) == Result.worse), comparison.optimised.interval(z))


def _check(arm: str, policy: Group, held_out: Group, z: float) -> Check:
    if policy.measure == "mean":
        if (comparison := compare(policy, held_out)) is None:
            return Check(arm, State.too_few)
        # Keeping weak learners lowers a mean, and is no harm.
        excused = result_of(comparison, z) == Result.took_part_more
    else:
        # A total needs no outcomes in a group: there may be crashes only under the policy.
        if min(policy.size, held_out.size) < FEWEST or not (policy.responded or held_out.responded):
            return Check(arm, State.too_few)
        comparison, excused = Comparison(policy, held_out), False
    difference = comparison.optimised.at_larger_spread().interval(z)
    return Check(arm, _state(difference.side(policy.sign) < 0 and not excused), difference)


def _unless_people_left(verdict: Judgement, optimised: Judgement) -> Judgement:
    """Withholds "better" if participation fell in the policy's metric, which a rare judge may not show."""
    results = [
        Result.took_part_less
        if result == Result.better and own and took_part_less(own, optimised.z)
        else result
        for result, own in zip(verdict.results, optimised.comparisons, strict=True)
    ]
    return replace(verdict, results=results)
