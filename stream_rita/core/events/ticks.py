"""Works out when a schedule closes a period."""

import math
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache

from cronsim import CronSim

from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.settings import Schedule


def ticks_after(schedule: Schedule | None, time_s: float) -> Iterator[float]:
    """As in cron, a time that daylight saving skips fires after the gap, and a repeated one fires once."""
    if schedule is None:
        return
    start = datetime.fromtimestamp(time_s // 60 * 60 - 1, schedule.timezone)
    seconds = sorted(CronSim(schedule.cron, start).seconds)
    # cronsim allows for daylight saving only with five fields, so the seconds are added here.
    for minute in CronSim(" ".join(schedule.cron.split()[-5:]), start):
        for tick_s in (minute.timestamp() + second for second in seconds):
            # Inside a repeated hour, the next time on the wall clock can be one that has already passed.
            if tick_s > time_s:
                yield (time_s := tick_s)


def next_tick_s(timeline: Timeline, lifecycle: Lifecycle) -> float:
    """When the experiment's open period is due to close. Infinite without a schedule."""
    return _first_tick_s(timeline.schedule_of(lifecycle), served_s(timeline, lifecycle))


def served_s(timeline: Timeline, lifecycle: Lifecycle) -> float:
    """The load tool can date boundaries long before the experiment began."""
    return max(lifecycle.boundary_s or 0, lifecycle.began_s or timeline.began_s or 0)


@lru_cache(maxsize=1024)
def _first_tick_s(schedule: Schedule | None, time_s: float) -> float:
    return next(ticks_after(schedule, time_s), math.inf)
