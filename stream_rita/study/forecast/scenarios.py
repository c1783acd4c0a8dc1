"""Runs every policy on a log. A gain depends on how much individuals differ, so it tries several spreads."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import msgspec
import numpy as np
from pydantic import ValidationError

from stream_rita.core.arrays import Ints
from stream_rita.core.estimates.power import POWER
from stream_rita.core.policies import POLICIES
from stream_rita.core.settings import Experiment
from stream_rita.study.baselines import SingleArm, System, highest
from stream_rita.study.comparison import Mean
from stream_rita.study.forecast.planting import PLANTED, PlantedLog
from stream_rita.study.forecast.recording import Recording
from stream_rita.study.forecast.sizing import PilotLog, Sizes, size_experiments
from stream_rita.study.simulation import CorePolicy, MakeSystem, run
from stream_rita.study.worlds import Period, Realisation

SPREADS = (0, 0.1, 0.2, 0.4, 0.8, 1.6)
USUAL_CALIPER = 0.05
USUAL_HOLDOUT = 0.2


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


class _WorstArm(System):
    def choose(self, period: Period) -> Ints:
        return highest(period.shortfalls(self.experiment.sign))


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
    scenarios = [
        _scenario(recording, advantage, spread, explained, holdout, seeds, after_period) for spread in spreads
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


def _scenario(
    recording: Recording,
    advantage: float,
    spread: float,
    explained: float,
    holdout: float,
    seeds: Sequence[int],
    after_period: Callable[[], object],
) -> Scenario:
    experiment, policies = recording.experiment, variants(recording.experiment, explained)
    one_arm = {f"arm {arm}": partial(SingleArm, arm) for arm in range(len(experiment.arms))}
    systems: dict[str, MakeSystem] = {"worst": _WorstArm, **one_arm}
    systems |= {name: partial(_policy_under, settings) for name, settings in policies.items()}
    per_response = recording.individuals / recording.responses

    gaps, oracle_gains, gains, switch_rates = [], [], defaultdict(list), defaultdict(list)
    for seed in seeds:
        tracks = run(
            PlantedLog(recording, advantage, spread, seed, explained=explained),
            experiment,
            systems,
            after_period,
        )
        # It is picked with hindsight, so no trial on these individuals could find a better arm.
        single = min((tracks[name] for name in one_arm), key=lambda track: track.regret)
        gaps.append(tracks["worst"].regret * per_response)
        oracle_gains.append(single.regret * per_response)
        for name in policies:
            gains[name].append(float(tracks[name].gains(single).mean()) * per_response)
            switch_rates[name].append(tracks[name].switch_rate)
        del tracks, single  # Or two populations would be in memory at once.

    ahead = {name: settings for name, settings in policies.items() if Mean.of(gains[name]).side() > 0}
    sizes = size_experiments(
        PilotLog(recording, advantage, spread, seeds[0], explained), ahead, holdout, after_period
    )
    prospects = {
        name: _prospect(gains[name], switch_rates[name], sizes.get(name, Sizes())) for name in policies
    }
    return Scenario(spread, float(np.mean(gaps)), float(np.mean(oracle_gains)), prospects)


def _policy_under(settings: Experiment, realisation: Realisation, _: Experiment) -> System:
    return CorePolicy(realisation, settings)


def _prospect(gains: list[float], switch_rates: list[float], sizes: Sizes) -> Prospect:
    return Prospect(
        gain=Mean.of(gains),
        ahead=sum(gain > 0 for gain in gains),
        switch_rate=float(np.mean(switch_rates)),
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
