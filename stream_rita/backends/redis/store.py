"""Writes and reads a shard's checkpoints in Redis, on one server or a cluster."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from stream_rita.backends.ports import Listing, Moved, RolledBack, Stamp, Stored, Superseded
from stream_rita.backends.redis.client import Client, redis_errors
from stream_rita.backends.topic_ids import UNKNOWN_ID
from stream_rita.core.errors import Unavailable
from stream_rita.core.formats.checkpoint import Fields
from stream_rita.core.formats.format1 import unpack_header
from stream_rita.core.formats.header import Header

_SCAN_COUNT = 2_000
_WRITE = files(__package__).joinpath("checkpoint.lua").read_text()
_LOOK_UP = files(__package__).joinpath("lookup.lua").read_text()
# One script, so that the records cannot come from after a flush and the header from before it.
_INSPECT = """
local header = redis.call('HGET', KEYS[1], 'header')
return {header, header and #ARGV > 0 and redis.call('HMGET', KEYS[2], unpack(ARGV)) or {}}
"""
# Stores a directory, unless Redis has one from the same or a later offset of the same control topic.
# An unknown topic id matches any.
_DIRECT = """
local at = redis.call('HMGET', KEYS[1], 'control', 'control_offset', 'directory_tag')
local same_topic = at[1] and (at[1] == ARGV[1] or at[1] == ARGV[5] or ARGV[1] == ARGV[5])
if same_topic and tonumber(at[2]) >= tonumber(ARGV[2]) then return 'current' end
redis.call('HSET', KEYS[1], 'control', ARGV[1], 'control_offset', ARGV[2])
if at[3] ~= ARGV[3] then redis.call('HSET', KEYS[1], 'directory_tag', ARGV[3], 'directory', ARGV[4]) end
return 'written'
"""
MOST_READ_AT_ONCE = 2_000


def keys_of(project_name: str, shard: int) -> list[str]:
    """Head, records and staged chunks. The braces keep a shard's keys on one node of a cluster."""
    return [f"rita:{{{project_name}:{shard}}}:{part}" for part in ("head", "records", "staged")]


class Found(NamedTuple):
    """What one lookup read. Everything is None, and there are no records, unless the shard is ready."""

    notice: bytes | None
    tag: bytes | None  # Changes with the directory. Format 1 has none.
    directory: bytes | None  # None if the caller has it already.
    records: list[bytes | None]


class RedisStore:
    """The `Store` of one shard, and the reads that lookups and commands make of it."""

    def __init__(self, client: Client, project_name: str, shard: int) -> None:
        self._client: Any = client
        self._project_name = project_name
        self._keys = keys_of(project_name, shard)
        scripts = map(self._client.register_script, (_WRITE, _LOOK_UP, _INSPECT, _DIRECT))
        self._write, self._look_up, self._inspect, self._direct = scripts

    def of_shard(self, shard: int) -> "RedisStore":
        return RedisStore(self._client, self._project_name, shard)

    def settle(self) -> None:
        while self._run("fold") == "more":
            pass

    def head(self) -> Stored | None:
        with redis_errors():
            stamp, header, sealed = self._client.hmget(self._keys[0], "stamp", "header", "sealed_header")
        if sealed:
            raise Moved("A checkpoint is being folded in.")
        return Stored(msgspec.json.decode(stamp, type=Stamp), header) if stamp else None

    def scan(self, stamp: Stamp | None = None) -> Iterator[dict[bytes, bytes]]:
        cursor = None
        while cursor not in (0, b"0"):
            # Every chunk checks the stamp. One check at the end would miss a write that was rolled back.
            with redis_errors(), self._client.pipeline(transaction=True) as both:
                both.hmget(self._keys[0], "stamp", "sealed_header")
                both.hscan(self._keys[1], cursor or 0, count=_SCAN_COUNT)
                head, (cursor, chunk) = both.execute()
            if stamp and head != [msgspec.json.encode(stamp), None]:
                raise Moved("The checkpoint changed while it was read.")
            # In a transaction, a cluster's client leaves the reply as Redis sent it.
            yield chunk if isinstance(chunk, dict) else dict(zip(chunk[::2], chunk[1::2], strict=True))

    def write(
        self,
        stamp: Stamp,
        base: Stamp | None,
        chunks: Iterable[Fields],
        header: bytes,
        notice: bytes,
        listing: Listing | None = None,
    ) -> None:
        if listing:
            self.direct(listing)
        name, based_on = msgspec.json.encode(stamp), msgspec.json.encode(base) if base else b""
        while (state := self._run("begin", name, based_on, stamp.journal_id, stamp.epoch)) == "unsettled":
            self.settle()
        if state == "done":
            return
        staged = 0
        for keys, values in chunks:
            self._run("stage", name, staged, _length_prefixed(keys, values))
            staged += 1
        directed = (listing.control_id, listing.offset, UNKNOWN_ID) if listing else ()
        self._run("seal", name, staged, based_on, header, notice, *directed)
        self.settle()

    def is_ready(self, stamp: Stamp, keys: int) -> bool:
        with redis_errors():
            stored, notice, tag = self._client.hmget(self._keys[0], "stamp", "notice", "directory_tag")
            return bool(
                notice
                and tag
                and stored == msgspec.json.encode(stamp)
                and self._client.hlen(self._keys[1]) == keys
            )

    def withdraw(self) -> None:
        with redis_errors():
            self._client.hdel(self._keys[0], "notice")

    def direct(self, listing: Listing) -> None:
        tag = xxh3_64_hexdigest(listing.directory)
        with redis_errors():
            self._direct(
                self._keys[:1], [listing.control_id, listing.offset, tag, listing.directory, UNKNOWN_ID]
            )

    def directed_to(self) -> tuple[str, int] | None:
        """The id of the control topic, and the offset in it, that the stored directory reflects."""
        with redis_errors():
            control_id, offset = self._client.hmget(self._keys[0], "control", "control_offset")
        return (control_id.decode(), int(offset)) if control_id else None

    def look_up(self, individuals: list[str], known_tag: bytes = b"", known_start: bytes = b"") -> Found:
        """Takes up to `MOST_READ_AT_ONCE` individuals. A notice with `known_start` is cut down to that."""
        with redis_errors():
            notice, tag, directory, records = self._look_up(
                self._keys[:2], [known_tag, known_start, *individuals]
            )
        return Found(notice or None, tag or None, directory or None, records)

    def inspect(self, keys: Sequence[str | bytes]) -> tuple[Header | None, list[bytes | None]]:
        """The last whole checkpoint's header, ready or not, and these records or tombstones."""
        with redis_errors():
            header, values = self._inspect(self._keys[:2], keys)
        return (unpack_header(header) if header else None), values

    def delete(self) -> int:
        with redis_errors():
            return int(self._client.unlink(*self._keys))

    def _run(self, *arguments: str | bytes | int) -> str:
        with redis_errors():
            state: str = self._write(self._keys, arguments).decode()
        if state == "superseded":
            raise Superseded("Another worker has taken this shard.")
        if state == "rolled_back":
            raise RolledBack("Redis lost the last checkpoint.")
        if state == "interrupted":
            raise Unavailable("Redis lost part of a checkpoint, or another worker began one.")
        return state


def _length_prefixed(keys: list[bytes], values: list[bytes]) -> bytes:
    """Packs a chunk into one argument, which is much quicker for Python and Redis than thousands."""

    def lengths(items: list[bytes], size: int) -> Any:
        return np.fromiter(map(len, items), f"<u{size}", len(items)).view(f"V{size}").tolist()

    return b"".join(chain.from_iterable(zip(lengths(keys, 2), keys, lengths(values, 4), values, strict=True)))
