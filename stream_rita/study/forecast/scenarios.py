"""Runs every policy on a log. A gain depends on how much individuals differ, so it tries several spreads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, product
from typing import NamedTuple

import msgspec
import numpy as np
from pydantic import ValidationError

from stream_rita.core.estimates.power import POWER
from stream_rita.core.policies import POLICIES, load_policy
from stream_rita.core.settings import Experiment
from stream_rita.study.comparison import Mean
from stream_rita.study.forecast.planting import PLANTED, PlantedLog, periods_of
from stream_rita.study.forecast.recording import Recording
from stream_rita.study.forecast.runs import Runs
from stream_rita.study.forecast.sizing import PilotLog, Sizes, size_experiments

SPREADS = (0, 0.1, 0.2, 0.4, 0.8, 1.6)
USUAL_CALIPER = 0.05
USUAL_HOLDOUT = 0.2
_MOST_AT_ONCE = 500_000  # Limits the individuals, and a period's values, of the runs played side by side.


class Prospect(msgspec.Struct):
    """One policy at one spread, against the best single arm."""

    gain: Mean  # Per response, in the log's units.
    ahead: int  # The seeds in which the gain is positive.
    switch_rate: float
    # What the report needs to show that gain. All three are None if there is no clear gain.
    holdout_needed: float | None  # For its verdict, among the log's individuals. None if half is too little.
    individuals_needed: int | None  # For its verdict, with the forecast's `holdout`.
    individuals_for_immediate_effect: int | None


class Scenario(msgspec.Struct):
    """The results at one spread."""

    spread: float
    gap: float  # Between an individual's best and worst arm, per response, in the log's units.
    oracle_gain: float
    policies: dict[str, Prospect]


class Forecast(msgspec.Struct):
    """What `simulate --log --json` prints."""

    verdicts: list[str]
    individuals: int
    periods: int  # Those with a response.
    responses: int
    left_out: int  # Outcomes outside `range`.
    advantage: float
    explained: float
    holdout: float
    power: float
    seeds: int
    break_even: dict[str, float | None]  # The spread from which each policy is ahead, if there is one.
    scenarios: list[Scenario]


class _Result(NamedTuple):
    """One run at one spread. All but the switch rates are per response, in the log's units."""

    gap: float
    oracle_gain: float
    gains: dict[str, float]  # These two are by policy.
    switch_rates: dict[str, float]


def variants(experiment: Experiment, explained: float = 0) -> dict[str, Experiment]:
    """Every policy that can serve these settings, without and with a caliper.

    One that takes a context gets the planted attribute, if that explains anything.
    """
    wanted = (PLANTED,) if explained else None if experiment.context is None else ()
    caliper, found = USUAL_CALIPER if experiment.caliper is None else experiment.caliper, {}
    for policy in sorted(POLICIES, key=lambda name: name != experiment.policy):
        for name, setting in ((policy, None), (f"{policy} with caliper {caliper:g}", caliper)):
            for context in (None, wanted):  # The later one stands, if the policy takes it.
                with suppress(ValidationError):
                    found[name] = Experiment.model_validate(
                        dict(experiment, policy=policy, context=context, caliper=setting, holdout=0)
                    )
    return found


