"""Runs the worker's own core, and any other system, through a simulated world without servers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import json

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.closing.close import Closing
from stream_rita.core.closing.summary import Summary
from stream_rita.core.draws import CERTAIN
from stream_rita.core.events.commands import Boundary, Settings
from stream_rita.core.events.crediting import credit
from stream_rita.core.formats.history import History
from stream_rita.core.formats.outputs import Decisions
from stream_rita.core.project import Project
from stream_rita.core.records import Record
from stream_rita.core.settings import Experiment
from stream_rita.core.shard import Shard
from stream_rita.core.state.gate import Attributes
from stream_rita.core.state.members import Members
from stream_rita.study.baselines import System
from stream_rita.study.worlds import Lives, Period, Realisation, World
from stream_rita.study.worlds.lives import NO_ARM_YET

NAME = "simulation"
PERIOD_S = 86_400  # A simulated period is a day, counted from 1970.
_BOUNDARY = Boundary().encode()

MakeSystem = Callable[[Realisation, Experiment], System]


def experiment_for(world: World, **settings: Any) -> Experiment:
    """An experiment on this world's arms, with the default of every setting that is not given."""
    return Experiment(**{"name": NAME, "arms": tuple(world.arms), "measure": "mean", **settings})


@dataclass(frozen=True)
class SimulatedClose:
    """Holds the totals, the decisions and the summary that a close publishes."""

    outputs: list[History | Decisions]
    _closing: Closing

    @property
    def decisions(self) -> list[Decisions]:
        return [output for output in self.outputs if isinstance(output, Decisions)]

    @cached_property
    def summary(self) -> Summary:
        return self._closing.summarise([self._closing.tally])


class Simulator:
    """One shard, fed arrays in place of records. Any number of shards would decide the same."""

    def __init__(self, experiment: Experiment) -> None:
        # The world decides who takes part, and has one metric.
        alone = {"shards": 1, "guardrails": (), "judge": None, "eligible": {}, "traffic": 1.0, "layer": None}
        self.shard = Shard.at_start(Settings(Project.of(experiment.model_copy(update=alone))))
        self.part = self.shard.experiments[experiment.name]

    def enroll(self, individuals: list[str], attributes: Sequence[Attributes] = ()) -> Decisions:
        """They get the next rows, which are also their slots. Give attributes for all of them or for none."""
        rows = self.shard.add(individuals)
        if attributes:
            self.shard.population.attributes.update(
                zip(rows.tolist(), map(json.encode, attributes), strict=True)
            )
        return self.part.enter(rows, lambda some: [attributes[at] if attributes else {} for at in some])

    def arms(self, rows: Ints) -> Ints:
        arms: Ints = self.part.members["arm"].take(rows)
        return arms

    def send(self, rows: Ints, values: Floats, repeats: Ints | None = None) -> None:
        """Outcomes for the open period. Those outside `range` are left out, as the worker rejects them.

        With `repeats`, each value counts as that many equal outcomes. That does not suit the measure `level`.
        """
        part = self.part
        if part.experiment.range is not None:
            valid = (values >= part.experiment.range[0]) & (values <= part.experiment.range[1])
            rows, values, repeats = rows[valid], values[valid], None if repeats is None else repeats[valid]
        if repeats is not None:  # The core keeps only a total and a count, so nothing need be repeated.
            values = values * repeats
            np.add.at(part.members["count"], rows, (repeats - 1).astype(np.uint32))
        if len(rows):
            times_s = np.full(len(rows), (part.lifecycle.period - 0.5) * PERIOD_S)
            credit(part.members, part.lifecycle, rows, values, times_s, None)

    def close(self) -> SimulatedClose:
        period = self.part.lifecycle.period
        (closing,) = self.shard.take_command(Record(0, period, period * PERIOD_S * 1000, _BOUNDARY)).closings
        return SimulatedClose(list(closing.decide([closing.ballot])), closing)


@dataclass(frozen=True)
class Turn:
    """What one system met and did in one period. Its arrays follow `period.present`."""

    period: Period
    arms: Ints
    responses: Floats

    @property
    def outcomes(self) -> Ints:
        """How many outcomes made each response."""
        return self.period.outcomes_under(self.arms)


@dataclass(frozen=True)
class PolicyTurn(Turn):
    """A turn of the experiment's policy. An individual's number is their row in the shard."""

    enrolled: Decisions | None  # The first decisions of `period.joining`.
    closed: SimulatedClose
    shard: Shard  # The live one, which the next turn changes.

    @property
    def members(self) -> Members:
        (part,) = self.shard.experiments.values()
        return part.members


