"""The description of a simulated population. Its fields are the keys of a world file."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, Strict, model_validator

from stream_rita.core.arrays import Floats
from stream_rita.core.policies.pooled import MOST_ARMS
from stream_rita.core.settings import MOST_CONTEXT, Arm
from stream_rita.core.words import counted_noun
from stream_rita.study.worlds.attendance import Attendance

MOST_INDIVIDUALS = 10_000_000
MOST_PERIODS = 100_000
MOST_PRACTICE = 1000

# Strict, so that `true` is not read as 1.
Count = Annotated[int, Strict(), Field(ge=1)]
Number = Annotated[float, Strict(), Field(ge=-1e9, le=1e9)]
Spread = Annotated[float, Strict(), Field(ge=0, le=1e9)]
Share = Annotated[float, Strict(), Field(ge=0, le=1)]
Factor = Annotated[float, Strict(), Field(ge=0, le=1000)]
Freedom = Annotated[float, Strict(), Field(gt=2, le=1e9)]  # Of Student's t, which has no SD at 2 or below.


class Effect(BaseModel):
    """What one period on an arm does to an individual."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mean: Number  # This and `sd` give the distribution, over individuals, of what it adds to an outcome.
    sd: Spread = 0
    by_group: tuple[Number, Number] = (1, 1)  # Multiplies the effect where the attribute G is 0, and 1.
    slope: Number = 0  # Added to the mean each period.
    teaches: Number = 0  # The skill gained, which is added to all later outcomes on every arm.
    teaches_sd: Spread = 0
    practice_factor: Factor = 1
    dropout_factor: Factor = 1


class Attribute(BaseModel):
    """Something that the app knows of each individual."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    values: Count | None = Field(default=None, le=10**9)  # How many categories. Without any, it is a number.
    explains: Share = 0  # Its share of the variance of each arm's effects.
    missing: Share = 0  # The share of individuals of whom the app does not know it.


class Switch(BaseModel):
    """What happens in a period on another arm than the individual's last."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    practice_factor: Factor = 1
    dropout_factor: Factor = 1
    loses_weak: Share = 0  # The share of those with below-average ability who leave after it.


class Rating(BaseModel):
    """The app's estimate of ability plus skill, made after each period. The measure `level` sends it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    error_sd: Spread = 0.1
    adapts: Share = 1  # How much of the rating the app adds to the difficulty of the next period.


class World(BaseModel):
    """A kind of population. The defaults are the paper's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    arms: dict[Arm, Effect] = Field(min_length=2, max_length=MOST_ARMS)
    individuals: Count = Field(default=1000, le=MOST_INDIVIDUALS)
    periods: Count = Field(default=60, le=MOST_PERIODS)
    effect_df: Freedom | None = None  # Gives the effects heavy tails, at the same SD.
    swap_at: Count | None = None  # From this period, each arm has the effects of the one before it.
    drift: Share = 0  # The share of the effects' variance that is drawn afresh each period.
    attributes: dict[str, Attribute] = Field(default={}, max_length=MOST_CONTEXT)  # Beside G.

    noise_sd: Spread = 0.1
    noise_df: Freedom | None = None
    outliers: Share = 0  # The share of responses that get a further error, of `outlier_sd`.
    outlier_sd: Spread = 100
    ability_sd: Spread = 0  # A lasting difference between individuals, the same on every arm.
    trend: Number = 0  # Added to everyone's response, once more each period.
    shock_sd: Spread = 0  # One draw a period, added to everyone's response.
    # An outcome is then the share right of this many answers, and all of the above are log-odds.
    answers: Count | None = Field(default=None, le=1000)

    presence: Share = Field(default=1, gt=0)  # The probability of responding in a period.
    late_joiners: Share = 0  # The share who join after period 1, evenly over the rest.
    _attendance: Attendance | None = None

    # The mean number of outcomes in a response, and the SD of the log of each individual's own mean.
    practice: float = Field(default=1, strict=True, ge=1, le=MOST_PRACTICE)
    practice_sd: float = Field(default=0, strict=True, ge=0, le=3)
    dropout: Share = 0  # The probability of leaving for good after a response.
    weak_dropout_factor: Factor = 1  # Multiplies it for those with below-average ability.
    switch: Switch = Switch()
    rating: Rating | None = None

    @property
    def behaves(self) -> bool:
        """Whether individuals practise, learn or leave, so that each system meets a history of its own."""
        reacting = any(
            arm.teaches or arm.teaches_sd or arm.practice_factor != 1 for arm in self.arms.values()
        )
        practising = self.practice != 1 or self.practice_sd
        return bool(reacting or practising or self.dropout or self.rating or self.switch != Switch())

    def by_arm(self, name: str) -> Floats:
        """One field of `Effect` as a table, with a row for each arm."""
        return np.array([getattr(arm, name) for arm in self.arms.values()], float).reshape(len(self.arms), -1)

    @model_validator(mode="after")
    def _swaps_in_time(self) -> Self:
        if self.swap_at is not None and self.swap_at > self.periods:
            periods = counted_noun(self.periods, "period")
            raise ValueError(f"swap_at is {self.swap_at}, after the last of {periods}; lower it")
        return self

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if not self.ability_sd and (self.switch.loses_weak or self.weak_dropout_factor != 1):
            raise ValueError("loses_weak and weak_dropout_factor need abilities that differ; set ability_sd")
        factors = {self.weak_dropout_factor, self.switch.dropout_factor, *self.by_arm("dropout_factor").flat}
        if not self.dropout and factors != {1}:
            raise ValueError("a dropout_factor multiplies dropout, which is 0; set dropout, such as to 0.05")
        return self

    @model_validator(mode="after")
    def _attributes_can_explain(self) -> Self:
        if "G" in self.attributes:
            raise ValueError("every world has the attribute G already; choose another name")
        if sum(each.explains for each in self.attributes.values()) > 1:
            raise ValueError("the attributes' `explains` add up to more than 1; lower them")
        for name, each in self.attributes.items():
            if each.explains and each.values is not None and each.values <= len(self.arms):
                raise ValueError(f"to explain effects, {name} needs more values than there are arms")
        return self

    def but(self, **changes: Any) -> Self:
        """A copy with other values. Call `attending` last, as this drops a given attendance."""
        return self.model_validate(dict(self) | changes)

    def attending(self, attendance: Attendance) -> Self:
        """A copy with this attendance, in place of its own size, `presence` and `late_joiners`."""
        world = self.but(individuals=len(attendance.original), periods=len(attendance.present))
        world._attendance = attendance
        return world
