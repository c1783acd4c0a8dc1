"""Measures how often the report's verdict is wrong, and how often its intervals cover the truth.

    python -m benchmarks.coverage [--runs 500] [STUDY ...]

Every run is seeded and goes through the worker's own core, so the figures do not depend on the machine.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from rich.console import Console
from rich.progress import track

from stream_rita.core import draws
from stream_rita.core.estimates.activity import POLICY, Activity
from stream_rita.core.estimates.arms import arm_effects
from stream_rita.core.estimates.immediate import ImmediateEffect
from stream_rita.core.estimates.intervals import Estimate, Interval
from stream_rita.core.estimates.verdict import Judgement, between_arms, judge
from stream_rita.core.settings import Experiment
from stream_rita.study.baselines import SingleArm
from stream_rita.study.simulation import CorePolicy, Turn, experiment_for, turns
from stream_rita.study.worlds import BEHAVING_WORLDS, PAPER_WORLDS, Effect, Realisation, World

REFERENCE_SEED = 10**9


@dataclass(frozen=True)
class Study:
    world: World
    settings: dict[str, object] = field(default_factory=dict)
    zero_on_delivery: bool = False  # Whether the app sends a 0 each period for everyone who is absent.

    @property
    def experiment(self) -> Experiment:
        return experiment_for(self.world, **{"holdout": 0.1, **self.settings})

    def but(self, **changes) -> "Study":
        return replace(self, world=self.world.but(**changes))


_ERRORS = {"measure": "sum", "goal": "minimize"}
_ALIKE = {"A": Effect(mean=0.7), "B": Effect(mean=0.7)}
# In these the policy does not help, so every "helped" is false.
NO_HELP = {
    "no-effect": Study(BEHAVING_WORLDS["no-effect"]),
    "switch-loses-weak": Study(BEHAVING_WORLDS["switch-loses-weak"]),
    "switch-doubles-dropout": Study(BEHAVING_WORLDS["switch-doubles-dropout"], _ERRORS),
    "zero-on-delivery": Study(BEHAVING_WORLDS["switch-doubles-dropout"], _ERRORS, zero_on_delivery=True),
    "switch-adds-practice": Study(BEHAVING_WORLDS["switch-adds-practice"]),
    "more-but-worse": Study(BEHAVING_WORLDS["more-but-worse"]),
    "harder-teaches-more": Study(
        BEHAVING_WORLDS["harder-teaches-more"].but(individuals=5000), {"policy": "pooled"}
    ),
    "adaptive-difficulty": Study(
        BEHAVING_WORLDS["adaptive-difficulty"].but(individuals=5000), {"measure": "level"}
    ),
    "small-and-skewed": Study(
        World(arms=_ALIKE, individuals=500, ability_sd=0.4, noise_sd=1, practice=5, practice_sd=1.5),
        {"measure": "sum", "holdout": 0.2},
    ),
}
HELP = {
    "short-lives": Study(BEHAVING_WORLDS["short-lives"]),
    "world-4": Study(PAPER_WORLDS[4].but(individuals=1000), {"measure": "level", "holdout": 0.2}),
}
STUDIES = NO_HELP | HELP


class ZeroOnDelivery(CorePolicy):
    """The policy in an app that also sends a 0 for everyone who is absent."""

    def learn(self, period, arms, responses) -> None:
        absent = np.ones(period.joining.stop, bool)
        absent[period.present] = False
        self.simulator.send(np.flatnonzero(absent), np.zeros(np.count_nonzero(absent)))
        super().learn(period, arms, responses)


class Run:
    """One experiment, whose published decisions are summed as the report sums them."""

    def __init__(self, study: Study, seed: int) -> None:
        realisation, self.experiment = Realisation(study.world, seed), study.experiment
        self._policy = (ZeroOnDelivery if study.zero_on_delivery else CorePolicy)(
            realisation, self.experiment
        )
        size, seeds = realisation.size, draws.seeds_of(self.experiment.salt, realisation.names)
        held_out = draws.held_out(seeds, self.experiment.holdout)
        groups = np.where(held_out, draws.first_arms(seeds, 2), np.int64(POLICY))
        self.activity = Activity(self.experiment.measure, groups, np.full(size, study.world.periods + 1))
        self.immediate = ImmediateEffect(size, 2)
        self.weights, self.sums = np.zeros((2, size, 2))
        self._true_gains, self._drawn = np.zeros(2), np.zeros(size)

    @property
    def true_immediate(self) -> np.ndarray:
        """The policy's immediate effect against each arm, in the responses so far."""
        return self._true_gains / self._drawn.sum()

    def looks(self) -> Iterator[tuple[int, Judgement]]:
        for turn in turns(self._policy):
            self._add(turn)
            yield turn.period.number, judge(self.activity, 2, self.experiment.sign, turn.period.number)

    def arm_difference(self) -> Interval | None:
        effects = arm_effects(self._drawn, self.weights, self.sums)
        return effects and effects.contrasts[0].normalised_difference

    def _add(self, turn: Turn) -> None:
        period, decisions = turn.period, self._policy.closed.decisions
        self.activity.joined[period.joining.start : period.joining.stop] = period.number
        if not decisions:
            return
        who = np.concatenate([part.slots for part in decisions])
        arms, ppm, responses, outcomes = (
            np.concatenate([getattr(part.previous, name) for part in decisions])
            for name in ("arms", "ppm", "responses", "outcomes")
        )
        self.activity.add(period.number, who, responses, outcomes)
        drawn = self.activity.groups[who] == POLICY
        who, arms, probabilities, responses = who[drawn], arms[drawn], ppm[drawn] / 1e6, responses[drawn]
        self.immediate.add(who, arms, probabilities, responses)
        self.weights[who, arms] += 1 / probabilities
        self.sums[who, arms] += responses / probabilities
        self._drawn[who] += 1
        gains = period.expected.take(period.cells(turn.arms)) - period.expected
        self._true_gains += gains[:, self.activity.groups[period.present] == POLICY].sum(axis=1)


