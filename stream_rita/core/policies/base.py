"""What a policy is given, and what it must answer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from stream_rita.core.arrays import Columns, Floats, Ints

# What a policy has learned about the population as a whole. Empty at first, and the same on every shard.
Common = list[float]


class PolicySettings(Protocol):
    """The part of an experiment's settings that a policy may read."""

    @property
    def policy(self) -> str: ...

    @property
    def arms(self) -> tuple[str, ...]: ...

    @property
    def bounds(self) -> tuple[float, float]: ...


@dataclass(frozen=True)
class Cohort:
    """Individuals ranked in one period, a row each."""

    period: int
    arms: Ints  # The arm they were on.
    scores: Floats  # Their responses, signed so that more is better.
    ranks: Floats  # As a share of everyone ranked, on all shards.
    memory: Columns  # The policy's own columns.


class Policy(ABC):
    """Turns what individuals did into their next probabilities.

    Only `survey` may combine rows. The other methods see one shard's rows, in any order and grouping.
    """

    sample_size: ClassVar[int] = 0

    def __init__(self, experiment: PolicySettings) -> None:
        """Raises ValueError for settings that the policy cannot serve."""
        self.experiment = experiment

    @abstractmethod
    def columns(self) -> list[tuple[Any, ...]]:
        """Its memory of one individual, as little-endian numpy fields. All zeros knows nothing."""

    def survey(self, common: Common, sample: Cohort) -> Common:
        """Learns about the population, before `learn` sees the period.

        `sample` is up to `sample_size` of the ranked, drawn afresh each period. It does not depend on
        the number of shards.
        """
        return common

    @abstractmethod
    def learn(self, common: Common, cohort: Cohort) -> Floats:
        """Updates `cohort.memory` in place, and returns the next probability of each arm, within bounds."""

    @abstractmethod
    def merits(self, common: Common, memory: Columns) -> Floats:
        """How well each arm suits each individual, as a share of the ranking."""

    @abstractmethod
    def staying(self) -> Floats:
        """Row `a` is the probabilities under which leaving arm `a` is as rare as the bounds allow."""
