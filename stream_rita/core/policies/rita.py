"""RITA: move each individual's probabilities toward the arm under which they rank higher.

From "Recurrent individual treatment assignment: a treatment policy approach to account for heterogeneous
treatment effects", npj Science of Learning, article s41539-021-00117-4. Ranking 600th of 1,000 on the first
arm gives it a probability of 0.6, and doing so again gives 0.72.
"""

from typing import Any

import numpy as np

from stream_rita.core.arrays import Columns, Floats
from stream_rita.core.policies.base import Cohort, Common, Policy, PolicySettings

UNTRIED_RANK = 0.5


class Rita(Policy):
    def __init__(self, experiment: PolicySettings) -> None:
        if len(experiment.arms) != 2:
            raise ValueError(
                f"RITA is defined for two arms, and arms names {len(experiment.arms)}; "
                'keep two, or set policy = "pooled"'
            )
        super().__init__(experiment)

    def columns(self) -> list[tuple[Any, ...]]:
        return [("times_ranked", "<u4", 2), ("rank_sum", "<f8", 2)]

    def learn(self, common: Common, cohort: Cohort) -> Floats:
        rank, on_first = cohort.ranks, cohort.arms == 0
        times, sums = cohort.memory["times_ranked"], cohort.memory["rank_sum"]
        for arm, on_it in enumerate((on_first, ~on_first)):
            times[:, arm] += on_it
            sums[:, arm] += rank * on_it
        mean = self.merits(common, cohort.memory)

        # The paper's equation 10 equates the second arm's expression with 1 - p, a misprint that would
        # send people away from an arm when they do well on it.
        start = np.where(on_first, rank, 1 - rank)
        ratio = np.where(on_first, rank / mean[:, 1], mean[:, 0] / rank)
        repeats = np.where(on_first, times[:, 0], times[:, 1]) - 1.0
        with np.errstate(over="ignore", under="ignore"):  # Infinity and zero clip like any other value.
            first = np.clip(start * ratio**repeats, *self.experiment.bounds)
        return np.column_stack((first, 1 - first))

    def merits(self, common: Common, memory: Columns) -> Floats:
        times = memory["times_ranked"]
        return np.where(times > 0, memory["rank_sum"] / np.maximum(times, 1), UNTRIED_RANK)

    def staying(self) -> Floats:
        low, high = self.experiment.bounds
        return np.array([[high, 1 - high], [low, 1 - low]])


POLICY = Rita
