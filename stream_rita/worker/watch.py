"""Watches Kafka for a worker: whether it answers, and whether the topics still have the right settings."""

import threading
from collections.abc import Callable
from contextlib import suppress

from stream_rita.backends.connection import Connection
from stream_rita.backends.kafka.topics import retention_ms
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.replica.waits import Wait
from stream_rita.worker.waits import Waits

WATCH_EVERY_S = 3.0
DIRECT_EVERY_S = 0.5


def keep_lookups_directed(
    connection: Connection, stopping: threading.Event, is_live: Callable[[], bool]
) -> None:
    """Brings each command to the lookups at once, however far behind the shards are.

    It leaves an empty Redis, or an earlier release's, as it is until a recovery has succeeded.
    """
    while not stopping.wait(DIRECT_EVERY_S):
        with suppress(RitaError):  # The shards and the `TopicWatch` say what is wrong with either server.
            if is_live() or any(store.directed_to() for store in connection.stores):
                connection.direct_lookups()


class TopicWatch:
    """Holds what the last look at Kafka found. A standby makes no other request, so it needs this too."""

    def __init__(self, connection: Connection) -> None:
        """The connection must be its own, because `run` has a thread to itself."""
        self._connection, self.stopping = connection, threading.Event()
        self.trouble: str | None = None  # Why Kafka did not answer.
        self.retention_s: float | None = None  # That of `.outcomes`.

    def run(self, waits: Waits) -> None:
        """Raises RitaError for a setting that the promises need, and that it may not put back."""
        while not self.stopping.wait(WATCH_EVERY_S):
            try:
                self.look()
            except Unavailable as error:
                self.trouble = str(error)
            else:
                self.trouble = None
            # Noted here, because the worker's own thread may be in a request that waits for Kafka.
            waits.note("kafka", Wait("kafka", self.trouble) if self.trouble else None)

    def look(self) -> None:
        topics = self._connection.topics
        found = topics.settings()
        if found.keys() >= {"outcomes", "control", "snapshots"}:  # A shard's owner reports a missing one.
            topics.mend(found, self._connection.recorded())
            limit_ms = retention_ms(found["outcomes"])
            self.retention_s = None if limit_ms is None else limit_ms / 1000
