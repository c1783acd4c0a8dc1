"""Sends a numbered boundary at each tick of the `[schedule]`."""

from collections import deque
from collections.abc import Iterator
from datetime import datetime
from itertools import takewhile

import structlog
from cronsim import CronSim

from stream_rita.backends.connection import Connection
from stream_rita.core.events.commands import Boundary
from stream_rita.core.events.fields import iso_time
from stream_rita.core.settings import Schedule

_LOOK_EVERY_S = 1.0  # How soon a changed schedule is noticed.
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
    """Sends the boundaries of the recorded schedule.

    `.control` says whether a tick has been served, so any worker can take over from another.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._look_at_s = 0.0
        self.waiting_for: str | None = None  # What holds up a close that is due, as a sentence.

    def tend(self, now_s: float) -> None:
        if now_s < self._look_at_s:
            return
        self._look_at_s = now_s + _LOOK_EVERY_S
        timeline = self._connection.timeline()
        if timeline.recorded is None or (schedule := timeline.recorded.schedule) is None:
            return
        # The load tool can date boundaries long before the experiment began.
        served_s = max(timeline.boundary_s or 0, timeline.began_s or 0)
        self._look_at_s = min(self._look_at_s, next(ticks_after(schedule, served_s), float("inf")))
        due = deque(enumerate(takewhile(lambda tick: tick <= now_s, ticks_after(schedule, served_s)), 1), 1)
        if not due:
            return
        count, tick_s = due[0]
        if count > 1:
            logger.warning("Several ticks passed with no worker. They end in one close.", ticks=count)
        # The number makes a second worker's copy a repeat. Dating it by our clock, which is past the tick,
        # marks the tick as served even if the broker's clock is behind.
        self._connection.command(Boundary(timeline.period, iso_time(max(now_s, tick_s))))
        self._look_at_s = min(now_s + _LOOK_EVERY_S, next(ticks_after(schedule, now_s), float("inf")))
