"""Follows the other shards' journals for their ballots and tallies."""

from collections import deque
from collections.abc import Callable
from typing import Any

from stream_rita.backends.inbox import WAIT_S, Inbox
from stream_rita.backends.ports import Log
from stream_rita.core.closing.ranking import Ballot
from stream_rita.core.closing.summary import Tally
from stream_rita.core.formats.journal import BallotPiece, Decided, unpack_entry
from stream_rita.core.formats.packing import unpack
from stream_rita.replica.continuity import Gone
from stream_rita.replica.waits import Wait, Waiting


class Peers:
    """Holds the ballots and tallies that the other shards have journalled, until a close here uses them."""

    def __init__(self, log: Log, offsets: dict[int, int], keep_tallies: bool) -> None:
        self._inbox = Inbox(log.reader("journal"), offsets) if offsets else None
        self._wanted = (BallotPiece, Decided) if keep_tallies else (BallotPiece,)
        self._kept: dict[int, deque[tuple[int, Any]]] = {shard: deque() for shard in offsets}

    @property
    def offsets(self) -> dict[int, int]:
        """Where to read from to find everything not yet used."""
        read_to = self._inbox.offsets if self._inbox else {}
        return {shard: kept[0][0] if kept else read_to[shard] for shard, kept in self._kept.items()}

    def skim(self) -> None:
        """Keeps up between closes, so that a close has few steps to read past."""
        self._read([shard for shard, kept in self._kept.items() if not kept], 0)

    def ballots(self, period: int) -> Waiting[list[Ballot]]:
        pieces = yield from self._gather(period, "ballot", lambda entry: entry.last)
        return [unpack(b"".join(entry.piece for entry in whole), Ballot, "A ballot") for whole in pieces]

    def tallies(self, period: int) -> Waiting[list[Tally]]:
        entries = yield from self._gather(period, "tally", lambda _: True)
        return [decided.tally for (decided,) in entries]

    def close(self) -> None:
        if self._inbox:
            self._inbox.close()

    def _gather(self, period: int, what: str, is_last: Callable[[Any], bool]) -> Waiting[list[list[Any]]]:
        """Each peer's next entries, up to the one that completes them."""
        gathered: dict[int, list[Any]] = {shard: [] for shard in self._kept}
        waiting = set(gathered)
        while True:
            for shard in sorted(waiting):
                while shard in waiting and self._kept[shard]:
                    _, entry = self._kept[shard].popleft()
                    if entry.period != period:
                        raise Gone(
                            f"The journal no longer holds shard {shard}'s part of period {period}. "
                            "Restore a backup, or start a new project."
                        )
                    gathered[shard].append(entry)
                    if is_last(entry):
                        waiting.remove(shard)
            if not waiting:
                return list(gathered.values())
            yield Wait(
                what,
                f"Waiting for the {what} of period {period} from shard "
                f"{', '.join(map(str, sorted(waiting)))}. Check that it has a worker, and how far behind "
                "that is.",
            )
            self._read(sorted(waiting), WAIT_S)

    def _read(self, shards: list[int], timeout_s: float) -> None:
        """Other shards' records stay in the inbox, which bounds them."""
        if self._inbox is None:
            return
        taken = self._inbox.take_all(shards)
        if not taken:
            self._inbox.fill(timeout_s)
            taken = self._inbox.take_all(shards)
        for shard, records in taken.items():
            entries = ((record.offset, unpack_entry(record.value)) for record in records.rows())
            self._kept[shard].extend(item for item in entries if isinstance(item[1], self._wanted))
