"""Hands freed memory back to the system.

glibc keeps what a thread has freed for that thread, so a close and a checkpoint would each hold their peak.
"""

import ctypes
import resource

# Memory that was handed back is slow to use again, so it trims often only while the process's peak is rising.
_EVERY_S, _RISING_EVERY_S, _RISE = 10.0, 1.0, 1.02
_trim = getattr(ctypes.CDLL(None), "malloc_trim", int)  # Other allocators lack this call.


class Trimmer:
    """Holds the time of the last trim, and the most memory that the process had used by then."""

    def __init__(self) -> None:
        self._trimmed_s, self._peak = 0.0, 0

    def trim_if_due(self, now_s: float) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if now_s > self._trimmed_s + (_RISING_EVERY_S if peak > _RISE * self._peak else _EVERY_S):
            self._trimmed_s, self._peak = now_s, peak
            _trim(0)