class CorePolicy(System):
    """The experiment's policy, with its bounds, caliper and holdout, exactly as the worker runs it."""

    def __init__(self, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        self.simulator = Simulator(experiment)
        self._levels = realisation.start.copy() if experiment.measure == "level" else None
        self.enrolled: Decisions | None = None  # This and `closed` are from the latest period.
        self.closed: SimulatedClose | None = None

    def choose(self, period: Period) -> Ints:
        self.enrolled = self.closed = None
        if joining := period.joining:
            attributes = self.realisation.attributes_of(joining) if self.experiment.context else ()
            names = self.realisation.names[joining.start : joining.stop]
            self.enrolled = self.simulator.enroll(names, attributes)
            if self._levels is not None:
                self.simulator.send(self.enrolled.slots, self._levels[self.enrolled.slots])
        return self.simulator.arms(period.present)

    def probabilities(self, period: Period) -> Floats:
        """The probability with which each of those present got their arm. Call it before `learn`."""
        ppm = self.simulator.part.members["ppm"][period.present, self.simulator.arms(period.present)]
        probabilities: Floats = ppm / CERTAIN
        return probabilities

    def learn(self, period: Period, arms: Ints, responses: Floats) -> None:
        rows = period.present
        if self._levels is not None:
            self._levels[rows] += responses
            self.simulator.send(rows, self._levels[rows])
        elif period.outcomes is None:
            self.simulator.send(rows, responses)
        else:
            outcomes = period.outcomes_under(arms)
            each = responses if self.experiment.measure == "mean" else responses / outcomes
            self.simulator.send(rows, each, outcomes)
        self.closed = self.simulator.close()


def _take_turn(system: System, lives: Lives, period: Period) -> Turn:
    period = lives.meet(period)
    arms = system.choose(period).astype(np.uint8, copy=False)
    responses = period.under(arms)
    system.learn(period, arms, responses)
    lives.live(period, arms)
    return Turn(period, arms, responses)


def turns(system: System) -> Iterator[Turn]:
    """Plays one system through its realisation, and yields after each period."""
    lives = Lives(system.realisation, system.experiment.measure)
    return (_take_turn(system, lives, period) for period in system.realisation.periods())


def steps(realisation: Realisation, experiment: Experiment) -> Iterator[PolicyTurn]:
    """Plays the experiment's policy, and yields after each boundary."""
    policy = CorePolicy(realisation, experiment)
    for turn in turns(policy):
        assert policy.closed is not None
        yield PolicyTurn(
            turn.period, turn.arms, turn.responses, policy.enrolled, policy.closed, policy.simulator.shard
        )


class Track:
    """Plays one system a period at a time, and holds its running results."""

    def __init__(self, system: System) -> None:
        self.system, self._size = system, system.realisation.size
        self.lives = Lives(system.realisation, system.experiment.measure)
        self.totals: Floats = np.zeros(self._size)  # The sum of each individual's responses.
        self.mean_totals: list[float] = []  # This and `counts` have an entry for each period.
        self.counts: list[list[int]] = []  # Of the responses on each arm.
        self.outcomes = 0
        self.regret = 0.0  # Per individual, how far the expected responses were behind the best arm's.
        self.regret_floor = 0.0  # The regret that comes from keeping every arm at the lower bound.
        self._switches = 0

    def play(self, period: Period) -> Turn:
        experiment, before = self.system.experiment, self.last_arms.copy()
        turn = _take_turn(self.system, self.lives, period)
        period, arms = turn.period, turn.arms

        self.totals[slice(None) if len(arms) == self._size else period.present] += turn.responses
        self._switches += int(np.count_nonzero(self.last_arms != before))
        self.mean_totals.append(float(self.totals.sum()) / self._size)
        self.counts.append([int(np.count_nonzero(arms == arm)) for arm in range(self.system.arm_count)])
        self.outcomes += int(turn.outcomes.sum())
        shortfalls = period.shortfalls(experiment.sign)
        self.regret += float(shortfalls.take(period.cells(arms)).sum()) / self._size
        self.regret_floor += experiment.bounds[0] * float(shortfalls.sum()) / self._size
        return turn

    @property
    def last_arms(self) -> Ints:
        return self.lives.last_arms

    @property
    def responded(self) -> Ints:
        """Those who have responded at least once."""
        return np.flatnonzero(self.last_arms != NO_ARM_YET)

    @property
    def switch_rate(self) -> float:
        """The share of responses on another arm than the same individual's response before."""
        firsts = len(self.responded)
        return (self._switches - firsts) / max(int(np.sum(self.counts)) - firsts, 1)

    def gains(self, baseline: "Track") -> Floats:
        """How much better off each individual is than under the baseline, on the same noise."""
        return (self.totals - baseline.totals) * self.system.experiment.sign


def run(
    realisation: Realisation,
    experiment: Experiment,
    systems: Mapping[str, MakeSystem],
    after_period: Callable[[], object] = lambda: None,
) -> dict[str, Track]:
    """Plays every system through the same periods."""
    tracks = {name: Track(make(realisation, experiment)) for name, make in systems.items()}
    for period in realisation.periods():
        for track in tracks.values():
            track.play(period)
        after_period()
    return tracks
