"""The load tool: sends an experiment the outcomes of a simulated world or of a real log, through Kafka."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, repeat

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_rita.backends.connection import Connection
from stream_rita.backends.watching import Summaries, Tail, wait_for_checkpoints
from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.closing.summary import FATES, Summary
from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Boundary
from stream_rita.core.events.decoding import Event
from stream_rita.core.events.fields import NAME_LIMIT, iso_time
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.settings import VALUE, VALUE_LIMIT, Experiment
from stream_rita.core.words import counted_noun
from stream_rita.study.baselines import Rct, System
from stream_rita.study.logfile import OutcomeLog
from stream_rita.study.simulation import Track
from stream_rita.study.worlds import Period, Realisation

_CHUNK = 10_000
_UNKNOWN = 255  # The arm of an individual whose first decision has not been read yet.
_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class Progress:
    """The counts and rates of a replay, so far or at its end."""

    periods: int
    outcomes: int
    seconds: float
    outcomes_per_second: float  # Over the whole run, waits for the worker included.
    sent_per_second: float  # While sending.
    events: dict[str, int] | None  # Counts by fate in the closed periods. None if no worker ran.
    summary: Summary | None = None
    gain: float | None = None  # Per individual, over the RCT baseline.


class Feed:
    """Sends outcomes, at most `rate` a second, and the boundaries that close their periods."""

    def __init__(self, connection: Connection, rate: float | None, append: bool) -> None:
        self.connection, self._rate = connection, rate
        self.timeline: Timeline = connection.prepare()
        self.lifecycle = self.timeline.of(None)
        log = connection.log
        used = any(log.ends("outcomes", range(log.describe(["outcomes"])["outcomes"].partitions)).values())
        if used and not append:
            raise RitaError(
                f"{self.lifecycle.name} already has outcomes, and a replay would mix with them and "
                "close their periods. Use a config with another name, or pass --append."
            )
        self.summaries = Summaries(connection)
        self.period = self.lifecycle.period  # The open period.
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
            periods=self.period - self.lifecycle.period,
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
    """Plays a world against the real worker: reads decisions from Kafka, and sends back the responses."""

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
        # The extra entry takes the decisions of individuals from outside this world.
        self._arms = np.full(realisation.size + 1, _UNKNOWN, np.uint8)
        self._levels = realisation.start.copy()
        self._decided = Counter[int]()  # How many decisions were read from the close of each period.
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
        responded = self._feed.summaries.wait_for(self._feed.lifecycle.name, closed).responded
        self._read_until(lambda: self._decided[closed] >= responded)

    def _read_until(self, done: Callable[[], bool]) -> None:
        arm_numbers = {name: number for number, name in enumerate(self.experiment.arms)}
        for values in self._decisions.until(done):
            decisions = list(map(self._decode, values))
            numbers = [self._numbers.get(decision.individual, -1) for decision in decisions]
            self._arms[numbers] = [arm_numbers[decision.arm] for decision in decisions]
            self._decided.update([decision.previous.period for decision in decisions if decision.previous])


def replay_world(feed: Feed, realisation: Realisation, outcomes_each: int) -> Iterator[Progress]:
    """Plays the world beside a plain trial on the same individuals, and yields after each period."""
    experiment = feed.lifecycle.experiment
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
    wait_for_checkpoints(feed.connection, {feed.lifecycle.name: feed.period - 1})


def _check_rows(log: OutcomeLog, timeline: Timeline) -> None:
    """Refuses a log with any row that the worker would reject, since nothing sent can be taken back."""

    def refuse(faulty: NDArray[np.bool_], cell: Callable[[int], str], complaint: str) -> None:
        if len(rows := np.flatnonzero(faulty)):
            first = rows[log.data_rows[rows].argmin()]
            raise RitaError(
                f"Nothing was sent, because the worker would reject {counted_noun(len(rows), 'row')}. "
                f"In data row {log.data_rows[first]}, {cell(first)} {complaint}"
            )

    refuse(
        np.array([len(name) > NAME_LIMIT for name in log.individuals])[log.who],
        lambda row: f"the individual {log.individuals[log.who[row]][:60]!r}",
        f"is longer than {NAME_LIMIT} characters. Use shorter ids.",
    )
    if (arms := log.arms) is not None:
        known = {None, *timeline.of(None).experiment.arms}
        refuse(
            np.array([arm not in known for arm in arms]),
            lambda row: f"the arm {arms[row][:60]!r}",
            f"is not one of {list(timeline.of(None).experiment.arms)}. Spell the arms the same way in "
            f"the file and in "
            "the experiment, or leave out --arm.",
        )
    # A range that was changed takes effect at the next boundary, which ends the log's first period.
    first, later = (
        metrics[VALUE].range or (-VALUE_LIMIT, VALUE_LIMIT)
        for metrics in (timeline.metrics, timeline.project.metrics)
    )
    for low, high in dict.fromkeys([first, later]):
        applies = np.where(log.periods == 1, first == (low, high), later == (low, high))
        refuse(
            applies & ((log.values < low) | (log.values > high)),
            lambda row: f"the value {log.values[row]}",
            f"is outside the experiment's range, {low:g} to {high:g}. Correct the values, or use a config "
            "with another name and a wider range.",
        )


def _check_times(log: OutcomeLog, boundary_s: float | None, now_ms: float) -> None:
    if log.times_ms[-1] > now_ms:
        raise RitaError(
            f"The log runs until {iso_time(log.times_ms[-1] / 1000)}, which is in the future, so its periods "
            "cannot close. Check the unit and zone of its times."
        )
    if log.times_ms[0] < 0:
        raise RitaError("The log has times before 1970. Check the unit and format of its times.")
    if boundary_s is not None and log.times_ms[0] / 1000 < boundary_s:
        raise RitaError(
            f"The log starts before the experiment's last boundary, {iso_time(boundary_s)}, so the "
            "worker would ignore its boundaries as repeats. Use a config with another name."
        )


def replay_log(feed: Feed, log: OutcomeLog, on_summary: Callable[[Summary], object]) -> Progress:
    """Checks the whole log, sends it, and then waits for the worker if there is one."""
    now_ms = time.time() * 1000
    _check_rows(log, feed.timeline)
    _check_times(log, feed.lifecycle.boundary_s, now_ms)
    ends = np.searchsorted(log.times_ms, log.boundary_times_ms).tolist()
    for start, end, boundary_ms in zip([0, *ends], ends, log.boundary_times_ms.tolist(), strict=False):
        for rows in (slice(at, min(at + _CHUNK, end)) for at in range(start, end, _CHUNK)):
            names = log.individuals[log.who[rows]].tolist()
            arms = repeat(None) if log.arms is None else log.arms[rows].tolist()
            # Seconds, because the worker would take the milliseconds of a log that starts at 0 for seconds.
            times_s = (log.times_ms[rows] / 1000).tolist()
            feed.send(names, map(Event, names, log.values[rows].tolist(), repeat(None), arms, times_s))
        if boundary_ms <= now_ms:  # A period that is still running stays open.
            feed.close_period(boundary_ms / 1000)
    feed.connection.sender.flush()
    if feed.period > feed.lifecycle.period and feed.connection.log.workers():
        feed.summaries.wait_for(feed.lifecycle.name, feed.period - 1, on_summary)
        wait_for_checkpoints(feed.connection, {feed.lifecycle.name: feed.period - 1})
    return feed.progress()
