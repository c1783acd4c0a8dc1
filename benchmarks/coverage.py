"""Measures how often the report's intervals cover the truth, and how often they detect a real gain.

    python benchmarks/coverage.py [--runs 1000] [STUDY ...]

Every run is seeded and goes through the worker's own core, so the figures do not depend on the machine.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from rich.console import Console
from rich.progress import track

from stream_rita.core import draws
from stream_rita.core.draws import CERTAIN
from stream_rita.core.estimates.estimates import POLICY, Interval, against_holdout, arm_effects
from stream_rita.study.simulation import Simulator, experiment_for
from stream_rita.study.worlds import PAPER_WORLDS, Effect, Realisation, World

REFERENCE_SEED = 10**9


@dataclass(frozen=True)
class Study:
    world: World
    holdout: float = 0.2
    leaving: tuple[float, float] = (0, 0)  # After a period on each arm; doubled by a response under 0.5.
    keenness_sd: float = 0  # Of the log of an individual's chance to respond, which skews the totals.


_ALIKE = World(arms={"A": Effect(mean=0.7), "B": Effect(mean=0.7)}, ability_sd=0.4, noise_sd=1)
STUDIES = {
    "no-effect": Study(_ALIKE.but(presence=0.7, late_joiners=0.3)),
    "known-effect": Study(PAPER_WORLDS[1].but(noise_sd=0.5)),
    "attrition": Study(PAPER_WORLDS[2], leaving=(0.005, 0.03)),
    "rita-logs": Study(World(arms={"A": Effect(mean=0.7, sd=0.4), "B": Effect(mean=0.7, sd=0.1)})),
    "skewed": Study(_ALIKE.but(individuals=500), keenness_sd=1.5),
}
POWER = Study(PAPER_WORLDS[4].but(individuals=10_000), holdout=0.1)


class Run:
    """One experiment under RITA, or with everyone on the arm `fixed`."""

    def __init__(self, study: Study, seed: int, fixed: int | None = None) -> None:
        self.study, self.fixed, self.realisation = study, fixed, Realisation(study.world, seed)
        self.simulator = Simulator(experiment_for(study.world, holdout=study.holdout))
        size, seeds = self.realisation.size, draws.seeds_of("simulation", self.realisation.names)
        self.groups = np.where(
            draws.held_out(seeds, study.holdout), draws.first_arms(seeds, 2), np.int64(POLICY)
        )
        self.weights, self.sums, self.plain_weights, self.plain_sums = np.zeros((4, size, 2))
        self.true_effects = []  # The sum and the count of B less A, over each period's responses.

    def looks(self, weigh: bool = True) -> Iterator[np.ndarray]:
        """After each period, the lifetime totals of those enrolled."""
        study, shard, size = self.study, self.simulator.shard, self.realisation.size
        random, here = self.realisation.random("habits"), np.ones(size, bool)
        keenness = np.exp(random.normal(-2, study.keenness_sd, size)) if study.keenness_sd else 1
        for period in self.realisation.periods():
            if period.joining:
                shard.enroll(self.realisation.names[period.joining.start : period.joining.stop])
            comes, leaves = random.random((2, size))
            at = np.flatnonzero((here & (comes < keenness))[period.present])
            rows = period.present[at]
            arms = self.simulator.arms(rows) if self.fixed is None else np.full(len(rows), self.fixed)
            responses = period.responses[arms, at]
            here[rows] = leaves[rows] >= np.take(study.leaving, arms) * (1 + (responses < 0.5))
            if weigh:
                drawn = self.groups[rows] == POLICY
                self._weigh(rows[drawn], arms[drawn], responses[drawn])
                effects = (period.expected[1] - period.expected[0])[at[drawn]]
                self.true_effects.append((effects.sum(), len(effects)))
            self.simulator.send(rows, responses)
            self.simulator.close()
            yield shard.population["lifetime_total"][: shard.population.size]

    def _weigh(self, rows: np.ndarray, arms: np.ndarray, responses: np.ndarray) -> None:
        weights = CERTAIN / self.simulator.shard.population["ppm"][rows, arms]
        self.weights[rows, arms] += weights
        self.sums[rows, arms] += weights * responses
        self.plain_weights[rows, arms] += 1
        self.plain_sums[rows, arms] += responses


def truth(study: Study, individuals: int) -> tuple[np.ndarray, float]:
    """The policy's gain over each arm at each look, and B less A, with no estimator and no holdout.

    One large population lives three times, on the same noise: under RITA, all on A, and all on B.
    """
    large = Study(study.world.but(individuals=individuals), 0, study.leaving, study.keenness_sd)
    runs = [Run(large, REFERENCE_SEED, fixed) for fixed in (None, 0, 1)]
    means = np.array([[totals.mean() for totals in run.looks(run.fixed is None)] for run in runs])
    effects, count = np.sum(runs[0].true_effects, axis=0)
    return (means[0] - means[1:]).T, effects / count


def _covers(interval: Interval | None, true: float) -> bool:
    return interval is None or bool(interval.low <= true <= interval.high)


def coverage(study: Study, seeds, reference_individuals: int = 100_000) -> dict[str, float]:
    """Shares of the runs. An interval that is withheld is not a miss, so `withheld` counts those looks."""
    gains, effect = truth(study, reference_individuals)
    counts, runs = Counter(), 0
    for seed in seeds:
        run, covered, runs = Run(study, seed), True, runs + 1
        for period, totals in enumerate(run.looks(), 1):
            intervals = against_holdout(totals, run.groups[: len(totals)], 2, period)
            covered &= all(map(_covers, intervals, gains[period - 1]))
            counts["withheld"] += (None in intervals) / study.world.periods
        counts["holdout"] += covered
        responses = run.plain_weights.sum(axis=1)
        weighted = arm_effects(responses, run.weights, run.sums).contrasts[0]
        unweighted = arm_effects(responses, run.plain_weights, run.plain_sums).contrasts[0]
        counts["difference"] += _covers(weighted.difference, effect)
        counts["normalised"] += _covers(weighted.normalised_difference, effect)
        counts["unweighted"] += _covers(unweighted.normalised_difference, effect)
    return {name: count / runs for name, count in counts.items()}


def power(study: Study, seeds) -> dict[str, float]:
    """The share of runs in which the policy beats both arms at the look after these periods."""
    counts, runs = Counter(), 0
    for seed in seeds:
        run, runs = Run(study, seed), runs + 1
        for period, totals in enumerate(run.looks(weigh=False), 1):
            if period in (5, 10, study.world.periods):
                intervals = against_holdout(totals, run.groups, 2, period)
                counts[f"period {period}"] += all(interval.side() == 1 for interval in intervals)
    return {name: count / runs for name, count in counts.items()}


def main() -> None:
    names = [*STUDIES, "power"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"some of {', '.join(names)}")
    parser.add_argument("--runs", type=int, default=1000)
    arguments = parser.parse_args()
    if not set(arguments.studies) <= set(names) or arguments.runs < 1:
        parser.error(f"give at least one run, and studies among {', '.join(names)}")
    for name in arguments.studies or names:
        seeds = track(range(arguments.runs), name, console=Console(stderr=True), transient=True)
        shares = power(POWER, seeds) if name == "power" else coverage(STUDIES[name], seeds)
        print(f"{name:13}", ", ".join(f"{label} {share:.1%}" for label, share in shares.items()), flush=True)


if __name__ == "__main__":
    main()
