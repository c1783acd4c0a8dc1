"""Runs every system on each seed, and averages what they measured."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from stream_rita.core.settings import Experiment
from stream_rita.study.baselines import LongitudinalRct, Rct, SingleArm
from stream_rita.study.comparison.results import Behaviour, Mean, SystemResult, WorldComparison
from stream_rita.study.comparison.wording import Figures, against_a_trial, against_single_arms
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
    """Runs the policy, the RCT baseline and `others`, and in a world that behaves also each arm alone."""
    arms = experiment.arms if world.behaves else ()
    single_arms = {f"only {arm}": partial(SingleArm, number) for number, arm in enumerate(arms)}
    systems: dict[str, MakeSystem] = {experiment.policy: CorePolicy, BASELINE: Rct, **others, **single_arms}
    measured: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in systems}
    floors, average_effects, diagnosis = [], None, None
    for seed in seeds:
        tracks = run(Realisation(world, seed), experiment, systems, after_period)
        floors.append(tracks[BASELINE].regret_floor)
        for name, track in tracks.items():
            for figure, value in _measure(track, tracks[BASELINE]).items():
                measured[name][figure].append(value)
            if seed == seeds[0] and isinstance(track.system, LongitudinalRct):
                estimates = map(Mean, *(column.tolist() for column in track.system.estimate()))
                by_arm = zip(experiment.arms, estimates, strict=True)
                average_effects = {arm: effect for arm, effect in by_arm if np.isfinite(effect.mean)}
        if diagnose and seed == seeds[0]:
            diagnosis = _diagnosis(tracks[experiment.policy])
        del tracks  # Otherwise two seeds' populations would be in memory at once.
    results = {name: _result(experiment, figures, world.behaves) for name, figures in measured.items()}
    if world.behaves:
        alone = {arm: measured[name] for arm, name in zip(arms, single_arms, strict=True)}
        verdict = against_single_arms(experiment, measured[experiment.policy], alone)
    else:
        verdict = against_a_trial(experiment.policy, results[experiment.policy], len(seeds))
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


def _measure(track: Track, baseline: Track) -> dict[str, float]:
    counts, size = np.sum(track.counts, axis=0), len(track.totals)
    responses = max(counts.sum(), 1)
    return {
        "gain": track.gains(baseline).mean(),
        "regret": track.regret,
        "switch_rate": track.switch_rate,
        **{
            f"on {arm}": count / responses
            for arm, count in zip(track.system.experiment.arms, counts, strict=True)
        },
        "mean_response": track.totals.sum() / responses,
        "total": track.totals.mean(),
        "responses": counts.sum() / size,
        "outcomes": track.outcomes / size,
        "stayed": 1 - track.lives.left.mean(),
        "skill": track.lives.skills.mean(),
    }


def _result(experiment: Experiment, figures: Figures, behaves: bool) -> SystemResult:
    means = {name: Mean.of(values) for name, values in figures.items()}
    return SystemResult(
        gain=means["gain"],
        ahead=int(np.count_nonzero(np.greater(figures["gain"], 0))),
        regret=means["regret"],
        switch_rate=means["switch_rate"].mean,
        shares={arm: means[f"on {arm}"].mean for arm in experiment.arms},
        behaviour=Behaviour(*(means[name] for name in Behaviour.__struct_fields__)) if behaves else None,
    )
