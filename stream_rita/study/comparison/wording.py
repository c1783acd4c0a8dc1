"""The sentences that open a comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stream_rita.core.settings import Experiment
from stream_rita.core.words import counted_noun
from stream_rita.study.comparison.results import Mean, SystemResult

# For each figure of one system, its value in each seed.
Figures = Mapping[str, Sequence[float]]


def against_a_trial(policy: str, result: SystemResult, seeds: int) -> str:
    gain, tally = result.gain, f"It is ahead in {result.ahead} of {counted_noun(seeds, 'seed')}."
    if gain.error is None:
        return (
            f"In this one seed, the gain of {policy} over a plain trial is {gain.mean:+.3g} per individual."
        )
    if not gain.side():
        return f"These seeds cannot tell {policy} from a plain trial in this world. {tally}"
    outcome = "beats" if gain.mean > 0 else "loses to"
    return f"In this world, {policy} {outcome} a plain trial by {abs(gain.mean):.3g} per individual. {tally}"


@dataclass(frozen=True)
class _Rival:
    """The single arm that is best on one figure, and how the policy compares with it."""

    arm: str
    side: int  # 1 if the policy is clearly ahead, -1 if it is clearly behind, and otherwise 0.
    values: str


def against_single_arms(experiment: Experiment, policy: Figures, arms: Mapping[str, Figures]) -> str:
    """For a world that behaves, where a better score can come from losing individuals or teaching less."""

    def rival(figure: str, sign: int) -> _Rival:
        arm = max(arms, key=lambda arm: sign * np.mean(arms[arm][figure]))
        ours, theirs = policy[figure], arms[arm][figure]
        # The arm is picked with hindsight, which favours it. So this asks for more than the usual two errors.
        side = sign * Mean.of(np.subtract(ours, theirs).tolist()).side(errors=3)
        return _Rival(arm, side, f"{np.mean(ours):.4g} against {np.mean(theirs):.4g}")

    name, by_mean = experiment.policy, experiment.measure == "mean"
    score = rival("mean_response" if by_mean else "total", experiment.sign)
    figure = "mean response" if by_mean else "total per individual"
    place = {1: "is ahead of", 0: "cannot be told from", -1: "is behind"}[score.side]
    sentences = [f"On {figure}, {name} {place} the best single arm, {score.arm}: {score.values}."]
    if (responses := rival("responses", 1)).side < 0:
        sentences = [
            f"{name} drives individuals away: active periods are {responses.values} on {responses.arm}.",
            f"Its {figure} is {score.values} on {score.arm}, and losing individuals can flatter that.",
        ]
    if (skill := rival("skill", experiment.sign)).side < 0:
        sentences.append(f"It teaches less than {skill.arm}: a skill of {skill.values}.")
    if len(policy["total"]) == 1:
        sentences.append("One seed gives no margin of error.")
    return " ".join(sentences)
