"""The base class of the worker and the relay, which starts them again when Kafka or Redis fails."""

import threading
import time
from abc import ABC, abstractmethod

import structlog

from stream_rita.core.errors import Unavailable

_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.2, 5.0
_SETTLED_AFTER_S = 60.0  # After running this long, the next failure gets the shortest wait again.


class Service(ABC):
    """Holds the signal to stop, a count of restarts, and the time of the last progress."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self.restarts = 0
        self._beat_s = time.monotonic()  # When it last made progress.

    @abstractmethod
    def is_ready(self) -> bool: ...

    @abstractmethod
    def is_healthy(self) -> bool: ...

    @abstractmethod
    def _serve(self) -> None:
        """Joins the consumer group and works until `stopping` is set. Any failure leaves the group."""

    def run(self) -> None:
        """Returns once `stopping` is set. Raises RitaError for what only a person can fix."""
        wait_s = _FIRST_WAIT_S
        while not self.stopping.is_set():
            began_s = self._beat_s = time.monotonic()
            try:
                self._serve()
            except Unavailable as error:
                self.restarts += 1
                settled = time.monotonic() - began_s > _SETTLED_AFTER_S
                wait_s = _FIRST_WAIT_S if settled else min(2 * wait_s, _LONGEST_WAIT_S)
                structlog.get_logger().warning("Trying again.", cause=str(error), in_seconds=wait_s)
                self.stopping.wait(wait_s)
