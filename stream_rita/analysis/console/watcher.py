"""Keeps the project's status current, in the background."""

import threading
import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

import structlog

from stream_rita.analysis.console.rejections import Examples
from stream_rita.backends.connection import Connection
from stream_rita.backends.kafka.log import TOPICS
from stream_rita.backends.status import Status, read_status
from stream_rita.config import Config
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.formats.outputs import Rejection

_LOOK_EVERY_S = 2.0

Kind = Literal["connecting", "kafka", "redis", "unstarted", "other"]


class Problem(NamedTuple):
    """Why the status cannot be read."""

    kind: Kind
    detail: str = ""


@dataclass(frozen=True)
class View:
    """The project at one moment."""

    time_s: float
    # The id of `.control`. It changes when the project is destroyed, and then started or restored again.
    origin: str
    status: Status
    timeline: Timeline  # At the end of `.control`.
    checkpointed: list[Lifecycle]  # As far as shard 0 has come.
    examples: dict[str, Rejection]  # The latest rejected record, by reason.


class Watcher:
    """Holds the last view that it could read, and the problem that has stopped it since, if any."""

    def __init__(self, config: Config) -> None:
        self._connection, self._examples, self._origin = Connection(config), Examples(), ""
        self.view: View | None = None
        self.problem: Problem | None = Problem("connecting")

    def run(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            self.look()
            stopping.wait(_LOOK_EVERY_S)

    def look(self) -> None:
        connection = self._connection
        asking: Kind = "kafka"
        try:
            if len(topics := connection.log.describe()) < len(TOPICS):
                self.view, self.problem = None, Problem("unstarted")
                return
            if self._origin not in ("", topics["control"].id):  # The topics were made again, so start afresh.
                connection = self._connection = Connection(connection.config)
                self._examples = Examples()
            self._origin = topics["control"].id
            asking = "redis"
            header, _ = connection.stores[0].inspect([])
            asking = "kafka"
            timeline, examples = connection.timeline(), self._examples.latest(connection.log)
            asking = "other"  # Reading the status uses both servers.
            checkpointed = list(header.state.timeline.lifecycles.values()) if header else []
            self.view = View(
                time.time(), self._origin, read_status(connection), timeline, checkpointed, examples
            )
            self.problem = None
        except RitaError as error:
            self.problem = Problem(asking if isinstance(error, Unavailable) else "other", str(error))
        except Exception:  # If this thread ended, pages would go on showing old figures as new.
            structlog.get_logger().exception("Reading the status failed.")
            self.problem = Problem("other", "See the console's log.")
