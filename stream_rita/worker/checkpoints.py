"""Keeps Redis up to date with a shard, on a thread of its own, so that only a close ever waits for it."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import NamedTuple

import structlog

from stream_rita.backends.ports import Listing, RolledBack, Stamp, Store, Superseded
from stream_rita.core.errors import Unavailable
from stream_rita.core.formats.checkpoint import Changes, take_changes
from stream_rita.core.formats.directory import Directory, Notice
from stream_rita.core.formats.header import Header, Position
from stream_rita.core.formats.packing import pack
from stream_rita.core.shard import Shard

PROBE_EVERY_S = 1.0
# Under load, a write is followed by a rest of this many times its length, so that it slows ingest little.
_REST, _LONGEST_REST_S = 10, 30.0
_LONGEST_WAIT_S = 20.0  # For a write to end before a close, counted from the write's start.
logger = structlog.get_logger()


class _Write(NamedTuple):
    stamp: Stamp
    base: Stamp | None
    changes: Changes
    header: bytes
    notice: bytes
    listing: Listing
    keys: int
    oldest_change_s: float


class Checkpoints:
    """Holds the stamp of the checkpoint in Redis, the write that is on its way there, and when to write next.

    While nothing changes, it checks once a second that Redis still has the last checkpoint.
    """

    def __init__(
        self, store: Store, executor: Executor, clock: Callable[[], float], first: Stamp, base: Stamp | None
    ) -> None:
        self._store, self._executor, self._clock = store, executor, clock
        self._stamp, self._base, self._base_keys = first, base, 0
        self._write: _Write | None = None  # Taken from memory, and not yet known to be stored.
        self._running: Future[None] | None = None
        self._changed_s: float | None = clock()  # When memory first differed from the last write.
        self._urgent = True
        self._listed: Listing | None = None
        self.trouble: str | None = None  # Why the last write or check failed.
        self._taken_s = self._rested_s = self._tried_s = -float("inf")

    @property
    def unsaved_since_s(self) -> float | None:
        return self._write.oldest_change_s if self._write else self._changed_s

    @property
    def is_writing(self) -> bool:
        return self._write is not None and self.trouble is None

    def note_change(self, urgent: bool) -> None:
        self._changed_s = self._clock() if self._changed_s is None else self._changed_s
        self._urgent |= urgent

    def is_due(self, every_s: float, under_load: bool) -> bool:
        """Collects the result of the last write or probe, and starts a retry or a probe if one is due."""
        self._collect()
        if self._running:
            return False
        now = self._clock()
        waited = now >= self._taken_s + every_s and (now >= self._rested_s or not under_load)
        if not self._write and self._changed_s is not None and (self._urgent or waited):
            return True
        if now >= self._tried_s + PROBE_EVERY_S:
            self._start()
        return False

    def is_worth_waiting_for(self) -> bool:
        """Whether a write is on its way that has neither failed nor taken too long."""
        self._collect()
        return self.is_writing and self._clock() < self._tried_s + _LONGEST_WAIT_S

    def save(self, shard: Shard, header: Header) -> None:
        """Call it when `is_due`, with everything in memory committed."""
        self._stamp = self._stamp._replace(sequence=self._stamp.sequence + 1)
        self._write = _Write(
            self._stamp,
            self._base,
            take_changes(shard, everything=self._base is None),
            pack(header),
            pack(Notice.of(shard.state)),
            self._listing(shard, header.position),
            header.keys,
            self._changed_s or header.time_s,
        )
        self._changed_s, self._urgent, self._taken_s = None, False, self._clock()
        self._start()

    def _start(self) -> None:
        self._tried_s = self._clock()
        if write := self._write:
            self._running = self._executor.submit(self._send, write)
        elif self._base:
            self._running = self._executor.submit(self._probe, self._base, self._base_keys)

    def _listing(self, shard: Shard, position: Position) -> Listing:
        if self._listed is None or self._listed.offset != position.control:
            self._listed = Listing(
                position.topic_ids["control"], position.control, pack(Directory.of(shard.timeline))
            )
        return self._listed

    def _send(self, write: _Write) -> None:
        self._store.write(
            write.stamp, write.base, write.changes.chunks(), write.header, write.notice, write.listing
        )

    def _probe(self, stamp: Stamp, keys: int) -> None:
        if not self._store.is_ready(stamp, keys):
            raise RolledBack("Redis lost the last checkpoint.")

    def _collect(self) -> None:
        if self._running is None or not self._running.done():
            return
        running, self._running = self._running, None
        try:
            running.result()
        except Superseded:
            raise
        except RolledBack:
            logger.warning("Redis does not hold the last checkpoint. Writing everything again from memory.")
            self._base = self._write = None
            self.note_change(urgent=True)
        except Unavailable as error:
            self.trouble = f"Checkpoints are delayed; decisions go on. {error}"
        else:
            self.trouble = None
            if self._write:
                self._rested_s = self._clock() + min(_REST * (self._clock() - self._tried_s), _LONGEST_REST_S)
                self._base, self._base_keys, self._write = self._write.stamp, self._write.keys, None
