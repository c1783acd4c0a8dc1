"""Closes the open period on an operator's command."""

import time
from collections.abc import Callable
from contextlib import closing

from stream_rita.backends.connection import Connection
from stream_rita.backends.kafka.relay_wait import RelayWait
from stream_rita.backends.watching import NoWorker, Summaries, wait_for_checkpoints
from stream_rita.core.closing.summary import Summary
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.commands import Boundary

_SAY_AFTER_S, _SAY_EVERY_S = 1.0, 10.0


def close_period(
    connection: Connection,
    discard: bool,
    wait: bool,
    without_relay: bool = False,
    say: Callable[[str], object] = len,
) -> tuple[int, Summary | None]:
    """Returns the period, and its summary if `wait` is set and a worker is running.

    It first waits for the relay, if a mapping is recorded, and tells `say` now and then what it waits for.
    """
    connection.prepare()
    with closing(Summaries(connection)) as summaries:
        # Read after the tail is open, or the summary of someone else's boundary could be missed.
        timeline = connection.timeline()
        period = timeline.period
        if timeline.source and not without_relay:
            _wait_for_relay(connection, timeline.source.topic, period, say)
        connection.command(Boundary(period, discard=discard or None))
        try:
            if discard and connection.timeline().discarded < period:
                raise RitaError(
                    f"Another boundary closed period {period} first, so it was not discarded. "
                    "Run this again only if the period that is now open should be discarded."
                )
            if not wait or not connection.log.workers():
                return period, None
            summary = summaries.wait_for(period)
        except (NoWorker, Unavailable):  # An error would invite a second try, which closes a second period.
            return period, None
    wait_for_checkpoints(connection, period)
    return period, summary


def _wait_for_relay(connection: Connection, topic: str, period: int, say: Callable[[str], object]) -> None:
    relay, say_at_s = RelayWait(connection.log, topic), time.monotonic() + _SAY_AFTER_S
    while waiting_for := relay.waiting_for(now_s := time.monotonic()):
        if now_s > say_at_s:
            if connection.timeline().period > period:
                return  # Someone else has closed it, and our boundary will be a repeat.
            say(waiting_for)
            say_at_s = now_s + _SAY_EVERY_S
        time.sleep(0.05)
