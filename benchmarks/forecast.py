"""Checks that an experiment of the size that the forecast asks for has the power that it promises.

    python benchmarks/forecast.py kddcup_algebra05.csv [--runs 200] [--policy rita]

Each run plants new effects in copies of the log's individuals, and plays them through the worker's core with
a real holdout. Runs are seeded, so the figures do not depend on the machine.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from stream_rita.core import draws
from stream_rita.core.estimates.activity import POLICY, Activity
from stream_rita.core.estimates.immediate import ImmediateEffect
from stream_rita.core.estimates.verdict import judge
from stream_rita.core.settings import Experiment
from stream_rita.study.forecast.planting import PlantedLog
from stream_rita.study.forecast.recording import Recording
from stream_rita.study.forecast.scenarios import USUAL_HOLDOUT, forecast
from stream_rita.study.logfile import read_log
from stream_rita.study.simulation import CorePolicy

FIRST_SEED = 1000  # The forecast's own seeds start at 0.
ADVANTAGE = 0.1
LEFT_OUT = 100  # As a group: the copies beyond the size asked for.


def shown(recording: Recording, advantage: float, spread: float, size: int, seed: int) -> tuple[bool, bool]:
    """Whether one experiment's last look says "helped", and whether it shows the immediate effect."""
    planted = PlantedLog(recording, advantage, spread, seed, math.ceil(size / recording.individuals))
    experiment, arm_count = recording.experiment, len(recording.experiment.arms)
    seeds = draws.seeds_of(experiment.salt, planted.names)
    held_out = draws.held_out(seeds, experiment.holdout)
    groups = np.where(held_out, draws.first_arms(seeds, arm_count).astype(int), POLICY)
    groups[planted.random("left out").permutation(planted.size)[size:]] = LEFT_OUT

    policy, activity = CorePolicy(planted, experiment), Activity(recording.measure, groups, planted.joined)
    immediate = ImmediateEffect(planted.size, arm_count)
    for period in planted.periods():
        arms = policy.choose(period)
        responses, drawn = period.under(arms), groups[period.present] == POLICY
        immediate.add(
            *(each[drawn] for each in (period.present, arms, policy.probabilities(period), responses))
        )
        policy.learn(period, arms, responses)
        activity.add(period.number_in_log, period.present, responses, period.outcomes_in_log)
    judgement = judge(activity, arm_count, experiment.sign, recording.period_numbers[-1])
    sides = [
        effect and effect.interval(judgement.z).side(experiment.sign) for effect in immediate.estimates()
    ]
    return judgement.helped is True, sides == [1] * arm_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kdd", type=Path, help="kddcup_algebra05.csv")
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--policy", default="rita")
    parser.add_argument("--spread", type=float, default=0.8)
    arguments = parser.parse_args()
    policy, spread = arguments.policy, arguments.spread

    log = read_log(arguments.kdd, individual="user_id", time="timestamp", value="correct")
    experiment = Experiment(
        name="power", arms=("A", "B"), measure="mean", policy=policy, holdout=USUAL_HOLDOUT
    )
    for added in (3, 0):
        recording = Recording(replace(log, values=log.values + added), experiment)
        prospect = forecast(recording, ADVANTAGE, range(10), [spread]).scenarios[0].policies[policy]
        sizes = prospect.individuals_needed, prospect.individuals_for_immediate_effect
        print(
            f"With {added} added to each value: verdict {sizes[0]}, immediate effect {sizes[1]}", flush=True
        )
    for place, (claim, size) in enumerate(zip(("Verdict", "Immediate effect"), sizes, strict=True)):
        if size is not None:
            seeds = range(FIRST_SEED, FIRST_SEED + arguments.runs)
            seeds = track(seeds, claim, console=Console(stderr=True), transient=True)
            power = np.mean([shown(recording, ADVANTAGE, spread, size, seed)[place] for seed in seeds])
            error = math.sqrt(power * (1 - power) / arguments.runs)
            print(
                f"{claim}, {size:,} individuals: power {power:.1%} (standard error {error:.1%})", flush=True
            )


if __name__ == "__main__":
    main()
