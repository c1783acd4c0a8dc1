"""The settings of a metric, of an experiment and of a schedule."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator, model_validator

from stream_rita.core.policies import load_policy
from stream_rita.core.policies.context import as_text

# Far above any real score, and low enough that no sum or square of values overflows.
VALUE_LIMIT = 1e100
MOST_SHARDS = 64
MOST_GUARDRAILS = 20
MOST_CONTEXT = 16
BUCKETS = 10_000  # `traffic` is a whole number of these.
BEST = "best"
VALUE = "value"  # The one metric of the short form.

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,99}$"
Identifier = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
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


class Metric(Table):
    """What a value means. `measure` and `goal` are fixed for the metric's life."""

    measure: Literal["level", "mean", "sum"]
    goal: Literal["maximize", "minimize"] = "maximize"
    range: tuple[float, float] | None = None

    @field_validator("range")
    @classmethod
    def _range_is_ordered(cls, ends: tuple[float, float] | None) -> tuple[float, float] | None:
        if ends is None:
            return None
        low, high = max(ends[0], -VALUE_LIMIT), min(ends[1], VALUE_LIMIT)
        if not low < high:
            raise ValueError("give the lowest value, then the highest, such as [0, 1]")
        return low, high

    @property
    def sign(self) -> int:
        """Multiplies a response into a score, where more is always better."""
        return 1 if self.goal == "maximize" else -1


class Design(Table):
    """An `[experiments.NAME]` table: the settings that are an experiment's own."""

    arms: tuple[Arm, ...]
    default: Arm | None = None
    metric: str | None = None
    guardrails: tuple[str, ...] = Field(default=(), max_length=MOST_GUARDRAILS)
    judge: str | None = None  # The metric of the verdict, if not the policy's. It is also a guardrail.
    on_harm: Literal["alert", "off"] = "alert"
    salt: str | None = Field(default=None, max_length=1000)
    policy: str = "rita"
    # The attributes that the policy uses. With any list, even an empty one, it also chooses first arms.
    context: tuple[str, ...] | None = Field(default=None, max_length=MOST_CONTEXT)
    holdout: float = Field(default=0.0, ge=0, lt=1)
    bounds: tuple[float, float] = (0.05, 0.95)
    caliper: float | None = Field(default=None, ge=0, le=1)
    min_ranked: int = Field(default=2, ge=1, le=10**9)
    enroll: Literal["exposure", "outcome"] = "exposure"
    eligible: dict[str, tuple[str, ...]] = Field(default={})  # The values that each attribute may have.
    traffic: float = Field(default=1.0, ge=0, le=1)
    layer: Identifier | None = None
    schedule: Schedule | None = None

    @model_validator(mode="before")
    @classmethod
    def _numbers_are_not_truth_values(cls, given: Any) -> Any:
        for key in (
            ("holdout", "shards", "caliper", "min_ranked", "traffic") if isinstance(given, dict) else ()
        ):
            # pydantic would read `caliper = false` as 0, which is a caliper that is on.
            if isinstance(given.get(key), bool):
                raise ValueError(f"{key} is a number, not true or false; leave it out for the default")
        return given

    @model_validator(mode="before")
    @classmethod
    def _judge_is_watched(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(judge := given.get("judge"), str):
            guardrails = given.get("guardrails", ())
            if isinstance(guardrails, list | tuple) and judge not in guardrails:
                return given | {"guardrails": (*guardrails, judge)}
        return given

    @field_validator("arms")
    @classmethod
    def _arms_are_distinct(cls, arms: tuple[str, ...]) -> tuple[str, ...]:
        if len(arms) < 2 or len(set(arms)) < len(arms):
            raise ValueError('name at least two different arms, such as ["A", "B"]')
        if BEST in arms:
            raise ValueError(f'"{BEST}" is kept for `end --arm {BEST}`; give that arm another name')
        return arms

    @field_validator("context")
    @classmethod
    def _attributes_are_distinct(cls, context: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if context and len(set(context)) < len(context):
            raise ValueError("name each attribute once")
        return context

    @field_validator("bounds")
    @classmethod
    def _bounds_are_probabilities(cls, bounds: tuple[float, float]) -> tuple[float, float]:
        if not 0 <= bounds[0] <= bounds[1] <= 1:
            raise ValueError("give two probabilities, the lower first, such as [0.05, 0.95]")
        return bounds

    @field_validator("eligible", mode="before")
    @classmethod
    def _values_as_text(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        listed = {key: each if isinstance(each, list | tuple) else [each] for key, each in given.items()}
        for key, values in listed.items():
            if not values or not all(isinstance(value, str | int | float) for value in values):
                raise ValueError(f"give {key} text, a number, true or false, or a list of those")
        return {key: list(map(as_text, values)) for key, values in listed.items()}

    @field_validator("traffic")
    @classmethod
    def _traffic_is_whole_buckets(cls, traffic: float) -> float:
        if abs(traffic * BUCKETS - round(traffic * BUCKETS)) > 1e-6:
            raise ValueError(f"give a multiple of {1 / BUCKETS}, such as 0.1 or 0.3333")
        return traffic

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.default_arm not in self.arms:
            raise ValueError(f"default is {self.default!r}; choose one of {list(self.arms)}")
        if self.judge is not None and self.judge == self.metric:
            raise ValueError("judge is the metric that the policy learns from; name another, or leave it out")
        if not self.holdout and (self.judge is not None or self.on_harm == "off"):
            raise ValueError(
                "judge and on_harm compare the policy with a holdout; leave them out, or start an experiment "
                "with holdout = 0.1"
            )
        if len({self.metric, *self.guardrails}) <= len(self.guardrails):
            raise ValueError("name each guardrail once, and not the metric that the policy learns from")
        load_policy(self)
        return self

    @property
    def default_arm(self) -> str:
        return self.default or self.arms[0]


class Experiment(Design, Metric):
    """An experiment's design together with its name, its metric's settings and its project's shards.

    It is also the `[experiment]` table of the short form, and its defaults are that form's.
    """

    name: Identifier
    shards: int = Field(default=1, ge=1, le=MOST_SHARDS)
    metric: str = VALUE
    salt: str = Field(default="", max_length=1000)
    enroll: Literal["exposure", "outcome"] = "outcome"

    @model_validator(mode="before")
    @classmethod
    def _salt_defaults_to_name(cls, given: Any) -> Any:
        return {"salt": str(given.get("name")), **given} if isinstance(given, dict) else given


def to_plain(settings: BaseModel) -> dict[str, Any]:
    """msgspec's `enc_hook` for settings inside a record."""
    return settings.model_dump(mode="json")


def from_plain(kind: type[BaseModel], plain: Any) -> Any:
    """msgspec's `dec_hook` for settings inside a record. A later release may have added some."""
    return kind.model_validate(plain, extra="ignore")
