"""Sends a numbered boundary at each tick of the recorded schedule."""

import math
from collections.abc import Iterator
from datetime import datetime
from itertools import takewhile

import structlog
from cronsim import CronSim

from stream_rita.backends.connection import Connection
from stream_rita.backends.kafka.relay_wait import RelayWait
from stream_rita.core.errors import Unavailable
from stream_rita.core.events.commands import Boundary
from stream_rita.core.events.fields import iso_time
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.settings import Schedule

_LOOK_EVERY_S = 1.0  # How soon a changed schedule is noticed.
logger = structlog.get_logger()


def ticks_after(schedule: Schedule, time_s: float) -> Iterator[float]:
    """As in cron, a time that daylight saving skips fires after the gap, and a repeated one fires once."""
    start = datetime.fromtimestamp(time_s // 60 * 60 - 1, schedule.timezone)
    seconds = sorted(CronSim(schedule.cron, start).seconds)
    # cronsim allows for daylight saving only with five fields, so the seconds are added here.
    for minute in CronSim(" ".join(schedule.cron.split()[-5:]), start):
        for tick_s in (minute.timestamp() + second for second in seconds):
            # Inside a repeated hour, the next time on the wall clock can be one that has already passed.
            if tick_s > time_s:
                yield (time_s := tick_s)


class Scheduler:
    """Sends the boundaries of the recorded schedule, each once the relay has caught up.

    `.control` says whether a tick has been served, so any worker can take over from another.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._look_at_s = 0.0
        self._waits: dict[tuple[int, str], RelayWait] = {}  # At most one, by period and source topic.
        self.waiting_for: str | None = None  # What holds up a close that is due, as a sentence.

    def tend(self, now_s: float) -> None:
        """Call it often. It asks Kafka a few questions, and never sleeps."""
        if now_s < self._look_at_s:
            return
        timeline = self._connection.timeline()
        schedule = timeline.recorded.schedule if timeline.recorded else None
        # The load tool can date boundaries long before the experiment began.
        served_s = max(timeline.boundary_s or 0, timeline.began_s or 0)
        due_s = next(ticks_after(schedule, served_s), math.inf) if schedule else math.inf
        if schedule is None or now_s < due_s:
            self._waits, self.waiting_for = {}, None
            self._look_at_s = min(now_s + _LOOK_EVERY_S, due_s)
            return
        self.waiting_for = self._relay_holds_up(timeline, now_s)
        if self.waiting_for:
            return
        if (
            ticks := sum(1 for _ in takewhile(lambda tick: tick <= now_s, ticks_after(schedule, served_s)))
        ) > 1:
            logger.warning(
                "Several ticks passed with no worker or no relay. They end in one close.", ticks=ticks
            )
        # The number makes a second worker's copy a repeat. Dating it by our clock, which is past the tick,
        # marks the tick as served even if the broker's clock is behind.
        self._connection.command(Boundary(timeline.period, iso_time(now_s)))
        self._look_at_s = min(now_s + _LOOK_EVERY_S, next(ticks_after(schedule, now_s), math.inf))

    def _relay_holds_up(self, timeline: Timeline, now_s: float) -> str | None:
        if timeline.source is None:
            return None
        key = timeline.period, timeline.source.topic
        if key not in self._waits:
            self._waits = {key: RelayWait(self._connection.log, timeline.source.topic)}
        try:
            return self._waits[key].waiting_for(now_s)
        except Unavailable as error:  # The shards can go on, even if this user may not see the app's topic.
            self._look_at_s = now_s + _LOOK_EVERY_S
            return f"The close waits to learn how far the relay has read. {error}"
