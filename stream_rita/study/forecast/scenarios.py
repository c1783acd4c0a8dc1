"""Would a policy help the individuals in this log? That depends on how much they differ, so try a range."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from statistics import NormalDist

import msgspec
import numpy as np
from pydantic import ValidationError

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.estimates.estimates import FEWEST, alpha_at
from stream_rita.core.policies import POLICIES
from stream_rita.core.settings import Experiment
from stream_rita.study.baselines import SingleArm, System, highest
from stream_rita.study.comparison import Mean
from stream_rita.study.forecast.planting import PlantedLog, Recording
from stream_rita.study.simulation import CorePolicy, MakeSystem, run
from stream_rita.study.worlds import Period, Realisation

SPREADS = (0, 0.1, 0.2, 0.4, 0.8, 1.6)
USUAL_CALIPER = 0.05
USUAL_HOLDOUT = 0.2
POWER = 0.8
_HOLDOUTS = [percent / 100 for percent in range(1, 51)]


class Prospect(msgspec.Struct):
    """One policy at one spread, against the best single arm."""

    gain: Mean  # Per response, in the log's units.
    ahead: int  # The seeds in which the gain is positive.
    switch_rate: float
    holdout_needed: float | None  # To see the gain among the log's individuals. None if half is not enough.
    individuals_needed: int | None  # To see it with the forecast's `holdout`. None if there is no clear gain.


class Scenario(msgspec.Struct):
    spread: float
    gap: float  # Between an individual's best and worst arm, per response, in the log's units.
    oracle_gain: float
    policies: dict[str, Prospect]


class Forecast(msgspec.Struct):
    verdicts: list[str]
    individuals: int
    periods: int  # Those with a response.
    responses: int
    left_out: int  # Outcomes outside `range`.
    advantage: float
    holdout: float
    power: float
    seeds: int
    break_even: dict[str, float | None]  # The spread from which each policy is ahead, if there is one.
    scenarios: list[Scenario]


class _WorstArm(System):
    def choose(self, period: Period) -> Ints:
        return highest(period.shortfalls(self.experiment.sign))


class _Totalled(System):
    """Another system, and what the report would compare: each individual's total over single outcomes."""

    def __init__(self, make: MakeSystem, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        assert isinstance(realisation, PlantedLog)
        self._system, self._outcomes = make(realisation, experiment), realisation.recording.outcomes
        self.scores = np.zeros(realisation.size)

    def choose(self, period: Period) -> Ints:
        return self._system.choose(period)

    def learn(self, period: Period, arms: Ints, responses: Floats) -> None:
        self._system.learn(period, arms, responses)
        self.scores[period.present] += responses * self._outcomes[period.number - 1] * self.experiment.sign


def _contrast(policy: System, single: System) -> list[float]:
    """What a holdout comparison would meet: the difference in totals, and their variance in both groups."""
    assert isinstance(policy, _Totalled) and isinstance(single, _Totalled)
    return [float(np.mean(policy.scores - single.scores)), policy.scores.var(), single.scores.var()]


def variants(experiment: Experiment) -> dict[str, Experiment]:
    """Every policy that can serve these settings, without and with a caliper."""
    caliper, found = USUAL_CALIPER if experiment.caliper is None else experiment.caliper, {}
    for policy in sorted(POLICIES, key=lambda name: name != experiment.policy):
        for name, setting in ((policy, None), (f"{policy} with caliper {caliper:g}", caliper)):
            with suppress(ValidationError):
                found[name] = Experiment.model_validate(
                    dict(experiment, policy=policy, caliper=setting, holdout=0)
                )
    return found


def forecast(
    recording: Recording,
    advantage: float,
    seeds: Sequence[int],
    spreads: Sequence[float] = SPREADS,
    after_period: Callable[[], object] = lambda: None,
) -> Forecast:
    holdout = recording.experiment.holdout or USUAL_HOLDOUT
    scenarios = [_scenario(recording, advantage, spread, holdout, seeds, after_period) for spread in spreads]
    break_even = {
        name: crossing(spreads, [scenario.policies[name].gain.mean for scenario in scenarios])
        for name in scenarios[0].policies
    }
    return Forecast(
        verdicts=[_verdict(name, spread, scenarios) for name, spread in break_even.items()],
        individuals=len(recording.attendance.original),
        periods=len(recording.attendance.present),
        responses=recording.responses,
        left_out=recording.left_out,
        advantage=advantage,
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
    holdout: float,
    seeds: Sequence[int],
    after_period: Callable[[], object],
) -> Scenario:
    experiment, policies = recording.experiment, variants(recording.experiment)
    one_arm = {f"arm {arm}": partial(SingleArm, arm) for arm in range(len(experiment.arms))}
    compared = one_arm | {name: partial(_policy_under, settings) for name, settings in policies.items()}
    systems: dict[str, MakeSystem] = {name: partial(_Totalled, make) for name, make in compared.items()}
    systems["worst"] = _WorstArm
    per_response = len(recording.attendance.original) / recording.responses

    gaps, oracle_gains, measured = [], [], defaultdict(list)
    for seed in seeds:
        tracks = run(PlantedLog(recording, advantage, spread, seed), experiment, systems, after_period)
        # Picked with hindsight, so it is the arm that a trial of any size would at best arrive at.
        single = min((tracks[name] for name in one_arm), key=lambda track: track.regret)
        gaps.append(tracks["worst"].regret * per_response)
        oracle_gains.append(single.regret * per_response)
        for name in policies:
            track = tracks[name]
            gain = track.gains(single).mean() * per_response
            measured[name].append([gain, track.switch_rate, *_contrast(track.system, single.system)])
    prospects = {name: _prospect(recording, holdout, rows) for name, rows in measured.items()}
    return Scenario(spread, float(np.mean(gaps)), float(np.mean(oracle_gains)), prospects)


def _policy_under(settings: Experiment, realisation: Realisation, _: Experiment) -> System:
    return CorePolicy(realisation, settings)


def _prospect(recording: Recording, holdout: float, rows: list[list[float]]) -> Prospect:
    gains, switch_rates, *contrast = np.transpose(rows).tolist()
    gain = Mean.of(gains)
    prospect = Prospect(gain, sum(each > 0 for each in gains), float(np.mean(switch_rates)), None, None)
    difference, policy_variance, single_variance = np.mean(contrast, axis=1).tolist()
    if min(difference, gain.mean - 2 * (gain.error or 0)) > 0:
        needed = partial(_individuals_needed, recording, difference, policy_variance, single_variance)
        enough = (share for share in _HOLDOUTS if needed(share) <= len(recording.attendance.original))
        prospect.holdout_needed, prospect.individuals_needed = next(enough, None), needed(holdout)
    return prospect


def _individuals_needed(
    recording: Recording, difference: float, policy_variance: float, single_variance: float, holdout: float
) -> int:
    """For the report's interval, after as many periods as the log has, to exclude zero with `POWER`."""
    arm_count = len(recording.experiment.arms)
    errors = sum(map(NormalDist().inv_cdf, (1 - alpha_at(recording.last_period) / arm_count / 2, POWER)))
    # The holdout is split evenly over the arms, and only its part on the best one counts here.
    on_policy, on_single = 1 - holdout, holdout / arm_count
    variance = policy_variance / on_policy + single_variance / on_single
    return math.ceil(max(variance * (errors / difference) ** 2, FEWEST / min(on_policy, on_single)))


def _verdict(name: str, break_even: float | None, scenarios: list[Scenario]) -> str:
    if break_even is None:
        return f"{name} does not beat the best single arm, even at a spread of {scenarios[-1].spread:g} SD."
    if break_even == scenarios[0].spread:
        return f"{name} is ahead of the best single arm at every spread tried."
    gap = np.interp(break_even, [each.spread for each in scenarios], [each.gap for each in scenarios])
    needed = f"{break_even:.2f} SD, a gap of {gap:.2g}"
    return f"{name} loses to the best single arm unless the spread is over {needed}."
