"""The sections of a backup. `admin/backup_file.py` frames them, in the order in which they stand here."""

import msgspec

from stream_rita.core.formats.packing import unpack
from stream_rita.core.formats.snapshot import Chunk
from stream_rita.core.records import Topic
from stream_rita.core.state.counts import ShardState


class Past(msgspec.Struct, tag=0):
    """One record of `.history`."""

    block: bytes


class Published(msgspec.Struct, tag=1):
    """Records for an output topic. `Past` sections may stand between these."""

    topic: Topic
    keys: list[str | None]
    values: list[bytes]


class Individuals(msgspec.Struct, tag=2):
    """Part of one shard, as in its snapshot."""

    shard: int
    chunk: Chunk


class Contents(msgspec.Struct):
    """The last section. It says what the backup is of, and holds each shard's state but for individuals."""

    time_s: float
    rules: int
    states: list[ShardState]
    individuals: int
    relay: bytes  # The relay's position, as JSON.


Section = Past | Published | Individuals


def unpack_section(packed: bytes) -> Section:
    section: Section = unpack(packed, Section, "The backup")
    return section
