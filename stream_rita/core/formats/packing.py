"""The envelope of everything that is stored: a version byte, and then MessagePack."""

from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np

from stream_rita.core.arrays import Array, Columns
from stream_rita.core.errors import RitaError
from stream_rita.core.settings import from_plain, to_plain

FORMAT_VERSION = 2
OLDEST_FORMAT = 1
# Raise it when the same input would give another state or decision. No recovery runs across such a change.
RULES_VERSION = 2
PIECE_BYTES = 512 * 1024  # Under Kafka's default limit on a record.

T = TypeVar("T")


class StoredColumn(msgspec.Struct, array_like=True, gc=False):
    """A numpy column, without its rows if they are all zero."""

    dtype: str
    shape: list[int]
    content: memoryview


Table = dict[str, StoredColumn]


def check_version(version: int, what: str) -> None:
    if not OLDEST_FORMAT <= version <= FORMAT_VERSION:
        raise RitaError(
            f"{what} is in format {version}, and this stream-rita reads up to format {FORMAT_VERSION}. "
            "If a newer release wrote it, upgrade; otherwise something else is writing there."
        )


def pack(stored: msgspec.Struct) -> bytes:
    return bytes([FORMAT_VERSION]) + msgspec.msgpack.encode(stored, enc_hook=to_plain)


def unpack(packed: bytes, kind: type[T] | Any, what: str) -> T:
    check_version(packed[0] if packed else 0, what)
    try:
        return msgspec.msgpack.decode(memoryview(packed)[1:], type=kind, dec_hook=from_plain)
    except msgspec.DecodeError as error:
        raise RitaError(f"{what} is damaged ({error}). Only stream-rita may write there.") from None


def pieces(whole: bytes) -> Iterator[tuple[bool, bytes]]:
    """Cuts bytes to fit Kafka's records, and says of each piece whether it is the last."""
    for start in range(0, len(whole), PIECE_BYTES):
        yield start + PIECE_BYTES >= len(whole), whole[start : start + PIECE_BYTES]


def to_table(columns: Columns) -> Table:
    """Stores whole numbers, which are never negative, in the narrowest type that holds them."""
    return {name: _to_column(column) for name, column in columns.items()}


def _to_column(column: Array) -> StoredColumn:
    if column.dtype.kind in "iu":
        column = column.astype(np.min_scalar_type(column.max(initial=0)), copy=False)
    content = np.ascontiguousarray(column).reshape(-1).view(np.uint8)
    return StoredColumn(
        column.dtype.str, list(column.shape), content.data if content.any() else memoryview(b"")
    )


def from_table(table: Table) -> Columns:
    """The columns are read-only, and may be of a narrower type than was given to `to_table`."""
    return {
        name: np.frombuffer(column.content, column.dtype).reshape(column.shape)
        if column.content
        else np.zeros(column.shape, column.dtype)
        for name, column in table.items()
    }
