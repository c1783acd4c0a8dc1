"""Draws the individuals of a world from a seed, and what each period holds for them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.policies.pooled.algebra import cells_of
from stream_rita.study.worlds.world import World


def individual_names(seed: int, count: int) -> list[str]:
    """The names contain the seed, so that each seed draws different arms under the same salt."""
    return [f"{seed}-{number:08d}" for number in range(count)]


@dataclass(frozen=True, eq=False)
class Period:
    """What would happen in one period under every arm.

    Its tables have a row for each arm, and a column for each of `present`.
    """

    number: int
    joining: range  # Those who enrol as it opens.
    present: Ints  # Those who respond, ascending.
    expected: Floats  # The response, before noise.
    responses: Floats
    outcomes: Ints | None = None  # How many outcomes make each response. None means one.
    # What `Lives` starts from in a world that behaves. With `answers`, both are in log-odds.
    signal: Floats | None = None
    noise: Floats | None = None
    _shortfalls: dict[int, Floats] = field(default_factory=dict, init=False)

    def shortfalls(self, sign: int) -> Floats:
        """How far each arm's expected response is behind that individual's best, given the goal's sign."""
        if sign not in self._shortfalls:
            scores = self.expected * sign
            self._shortfalls[sign] = scores.max(axis=0) - scores
        return self._shortfalls[sign]

    def under(self, arms: Ints) -> Floats:
        """The responses of those present, given the arm of each."""
        return self.responses.take(self.cells(arms))

    def outcomes_under(self, arms: Ints) -> Ints:
        return np.ones(len(arms), np.int64) if self.outcomes is None else self.outcomes.take(self.cells(arms))

    def cells(self, arms: Ints) -> Ints:
        """Where each of those present, on their arm, is in a flattened table."""
        return cells_of(arms)