def truth(study: Study, individuals: int) -> np.ndarray:
    """What the policy optimises at each look, with a column for the policy and one for each arm.

    One large population lives three times on the same noise, with no holdout and no estimator.
    """
    realisation = Realisation(study.world.but(individuals=individuals), REFERENCE_SEED)
    experiment = study.experiment.model_copy(update={"holdout": 0})
    policy = (ZeroOnDelivery if study.zero_on_delivery else CorePolicy)(realisation, experiment)
    columns = []
    for system in (policy, *(SingleArm(arm, realisation, experiment) for arm in range(2))):
        rows = [
            (turn.responses.sum(), len(turn.responses), turn.period.joining.stop) for turn in turns(system)
        ]
        totals, responses, enrolled = np.transpose(rows)
        columns.append(totals.cumsum() / (responses.cumsum() if experiment.measure == "mean" else enrolled))
    return np.transpose(columns)


def _covers(estimate: Estimate | None, z: float, true: float) -> bool:
    """An interval that is withheld is not a miss."""
    interval = estimate and estimate.interval(z)
    return interval is None or bool(interval.low <= true <= interval.high)


def _one_run(study: Study, seed: int, true: np.ndarray) -> dict[str, float]:
    run = Run(study, seed)
    found = {"helped at any look": False, "holdout": True, "between arms": True, "immediate": True}
    withheld = 0
    for period, judgement in run.looks():
        policy, *arms = true[period - 1]
        z, withheld = judgement.z, withheld + (None in judgement.comparisons)
        found["helped at any look"] |= judgement.helped is True
        for arm, (comparison, effect) in enumerate(
            zip(judgement.comparisons, run.immediate.estimates(), strict=True)
        ):
            found["holdout"] &= _covers(comparison and comparison.optimised, z, policy - arms[arm])
            found["immediate"] &= _covers(effect, z, run.true_immediate[arm])
        pairs, z = between_arms(judgement)
        for (first, second), comparison in pairs.items():
            found["between arms"] &= _covers(
                comparison and comparison.optimised, z, arms[first] - arms[second]
            )
    difference, true_difference = run.arm_difference(), run.true_immediate[0] - run.true_immediate[1]
    return found | {
        "arms within a period": difference is None or difference.low <= true_difference <= difference.high,
        "helped in the end": judgement.helped is True,
        "worse in the end": judgement.helped is False,
        "looks withheld": withheld / study.world.periods,
    }


def measure(study: Study, seeds, reference_individuals: int = 400_000) -> dict[str, float]:
    """Shares of the runs. A run counts as covered only if its intervals for both arms hold at every look."""
    true, counts, runs = truth(study, reference_individuals), Counter(), 0
    for seed in seeds:
        counts.update({name: float(value) for name, value in _one_run(study, seed, true).items()})
        runs += 1
    return {name: count / runs for name, count in counts.items()}


def main(description: str, studies: dict, measure: Callable, runs: int) -> None:
    """Prints the shares that `measure` finds in each study that the command line names."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"some of {', '.join(studies)}")
    parser.add_argument("--runs", type=int, default=runs)
    arguments = parser.parse_args()
    if not set(arguments.studies) <= set(studies) or arguments.runs < 1:
        parser.error(f"give at least one run, and studies among {', '.join(studies)}")
    for name in arguments.studies or studies:
        seeds = track(range(arguments.runs), name, console=Console(stderr=True), transient=True)
        shares = measure(studies[name], seeds)
        print(f"{name:22}", ", ".join(f"{label} {share:.1%}" for label, share in shares.items()), flush=True)


if __name__ == "__main__":
    main(__doc__, STUDIES, measure, runs=500)
