"""A shard's whole state as `.snapshots` holds it: chunks of columns in pieces, and then a trailer.

One transaction holds all of a snapshot, so the last committed record of a partition is always a trailer.
"""

from collections.abc import Iterator
from itertools import compress, islice

import msgspec
import numpy as np

from stream_rita.core.formats.header import Header
from stream_rita.core.formats.packing import Table, from_table, pack, pieces, to_table, unpack
from stream_rita.core.state.population import Population

_CHUNK = 8_192


class Piece(msgspec.Struct, tag=0):
    """Part of a packed `Chunk`, which can be larger than a Kafka record."""

    last: bool
    piece: memoryview


class Trailer(msgspec.Struct, tag=1):
    header: Header
    start: int  # No piece of this snapshot lies before this offset, and no older snapshot after it.
    size_bytes: int
    read_to_s: float  # About when the first outcome that it does not hold was written.
    # Where each output topic ended. Whatever the shard published afterwards is at or past these offsets.
    published: dict[str, dict[int, int]]


class Chunk(msgspec.Struct):
    """Some individuals, or some tombstones."""

    individuals: list[str] = []
    columns: Table = {}
    ids: list[bytes] = []  # Empty, here and for attributes, if nobody in the chunk has any.
    attributes: list[bytes] = []
    tombstones: dict[bytes, int] = {}


def unpack_record(packed: bytes) -> Piece | Trailer:
    record: Piece | Trailer = unpack(packed, Piece | Trailer, "A snapshot")
    return record


def chunks_of(population: Population) -> Iterator[Chunk]:
    """The population must not change until the last chunk has been packed."""
    names = [name for name in population.layout.names or () if name != "version"]
    for start in range(0, population.size, _CHUNK):
        rows = range(start, min(start + _CHUNK, population.size))
        part = slice(rows.start, rows.stop)
        ids = population["ids"][part].tolist()
        attributes = [population.attributes.get(row, b"") for row in rows] if population.attributes else []
        yield Chunk(
            population["individual"][part].tolist(),
            to_table({name: population[name][part] for name in (*names, "seed")}),
            ids if any(ids) else [],
            attributes if any(attributes) else [],
        )
    tombstones = iter(population.tombstones.items())
    while some := dict(islice(tombstones, _CHUNK)):
        yield Chunk(tombstones=some)


def packed_pieces(chunk: Chunk) -> list[bytes]:
    return [pack(Piece(last, memoryview(piece))) for last, piece in pieces(pack(chunk))]


def join_pieces(parts: list[Piece]) -> Chunk:
    return unpack(b"".join([part.piece for part in parts]), Chunk, "A snapshot")


def add_chunk(population: Population, chunk: Chunk) -> None:
    population.tombstones.update(chunk.tombstones)
    columns, start = from_table(chunk.columns), population.size
    population.extend(chunk.individuals, columns.pop("seed", None))
    for name, column in columns.items():
        if chunk.columns[name].content:  # Zeros that are never written take no memory.
            population[name][start : population.size] = column
    if chunk.ids:
        population["ids"][start : population.size] = np.fromiter(chunk.ids, object, len(chunk.ids))
    population.attributes.update(compress(enumerate(chunk.attributes, start), chunk.attributes))
