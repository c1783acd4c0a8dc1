"""The phases of a close on one shard. Each phase is one transaction, which ends with a journal entry."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto

from stream_rita.core.closing.close import Closing
from stream_rita.core.closing.summary import Summary
from stream_rita.core.formats import journal
from stream_rita.core.formats.outputs import Decisions
from stream_rita.core.shard import Output, Shard
from stream_rita.replica.peers import Peers
from stream_rita.replica.waits import Wait

Progress = Output | Summary | Wait | None  # Something to publish, a wait, or just a chance to stop.


class Phase(Enum):
    BALLOT = auto()  # Journal this shard's responses for the others. A lone shard skips it.
    DECIDE = auto()  # Rank against every shard's ballot, and publish the decisions.
    SUMMARISE = auto()  # Shard 0 adds up every shard's tally, and publishes the summary.
    DONE = auto()


def digest_of(outputs: Iterable[Output]) -> int:
    return sum(output.digest() for output in outputs if isinstance(output, Decisions)) % 2**64


class CloseInProgress:
    """Holds one close and its next phase. A live worker and a recovering one both call `advance`."""

    def __init__(self, closing: Closing, shard: Shard, peers: Peers) -> None:
        self._closing, self._peers, self._summarises = closing, peers, shard.number == 0
        self.period = closing.close.period
        self.phase = Phase.BALLOT if shard.experiment.shards > 1 else Phase.DECIDE
        self.entries: Iterable[journal.Entry] = ()

    def advance(self) -> Iterator[Progress]:
        """Does the next phase. Yields what it publishes, and leaves in `entries` what commits with that."""
        closing, period = self._closing, self.period
        match self.phase:
            case Phase.BALLOT:
                self.entries, self.phase = journal.ballot_pieces(period, closing.ballot), Phase.DECIDE
            case Phase.DECIDE:
                ballots = yield from self._peers.ballots(period)
                outputs, self.tally = closing.decide([closing.ballot, *ballots])
                self.entries = [journal.Decided(period, self.tally, digest_of(outputs))]
                yield closing.history
                yield from outputs
                self.phase = Phase.SUMMARISE if self._summarises else Phase.DONE
            case Phase.SUMMARISE:
                tallies = yield from self._peers.tallies(period)
                yield closing.summarise([self.tally, *tallies])
                self.entries, self.phase = [journal.Summarised(period)], Phase.DONE
