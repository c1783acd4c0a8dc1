"""Plays a simulated world against the real worker, as an app would: it delivers arms, and sends responses."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing

import msgspec
import numpy as np

from stream_rita.backends.redis.client import TIMEOUT_S
from stream_rita.backends.redis.lookups import Lookups
from stream_rita.backends.watching import Tail, wait_for_checkpoints, wait_for_worker
from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.parsing import Event
from stream_rita.core.settings import Experiment
from stream_rita.core.state.gate import Attributes
from stream_rita.core.state.lookup import Arm
from stream_rita.study.baselines import Rct, System
from stream_rita.study.replay import CHUNK, Feed, Progress
from stream_rita.study.simulation import Track, Turn
from stream_rita.study.worlds import Period, Realisation

_REDIS_PATIENCE_S = 60.0  # For a worker that is still recovering.


def replay_world(feed: Feed, realisation: Realisation, outcomes_each: int) -> Iterator[Progress]:
    """Plays the world in each experiment, beside a plain trial of its own. It yields after each period."""
    systems = [_Delivered(realisation, lifecycle.experiment) for lifecycle in feed.lifecycles]
    tracks = [(Track(system), Track(Rct(realisation, system.experiment))) for system in systems]
    with closing(Tail(feed.connection, "decisions")) as decisions:
        app = _App(feed, realisation, systems, decisions)
        for period in realisation.periods():
            app.enrol(period.joining)
            app.respond([live.play(period) for live, _ in tracks], outcomes_each)
            app.close_period()
            gains = {}
            for system, (live, baseline) in zip(systems, tracks, strict=True):
                baseline.play(period)
                inside = live.gains(baseline)[system.inside]
                gains[system.experiment.name] = float(inside.mean()) if len(inside) else 0.0
            yield feed.progress(gains)
    wait_for_checkpoints(feed.connection, feed.last_closed)


class _Delivered(System):
    """Holds the arms that the app delivers in one experiment, and who is inside it."""

    def __init__(self, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        if len(experiment.arms) != len(realisation.world.arms):
            raise RitaError(
                f"This world has {len(realisation.world.arms)} arms, and {experiment.name} has "
                f"{len(experiment.arms)}. Choose experiments with as many arms as the world."
            )
        self.arms, self.inside = np.zeros(realisation.size, np.uint8), np.zeros(realisation.size, bool)
        self.numbers = {name: number for number, name in enumerate(experiment.arms)}

    def choose(self, period: Period) -> Ints:
        return self.arms[period.present]

    def logged_arms(self, who: Ints) -> list[str | None]:
        """An app logs no arm for someone outside."""
        names = np.array([*self.experiment.arms, None], object)
        logged: list[str | None] = names[np.where(self.inside[who], self.arms[who], self.arm_count)].tolist()
        return logged


class _Decision(msgspec.Struct, gc=False):
    """The part of a decision that an app needs."""

    class Previous(msgspec.Struct, gc=False):
        period: int

    experiment: str
    individual: str
    arm: str
    previous: Previous | None


class _App:
    """Looks each individual up once, then follows `.decisions`. One event has all the metrics."""

    def __init__(
        self, feed: Feed, realisation: Realisation, systems: list[_Delivered], decisions: Tail
    ) -> None:
        self._feed, self._realisation, self._decisions = feed, realisation, decisions
        self._systems = {system.experiment.name: system for system in systems}
        self._lookups = Lookups(feed.connection.config, TIMEOUT_S)
        self._names = np.array(realisation.names, object)
        self._numbers = dict(zip(realisation.names, range(realisation.size), strict=True))
        self._measures = {each.experiment.metric: each.experiment.measure for each in systems}
        self._levels = {
            name: realisation.start.copy() for name, each in self._measures.items() if each == "level"
        }
        # For each attribute in an experiment's `eligible`, the values that any of them accepts.
        self._selecting: dict[str, list[str]] = {}
        for system in systems:
            for key, values in system.experiment.eligible.items():
                self._selecting[key] = sorted({*self._selecting.get(key, ()), *values})
        self._decided = Counter[tuple[str, int]]()  # How many decisions were read from each close.
        self._decode = msgspec.json.Decoder(_Decision).decode

    def enrol(self, joining: range) -> None:
        for who in (np.array(joining[start : start + CHUNK]) for start in range(0, len(joining), CHUNK)):
            names, attributes = self._names[who].tolist(), list(map(self._attributes_of, who.tolist()))
            for system, arms in zip(self._systems.values(), self._look_up(names, attributes), strict=True):
                system.arms[who] = [system.numbers[arm] for arm in arms]
                system.inside[who] = [arm.probability is not None for arm in arms]
            packed = (msgspec.Raw(msgspec.json.encode(each)) for each in attributes)
            enrolls = (Event(n, type="enroll", attributes=a) for n, a in zip(names, packed, strict=True))
            self._feed.send(names, enrolls, are_outcomes=False)
            if self._levels:
                self._send(who, {metric: levels[who] for metric, levels in self._levels.items()})

    def respond(self, turns: list[Turn], outcomes_each: int) -> None:
        """Where experiments share a metric, their effects add up, and the noise counts once."""
        who, responses = turns[0].period.present, dict[str, Floats]()
        for system, turn in zip(self._systems.values(), turns, strict=True):
            if (metric := system.experiment.metric) in responses:
                effects = turn.period.expected.take(turn.period.cells(turn.arms))
                responses[metric] = responses[metric] + effects
            else:
                responses[metric] = turn.responses
        for done in range(1, outcomes_each + 1):
            values = {}
            for metric, response in responses.items():
                if metric in self._levels:
                    values[metric] = self._levels[metric][who] + response * (done / outcomes_each)
                else:
                    values[metric] = response / outcomes_each if self._measures[metric] == "sum" else response
            self._send(who, values)
        for metric, levels in self._levels.items():
            levels[who] += responses[metric]

    def close_period(self) -> None:
        """Returns once it has read every decision of the close."""
        self._feed.close_period()
        due = Counter(
            {(each.experiment, each.period): each.responded for each in self._feed.wait_for_summaries()}
        )
        for values in self._decisions.until(lambda: self._decided >= due):
            for decision in map(self._decode, values):
                if system := self._systems.get(decision.experiment):
                    if (number := self._numbers.get(decision.individual)) is not None:
                        system.arms[number] = system.numbers[decision.arm]
                    if decision.previous:
                        self._decided[decision.experiment, decision.previous.period] += 1

    def _attributes_of(self, number: int) -> dict[str, str | float]:
        """The world's own attributes, and for each attribute in an `eligible`, one of its values."""
        selecting = {key: values[number % len(values)] for key, values in self._selecting.items()}
        return {**selecting, **self._realisation.attributes_of(range(number, number + 1))[0]}

    def _look_up(self, names: list[str], attributes: Sequence[Attributes]) -> list[list[Arm]]:
        deadline = time.monotonic() + _REDIS_PATIENCE_S
        while True:
            try:
                return self._lookups.arms(names, list(self._systems), attributes)
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
            wait_for_worker(self._feed.connection)
            time.sleep(0.1)

    def _send(self, who: Ints, values: dict[str, Floats]) -> None:
        names = self._names[who].tolist()
        arms = {name: system.logged_arms(who) for name, system in self._systems.items()}
        columns = {metric: column.tolist() for metric, column in values.items()}
        self._feed.send(names, self._feed.outcomes(names, columns, arms))
