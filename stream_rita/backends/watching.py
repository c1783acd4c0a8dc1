"""Lets a command wait for what the workers publish."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from stream_rita.backends.connection import Connection
from stream_rita.backends.inbox import WAIT_S, Inbox
from stream_rita.core.closing.summary import Summary, decode_summary
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.records import Topic

NO_WORKER_S = 15.0  # Longer than a worker takes to start, or to rejoin after a failure.
CHECKPOINT_PATIENCE_S = 10.0


class NoWorker(RitaError):
    def __init__(self) -> None:
        super().__init__("No worker is running this project. Start `stream-rita worker`.")


def wait_for_worker(connection: Connection) -> None:
    deadline = time.monotonic() + NO_WORKER_S
    while not connection.log.workers():
        if time.monotonic() > deadline:
            raise NoWorker
        time.sleep(0.1)


class Tail:
    """Follows every partition of an output topic."""

    def __init__(self, connection: Connection, topic: Topic) -> None:
        self._log = log = connection.log
        partitions = range(log.describe([topic])[topic].partitions)
        self._inbox = Inbox(log.reader(topic), log.ends(topic, partitions))

    def until(self, done: Callable[[], bool]) -> Iterator[list[bytes]]:
        """Yields values as they come. It waits as long as a worker is running, and raises if none is."""
        alive_s = asked_s = time.monotonic()
        while not done():
            if self._inbox.fill(WAIT_S):
                alive_s = time.monotonic()
                yield from (records.values.tolist() for records in self._inbox.take_all().values())
            elif time.monotonic() > asked_s + 1:
                asked_s = time.monotonic()
                alive_s = asked_s if self._log.workers() else alive_s
                if asked_s > alive_s + NO_WORKER_S:
                    raise NoWorker

    def close(self) -> None:
        self._inbox.close()


class Summaries(Tail):
    """Holds the summaries that are published after it was made, by experiment and period."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection, "periods")
        self.seen: dict[tuple[str, int], Summary] = {}

    def wait_for(
        self, experiment: str, period: int, on_summary: Callable[[Summary], object] = lambda _: None
    ) -> Summary:
        for values in self.until(lambda: (experiment, period) in self.seen):
            for summary in map(decode_summary, values):
                self.seen[summary.settings.name, summary.period] = summary
                on_summary(summary)
        return self.seen[experiment, period]


def wait_for_checkpoints(connection: Connection, periods: Mapping[str, int]) -> None:
    """Waits briefly until Redis holds these closes, so that the next `show`, `status` or lookup sees them."""
    deadline = time.monotonic() + CHECKPOINT_PATIENCE_S
    with suppress(Unavailable):
        while time.monotonic() < deadline:
            if all(header and _has_closed(header.state.timeline, periods) for header in connection.headers()):
                return
            time.sleep(WAIT_S)


def _has_closed(timeline: Timeline, periods: Mapping[str, int]) -> bool:
    known = timeline.lifecycles
    return all(name in known and known[name].period > period for name, period in periods.items())