def forecast(
    recording: Recording,
    advantage: float,
    seeds: Sequence[int],
    spreads: Sequence[float] = SPREADS,
    after_period: Callable[[], object] = lambda: None,
    explained: float = 0,
) -> Forecast:
    holdout = recording.experiment.holdout or USUAL_HOLDOUT
    policies, results = variants(recording.experiment, explained), list[_Result]()
    logs = (PlantedLog(recording, advantage, *each, explained=explained) for each in product(spreads, seeds))
    at_once = _runs_at_once(recording, policies.values())
    while some := list(islice(logs, at_once)):
        results += _results(some, policies, after_period)

    def scenario(spread: float, results: list[_Result]) -> Scenario:
        ahead = {
            name: settings
            for name, settings in policies.items()
            if Mean.of([result.gains[name] for result in results]).side() > 0
        }
        pilot = PilotLog(recording, advantage, spread, seeds[0], explained)
        sizes = size_experiments(pilot, ahead, holdout, after_period)
        return Scenario(
            spread,
            gap=float(np.mean([result.gap for result in results])),
            oracle_gain=float(np.mean([result.oracle_gain for result in results])),
            policies={name: _prospect(name, results, sizes.get(name, Sizes())) for name in policies},
        )

    scenarios = [
        scenario(spread, results[at * len(seeds) : (at + 1) * len(seeds)])
        for at, spread in enumerate(spreads)
    ]
    break_even = {
        name: crossing(spreads, [scenario.policies[name].gain.mean for scenario in scenarios])
        for name in scenarios[0].policies
    }
    return Forecast(
        verdicts=[_verdict(name, spread, scenarios) for name, spread in break_even.items()],
        individuals=recording.individuals,
        periods=len(recording.period_numbers),
        responses=recording.responses,
        left_out=recording.left_out,
        advantage=advantage,
        explained=explained,
        holdout=holdout,
        power=POWER,
        seeds=len(seeds),
        break_even=break_even,
        scenarios=scenarios,
    )


def crossing(spreads: Sequence[float], gains: Sequence[float]) -> float | None:
    """The spread from which the gain stays positive, along straight lines between those tried."""
    behind = [place for place, gain in enumerate(gains) if gain <= 0]
    if not behind:
        return spreads[0]
    if behind[-1] == len(gains) - 1:
        return None
    around = slice(behind[-1], behind[-1] + 2)
    return float(np.interp(0, gains[around], spreads[around]))


def _results(
    logs: list[PlantedLog], policies: dict[str, Experiment], after_period: Callable[[], object]
) -> Iterator[_Result]:
    """Plays every policy on these logs, side by side."""
    recording, sign = logs[0].recording, logs[0].recording.experiment.sign
    runs = {name: Runs(logs, settings) for name, settings in policies.items()}
    by_arm, (best, worst) = np.zeros((len(recording.experiment.arms), len(logs))), np.zeros((2, len(logs)))
    for period in periods_of(logs):
        scores = period.responses * sign
        by_arm += scores.sum(axis=2)
        best += scores.max(axis=0).sum(axis=1)
        worst += scores.min(axis=0).sum(axis=1)
        for each in runs.values():
            each.play(period)
        for _ in logs:
            after_period()
    count, repeats = recording.responses, max(recording.responses - recording.individuals, 1)
    # The single arm is picked with hindsight, so no trial on these individuals could find a better one.
    for at, single in enumerate(by_arm.max(axis=0)):
        yield _Result(
            gap=(best[at] - worst[at]) / count,
            oracle_gain=(best[at] - single) / count,
            gains={name: float(each.totals[at] * sign - single) / count for name, each in runs.items()},
            switch_rates={name: each.switches[at] / repeats for name, each in runs.items()},
        )


def _runs_at_once(recording: Recording, policies: Iterable[Experiment]) -> int:
    runs = max(_MOST_AT_ONCE // max(recording.individuals, recording.most_values_in_a_period), 1)
    return runs if all(load_policy(settings).side_by_side(runs) for settings in policies) else 1


def _prospect(name: str, results: list[_Result], sizes: Sizes) -> Prospect:
    gains = [result.gains[name] for result in results]
    return Prospect(
        gain=Mean.of(gains),
        ahead=sum(gain > 0 for gain in gains),
        switch_rate=float(np.mean([result.switch_rates[name] for result in results])),
        holdout_needed=sizes.holdout,
        individuals_needed=sizes.verdict,
        individuals_for_immediate_effect=sizes.immediate_effect,
    )


def _verdict(name: str, break_even: float | None, scenarios: list[Scenario]) -> str:
    if break_even is None:
        return f"{name} does not beat the best single arm, even at a spread of {scenarios[-1].spread:g} SD."
    if break_even == scenarios[0].spread:
        return f"{name} is ahead of the best single arm at every spread tried."
    gap = np.interp(break_even, [each.spread for each in scenarios], [each.gap for each in scenarios])
    needed = f"{break_even:.2f} SD, a gap of {gap:.2g}"
    return f"{name} loses to the best single arm unless the spread is over {needed}."
