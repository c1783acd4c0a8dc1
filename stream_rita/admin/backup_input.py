"""Applies the input that no worker has read yet, so that a backup holds its effects.

Sending that input again on a restore would give it new timestamps. Those decide which outcomes are late, so
the restored experiment would decide differently.
"""

import time
from collections.abc import Iterator
from contextlib import closing, suppress

from stream_rita.backends.control import read_commands
from stream_rita.backends.inbox import WAIT_S, Inbox
from stream_rita.backends.kafka import KafkaLog
from stream_rita.backends.kafka.relay_position import Position, read_position
from stream_rita.core.closing.summary import Summary
from stream_rita.core.errors import Unavailable
from stream_rita.core.records import Record, Records
from stream_rita.core.shard import Output, Shard
from stream_rita.replica.together import OnProgress, Recovered

_RELAY_PATIENCE_S = 60.0
_NEVER_MS = 2**62


def relay_and_ends(
    log: KafkaLog, source: str | None, on_progress: OnProgress
) -> tuple[Position, dict[int, int]]:
    """The relay's position, and the ends of `.outcomes` that hold exactly what it copied up to there."""
    partitions = range(log.describe()["outcomes"].partitions)
    if source is None:
        return {}, log.ends("outcomes", partitions)
    deadline = time.monotonic() + _RELAY_PATIENCE_S
    while time.monotonic() < deadline:
        on_progress("Waiting for a gap between the relay's transactions", 0, 0)
        position, ends = read_position(log, source), log.ends("outcomes", partitions)
        if all(end >= ends[p] for p, end in log.stable_ends("outcomes", partitions).items()):
            with suppress(Unavailable):  # Kafka gives no stable offsets while a transaction is changing them.
                if read_position(log, source, stable=True) == position:
                    return position, ends
    raise Unavailable(
        f"The outcomes topic had a transaction open at every look for {_RELAY_PATIENCE_S:.0f} s, so the "
        "relay's position could not be matched with it. Stop the relays during the backup; they lose nothing."
    )


class UnreadInput:
    """Holds the shards, and a reader of the outcomes between their positions and the given ends."""

    def __init__(
        self, log: KafkaLog, recovered: list[Recovered], ends: dict[int, int], on_progress: OnProgress
    ) -> None:
        self._log, self._recovered, self._ends, self._on_progress = log, recovered, ends, on_progress
        self._starts = dict.fromkeys(ends, 0)
        for _, position in recovered:
            self._starts |= position.outcomes

    def apply(self, control_end: int) -> Iterator[Output | Summary]:
        """Yields what the workers will publish for it. Each command follows all earlier outcomes."""
        first = min(position.control for _, position in self._recovered)
        with closing(Inbox(self._log.reader("outcomes"), self._starts)) as inbox:
            for command in read_commands(self._log, first, control_end):
                now_ms = round(time.time() * 1000)
                latest_ms = command.timestamp_ms if command.stamped else min(command.timestamp_ms, now_ms)
                yield from self._apply_outcomes(inbox, latest_ms)
                behind = [shard for shard, position in self._recovered if position.control <= command.offset]
                yield from _apply_command(behind, command, latest_ms)
            yield from self._apply_outcomes(inbox, _NEVER_MS)

    def _apply_outcomes(self, inbox: Inbox, latest_ms: int) -> Iterator[Output]:
        count, begin = len(self._recovered), sum(self._starts.values())
        while True:
            now_ms = round(time.time() * 1000)
            taken = sorted(inbox.take_through(latest_ms, now_ms).items())
            for shard, _ in self._recovered:
                parts = [part[part.offsets < self._ends[p]] for p, part in taken if p % count == shard.number]
                yield from shard.take_outcomes(Records.merge(parts).capped(min(latest_ms, now_ms)))
            if inbox.has_passed(self._ends):
                return
            done = sum(inbox.offsets.values()) - begin
            self._on_progress("Applying unread input", done, sum(self._ends.values()) - begin)
            inbox.fill(WAIT_S)


def _apply_command(shards: list[Shard], command: Record, latest_ms: int) -> Iterator[Output | Summary]:
    results = [shard.take_command(command, latest_ms) for shard in shards]
    yield from (output for result in results for output in result.outputs)
    # The shards are in the same periods, so a boundary is still ahead of all of them.
    for closings in zip(*(result.closings for result in results), strict=True):
        ballots = [each.ballot for each in closings]
        for each in closings:
            yield from each.decide(ballots)
        yield closings[0].summarise([each.tally for each in closings])
