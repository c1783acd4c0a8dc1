"""Sends a numbered boundary at each tick of each experiment's recorded schedule."""

import math
from itertools import takewhile

import structlog

from stream_rita.backends.connection import Connection
from stream_rita.backends.kafka.relay_wait import RelayWait
from stream_rita.core.errors import Unavailable
from stream_rita.core.events.commands import Boundary
from stream_rita.core.events.fields import iso_time
from stream_rita.core.events.ticks import next_tick_s, served_s, ticks_after
from stream_rita.core.events.timeline import Timeline

_LOOK_EVERY_S = 1.0  # How soon a changed schedule is noticed.
logger = structlog.get_logger()


class Scheduler:
    """Sends the boundaries of the recorded schedule, each once the relay has caught up.

    `.control` says whether a tick has been served, so any worker can take over from another.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._look_at_s = 0.0
        self._waits: dict[tuple[float, str], RelayWait] = {}  # By the tick that is due, and the source topic.
        self.waiting_for: str | None = None  # What holds up a close that is due, as a sentence.

    def tend(self, now_s: float) -> None:
        """Call it often. It asks Kafka a few questions, and never sleeps."""
        if now_s < self._look_at_s:
            return
        timeline = self._connection.timeline()
        dues_s = {lifecycle.name: next_tick_s(timeline, lifecycle) for lifecycle in timeline.live}
        due = [timeline.lifecycles[name] for name, due_s in dues_s.items() if due_s <= now_s]
        # An experiment that falls due later begins a wait of its own, and never holds up an earlier one.
        self._waits = {key: wait for key, wait in self._waits.items() if key[0] in dues_s.values()}
        if not due:
            self.waiting_for, self._look_at_s = None, min(now_s + _LOOK_EVERY_S, *dues_s.values(), math.inf)
            return
        held_up = {
            due_s: self._relay_holds_up(timeline, due_s, now_s)
            for due_s in {dues_s[each.name] for each in due}
        }
        self.waiting_for = next(filter(None, held_up.values()), None)
        ready = [lifecycle for lifecycle in due if not held_up[dues_s[lifecycle.name]]]
        for lifecycle in ready:
            ticks = ticks_after(timeline.schedule_of(lifecycle), served_s(timeline, lifecycle))
            if (count := sum(1 for _ in takewhile(lambda tick: tick <= now_s, ticks))) > 1:
                logger.warning(
                    "Several ticks passed with no worker or no relay. They end in one close.",
                    experiment=lifecycle.name,
                    ticks=count,
                )
        if ready:
            # The numbers make a second worker's copy a repeat. Dating it by our clock, which is past the
            # tick, marks the tick as served even if the broker's clock is behind.
            self._connection.command(
                Boundary(time=iso_time(now_s), periods={each.name: each.period for each in ready})
            )

    def _relay_holds_up(self, timeline: Timeline, due_s: float, now_s: float) -> str | None:
        if timeline.source is None:
            return None
        key = due_s, timeline.source.topic
        if key not in self._waits:
            self._waits[key] = RelayWait(self._connection.log, timeline.source.topic)
        try:
            return self._waits[key].waiting_for(now_s)
        except Unavailable as error:  # The shards can go on, even if this user may not see the app's topic.
            self._look_at_s = now_s + _LOOK_EVERY_S
            return f"The close waits to learn how far the relay has read. {error}"
