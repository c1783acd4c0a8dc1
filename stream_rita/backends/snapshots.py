"""Writes a shard's snapshot to its partition of `.snapshots`, and reads the latest one back."""

from collections.abc import Generator, Iterator

from stream_rita.backends.inbox import read_batches, read_last
from stream_rita.backends.ports import Log, Writer
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.formats import snapshot
from stream_rita.core.formats.header import Header
from stream_rita.core.formats.journal import Snapshotted
from stream_rita.core.formats.packing import pack
from stream_rita.core.formats.snapshot import Piece, Trailer, TrailerPiece
from stream_rita.core.records import Topic
from stream_rita.core.shard import Shard

_COMPARED: tuple[Topic, ...] = ("decisions", "periods")
_REPLACED = "The snapshots topic was emptied or made again while a snapshot was read."


def latest_trailer(log: Log, shard: int) -> Trailer | None:
    """Says what the shard's latest snapshot holds, usually at the cost of one small record."""
    if (last := read_last(log, "snapshots", shard)) is None:
        return None
    if not isinstance(piece := snapshot.unpack_record(last.value), TrailerPiece) or not piece.last:
        raise _incomplete(shard)
    if not piece.earlier:
        return snapshot.join_trailer([piece])
    if not isinstance(
        found := next(filter(None, _records(log, shard, last.offset - piece.earlier)), None), Trailer
    ):
        raise Unavailable(_REPLACED)
    return found


def read_snapshot(log: Log, shard: Shard, trailer: Trailer) -> Iterator[None]:
    """Fills a shard that has the trailer's state.

    Raises Unavailable if a newer snapshot replaces this one.
    """
    pieces = list[Piece]()
    shard.reserve(trailer.header.keys)
    found = None
    for record in _records(log, shard.number, trailer.start):
        if isinstance(record, Trailer):
            found = record
            break
        if record:
            pieces.append(record)
            if record.last:
                snapshot.add_chunk(shard, snapshot.join_pieces(pieces))
                pieces = []
        yield
    if found is None or found.header.position != trailer.header.position:
        raise Unavailable(_REPLACED)
    if shard.keys != trailer.header.keys:
        raise _incomplete(shard.number)


def _records(log: Log, shard: int, start: int) -> Iterator[Piece | Trailer | None]:
    """Gives each trailer whole, and None after each read."""
    parts = list[TrailerPiece]()
    for batch in read_batches(log, "snapshots", {shard: start}, log.stable_ends("snapshots", [shard])):
        for record in map(snapshot.unpack_record, batch.values.tolist()):
            if isinstance(record, Piece):
                yield record
                continue
            parts.append(record)
            if record.last:
                yield snapshot.join_trailer(parts)
                parts = []
        yield None


def _incomplete(shard: int) -> RitaError:
    return RitaError(
        f"The latest snapshot of shard {shard} is incomplete, so something else has written to the snapshots "
        "topic or deleted from it. Delete that topic while Redis is whole, and a worker writes it again."
    )


def write_snapshot(
    log: Log, writer: Writer, shard: Shard, header: Header, read_to_s: float
) -> Generator[None, None, tuple[Trailer, int]]:
    """Writes one transaction, and returns its trailer and the journal's next offset.

    The writer must have nothing uncommitted, and the state must not change while this yields.
    """
    topics = log.describe()
    published = {str(topic): log.ends(topic, range(topics[topic].partitions)) for topic in _COMPARED}
    trailer = Trailer(header, log.ends("snapshots", [shard.number])[shard.number], 0, read_to_s, published)
    for chunk in snapshot.chunks_of(shard):
        pieces = snapshot.packed_pieces(chunk)
        writer.append("snapshots", pieces)
        trailer.size_bytes += sum(map(len, pieces))
        yield
    writer.append("snapshots", snapshot.pack_trailer(trailer))
    if log.describe().get("snapshots") != topics["snapshots"]:  # Its offsets are those of the old topic.
        raise Unavailable("The snapshots topic was deleted while a snapshot was written.")
    return trailer, writer.commit([pack(Snapshotted())])
