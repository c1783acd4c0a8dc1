"""The phases of a close on one shard. Each ends with a journal entry for each experiment, and a commit."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto

from stream_rita.core.closing.close import Closing
from stream_rita.core.closing.summary import Summary
from stream_rita.core.formats import journal
from stream_rita.core.formats.outputs import Decisions
from stream_rita.core.shard import Output, Shard
from stream_rita.replica.peers import Peers
from stream_rita.replica.waits import Wait

Progress = Output | Summary | Wait | None  # Something to publish, a wait, or None, where the caller may stop.


class Phase(Enum):
    BALLOT = auto()  # Journal this shard's responses for the others. A lone shard skips it.
    DECIDE = auto()  # Rank against every shard's ballot, and publish the decisions.
    SUMMARISE = auto()  # Shard 0 adds up every shard's tally, and publishes the summary.
    DONE = auto()


def digest_of(outputs: Iterable[Output]) -> int:
    return sum(output.digest() for output in outputs if isinstance(output, Decisions)) % 2**64


class CloseInProgress:
    """Holds the closes of one boundary, and how far they have come. Live or in a recovery, call `advance`.

    Every experiment goes through a phase before any begins the next, so that they can share transactions.
    """

    def __init__(self, closings: list[Closing], shard: Shard, peers: Peers) -> None:
        self.closings, self._peers, self._summarises = closings, peers, shard.number == 0
        self.phase, self._next = Phase.BALLOT if shard.project.shards > 1 else Phase.DECIDE, 0
        self.entries: Iterable[journal.Entry] = ()

    def advance(self) -> Iterator[Progress]:
        """Takes one experiment through the phase.

        Yields what it publishes, and leaves in `entries` what must commit with that.
        """
        closing = self.closings[self._next]
        period = closing.close.period
        match self.phase:
            case Phase.BALLOT:
                self.entries, following = journal.ballot_pieces(period, closing.ballot), Phase.DECIDE
            case Phase.DECIDE:
                ballots = yield from self._peers.ballots(period)
                digest = 0
                for output in closing.decide([closing.ballot, *ballots]):
                    digest += digest_of([output])
                    yield output
                self.entries = [journal.Decided(period, closing.tally, digest % 2**64)]
                following = Phase.SUMMARISE if self._summarises else Phase.DONE
            case _:
                tallies = yield from self._peers.tallies(period)
                yield closing.summarise([closing.tally, *tallies])
                self.entries, following = [journal.Summarised(period)], Phase.DONE
        self._next = (self._next + 1) % len(self.closings)
        self.phase = self.phase if self._next else following
