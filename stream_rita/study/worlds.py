"""Simulated populations: what one is like (`World`), and one seeded draw of it (`Realisation`)."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, Strict, model_validator

from stream_rita.core.arrays import Floats, Ints, Mask
from stream_rita.core.policies.pooled import MOST_ARMS
from stream_rita.core.settings import Arm

MOST_INDIVIDUALS = 10_000_000
MOST_PERIODS = 100_000

# Strict, so that `true` is not read as 1.
Count = Annotated[int, Strict(), Field(ge=1)]
Number = Annotated[float, Strict(), Field(ge=-1e9, le=1e9)]
Spread = Annotated[float, Strict(), Field(ge=0, le=1e9)]
Share = Annotated[float, Strict(), Field(ge=0, le=1)]
Freedom = Annotated[float, Strict(), Field(gt=2, le=1e9)]  # Of Student's t, which has no SD at 2 or below.


def individual_names(seed: int, count: int) -> list[str]:
    """The seed is in the name, so each seed draws its own arms under one salt."""
    return [f"{seed}-{number:08d}" for number in range(count)]


@dataclass(frozen=True, eq=False)
class Attendance:
    """Who responds in each period. Individuals are numbered in the order in which they first do."""

    present: list[Ints]  # Ascending, an entry a period.
    original: Ints  # For each individual, the number that they were given under.

    @classmethod
    def of(cls, who: Ints, periods: Ints, last_period: int = 0) -> Self:
        """From pairs of an individual's number and a period, which counts from 1. Pairs may repeat."""
        order = np.argsort(periods, kind="stable")
        given, first, inverse = np.unique(who[order], return_index=True, return_inverse=True)
        arrival = np.argsort(first)
        starts = np.searchsorted(periods[order], np.arange(2, max(periods.max(), last_period) + 1))
        parts = np.split(np.argsort(arrival)[inverse], starts)
        return cls([np.unique(part) for part in parts], given[arrival])

    @classmethod
    def from_matrix(cls, present: Mask) -> Self:
        """From a row a period and a column an individual."""
        periods, who = np.nonzero(present)
        return cls.of(who, periods + 1, len(present))


class Effect(BaseModel):
    """What one period on an arm adds, as a distribution over individuals."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mean: Number
    sd: Spread = 0
    by_group: tuple[Number, Number] = (1, 1)  # Multiplies the effect where the attribute G is 0, and 1.
    slope: Number = 0  # Added to the mean each period.


class World(BaseModel):
    """A kind of population. The defaults are the paper's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    arms: dict[Arm, Effect] = Field(min_length=2, max_length=MOST_ARMS)
    individuals: Count = Field(default=1000, le=MOST_INDIVIDUALS)
    periods: Count = Field(default=60, le=MOST_PERIODS)
    effect_df: Freedom | None = None  # Gives the effects heavy tails, at the same SD.
    swap_at: Count | None = None  # From this period, each arm has the effects of the one before it.
    drift: Share = 0  # The share of the effects' variance that is drawn afresh each period.

    noise_sd: Spread = 0.1
    noise_df: Freedom | None = None
    outliers: Share = 0  # The share of responses that get a further error, of `outlier_sd`.
    outlier_sd: Spread = 100
    ability_sd: Spread = 0  # A lasting difference between individuals, the same on every arm.
    trend: Number = 0  # Added to everyone's response, once more each period.
    shock_sd: Spread = 0  # One draw a period, added to everyone's response.
    answers: Count | None = Field(
        default=None, le=1000
    )  # Makes all of the above the log-odds of a right one.

    presence: Share = Field(default=1, gt=0)  # The chance of responding in a period.
    late_joiners: Share = 0  # The share who join after period 1, evenly over the rest.
    _attendance: Attendance | None = None

    @model_validator(mode="after")
    def _swaps_in_time(self) -> Self:
        if self.swap_at is not None and self.swap_at > self.periods:
            raise ValueError(f"swap_at is {self.swap_at}, after the last of {self.periods} periods; lower it")
        return self

    def but(self, **changes: Any) -> Self:
        """A copy with other values. Call `attending` last, as this drops a given attendance."""
        return self.model_validate(dict(self) | changes)

    def attending(self, attendance: Attendance) -> Self:
        """A copy with this attendance, in place of its own size, `presence` and `late_joiners`."""
        world = self.but(individuals=len(attendance.original), periods=len(attendance.present))
        world._attendance = attendance
        return world


