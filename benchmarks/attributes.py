"""Measures what `context` gains where learners stay only a few days, and what it costs. Prints Markdown.

Needs the `bench` extra. The peers get the same attributes. Each runs with and without the individual's id,
and the better of the two is shown.
"""

import argparse
from collections import defaultdict
from functools import partial

import numpy as np

from benchmarks.policies import FIRST_SEED, NOISY, Mabwiser, VowpalWabbit, close_times, core, heading, row
from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.settings import Experiment
from stream_rita.study.baselines import AttributeBandit, SingleArm
from stream_rita.study.comparison import Mean
from stream_rita.study.simulation import experiment_for, run, turns
from stream_rita.study.worlds import BEHAVING_WORLDS, Attribute, Effect, Period, Realisation, World

USELESS = {
    f"useless{number}": Attribute(values=values)
    for number, values in enumerate((2, 4, 7, 12, 40, 200, 5000, 10**9, None, None))
}
COURSE = {"course": Attribute(values=6, explains=0.25)}
MIXED = {"course": Attribute(values=12, explains=0.125, missing=0.2), "age": Attribute(explains=0.125)}


def short_lives(spread: float, lead: float, attributes: dict[str, Attribute], arms: str = "AB") -> World:
    """A response's SD is about 1, and half of the learners leave within three active periods."""
    effects = {arm: Effect(mean=lead * (arm == "A"), sd=spread / 2**0.5) for arm in arms}
    lives = {"individuals": 8000, "periods": 40, "dropout": 0.21, "late_joiners": 0.9}
    return World(arms=effects, attributes=attributes, noise_sd=0.7, ability_sd=0.6, **lives)


WORLDS = {
    "Nobody differs, and A leads by 0.2": short_lives(0, 0.2, {"course": Attribute(values=6)}),
    "Spread 0.4, A leads by 0.2, a course": short_lives(0.4, 0.2, COURSE),
    "Spread 0.4, a course": short_lives(0.4, 0, COURSE),
    "Spread 0.8, A leads by 0.2, a course": short_lives(0.8, 0.2, COURSE),
    "Spread 0.8, three arms, a course and an age": short_lives(0.8, 0, MIXED, "ABC"),
    "`courses-differ`": BEHAVING_WORLDS["courses-differ"].but(individuals=8000),
}


def features(realisation: Realisation) -> Floats:
    """An indicator for each category, and for each eighth of a number's range."""
    columns = []
    for name, attribute in realisation.world.attributes.items():
        levels = realisation.attributes[name] // (1 if attribute.values else 12.5)
        places = np.unique(levels, return_inverse=True)[1]
        columns.append(np.eye(places.max() + 1)[places])
    return np.hstack(columns)


class MabwiserWithAttributes(Mabwiser):
    """Without ids, it has one model for everyone."""

    def __init__(self, with_ids: bool, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        self.with_ids, self.features = with_ids, features(realisation)

    def blocks(self, period: Period):
        everyone = [(0, slice(None), np.ones((len(period.present), 1)))]
        for number, rows, contexts in super().blocks(period) if self.with_ids else everyone:
            yield number, rows, np.hstack((contexts, self.features[period.present[rows]]))


class VowpalWabbitWithAttributes(VowpalWabbit):
    def __init__(self, with_ids: bool, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        self.users = [
            "shared |User " + f"id={individual} " * with_ids + " ".join(f"f{at}" for at in own.nonzero()[0])
            for individual, own in enumerate(features(realisation))
        ]

    def lines(self, individual: int) -> list[str]:
        return [self.users[individual], *self.actions]


class BanditWithinBounds(AttributeBandit):
    """Explores as much as the others must."""

    def choose(self, period: Period) -> Ints:
        arms, random = super().choose(period), self.realisation.random(f"exploring {period.number}")
        exploring = random.random(len(arms)) < self.arm_count * self.experiment.bounds[0]
        return np.where(exploring, random.integers(self.arm_count, size=len(arms)), arms)


def gains(world: World, seed: int) -> dict[str, float]:
    """In expected response over the best single arm, per response, in SDs of the responses."""
    realisation = Realisation(world.but(attributes=world.attributes | USELESS), seed)
    experiment, useful = experiment_for(world, policy="pooled"), list(world.attributes)
    ours = {
        "Pooled": core("pooled"),
        "`context = []`": core("pooled", []),
        "With the attributes": core("pooled", useful),
        "And ten useless ones": core("pooled", [*useful, *USELESS]),
        "With them, unbounded": core("pooled", useful, bounds=(0, 1)),
    }
    tracks = {name: [track] for name, track in run(realisation, experiment, ours).items()}
    realisation = Realisation(world, seed)  # The same individuals, without the useless attributes.
    for name, makers in {
        "Attribute bandit": [BanditWithinBounds],
        "The bandit, unbounded": [AttributeBandit],
        "MABWiser": [partial(MabwiserWithAttributes, with_ids) for with_ids in (False, True)],
        "Vowpal Wabbit": [partial(VowpalWabbitWithAttributes, with_ids) for with_ids in (False, True)],
        "single": [partial(SingleArm, arm) for arm in range(len(world.arms))],
    }.items():
        tracks[name] = list(run(realisation, experiment, dict(enumerate(makers))).values())
    responses = np.concatenate([turn.responses for turn in turns(SingleArm(0, realisation, experiment))])
    regrets = {name: min(each.regret / np.sum(each.counts) for each in runs) for name, runs in tracks.items()}
    single = regrets.pop("single")
    return {name: (single - regret) * world.individuals / responses.std() for name, regret in regrets.items()}


def compare(seeds: int) -> None:
    for number, (name, world) in enumerate(WORLDS.items()):
        by_system = defaultdict(list)
        for seed in range(seeds):
            for system, gain in gains(world, FIRST_SEED + seed).items():
                by_system[system].append(gain)
        if not number:
            heading("World", *by_system)
        means = map(Mean.of, by_system.values())
        row(name, *(f"{mean.mean:+.3f} ± {mean.error or 0:.3f}" for mean in means))


def time_closes(individuals: int) -> None:
    heading(f"CPU ms at {individuals:,}", "Decide", "Ratio", "Decide and encode", "Ratio")
    world, plain = NOISY.but(attributes=MIXED | USELESS, individuals=individuals, periods=6), None
    for context in (None, [], list(MIXED), [*MIXED, *USELESS]):
        times = close_times(world, experiment_for(world, policy="pooled", context=context))
        plain = plain or times
        cells = (f"{each * 1000:.0f} | {each / base:.2f}" for each, base in zip(times, plain, strict=True))
        row("No context" if context is None else f"{len(context)} attributes", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=("gain", "close"))
    parser.add_argument("--individuals", type=int, default=1_000_000, help="for the close")
    arguments = parser.parse_args()
    if arguments.only != "close":
        compare(arguments.seeds)
    if arguments.only != "gain":
        time_closes(arguments.individuals)


if __name__ == "__main__":
    main()
