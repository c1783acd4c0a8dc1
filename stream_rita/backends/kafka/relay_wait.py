"""Holds a close back until the relay has passed what the app's topic held when the close was due."""

import math

from stream_rita.backends.kafka.log import KafkaLog
from stream_rita.backends.kafka.ranges import Offsets
from stream_rita.backends.kafka.relay_position import read_group_offsets
from stream_rita.core.words import counted_noun

_SHORT_WAIT_S = 1.0
_LOOK_EVERY_S = 1.0  # At most. A wait that has just begun looks sooner.
_CATCHING_UP = 0.8  # A wait must be shorter than the one before by this factor, so that they come to an end.


class RelayWait:
    """One close's wait. It never sleeps, so the caller asks until nothing is left.

    Events that arrive during a long wait were produced under the old arms too. So it then notes the topic's
    ends again and waits for those, as long as the relay is catching up.
    """

    def __init__(self, log: KafkaLog, topic: str) -> None:
        self._log, self.topic = log, topic
        self._noted: Offsets | None = None
        self._noted_s, self._last_wait_s, self._look_at_s = 0.0, math.inf, 0.0
        self._waiting_for: str | None = None

    def waiting_for(self, now_s: float) -> str | None:
        """Says in a sentence what the close still waits for, or returns None once it may go ahead."""
        if now_s < self._look_at_s:
            return self._waiting_for
        if self._noted is None:
            self._noted_s = now_s
        self._waiting_for, waited_s = self._look(), now_s - self._noted_s
        if self._waiting_for:
            self._look_at_s = now_s + min(waited_s / 2, _LOOK_EVERY_S)
        elif _SHORT_WAIT_S < waited_s < _CATCHING_UP * self._last_wait_s:
            self._noted, self._last_wait_s = None, waited_s
            return self.waiting_for(now_s)
        return self._waiting_for

    def _look(self) -> str | None:
        log, topic = self._log, self.topic
        if not (found := log.describe_named([topic]).get(topic)):
            return None
        ends = log.offsets(topic, range(found.partitions), "end")
        # An end moves back if the topic is truncated, or is deleted and made again.
        self._noted = {p: min(end, ends.get(p, 0)) for p, end in (self._noted or ends).items()}
        position = read_group_offsets(log, topic, found.partitions)
        read_to = log.offsets(topic, self._noted.keys() - position.keys(), "start")
        read_to |= {partition: bookmark.next_offset(found) for partition, bookmark in position.items()}
        if not (left := sum(max(0, end - read_to[partition]) for partition, end in self._noted.items())):
            return None
        if not position:
            return f"The close waits for a relay to start reading {topic}."
        return f"The close waits for the relay, which has {counted_noun(left, 'offset')} of {topic} to pass."
