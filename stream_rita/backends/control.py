"""Follows `.control` for programs that need the settings and the open periods, but run no shard."""

from collections.abc import Callable, Iterator
from copy import copy

from stream_rita.backends.inbox import read_batches
from stream_rita.backends.ports import Log
from stream_rita.backends.snapshots import latest_trailer
from stream_rita.backends.topic_ids import same_topic
from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Settings
from stream_rita.core.events.timeline import Timeline, timeline_of
from stream_rita.core.formats.header import Header
from stream_rita.core.records import Record


def read_commands(log: Log, start: int, end: int) -> Iterator[Record]:
    return (record for batch in read_batches(log, "control", {0: start}, {0: end}) for record in batch.rows())


class ControlFollower:
    """Holds a timeline, and how far into `.control` it reaches. It starts from shard 0's latest snapshot."""

    def __init__(self, log: Log, configured: Settings, checkpoint: Callable[[], Header | None]) -> None:
        """`checkpoint` gives shard 0's header from Redis, which is needed only if its snapshot is lost."""
        self._log, self._configured, self._checkpoint = log, configured, checkpoint
        self._timeline, self.offset = Timeline.at_start(configured), 0
        self.topic_id = ""

    def catch_up(self) -> Timeline:
        end = self._log.ends("control", [0])[0]
        if end != self.offset:
            start = self._log.starts("control", [0])[0]
            if self._timeline.recorded is None or not start <= self.offset <= end:
                self._start_over(start, end)
            for record in read_commands(self._log, self.offset, end):
                self._timeline.accept(record)
                self.offset = record.offset + 1
            self.offset = max(self.offset, end)
        return copy(self._timeline)

    def _start_over(self, start: int, end: int) -> None:
        trailer = latest_trailer(self._log, 0)
        header = trailer.header if trailer else self._checkpoint() if start else None
        self.topic_id = control_id = self._log.describe()["control"].id
        if (
            header
            and same_topic(header.position.topic_ids["control"], control_id)
            and header.position.control >= start
        ):
            self._timeline, self.offset = header.state.timeline, header.position.control
        elif start == 0:
            self._timeline = timeline_of(read_commands(self._log, 0, end), self._configured)
            self.offset = end
        else:
            raise RitaError(
                "The first records of the project's control topic are gone, and no snapshot covers them. "
                "Restore a backup, give the project a new name, or run `stream-rita destroy`."
            )
