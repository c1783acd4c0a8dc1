"""Runs every system on each seed, and averages what they measured."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from stream_rita.core.settings import Experiment
from stream_rita.study.baselines import LongitudinalRct, Rct
from stream_rita.study.comparison.results import Mean, SystemResult, WorldComparison
from stream_rita.study.simulation import CorePolicy, MakeSystem, Track, run
from stream_rita.study.worlds import Realisation, World

if TYPE_CHECKING:
    from stream_rita.core.estimates.diagnosis import Association

BASELINE = "rct"


def compare(
    world: World,
    experiment: Experiment,
    seeds: Sequence[int],
    others: Mapping[str, MakeSystem],
    after_period: Callable[[], object] = lambda: None,
    diagnose: bool = False,
) -> WorldComparison:
    """The experiment's policy and the RCT baseline always run, before `others`."""
    systems = {experiment.policy: CorePolicy, BASELINE: Rct, **others}
    measured: dict[str, list[list[float]]] = defaultdict(list)
    floors, average_effects, diagnosis = [], None, None
    for seed in seeds:
        tracks = run(Realisation(world, seed), experiment, systems, after_period)
        floors.append(tracks[BASELINE].regret_floor)
        for name, track in tracks.items():
            measured[name].append(_measure(track, tracks[BASELINE]))
            if seed == seeds[0] and isinstance(track.system, LongitudinalRct):
                estimates = map(Mean, *(column.tolist() for column in track.system.estimate()))
                by_arm = zip(experiment.arms, estimates, strict=True)
                average_effects = {arm: effect for arm, effect in by_arm if np.isfinite(effect.mean)}
        if diagnose and seed == seeds[0]:
            diagnosis = _diagnosis(tracks[experiment.policy])
        del tracks  # Or two seeds' populations would be in memory at once.
    results = {name: _result(experiment, rows) for name, rows in measured.items()}
    verdict = _verdict(experiment.policy, results[experiment.policy], len(seeds))
    return WorldComparison(
        verdict,
        world.individuals,
        world.periods,
        experiment,
        len(seeds),
        results,
        float(np.mean(floors)),
        average_effects,
        diagnosis,
    )


def _diagnosis(track: Track) -> "list[Association]":
    from stream_rita.core.estimates.diagnosis import diagnose  # It needs the study extra.

    system, rows = track.system, track.responded
    return diagnose(system.experiment.arms, track.last_arms[rows], {"G": system.realisation.groups[rows]})


def _measure(track: Track, baseline: Track) -> list[float]:
    counts = np.sum(track.counts, axis=0)
    return [track.gains(baseline).mean(), track.regret, track.switch_rate, *(counts / max(counts.sum(), 1))]


def _result(experiment: Experiment, rows: list[list[float]]) -> SystemResult:
    gains, regrets, switch_rates, *shares = np.transpose(rows).tolist()
    return SystemResult(
        gain=Mean.of(gains),
        ahead=sum(gain > 0 for gain in gains),
        regret=Mean.of(regrets),
        switch_rate=float(np.mean(switch_rates)),
        shares=dict(zip(experiment.arms, np.mean(shares, axis=1).tolist(), strict=True)),
    )


def _verdict(policy: str, result: SystemResult, seeds: int) -> str:
    gain, tally = result.gain, f"It is ahead in {result.ahead} of {seeds} seeds."
    if gain.error is None:
        return (
            f"In this one seed, the gain of {policy} over a plain trial is {gain.mean:+.3g} per individual."
        )
    if abs(gain.mean) <= 2 * gain.error:
        return f"These seeds cannot tell {policy} from a plain trial in this world. {tally}"
    outcome = "beats" if gain.mean > 0 else "loses to"
    return f"In this world, {policy} {outcome} a plain trial by {abs(gain.mean):.3g} per individual. {tally}"
