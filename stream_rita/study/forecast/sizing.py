"""How many individuals an experiment needs for the report to show a policy's gain.

The sizes come from the report's own estimators, on a population large enough for its figures to stand in
for the truth. Everyone in it lives under the policy and under each single arm, on the same noise.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from stream_rita.core.estimates.activity import POLICY, Activity
from stream_rita.core.estimates.immediate import ImmediateEffect
from stream_rita.core.estimates.power import individuals_needed
from stream_rita.core.estimates.verdict import Judgement, judge
from stream_rita.core.settings import Experiment
from stream_rita.study.forecast.planting import PlantedLog, PlantedPeriod, periods_of
from stream_rita.study.forecast.recording import Recording
from stream_rita.study.forecast.runs import Runs

_ENOUGH_INDIVIDUALS = 10_000  # With many more, copies share enough responses to mislead `pooled`.
_MOST_VALUES = 30_000_000  # Limits the time taken where each individual has very many outcomes.
_HOLDOUTS = [percent / 100 for percent in range(1, 51)]


@dataclass(frozen=True)
class Sizes:
    """What it takes to show a gain. None where no size would, or for `holdout` where half is too little."""

    holdout: float | None = None  # For the verdict, among the log's own individuals.
    verdict: int | None = None
    immediate_effect: int | None = None


class PilotLog(PlantedLog):
    """A planted log whose results owe little to luck, so that they can stand in for the truth.

    It repeats a small log's individuals, and spaces their effects evenly with a Halton sequence. With random
    effects, even 20,000 individuals give sizes that differ by a tenth from seed to seed.
    """

    def __init__(
        self, recording: Recording, advantage: float, spread: float, seed: int, explained: float = 0
    ) -> None:
        copies = min(_ENOUGH_INDIVIDUALS // recording.individuals, _MOST_VALUES // len(recording.ordered))
        super().__init__(recording, advantage, spread, seed, max(copies, 1), explained)
        sequence = stats.qmc.Halton(len(self.world.arms), scramble=False).fast_forward(1)  # The first is 0.
        self._traits = stats.norm.ppf(sequence.random(self.size).T)


def size_experiments(
    planted: PlantedLog,
    policies: Mapping[str, Experiment],
    holdout: float,
    after_period: Callable[[], object] = lambda: None,
) -> dict[str, Sizes]:
    """For the look after the log's last period. The policies' own settings must have no holdout."""
    pilots = {name: _Pilot(planted, experiment) for name, experiment in policies.items()}
    periods = periods_of([planted])
    for _ in planted.recording.period_numbers:
        if pilots:  # Otherwise planting the period would be wasted.
            period = next(periods)
            for pilot in pilots.values():
                pilot.play(period)
        after_period()
    return {name: pilot.sizes(holdout) for name, pilot in pilots.items()}


class _Pilot:
    """Plays one policy, and holds what the report would know of its group and of each arm's holdout."""

    def __init__(self, planted: PlantedLog, experiment: Experiment) -> None:
        self._planted, self._policy = planted, Runs([planted], experiment)
        groups = [POLICY, *range(len(experiment.arms))]
        self._activity = Activity(
            planted.recording.measure, np.repeat(groups, planted.size), np.tile(planted.joined, len(groups))
        )
        self._immediate = ImmediateEffect(planted.size, len(experiment.arms))

    def play(self, period: PlantedPeriod) -> None:
        (arms,), (probabilities,), (responses,) = self._policy.play(period)
        self._immediate.add(period.present, arms, probabilities, responses)
        number, outcomes = period.number_in_log, period.outcomes_in_log
        for group, in_group in enumerate([responses, *period.responses[:, 0]]):
            self._activity.add(number, period.present + group * self._planted.size, in_group, outcomes)

    def sizes(self, holdout: float) -> Sizes:
        experiment, recording = self._policy.experiment, self._planted.recording
        judgement = judge(self._activity, len(experiment.arms), experiment.sign, recording.period_numbers[-1])

        def is_enough(share: float) -> bool:
            needed = judgement.individuals_needed(share)
            return needed is not None and needed <= recording.individuals

        least = _HOLDOUTS[bisect_left(_HOLDOUTS, True, key=is_enough)] if is_enough(_HOLDOUTS[-1]) else None
        return Sizes(least, judgement.individuals_needed(holdout), self._for_immediate(judgement, holdout))

    def _for_immediate(self, judgement: Judgement, holdout: float) -> int | None:
        claims = []
        for estimate, comparison in zip(self._immediate.estimates(), judgement.comparisons, strict=True):
            if estimate is None or comparison is None:
                return None
            # No planted effect carries over, so the paired groups give the same figure with less noise.
            claims.append(replace(estimate, value=comparison.score.value).times(comparison.sign))
        return individuals_needed(claims, [1 - holdout], judgement.z)
