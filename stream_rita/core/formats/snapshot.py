"""A shard's whole state as `.snapshots` holds it: chunks of columns in pieces, and then a trailer.

One transaction holds all of a snapshot, so the last committed record of a partition always ends a trailer.
"""

import zlib
from collections.abc import Iterator
from itertools import compress, islice

import msgspec
import numpy as np

from stream_rita.core.arrays import slices
from stream_rita.core.formats.header import Header
from stream_rita.core.formats.packing import Table, from_table, pack, pieces, to_table, unpack
from stream_rita.core.shard import Shard

_CHUNK = 8_192


class Piece(msgspec.Struct, tag=0):
    """Part of a packed `Chunk`, which can be larger than a Kafka record."""

    last: bool
    piece: memoryview


class Trailer(msgspec.Struct):
    header: Header
    start: int  # No piece of this snapshot lies before this offset, and no older snapshot after it.
    size_bytes: int
    read_to_s: float  # About when the first outcome that it does not hold was written.
    # Where each output topic ended. Whatever the shard published afterwards is at or past these offsets.
    published: dict[str, dict[int, int]]


class TrailerPiece(msgspec.Struct, tag=1):
    """Part of a compressed `Trailer`. It takes several records only if the settings are very large."""

    trailer: bytes
    earlier: int = 0  # How many of its pieces come directly before this one.
    last: bool = True


class Chunk(msgspec.Struct):
    """Some individuals, some members of one experiment, or some tombstones, in that order.

    A member's `row` counts through the individuals of all the chunks.
    """

    individuals: list[str] = []
    experiment: str | None = None
    columns: Table = {}
    ids: list[bytes] = []  # Empty, here and for attributes, if nobody in the chunk has any.
    attributes: list[bytes] = []
    tombstones: dict[bytes, int] = {}


def pack_trailer(trailer: Trailer) -> list[bytes]:
    parts = enumerate(pieces(zlib.compress(pack(trailer), 1)))
    return [pack(TrailerPiece(piece, earlier, last)) for earlier, (last, piece) in parts]


def unpack_record(packed: bytes) -> Piece | TrailerPiece:
    record: Piece | TrailerPiece = unpack(packed, Piece | TrailerPiece, "A snapshot")
    return record


def join_trailer(parts: list[TrailerPiece]) -> Trailer:
    return unpack(zlib.decompress(b"".join(part.trailer for part in parts)), Trailer, "A snapshot")


def chunks_of(shard: Shard) -> Iterator[Chunk]:
    """The shard must not change until the last chunk has been packed."""
    population = shard.population
    for part in slices(population.size, _CHUNK):
        ids, rows = population["ids"][part].tolist(), range(part.start, part.stop)
        attributes = [population.attributes.get(row, b"") for row in rows] if population.attributes else []
        yield Chunk(
            individuals=population["individual"][part].tolist(),
            columns=to_table({"serial": population["serial"][part]}),
            ids=ids if any(ids) else [],
            attributes=attributes if any(attributes) else [],
        )
    for name, experiment in shard.experiments.items():
        members = experiment.members
        for part in slices(members.size, _CHUNK):
            columns = {
                column: members[column][part] for column in ("row", "seed", *(members.layout.names or ()))
            }
            yield Chunk(experiment=name, columns=to_table(columns))
    tombstones = iter(population.tombstones.items())
    while some := dict(islice(tombstones, _CHUNK)):
        yield Chunk(tombstones=some)


def packed_pieces(chunk: Chunk) -> list[bytes]:
    return [pack(Piece(last, memoryview(piece))) for last, piece in pieces(pack(chunk))]


def join_pieces(parts: list[Piece]) -> Chunk:
    return unpack(b"".join([part.piece for part in parts]), Chunk, "A snapshot")


def add_chunk(shard: Shard, chunk: Chunk) -> None:
    population, columns = shard.population, from_table(chunk.columns)
    table = population if chunk.experiment is None else shard.experiments[chunk.experiment].members
    start = table.size
    if chunk.experiment is None:
        population.tombstones.update(chunk.tombstones)
        population.extend(chunk.individuals)
        if chunk.ids:
            population["ids"][start : population.size] = np.fromiter(chunk.ids, object, len(chunk.ids))
        population.attributes.update(compress(enumerate(chunk.attributes, start), chunk.attributes))
    else:
        shard.experiments[chunk.experiment].members.extend(columns.pop("row"), columns.pop("seed"))
    for name, column in columns.items():
        if chunk.columns[name].content:  # Zeros that are never written take no memory.
            table[name][start : table.size] = column
