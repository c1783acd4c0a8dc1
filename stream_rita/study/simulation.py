"""Runs the worker's own core, and any other system, through a simulated world without servers."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.closing.close import Closing
from stream_rita.core.closing.summary import Summary, Tally
from stream_rita.core.events.commands import Boundary
from stream_rita.core.events.crediting import credit
from stream_rita.core.formats.outputs import Decisions
from stream_rita.core.records import Record
from stream_rita.core.settings import Experiment
from stream_rita.core.shard import Shard
from stream_rita.study.baselines import System
from stream_rita.study.worlds import Period, Realisation, World

NAME = "simulation"
PERIOD_S = 86_400  # A simulated period is a day, counted from 1970.
_BOUNDARY = Boundary().encode()
_NEVER = 255  # As the last arm of someone who has not responded yet.

MakeSystem = Callable[[Realisation, Experiment], System]


def experiment_for(world: World, **settings: Any) -> Experiment:
    """An experiment on this world's arms, with the default of every setting that is not given."""
    return Experiment(**{"name": NAME, "arms": tuple(world.arms), "measure": "mean", **settings})


@dataclass(frozen=True)
class Closed:
    """What a boundary publishes."""

    decisions: list[Decisions]
    _closing: Closing
    _tally: Tally

    @cached_property
    def summary(self) -> Summary:
        return self._closing.summarise([self._tally])


class Simulator:
    """One shard, fed arrays in place of records. Any number of shards would decide the same."""

    def __init__(self, experiment: Experiment) -> None:
        self.shard = Shard.at_start(experiment.model_copy(update={"shards": 1}))

    def arms(self, rows: Ints) -> Ints:
        arms: Ints = self.shard.population["arm"].take(rows)
        return arms

    def send(self, rows: Ints, values: Floats) -> None:
        """Outcomes for the open period. Those outside `range` are left out, as the worker rejects them."""
        shard = self.shard
        if shard.experiment.range is not None:
            valid = (values >= shard.experiment.range[0]) & (values <= shard.experiment.range[1])
            rows, values = rows[valid], values[valid]
        if len(rows):
            times_s = np.full(len(rows), (shard.timeline.period - 0.5) * PERIOD_S)
            credit(shard.population, shard.timeline, rows, values, times_s, None)

    def close(self) -> Closed:
        period = self.shard.timeline.period
        closing = self.shard.take_command(Record(0, period, period * PERIOD_S * 1000, _BOUNDARY))
        assert isinstance(closing, Closing)
        decisions, tally = closing.decide([closing.ballot])
        return Closed(decisions, closing, tally)


@dataclass(frozen=True)
class Step:
    """One period of a simulated experiment. An individual's number is their row in the shard."""

    period: Period
    arms: Ints  # This and `responses` follow `period.present`.
    responses: Floats
    enrolled: Decisions | None  # The first decisions of `period.joining`.
    closed: Closed
    shard: Shard  # The live one, which the next step changes.


class CorePolicy(System):
    """The experiment's policy, with its bounds, caliper and holdout, exactly as the worker runs it."""

    def __init__(self, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        self.simulator = Simulator(experiment)
        self._levels = realisation.start.copy() if experiment.measure == "level" else None
        self.enrolled: Decisions | None = None  # This and `closed` are from the latest period.
        self.closed: Closed | None = None

    def choose(self, period: Period) -> Ints:
        self.enrolled = self.closed = None
        if joining := period.joining:
            self.enrolled = self.simulator.shard.enroll(self.realisation.names[joining.start : joining.stop])
            if self._levels is not None:
                self.simulator.send(self.enrolled.rows, self._levels[self.enrolled.rows])
        return self.simulator.arms(period.present)

    def learn(self, period: Period, arms: Ints, responses: Floats) -> None:
        if self._levels is not None:
            self._levels[period.present] += responses
        self.simulator.send(
            period.present, responses if self._levels is None else self._levels[period.present]
        )
        self.closed = self.simulator.close()


def steps(realisation: Realisation, experiment: Experiment) -> Iterator[Step]:
    """Steps through a simulated experiment, and stops after each boundary."""
    policy = CorePolicy(realisation, experiment)
    for period in realisation.periods():
        arms = policy.choose(period)
        responses = period.under(arms)
        policy.learn(period, arms, responses)
        assert policy.closed is not None
        yield Step(period, arms, responses, policy.enrolled, policy.closed, policy.simulator.shard)


class Track:
    """One system's way through a realisation, a period at a time."""

    def __init__(self, system: System) -> None:
        self.system, self._size = system, system.realisation.size
        self.totals: Floats = np.zeros(self._size)  # Each individual's cumulative outcome, less their start.
        self.last_arms: Ints = np.full(self._size, _NEVER, np.uint8)
        self.mean_totals: list[float] = []  # This and `counts` have an entry a period.
        self.counts: list[list[int]] = []  # Of the responses on each arm.
        self.regret = 0.0  # Per individual: what the oracle would expect to have gained on this system.
        self.regret_floor = 0.0  # What keeping every arm at the lower bound would cost the oracle itself.
        self._switches = 0

    def play(self, period: Period) -> None:
        system, experiment = self.system, self.system.experiment
        arms = system.choose(period).astype(np.uint8, copy=False)
        cells = period.cells(arms)
        responses = period.responses.take(cells)
        system.learn(period, arms, responses)

        rows = slice(None) if len(arms) == self._size else period.present
        self.totals[rows] += responses
        self._switches += int(np.count_nonzero(self.last_arms[rows] != arms))
        self.last_arms[rows] = arms
        self.mean_totals.append(float(self.totals.sum()) / self._size)
        self.counts.append([int(np.count_nonzero(arms == arm)) for arm in range(system.arm_count)])
        shortfalls = period.shortfalls(experiment.sign)
        self.regret += float(shortfalls.take(cells).sum()) / self._size
        self.regret_floor += experiment.bounds[0] * float(shortfalls.sum()) / self._size

    @property
    def responded(self) -> Ints:
        """Those who have responded at least once."""
        return np.flatnonzero(self.last_arms != _NEVER)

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
