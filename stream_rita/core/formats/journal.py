"""What a shard writes to its `.journal` partition: enough to repeat its steps, and to check the result."""

from collections.abc import Iterator

import msgspec

from stream_rita.core.closing.ranking import Ballot
from stream_rita.core.closing.summary import Tally
from stream_rita.core.formats.packing import pack, pieces, unpack


class Opened(msgspec.Struct, tag=0, array_like=True):
    """A worker took the shard, with its inputs at these offsets. The first of these starts the shard."""

    topic_ids: dict[str, str]
    outcomes: dict[int, int]
    control: int
    rules: int = 1


class Step(msgspec.Struct, tag=1, array_like=True):
    """Apply outcomes up to these offsets, and then commands up to this one."""

    outcomes: dict[int, int]  # Only the partitions that moved.
    control: int
    digest: int | None = None  # Of the decisions that the step published. Format 1 has none.
    latest_ms: int | None = None  # Caps the timestamps that producers, and not the broker, gave to outcomes.


class BallotPiece(msgspec.Struct, tag=2, array_like=True):
    period: int
    last: bool
    piece: bytes


class Decided(msgspec.Struct, tag=3, array_like=True):
    """The shard published its decisions for the period after this one."""

    period: int
    tally: Tally
    digest: int | None = None


class Summarised(msgspec.Struct, tag=4, array_like=True):
    period: int


class Snapshotted(msgspec.Struct, tag=5, array_like=True):
    """The same transaction holds a snapshot of the state that the entries before this one lead to."""


Entry = Opened | Step | BallotPiece | Decided | Summarised | Snapshotted


def unpack_entry(packed: bytes) -> Entry:
    entry: Entry = unpack(packed, Entry, "A journal entry")
    return entry


def ballot_pieces(period: int, ballot: Ballot) -> Iterator[BallotPiece]:
    return (BallotPiece(period, last, piece) for last, piece in pieces(pack(ballot)))
