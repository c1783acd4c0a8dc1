"""Feeds a running experiment through Kafka: a simulated world in a closed loop, or a real log."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, repeat

import msgspec
import numpy as np

from stream_rita.backends.connection import Connection
from stream_rita.backends.watching import Summaries, Tail, wait_for_checkpoints
from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.closing.summary import FATES, Summary
from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Boundary
from stream_rita.core.events.decoding import Event
from stream_rita.core.events.fields import iso_time
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.settings import Experiment
from stream_rita.study.baselines import Rct, System
from stream_rita.study.logfile import OutcomeLog
from stream_rita.study.simulation import Track
from stream_rita.study.worlds import Period, Realisation

_CHUNK = 10_000
_UNKNOWN = 255
_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class Progress:
    """A replay so far. The last one is its result."""

    periods: int
    outcomes: int
    seconds: float
    outcomes_per_second: float  # Over the whole run, waits for the worker included.
    sent_per_second: float  # While sending.
    events: dict[str, int] | None  # By fate, in the closed periods. None if no worker was there to say.
    summary: Summary | None = None
    gain: float | None = None  # Per individual, over the RCT baseline.


class Feed:
    """Sends outcomes, at most `rate` a second, and boundaries."""

    def __init__(self, connection: Connection, rate: float | None, append: bool) -> None:
        self.connection, self._rate = connection, rate
        self.timeline: Timeline = connection.prepare()
        log = connection.log
        used = any(log.ends("outcomes", range(log.describe(["outcomes"])["outcomes"].partitions)).values())
        if used and not append:
            raise RitaError(
                f"{self.timeline.experiment.name} already has outcomes, and a replay would mix with them and "
                "close their periods. Use a config with another name, or pass --append."
            )
        self.summaries = Summaries(connection)
        self.period = self.timeline.period  # The open one.
        self._outcomes, self._sending_s, self._began_s = 0, 0.0, time.monotonic()
        self.on_sent: Callable[[int], object] = lambda _: None

    def send(self, individuals: list[str], events: Iterable[Event], are_outcomes: bool = True) -> None:
        size = _CHUNK if self._rate is None else max(1, min(_CHUNK, int(self._rate / 100)))
        events = iter(events)
        for start in range(0, len(individuals), size):
            began_s, keys = time.monotonic(), individuals[start : start + size]
            self.connection.sender.send("outcomes", keys, map(_encode, islice(events, len(keys))))
            if are_outcomes:
                self._outcomes += len(keys)
                if self._rate is not None:
                    due_s = self._outcomes / self._rate - self._sending_s
                    time.sleep(max(0.0, due_s - (time.monotonic() - began_s)))
                self._sending_s += time.monotonic() - began_s
                self.on_sent(self._outcomes)

    def close_period(self, time_s: float | None = None) -> int:
        began_s = time.monotonic()
        self.connection.sender.flush()
        self._sending_s += time.monotonic() - began_s
        self.connection.command(Boundary(self.period, None if time_s is None else iso_time(time_s)))
        self.period += 1
        return self.period - 1

    def progress(self, gain: float | None = None) -> Progress:
        seconds, seen = time.monotonic() - self._began_s, list(self.summaries.seen.values())
        fates = sum((Counter(summary.events) for summary in seen), Counter[str]())
        return Progress(
            periods=self.period - self.timeline.period,
            outcomes=self._outcomes,
            seconds=seconds,
            outcomes_per_second=self._outcomes / seconds,
            sent_per_second=self._outcomes / self._sending_s if self._outcomes else 0.0,
            events={fate: fates[fate] for fate in FATES} if seen else None,
            summary=seen[-1] if seen else None,
            gain=gain,
        )

    def close(self) -> None:
        self.summaries.close()


class _Decision(msgspec.Struct, gc=False):
    """The part of a decision that an app needs."""

    class Previous(msgspec.Struct, gc=False):
        period: int

    individual: str
    arm: str
    previous: Previous | None


class _Live(System):
    """Individuals who read their decisions from Kafka, and answer under the arm that they got."""

    def __init__(
        self,
        realisation: Realisation,
        experiment: Experiment,
        feed: Feed,
        decisions: Tail,
        outcomes_each: int,
    ) -> None:
        super().__init__(realisation, experiment)
        self._feed, self._decisions, self._outcomes_each = feed, decisions, outcomes_each
        self._names = np.array(realisation.names, object)
        self._numbers = dict(zip(realisation.names, range(realisation.size), strict=True))
        self._arms = np.full(realisation.size + 1, _UNKNOWN, np.uint8)  # The last is for strangers.
        self._levels = realisation.start.copy()
        self._decided = Counter[int]()  # Decisions read, by the period that they followed.
        self._decode = msgspec.json.Decoder(_Decision).decode

    def choose(self, period: Period) -> Ints:
        joining = slice(period.joining.start, period.joining.stop)
        if names := self._names[joining].tolist():
            groups = [msgspec.Raw(b'{"G":"%d"}' % group) for group in self.realisation.groups[joining]]
            enrolls = (Event(n, type="enroll", attributes=g) for n, g in zip(names, groups, strict=True))
            self._feed.send(names, enrolls, are_outcomes=False)
            if self.experiment.measure == "level":
                self._feed.send(names, map(Event, names, self._levels[joining].tolist()))
            self._read_until(lambda: _UNKNOWN not in self._arms[joining])
        return self._arms[period.present]

    def learn(self, period: Period, arms: Ints, responses: Floats) -> None:
        names = self._names[period.present].tolist()
        arm_names = np.array(self.experiment.arms, object)[arms].tolist()
        for done in range(1, self._outcomes_each + 1):
            values = {
                "mean": responses,
                "sum": responses / self._outcomes_each,
                "level": self._levels[period.present] + responses * (done / self._outcomes_each),
            }[self.experiment.measure]
            self._feed.send(names, map(Event, names, values.tolist(), repeat(None), arm_names))
        self._levels[period.present] += responses
        closed = self._feed.close_period()
        responded = self._feed.summaries.wait_for(closed).responded
        self._read_until(lambda: self._decided[closed] >= responded)

    def _read_until(self, done: Callable[[], bool]) -> None:
        arm_numbers = {name: number for number, name in enumerate(self.experiment.arms)}
        for values in self._decisions.until(done):
            decisions = list(map(self._decode, values))
            numbers = [self._numbers.get(decision.individual, -1) for decision in decisions]
            self._arms[numbers] = [arm_numbers[decision.arm] for decision in decisions]
            self._decided.update([decision.previous.period for decision in decisions if decision.previous])


def replay_world(feed: Feed, realisation: Realisation, outcomes_each: int) -> Iterator[Progress]:
    """Yields after each period."""
    experiment = feed.timeline.experiment
    if len(experiment.arms) != len(realisation.world.arms):
        raise RitaError(
            f"This world has {len(realisation.world.arms)} arms, the experiment {len(experiment.arms)}. "
            "Use a config with as many arms as the world."
        )
    with closing(Tail(feed.connection, "decisions", from_start=True)) as decisions:
        live = Track(_Live(realisation, experiment, feed, decisions, outcomes_each))
        baseline = Track(Rct(realisation, experiment))
        for period in realisation.periods():
            live.play(period)
            baseline.play(period)
            yield feed.progress(gain=float(live.gains(baseline).mean()))
    wait_for_checkpoints(feed.connection, feed.period - 1)


def replay_log(feed: Feed, log: OutcomeLog, on_summary: Callable[[Summary], object]) -> Progress:
    """Sends the whole log, and then waits for the worker if there is one."""
    now_ms, boundary_s = time.time() * 1000, feed.timeline.boundary_s
    if log.times_ms[-1] > now_ms:
        raise RitaError(
            f"The log runs until {iso_time(log.times_ms[-1] / 1000)}, which is in the future, so its periods "
            "cannot close. Check the unit and zone of its times."
        )
    if log.times_ms[0] < 0:
        raise RitaError("The log has times before 1970. Check the unit and format of its times.")
    if boundary_s is not None and log.times_ms[0] / 1000 < boundary_s:
        raise RitaError(
            f"The log starts before the experiment's last boundary, {iso_time(boundary_s)}, so its "
            "boundaries would be repeats. Use a config with another name."
        )
    ends = np.searchsorted(log.times_ms, log.boundary_times_ms).tolist()
    for start, end, boundary_ms in zip([0, *ends], ends, log.boundary_times_ms.tolist(), strict=False):
        for rows in (slice(at, min(at + _CHUNK, end)) for at in range(start, end, _CHUNK)):
            names = log.individuals[log.who[rows]].tolist()
            arms = repeat(None) if log.arms is None else log.arms[rows].tolist()
            # As seconds, because a log that counts from its own start would not read as milliseconds.
            times_s = (log.times_ms[rows] / 1000).tolist()
            feed.send(names, map(Event, names, log.values[rows].tolist(), repeat(None), arms, times_s))
        if boundary_ms <= now_ms:  # A period that is still running stays open.
            feed.close_period(boundary_ms / 1000)
    feed.connection.sender.flush()
    if feed.period > feed.timeline.period and feed.connection.log.workers():
        feed.summaries.wait_for(feed.period - 1, on_summary)
        wait_for_checkpoints(feed.connection, feed.period - 1)
    return feed.progress()
