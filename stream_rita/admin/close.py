"""Closes open periods on an operator's command."""

import time
from collections.abc import Callable
from contextlib import closing

import msgspec

from stream_rita.backends.connection import Connection
from stream_rita.backends.kafka.relay_wait import RelayWait
from stream_rita.backends.watching import NoWorker, Summaries, wait_for_checkpoints
from stream_rita.core.closing.summary import Summary
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.commands import ALL, Boundary
from stream_rita.core.events.timeline import Timeline

_SAY_AFTER_S, _SAY_EVERY_S = 1.0, 10.0


class Closed(msgspec.Struct):
    experiment: str
    period: int
    summary: Summary | None  # None unless the command waited, and a worker is running.


def close_periods(
    connection: Connection,
    experiment: str | None,
    discard: bool,
    wait: bool,
    without_relay: bool = False,
    say: Callable[[str], object] = lambda _: None,
) -> list[Closed]:
    """Closes one experiment's open period, or every experiment's for "*".

    It first waits for the relay, if a mapping is recorded, and tells `say` now and then what it waits for.
    """
    with closing(Summaries(connection)) as summaries:
        # `summaries` must be listening first, or it could miss the summary of someone else's boundary.
        timeline = connection.timeline()
        lifecycles = timeline.live if experiment == ALL else [timeline.of(experiment)]
        periods = {each.name: each.period for each in lifecycles}
        if timeline.source and not without_relay:
            _wait_for_relay(connection, timeline.source.topic, periods, say)
        connection.command(Boundary(periods=periods, discard=discard or None))
        unfinished = [Closed(name, period, None) for name, period in periods.items()]
        try:
            if discard:
                _check_discarded(connection.timeline(), periods)
            if not wait or not connection.log.workers():
                return unfinished
            closed = [
                Closed(name, period, summaries.wait_for(name, period)) for name, period in periods.items()
            ]
        except (NoWorker, Unavailable):  # After an error, a retry would close a second period.
            return unfinished
    wait_for_checkpoints(connection, periods)
    return closed


def _check_discarded(timeline: Timeline, periods: dict[str, int]) -> None:
    for name, period in periods.items():
        if timeline.lifecycles[name].discarded < period:
            raise RitaError(
                f"Another boundary closed period {period} of {name} first, so it was not discarded. "
                "Run this again only if the period that is now open should be discarded."
            )


def _wait_for_relay(
    connection: Connection, topic: str, periods: dict[str, int], say: Callable[[str], object]
) -> None:
    relay, say_at_s = RelayWait(connection.log, topic), time.monotonic() + _SAY_AFTER_S
    while waiting_for := relay.waiting_for(now_s := time.monotonic()):
        if now_s > say_at_s:
            lifecycles = connection.timeline().lifecycles
            if all(lifecycles[name].period > period for name, period in periods.items()):
                return  # Someone else has closed it, and our boundary will be a repeat.
            say(waiting_for)
            say_at_s = now_s + _SAY_EVERY_S
        time.sleep(0.05)
