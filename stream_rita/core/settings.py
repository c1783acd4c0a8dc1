"""The settings of one experiment."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator, model_validator

from stream_rita.core.policies import load_policy

# Far above any real score, and low enough that no sum or square of values overflows.
VALUE_LIMIT = 1e100
MOST_SHARDS = 64
BEST = "best"
FIXED = ("name", "arms", "measure", "salt", "policy", "goal", "holdout", "shards")

Arm = Annotated[str, StringConstraints(min_length=1, max_length=100)]


Retention = Annotated[float, Field(gt=0, le=100_000)] | Literal["unlimited"]  # In days.


class Table(BaseModel):
    """One table of the config. Errors quote no value, because some are secrets."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


class Schedule(Table):
    """The `[schedule]` table."""

    cron: str
    timezone: ZoneInfo = ZoneInfo("UTC")

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, cron: str) -> str:
        try:
            next(CronSim(cron, datetime.now()))
        except (CronSimError, StopIteration) as error:
            raise ValueError(f'{str(error) or "it never fires"}; "0 0 * * *" is every midnight') from None
        return cron


class Experiment(BaseModel):
    """The `[experiment]` table. The settings in `FIXED` hold for the experiment's life."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,99}$")
    arms: tuple[Arm, ...]
    measure: Literal["level", "mean", "sum"]
    salt: str = Field(default="", max_length=1000)
    policy: str = "rita"
    goal: Literal["maximize", "minimize"] = "maximize"
    holdout: float = Field(default=0.0, ge=0, lt=1)
    shards: int = Field(default=1, ge=1, le=MOST_SHARDS)
    bounds: tuple[float, float] = (0.05, 0.95)
    caliper: float | None = Field(default=None, ge=0, le=1)
    min_ranked: int = Field(default=2, ge=1, le=10**9)
    range: tuple[float, float] | None = None

    @model_validator(mode="before")
    @classmethod
    def _salt_defaults_to_name(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in ("holdout", "shards", "caliper", "min_ranked"):
            # pydantic would read `caliper = false` as 0, which is a caliper that is on.
            if isinstance(given.get(key), bool):
                raise ValueError(f"{key} is a number, not true or false; leave it out for the default")
        return {"salt": str(given.get("name")), **given}

    @field_validator("arms")
    @classmethod
    def _arms_are_distinct(cls, arms: tuple[str, ...]) -> tuple[str, ...]:
        if len(arms) < 2 or len(set(arms)) < len(arms):
            raise ValueError('name at least two different arms, such as ["A", "B"]')
        if BEST in arms:
            raise ValueError(f'"{BEST}" is kept for `end --arm {BEST}`; give that arm another name')
        return arms

    @field_validator("bounds")
    @classmethod
    def _bounds_are_probabilities(cls, bounds: tuple[float, float]) -> tuple[float, float]:
        if not 0 <= bounds[0] <= bounds[1] <= 1:
            raise ValueError("give two probabilities, the lower first, such as [0.05, 0.95]")
        return bounds

    @field_validator("range")
    @classmethod
    def _range_is_ordered(cls, ends: tuple[float, float] | None) -> tuple[float, float] | None:
        if ends is None:
            return None
        low, high = max(ends[0], -VALUE_LIMIT), min(ends[1], VALUE_LIMIT)
        if not low < high:
            raise ValueError("give the lowest value, then the highest, such as [0, 1]")
        return low, high

    @model_validator(mode="after")
    def _policy_accepts(self) -> Self:
        load_policy(self)
        return self

    @property
    def sign(self) -> int:
        """Multiplies a response into a score, where more is always better."""
        return 1 if self.goal == "maximize" else -1

    def fixed_changes(self, recorded: "Experiment") -> str:
        """Describes the fixed settings that differ from those recorded; empty if none does."""
        ours, theirs = self.model_dump(mode="json"), recorded.model_dump(mode="json")
        return "; ".join(
            f"{key} is {ours[key]!r} but the experiment began with {theirs[key]!r}"
            for key in FIXED
            if ours[key] != theirs[key]
        )


def to_plain(settings: BaseModel) -> dict[str, Any]:
    """msgspec's `enc_hook` for settings inside a record."""
    return settings.model_dump(mode="json")


def from_plain(kind: type[BaseModel], plain: Any) -> Any:
    """msgspec's `dec_hook` for settings inside a record. A later release may have added some."""
    return kind.model_validate(plain, extra="ignore")