_FAVOURS_GROUP_1 = Effect(mean=0.7, sd=0.35, by_group=(1, 1 + 1 / 3.5))
PAPER_WORLDS = {
    1: World(arms={"A": Effect(mean=0.8), "B": Effect(mean=0.6)}),
    2: World(arms={"A": Effect(mean=0.8, sd=0.4), "B": Effect(mean=0.6, sd=0.3)}),
    # The paper's caption gives B as N(0.6, 0.3), but only N(0.5, 0.25) yields the means in its text.
    3: World(arms={"A": _FAVOURS_GROUP_1, "B": Effect(mean=0.5, sd=0.25, by_group=(1 + 1 / 2.5, 1))}),
    4: World(arms={"A": _FAVOURS_GROUP_1, "B": Effect(mean=0.7, sd=0.35, by_group=(1 + 1 / 3.5, 1))}),
}


@dataclass(frozen=True, eq=False)
class Period:
    """What would happen in one period under every arm. Tables have a row an arm, and follow `present`."""

    number: int
    joining: range  # Those who enrol as it opens.
    present: Ints  # Those who respond, ascending.
    expected: Floats  # The response, before noise.
    responses: Floats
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

    def cells(self, arms: Ints) -> Ints:
        """Where each of those present, on their arm, is in a flattened table."""
        return arms.astype(np.intp) * len(arms) + np.arange(len(arms))


class Realisation:
    """One seeded population. Individuals are numbered from 0, in the order in which they join."""

    def __init__(self, world: World, seed: int) -> None:
        self.world, self.seed, self.size = world, seed, world.individuals
        random = self.random("individuals")
        self.groups: Ints = random.permutation(np.arange(self.size) % 2).astype(np.uint8)  # The attribute G.
        self.start: Floats = random.normal(10, 1, self.size)  # The outcome before period 1.
        self._traits = random.standard_normal((len(world.arms), self.size))
        self._tails = _tails(random, world.effect_df, self._traits.shape)
        self._abilities = random.normal(0, world.ability_sd, self.size) if world.ability_sd else 0

    @cached_property
    def names(self) -> list[str]:
        return individual_names(self.seed, self.size)

    def random(self, purpose: str) -> np.random.Generator:
        """A stream of its own for each purpose, so that changing one part of a world leaves the rest."""
        return np.random.default_rng([*purpose.encode(), self.seed])

    def effects(self) -> Iterator[Floats]:
        """Everyone's effects in each period in turn, a row an arm."""
        world, random, traits = self.world, self.random("drift"), self._traits
        mean, sd, slope, by_group = (
            np.array([getattr(effect, name) for effect in world.arms.values()]).reshape(len(world.arms), -1)
            for name in ("mean", "sd", "slope", "by_group")
        )
        moving = world.drift or slope.any()
        for number in range(1, world.periods + 1):
            if moving or number in (1, world.swap_at):
                effects = (mean + slope * (number - 1) + sd * self._tails * traits) * by_group[:, self.groups]
                if world.swap_at is not None and number >= world.swap_at:
                    effects = np.roll(effects, 1, axis=0)
            yield effects
            if world.drift:
                fresh = random.standard_normal(traits.shape)
                traits = np.sqrt(1 - world.drift) * traits + np.sqrt(world.drift) * fresh

    def periods(self) -> Iterator[Period]:
        """Each period in turn. Every call gives the same ones, and none is kept."""
        world, noise, shocks = self.world, self.random("noise"), self.random("shocks")
        for past, (effects, (joining, present)) in enumerate(
            zip(self.effects(), self._attend(), strict=True)
        ):
            expected = effects + (self._abilities + world.trend * past + shocks.normal(0, world.shock_sd))
            if len(present) < self.size:
                expected = expected.take(present, axis=1)
            yield Period(past + 1, joining, present, *self._respond(expected, noise))

    def _attend(self) -> Iterator[tuple[range, Ints]]:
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

    def _respond(self, expected: Floats, random: np.random.Generator) -> tuple[Floats, Floats]:
        world, count = self.world, expected.shape[1]
        noise = random.normal(0, world.noise_sd, count) * _tails(random, world.noise_df, (count,))
        if world.outliers:
            noise += (random.random(count) < world.outliers) * random.normal(0, world.outlier_sd, count)
        if world.answers is None:
            return expected, expected + noise
        # One draw an answer for all arms, so that a better arm never turns a right answer wrong.
        chances, right = logistic(expected + noise), np.zeros(expected.shape)
        for _ in range(world.answers):
            right += random.random(count) < chances
        return chances, right / world.answers


def logistic(log_odds: Floats) -> Floats:
    chances: Floats = (1 + np.tanh(log_odds / 2)) / 2  # Cannot overflow, unlike the usual form.
    return chances


def _tails(random: np.random.Generator, df: float | None, shape: tuple[int, ...]) -> Floats | float:
    """Multiplies a normal draw into Student's t with the same SD."""
    return 1.0 if df is None else np.sqrt((df - 2) / random.chisquare(df, shape))
