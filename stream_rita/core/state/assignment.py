"""Puts individuals on arms: the one place where a current decision is set."""

from typing import Self

import msgspec
import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Array, Ints
from stream_rita.core.closing.summary import Summary
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.formats.outputs import Decisions, Responses
from stream_rita.core.policies.base import Common
from stream_rita.core.settings import BEST, Experiment
from stream_rita.core.state.population import Population, Reason
from stream_rita.core.state.serials import serials_from


class ShardState(msgspec.Struct):
    """All that a shard knows beside its individuals. Lists and dicts are replaced, never changed in place."""

    timeline: Timeline
    on_arm: list[int]  # How many of its individuals are on each arm.
    common: Common = []
    favourite: int = 0  # The arm that most were on in the last ranked period, on all shards.
    ended_in: int | None = None  # The period in which lifetime totals stopped.
    events: dict[str, int] = {}  # By fate, since the start.
    events_before: dict[str, int] = {}  # The same, when the open period began.
    rejections: dict[str, int] = {}  # By reason.
    serials: int = 0  # How many serial numbers it has given out.
    decisions: int = 0  # How many it has made, since format 2.
    summary: Summary | None = None  # The last one, on shard 0.

    @classmethod
    def at_start(cls, experiment: Experiment) -> Self:
        return cls(Timeline(experiment), [0] * len(experiment.arms))

    @property
    def final_arm(self) -> int | None:
        """Once the experiment has ended, the arm for anyone of whom nothing is known."""
        ended = self.timeline.ended
        if ended is None:
            return None
        return self.favourite if ended == BEST else self.timeline.experiment.arms.index(ended)


def opening(experiment: Experiment, final_arm: int | None, seeds: Array) -> tuple[Ints, Ints, Ints]:
    """The arms, probabilities and reasons that newcomers get."""
    count, arm_count = len(seeds), len(experiment.arms)
    if final_arm is not None:
        arms = np.full(count, final_arm, np.uint8)
        return arms, draws.certain_ppm(arms, arm_count), np.full(count, Reason.ended, np.uint8)
    reasons = np.where(draws.held_out(seeds, experiment.holdout), Reason.holdout, Reason.enrolled)
    return draws.first_arms(seeds, arm_count), draws.even_ppm(count, arm_count), reasons


def assign(
    population: Population,
    state: ShardState,
    rows: Ints,
    arms: Ints,
    ppm: Ints,
    reasons: Ints,
    time_s: float,
    previous: Responses | None = None,
) -> Decisions:
    """Makes these the current decisions, from the open period on, and dates any switch at `time_s`."""
    timeline, before = state.timeline, population["arm"][rows]
    switched = arms != before
    count_on_arms(state, before[switched], -1)
    count_on_arms(state, arms[switched], +1)
    population["switched_at_s"][rows[switched]] = time_s
    population.scatter({"arm": arms, "previous_arm": before, "ppm": ppm, "reason": reasons}, rows)
    population["period"][rows] = timeline.period
    population["response"][rows] = np.nan if previous is None else previous.responses
    population["rank"][rows] = np.nan if previous is None else previous.ranks
    population["changed"][rows] = True
    state.decisions += len(rows)
    individuals, serials, seeds = population.gather(("individual", "serial", "seed"), rows).values()
    return Decisions(
        timeline.experiment,
        timeline.period,
        rows,
        individuals,
        serials,
        seeds,
        arms,
        ppm,
        reasons,
        switched,
        previous,
    )


def give_serials(population: Population, state: ShardState, shard: int, rows: Ints) -> None:
    population["serial"][rows] = serials_from(state.serials, len(rows), shard)
    state.serials += len(rows)


def count_on_arms(state: ShardState, arms: Ints, change: int) -> None:
    counts = np.bincount(arms, minlength=len(state.on_arm))
    state.on_arm = (state.on_arm + change * counts).tolist()
