"""What a policy is given, and what it must answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self, final

import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Columns, Floats, Ints, Mask

# What a policy has learned about the population as a whole. Empty at first, and the same on every shard.
Common = list[float]
# Gives newcomers' probabilities from the codes of their attributes, with a row for each of them.
FirstProbabilities = Callable[[Floats], Floats]


class PolicySettings(Protocol):
    """The part of an experiment's settings that a policy may read."""

    @property
    def policy(self) -> str: ...

    @property
    def arms(self) -> tuple[str, ...]: ...

    @property
    def bounds(self) -> tuple[float, float]: ...

    @property
    def context(self) -> tuple[str, ...] | None: ...


@dataclass(frozen=True)
class Cohort:
    """Holds individuals who were ranked in one period, with a row for each."""

    period: int
    arms: Ints  # The arm they were on.
    scores: Floats  # Their responses, signed so that more is better.
    ranks: Floats  # As a share of everyone ranked, on all shards.
    memory: Columns  # The policy's own columns.


class Sources(NamedTuple):
    """Holds where estimates come from, with a row for each individual and a column for each arm."""

    attributes: Floats  # What their attributes add to the arm's mean score.
    responses: Floats  # What their own responses add to that.
    own_weight: Floats  # How far their responses have taken over, from 0 to 1.


class Policy(ABC):
    """Turns what individuals did into their next probabilities.

    Only `survey` may combine rows. The other methods see one shard's rows, in any order and grouping.
    """

    sample_size = 0  # The most individuals that `survey` is given.
    takes_context: ClassVar[bool] = False  # Whether it accepts the setting `context`.

    def __init__(self, experiment: PolicySettings) -> None:
        """Raises ValueError for settings that the policy cannot serve."""
        self.experiment = experiment

    @abstractmethod
    def columns(self) -> list[tuple[Any, ...]]:
        """Its memory of one individual, as little-endian numpy fields. A newcomer's are all zeros.

        If it has the column `context.CODES`, the worker keeps their attributes' codes there.
        """

    @property
    def memory_fields(self) -> list[str]:
        return [column[0] for column in self.columns()]

    def side_by_side(self, runs: int) -> Self | None:
        """A policy that serves this many separate experiments at once, or None if it cannot.

        That makes a forecast on a small log several times quicker. Its rows come run after run, with equally
        many for each, and its `Common` covers all the runs.
        """
        return self if runs == 1 or not self.sample_size else None

    def rearranged(
        self, common: Common, memory: Columns, sources: list[int | None]
    ) -> tuple[Common, Columns]:
        """Carries what was learned over to this policy's arms. `sources` gives each one's earlier position.

        A new arm has None. The default rearranges each column that is by arm, and empties `common`.
        """
        arranged = {}
        for name, column in memory.items():
            if column.ndim > 1:
                column = np.column_stack(
                    [np.zeros_like(column[:, 0]) if at is None else column[:, at] for at in sources]
                )
            arranged[name] = column
        return [], arranged

    def first_probabilities(self, common: Common, arms: tuple[str, ...]) -> FirstProbabilities | None:
        """Gives the probabilities of newcomers' first arms, or None if they are equal.

        `common` was learned on `arms`, which differ from the experiment's just after a change.
        """
        return None

    def for_lookups(self, common: Common) -> Common:
        """The part of `common` that `first_probabilities` needs, which is published for lookups."""
        return []

    def sources(self, common: Common, memory: Columns) -> Sources | None:
        """Splits each estimate for `show`. It is None unless the policy has learned from attributes."""
        return None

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

    @final
    def decide(self, common: Common, cohort: Cohort, caliper: float | None) -> tuple[Ints, Mask]:
        """Calls `learn`, and applies the caliper to its probabilities.

        Returns them in parts per million, with a mask of the individuals for whom the caliper changed them.
        """
        ppm, arms = draws.to_ppm(self.learn(common, cohort)), cohort.arms
        if caliper is None:
            return ppm, np.zeros(len(arms), bool)
        merits = self.merits(common, cohort.memory)
        # The current arm's own lead is 0, which never beats a caliper.
        lead = np.maximum.reduce(list(merits.T)) - merits[np.arange(len(arms)), arms]
        staying = draws.to_ppm(self.staying()).take(arms, axis=0)
        held = (np.round(lead, 9) <= caliper) & np.logical_or.reduce(list((staying != ppm).T))
        return np.where(held[:, None], staying, ppm), held
