"""Recovers every shard from Kafka alone, to one moment outside a close. Exports and backups start here."""

import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeVar

from stream_rita.backends.connection import Connection
from stream_rita.backends.history import read_history
from stream_rita.backends.inbox import read_batches
from stream_rita.backends.kafka import KafkaLog
from stream_rita.backends.ports import Log
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.commands import Settings
from stream_rita.core.formats import journal
from stream_rita.core.formats.header import Position
from stream_rita.core.formats.history import Block
from stream_rita.core.formats.packing import OLDEST_FORMAT
from stream_rita.core.shard import Shard
from stream_rita.replica import continuity
from stream_rita.replica.loading import Loaded, load_from_kafka
from stream_rita.replica.replica import Replica

CATCH_UP_S = 10.0  # How long running workers get to apply the commands that were sent before the call.
_ATTEMPTS = 5
_RETRY_S = 0.05

T = TypeVar("T")
OnProgress = Callable[[str, int, int], object]  # What is being done, how much of it is, and of how much.


class Recovered(NamedTuple):
    shard: Shard
    position: Position


def recover_together(
    connection: Connection, on_progress: OnProgress, skip_lost: bool = False
) -> list[Recovered]:
    """The shards agree on each experiment's settings, open period and end. Workers may run meanwhile.

    With `skip_lost`, it does not matter if outcomes aged out before any worker read them.
    """
    timeline, log = connection.timeline(), connection.log
    attempt = partial(_recover, log, timeline.first_settings, on_progress, skip_lost)
    for _ in range(_ATTEMPTS - 1):
        try:
            return attempt()
        except Unavailable:  # A worker may have replaced a snapshot while it was read.
            if not log.workers():
                raise
    return attempt()


def history_with_progress(log: Log, on_progress: OnProgress) -> Iterator[Block]:
    """Read after a recovery, it holds all that the recovered shards have done, and may hold more."""
    partitions, done = range(log.describe()["history"].partitions), 0
    total = sum(log.ends("history", partitions).values()) - sum(log.starts("history", partitions).values())
    for block in read_history(log):
        on_progress("Reading the history", done, total)
        if block:
            done += 1
            yield block


def _recover(
    log: KafkaLog, first_settings: Settings, on_progress: OnProgress, skip_lost: bool
) -> list[Recovered]:
    count = first_settings.project.shards
    continuity.current_topics(log, first_settings.project, {})
    sent, starts = log.ends("control", [0])[0], list[Loaded]()
    for number in range(count):
        on_progress("Reading the snapshots", number, count)
        starts.append(finish(load_from_kafka(log, first_settings, number)))
        _refuse_format_1(log, starts[-1])

    journals, deadline = [_Journal(log, start) for start in starts], time.monotonic() + CATCH_UP_S
    while (control := min(each.read_on() for each in journals)) < sent:
        if time.monotonic() > deadline or not log.workers():
            break
        time.sleep(_RETRY_S)

    recovered, steps = [], sum(each.steps for each in journals)
    for number, (start, each) in enumerate(zip(starts, journals, strict=True)):
        done = sum(earlier.steps for earlier in journals[:number])
        with closing(Replica(log, start, skip_lost)) as replica:
            for _ in replica.recover(each.offset_after(control)):
                on_progress("Repeating the journal", done + replica.steps_repeated, steps)
            recovered.append(Recovered(replica.shard, replica.position))
    if any(_moment(shard) != _moment(recovered[0].shard) for shard, _ in recovered):
        raise Unavailable(
            "The shards have not reached the same commands. Start `stream-rita worker` if none is "
            "running, and try again when `stream-rita status` shows no lag."
        )
    return recovered


def _moment(shard: Shard) -> list[object]:
    return [(each.experiment, each.period, each.ended) for each in shard.timeline.live]


def _refuse_format_1(log: Log, start: Loaded) -> None:
    """An upgrade ends with the shard's first snapshot, and the history is not whole before that."""
    if start.trailer is None:
        place = [start.shard.number]
        with closing(
            read_batches(log, "journal", log.starts("journal", place), log.stable_ends("journal", place))
        ) as batches:
            if next((batch.values[0][0] for batch in batches if len(batch)), None) == OLDEST_FORMAT:
                raise RitaError(
                    "An earlier release wrote this project, and its upgrade is not complete. "
                    "Start `stream-rita worker`, and try again when it is ready."
                )


class _Journal:
    """Holds where a shard's journal applies each command after its snapshot, as far as it has been read."""

    def __init__(self, log: Log, start: Loaded) -> None:
        self._log, self._number, position = log, start.shard.number, start.header.position
        continuity.check_reach(log, start.shard.project, "journal", {self._number: position.journal})
        self._offset = position.journal
        self._previous = self._latest = position.control  # In `.control`, before and after the last command.
        self._phases = Counter[type]()  # The kinds of entry since the last step.
        self._commands: dict[int, int] = {}  # From the control offset after a command to its journal offset.
        self.steps = 0

    def read_on(self) -> int:
        """Returns the offset of `.control` up to which every command is applied, and every close is done."""
        ends, seen = self._log.stable_ends("journal", [self._number]), self._phases
        for offset, entry in self._entries(ends):
            if isinstance(entry, journal.Step):
                self.steps += 1
                if entry.control > self._latest:
                    self._commands[entry.control] = offset
                    self._previous, self._latest = self._latest, entry.control
                seen.clear()
            elif not isinstance(entry, journal.BallotPiece) or entry.last:
                seen[type(entry)] += 1
        self._offset = max(self._offset, ends[self._number])
        # A close has one entry of each phase for every experiment, and its step commits with the first.
        ballots, decided, summarised = (
            seen[journal.BallotPiece],
            seen[journal.Decided],
            seen[journal.Summarised],
        )
        is_closing = max(ballots, decided) > (summarised if self._number == 0 else decided)
        return self._previous if is_closing else self._latest

    def offset_after(self, control: int) -> int:
        """Where a recovery must stop so that it applies no command at or past this offset of `.control`."""
        return min(
            (offset for after, offset in self._commands.items() if after > control), default=self._offset
        )

    def _entries(self, ends: dict[int, int]) -> Iterator[tuple[int, journal.Entry]]:
        for records in read_batches(self._log, "journal", {self._number: self._offset}, ends):
            for record in records.rows():
                yield record.offset, journal.unpack_entry(record.value)


def finish(work: Generator[None, None, T]) -> T:
    """Runs work that yields as it goes, and returns its result."""
    try:
        while True:
            next(work)
    except StopIteration as stopped:
        result: T = stopped.value
        return result