class Realisation:
    """One seeded population. Individuals are numbered from 0, in the order in which they join."""

    def __init__(self, world: World, seed: int) -> None:
        self.world, self.seed, self.size = world, seed, world.individuals
        random = self.random("individuals")
        self.groups: Ints = random.permutation(np.arange(self.size) % 2).astype(np.uint8)  # The attribute G.
        self.start: Floats = random.normal(10, 1, self.size)  # The outcome before period 1.
        self._traits = random.standard_normal((len(world.arms), self.size))
        self._tails = _tails(random, world.effect_df, self._traits.shape)
        self.abilities: Floats = random.normal(0, world.ability_sd, self.size)

    @cached_property
    def names(self) -> list[str]:
        return individual_names(self.seed, self.size)

    @cached_property
    def places(self) -> dict[str, Floats]:
        """For each of the world's attributes, where each individual's value lies among all, from 0 to 1."""
        places = {}
        for name, attribute in self.world.attributes.items():
            drawn, values = self.random(f"attribute {name}").random(self.size), attribute.values
            places[name] = drawn if values is None else (np.floor(drawn * values) + 0.5) / values
        return places

    @cached_property
    def attributes(self) -> dict[str, Floats]:
        """What the app knows: a category's number, or a number below 100. NaN where it is missing."""
        known = {"G": self.groups.astype(float)}
        for name, attribute in self.world.attributes.items():
            places, values = self.places[name], attribute.values
            missing = self.random(f"missing {name}").random(self.size) < attribute.missing
            known[name] = np.where(missing, np.nan, places * 100 if values is None else places * values // 1)
        return known

    def attributes_of(self, who: Ints | range) -> list[dict[str, str | float]]:
        """As the app sends them, with categories as text."""
        people: list[dict[str, str | float]] = [{} for _ in who]
        for name, column in self.attributes.items():
            is_number = name != "G" and self.world.attributes[name].values is None
            for person, value in zip(people, column[who].tolist(), strict=True):
                if not math.isnan(value):
                    person[name] = value if is_number else f"{'' if name == 'G' else 'v'}{value:.0f}"
        return people

    def random(self, purpose: str) -> np.random.Generator:
        """A separate random stream for each purpose, so that changing one part of a world leaves the rest."""
        return np.random.default_rng([*purpose.encode(), self.seed])

    def effects(self) -> Iterator[Floats]:
        """Everyone's effects in each period in turn, with a row for each arm."""
        world, random, traits = self.world, self.random("drift"), self._traits
        mean, sd, slope, by_group = map(world.by_arm, ("mean", "sd", "slope", "by_group"))
        moving = world.drift or slope.any()
        for number in range(1, world.periods + 1):
            if moving or number in (1, world.swap_at):
                effects = (
                    mean + slope * (number - 1) + sd * self._tails * self._explained(traits)
                ) * by_group[:, self.groups]
                if world.swap_at is not None and number >= world.swap_at:
                    effects = np.roll(effects, 1, axis=0)
            yield effects
            if world.drift:
                fresh = random.standard_normal(traits.shape)
                traits = np.sqrt(1 - world.drift) * traits + np.sqrt(world.drift) * fresh

    def _explained(self, traits: Floats) -> Floats:
        """Replaces part of the traits by a wave over each attribute. No two arms' waves are correlated."""
        shares = {name: each.explains for name, each in self.world.attributes.items() if each.explains}
        frequencies = np.pi * np.arange(1, len(traits) + 1)[:, None]
        waves = (
            math.sqrt(2 * share) * np.cos(frequencies * self.places[name]) for name, share in shares.items()
        )
        return sum(waves, math.sqrt(1 - sum(shares.values())) * traits)

    def periods(self) -> Iterator[Period]:
        """Each period in turn, before any behaviour. Every call gives the same ones, and none is kept."""
        world, random, shocks = self.world, self.random("noise"), self.random("shocks")
        for past, (effects, (joining, present)) in enumerate(
            zip(self.effects(), self.attendance(), strict=True)
        ):
            signal = effects + (self.abilities + world.trend * past + shocks.normal(0, world.shock_sd))
            if len(present) < self.size:
                signal = signal.take(present, axis=1)
            noise = self._noise(len(present), random)
            yield Period(
                past + 1, joining, present, *self._respond(signal, noise, random), None, signal, noise
            )

    def attendance(self) -> Iterator[tuple[range, Ints]]:
        """For each period in turn, who joins and who responds."""
        world, random, joined = self.world, self.random("attendance"), 0
        for past in range(world.periods):
            before = joined
            if world._attendance is not None:
                present = world._attendance.present[past]
                joined = max(joined, int(present.max(initial=-1)) + 1)
            else:
                to_come = world.late_joiners * (world.periods - 1 - past) / max(world.periods - 1, 1)
                joined = round(self.size * (1 - to_come))
                everyone = world.presence == 1
                present = (
                    np.arange(joined) if everyone else np.flatnonzero(random.random(joined) < world.presence)
                )
            yield range(before, joined), present

    def _noise(self, count: int, random: np.random.Generator) -> Floats:
        world = self.world
        noise = random.normal(0, world.noise_sd, count) * _tails(random, world.noise_df, (count,))
        if world.outliers:
            noise += (random.random(count) < world.outliers) * random.normal(0, world.outlier_sd, count)
        return noise

    def _respond(self, signal: Floats, noise: Floats, random: np.random.Generator) -> tuple[Floats, Floats]:
        """The expected and the drawn responses."""
        if (answers := self.world.answers) is None:
            return signal, signal + noise
        # All arms share the draw for an answer, so that a better arm never turns a right answer wrong.
        probabilities, right = logistic(signal + noise), np.zeros(signal.shape)
        for _ in range(answers):
            right += random.random(len(noise)) < probabilities
        return probabilities, right / answers


def logistic(log_odds: Floats) -> Floats:
    probabilities: Floats = (1 + np.tanh(log_odds / 2)) / 2  # Cannot overflow, unlike the usual form.
    return probabilities


def _tails(random: np.random.Generator, df: float | None, shape: tuple[int, ...]) -> Floats | float:
    """Multiplies a normal draw into Student's t with the same SD."""
    return 1.0 if df is None else np.sqrt((df - 2) / random.chisquare(df, shape))
