"""Sends a numbered boundary at each tick of the `[schedule]`."""

from collections import deque
from collections.abc import Iterator
from datetime import datetime
from itertools import takewhile

import structlog
from cronsim import CronSim

from stream_rita.backends.connection import Connection
from stream_rita.backends.inbox import read_control
from stream_rita.core.events.commands import Boundary
from stream_rita.core.events.fields import iso_time
from stream_rita.core.events.timeline import timeline_of
from stream_rita.core.settings import Schedule

_RESEND_AFTER_S = 30.0
logger = structlog.get_logger()


def ticks_after(schedule: Schedule, time_s: float) -> Iterator[float]:
    """Like cron: a time that daylight saving skips fires after the gap, and one it repeats fires once."""
    start = datetime.fromtimestamp(time_s // 60 * 60 - 1, schedule.timezone)
    seconds = sorted(CronSim(schedule.cron, start).seconds)
    # cronsim allows for daylight saving only with five fields, so the seconds are added here.
    for minute in CronSim(" ".join(schedule.cron.split()[-5:]), start):
        for tick_s in (minute.timestamp() + second for second in seconds):
            # Inside a repeated hour, the next time on the wall clock can be one that has already passed.
            if tick_s > time_s:
                yield (time_s := tick_s)


class Scheduler:
    """Keeps no state of its own: `.control` says whether a tick has been served, so any worker may run it."""

    def __init__(self, connection: Connection, schedule: Schedule) -> None:
        self._connection, self._schedule = connection, schedule
        self._look_at_s = 0.0

    def tend(self, now_s: float) -> None:
        if now_s < self._look_at_s:
            return
        control = read_control(self._connection.log)
        timeline = timeline_of(control, self._connection.config.experiment)
        # A replayed log can date boundaries long before the experiment began.
        served_s = max(timeline.boundary_s or 0, control[0].timestamp_ms / 1000)
        self._look_at_s = next(ticks_after(self._schedule, served_s), float("inf"))
        due = deque(
            enumerate(takewhile(lambda tick: tick <= now_s, ticks_after(self._schedule, served_s)), 1), 1
        )
        if not due:
            return
        count, tick_s = due[0]
        if count > 1:
            logger.warning("Several ticks passed with no worker. They end in one close.", ticks=count)
        # The number makes a second worker's copy a repeat. Dating it by our clock, which is past the tick,
        # marks the tick as served even if the broker's clock is behind.
        self._connection.command(Boundary(timeline.period, iso_time(max(now_s, tick_s))))
        self._look_at_s = min(now_s + _RESEND_AFTER_S, next(ticks_after(self._schedule, now_s), float("inf")))
