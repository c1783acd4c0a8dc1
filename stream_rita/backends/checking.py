"""Checks events before they are sent, with the worker's own decoder."""

import numpy as np

from stream_rita.backends.redis.lookups import Lookups
from stream_rita.config import Config
from stream_rita.core.errors import Unavailable
from stream_rita.core.events.decoding import Events, Vocabulary, decode_events, problems_of

# These reasons can stop holding when `apply` adds an arm or a metric, or widens a range.
_DEPEND_ON_SETTINGS = {"unknown_arm", "out_of_range", "missing_field"}


class EventCheck:
    """Holds the metrics and arms that events are checked against, which at first are the file's.

    A good event costs no call. Only `refresh` or a doubtful event makes it ask Redis for the current ones.
    """

    def __init__(self, config: Config, lookups: Lookups) -> None:
        self._vocabulary, self._lookups = config.vocabulary, lookups

    def decode(self, payloads: list[bytes]) -> Events:
        """Against the settings last seen. If `doubt_about` finds anything, follow it with `decode_afresh`."""
        return decode_events(payloads, np.zeros(len(payloads), np.int64), self._vocabulary)

    def refresh(self) -> None:
        directory = self._lookups.directory()
        self._vocabulary = Vocabulary(directory.name, directory.metrics, directory.lifecycles)

    def decode_afresh(self, payloads: list[bytes], doubt: str) -> Events:
        try:
            self.refresh()
        except Unavailable as error:
            raise Unavailable(
                f"Nothing was sent: {doubt}. The settings may have changed since, but cannot be read. {error}"
            ) from None
        return self.decode(payloads)


def doubt_about(events: Events) -> str | None:
    """The first problem that newer settings might not have."""
    problems = (each for at, each in problems_of(events).items() if events.individuals[at])
    return next((problem.detail for problem in problems if problem.reason in _DEPEND_ON_SETTINGS), None)
