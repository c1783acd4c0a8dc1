"""What a shard writes to its `.journal` partition: enough to repeat its steps exactly."""

from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from stream_rita.core.closing.ranking import Ballot
from stream_rita.core.closing.summary import Tally
from stream_rita.core.errors import RitaError
from stream_rita.core.settings import from_plain, to_plain

FORMAT_VERSION = 1  # The first byte of every journal entry and of every value in Redis.
PIECE_BYTES = 512 * 1024  # Under Kafka's default limit on a record.

T = TypeVar("T")


class Opened(msgspec.Struct, tag=0, array_like=True):
    """A worker took the shard, with its inputs at these offsets. The first of these starts the shard."""

    topic_ids: dict[str, str]
    outcomes: dict[int, int]
    control: int


class Step(msgspec.Struct, tag=1, array_like=True):
    """Apply outcomes up to these offsets, and then commands up to this one."""

    outcomes: dict[int, int]  # Only the partitions that moved.
    control: int


class BallotPiece(msgspec.Struct, tag=2, array_like=True):
    period: int
    last: bool
    piece: bytes


class Decided(msgspec.Struct, tag=3, array_like=True):
    period: int
    tally: Tally


class Summarised(msgspec.Struct, tag=4, array_like=True):
    period: int


Entry = Opened | Step | BallotPiece | Decided | Summarised


def check_version(version: int, what: str) -> None:
    if version != FORMAT_VERSION:
        raise RitaError(
            f"{what} is in format {version}, and this stream-rita reads format {FORMAT_VERSION}. "
            "If a newer release wrote it, upgrade; otherwise something else is writing there."
        )


def pack(stored: msgspec.Struct) -> bytes:
    return bytes([FORMAT_VERSION]) + msgspec.msgpack.encode(stored, enc_hook=to_plain)


def unpack(packed: bytes, kind: type[T] | Any, what: str) -> T:
    check_version(packed[0] if packed else 0, what)
    try:
        return msgspec.msgpack.decode(packed[1:], type=kind, dec_hook=from_plain)
    except msgspec.DecodeError as error:
        raise RitaError(f"{what} is damaged ({error}). Only stream-rita may write there.") from None


def unpack_entry(packed: bytes) -> Entry:
    entry: Entry = unpack(packed, Entry, "A journal entry")
    return entry


def ballot_pieces(period: int, ballot: Ballot) -> Iterator[BallotPiece]:
    whole = pack(ballot)
    for start in range(0, len(whole), PIECE_BYTES):
        yield BallotPiece(period, start + PIECE_BYTES >= len(whole), whole[start : start + PIECE_BYTES])
