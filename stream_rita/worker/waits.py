"""Makes every wait that lasts visible, in the log and in the metrics."""

from collections.abc import Callable
from typing import Any

from stream_rita.replica.waits import Wait

FIRST_WARNING_S, WARN_EVERY_S = 5.0, 60.0


class Waits:
    """Holds what each activity of a shard or a worker is waiting for, and since when."""

    def __init__(self, logger: Any, clock: Callable[[], float]) -> None:
        self._logger, self._clock = logger, clock
        self._since_s: dict[str, tuple[str, float]] = {}  # With the reason, by activity.
        self._warned_s: dict[str, float] = {}

    def seconds(self) -> dict[str, float]:
        """By reason. Another thread may call it."""
        return {reason: self._clock() - since_s for reason, since_s in list(self._since_s.values())}

    def note(self, activity: str, wait: Wait | None) -> None:
        """Call it again and again while the wait lasts, and with None once the activity has moved on."""
        if activity in self._since_s and (wait is None or wait.reason != self._since_s[activity][0]):
            reason, since_s = self._since_s.pop(activity)
            if self._warned_s.pop(activity, None):
                self._logger.info("The wait is over.", reason=reason, seconds=round(self._clock() - since_s))
        if wait:
            now_s = self._clock()
            _, since_s = self._since_s.setdefault(activity, (wait.reason, now_s))
            warned_s = self._warned_s.get(activity)
            if now_s >= (warned_s + WARN_EVERY_S if warned_s else since_s + FIRST_WARNING_S):
                self._warned_s[activity] = now_s
                self._logger.warning(wait.detail, reason=wait.reason, seconds=round(now_s - since_s))
