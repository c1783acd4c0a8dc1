"""The load tool: sends outcomes and boundaries to some of a project's experiments, through Kafka."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any

import msgspec

from stream_rita.backends.connection import Connection
from stream_rita.backends.watching import Summaries
from stream_rita.core.closing.summary import Summary, listed_fates
from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Boundary
from stream_rita.core.events.fields import iso_time
from stream_rita.core.events.parsing import Event
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.settings import VALUE

CHUNK = 10_000
_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class Progress:
    """The counts and rates of a replay, so far or at its end."""

    experiments: int
    periods: int
    outcomes: int
    seconds: float
    outcomes_per_second: float  # Over the whole run, waits for the worker included.
    sent_per_second: float  # While sending.
    events: dict[str, int] | None  # By fate, over all experiments' closed periods. None if no worker ran.
    summary: Summary | None = None
    gain: float | None = None  # The mean of `gains`.
    gains: dict[str, float] | None = None  # By experiment: per individual, over the RCT baseline.


class Feed:
    """Sends outcomes, at most `rate` a second, and the boundaries that close their periods."""

    def __init__(
        self,
        connection: Connection,
        rate: float | None,
        append: bool,
        experiments: Sequence[str | None] = (None,),
    ) -> None:
        """In `experiments`, None means the one with the project's name."""
        self.connection, self._rate = connection, rate
        self.timeline: Timeline = connection.prepare()
        self.lifecycles = list(map(self.timeline.of, experiments))  # As they were at the start.
        log = connection.log
        used = any(log.ends("outcomes", range(log.describe(["outcomes"])["outcomes"].partitions)).values())
        if used and not append:
            raise RitaError(
                f"{self.timeline.project.name} already has outcomes, and a replay would mix with them and "
                "close their periods. Use a config with another name, or pass --append."
            )
        self.summaries = Summaries(connection)
        self.periods = 0  # How many it has closed.
        self._outcomes, self._sending_s, self._began_s = 0, 0.0, time.monotonic()
        self.on_sent: Callable[[int], object] = lambda _: None

    @property
    def last_closed(self) -> dict[str, int]:
        """By experiment."""
        return {each.name: each.period + self.periods - 1 for each in self.lifecycles}

    def outcomes(
        self,
        individuals: list[str],
        values: Mapping[str, list[float]],
        arms: Mapping[str, list[str | None]],
        times_s: list[float] | None = None,
    ) -> Iterator[Event]:
        """Makes events from a column for each metric and each experiment, in the short form if possible."""
        nothing = repeat(None)
        times = times_s or nothing
        if list(values) == [VALUE] and arms.keys() <= {name := self.timeline.project.name}:
            return map(Event, individuals, values[VALUE], nothing, arms.get(name, nothing), times)
        no_attributes = repeat(Event("").attributes)
        short = (nothing, nothing, nothing, times, nothing, no_attributes)
        return map(Event, individuals, *short, _objects(values), _objects(arms) if arms else nothing)

    def send(self, individuals: list[str], events: Iterable[Event], are_outcomes: bool = True) -> None:
        size = CHUNK if self._rate is None else max(1, min(CHUNK, int(self._rate / 100)))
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

    def close_period(self, time_s: float | None = None) -> None:
        began_s = time.monotonic()
        self.connection.sender.flush()
        self._sending_s += time.monotonic() - began_s
        self.periods += 1
        time_given = None if time_s is None else iso_time(time_s)
        self.connection.command(Boundary(time=time_given, periods=self.last_closed))

    def wait_for_summaries(self, on_summary: Callable[[Summary], object] = lambda _: None) -> list[Summary]:
        """Returns each experiment's summary of the last period that this feed closed."""
        return [self.summaries.wait_for(*closed, on_summary) for closed in self.last_closed.items()]

    def progress(self, gains: dict[str, float] | None = None) -> Progress:
        seconds, ours = time.monotonic() - self._began_s, self.last_closed
        seen = [summary for (name, _), summary in self.summaries.seen.items() if name in ours]
        fates = sum((Counter(summary.events) for summary in seen), Counter[str]())
        return Progress(
            experiments=len(ours),
            periods=self.periods,
            outcomes=self._outcomes,
            seconds=seconds,
            outcomes_per_second=self._outcomes / seconds,
            sent_per_second=self._outcomes / self._sending_s if self._outcomes else 0.0,
            events=listed_fates(fates) if seen else None,
            summary=seen[-1] if seen else None,
            gain=statistics.fmean(gains.values()) if gains else None,
            gains=gains,
        )

    def close(self) -> None:
        self.summaries.close()


def _objects(columns: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """An object for each row, without its empty cells."""
    for row in zip(*columns.values(), strict=True):
        yield {name: cell for name, cell in zip(columns, row, strict=True) if cell is not None}
