"""The description of a simulated population. Its fields are the keys of a world file."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, Strict, model_validator

from stream_rita.core.policies.pooled import MOST_ARMS
from stream_rita.core.settings import Arm
from stream_rita.study.worlds.attendance import Attendance

MOST_INDIVIDUALS = 10_000_000
MOST_PERIODS = 100_000

# Strict, so that `true` is not read as 1.
Count = Annotated[int, Strict(), Field(ge=1)]
Number = Annotated[float, Strict(), Field(ge=-1e9, le=1e9)]
Spread = Annotated[float, Strict(), Field(ge=0, le=1e9)]
Share = Annotated[float, Strict(), Field(ge=0, le=1)]
Freedom = Annotated[float, Strict(), Field(gt=2, le=1e9)]  # Of Student's t, which has no SD at 2 or below.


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
