"""Finds individuals in the last checkpoint, and works out when a forgotten id will have left the topics."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from stream_rita.backends.connection import Connection, refuse_fixed_changes
from stream_rita.backends.kafka.topic_definitions import DAY_MS, EXPIRING
from stream_rita.backends.kafka.topics import retention_ms
from stream_rita.backends.partitioning import shard_of
from stream_rita.backends.redis.lookups import batches_by_shard
from stream_rita.core.draws import tombstone_of
from stream_rita.core.errors import Unavailable
from stream_rita.core.events.commands import Settings
from stream_rita.core.formats.checkpoint import TOMBSTONE_MARK
from stream_rita.core.formats.header import Header

_BROKER_CHECK_S = 300  # How often brokers look for expired records, by default.
_TRIM_SLACK = 0.1  # Workers trim `.control` at least once in this share of the retention.

Enrolment = Literal["enrolled", "forgotten", "unknown"]


class StoredIndividual(NamedTuple):
    status: Enrolment
    header: Header  # Of the checkpoint that the record is from.
    record: bytes | None


def look_for(connection: Connection, individual: str) -> StoredIndividual:
    """As of the last checkpoint. Raises Unavailable if there is none."""
    config = connection.config
    header, records, statuses = _inspect(connection, shard_of(individual, config.shards), [individual])
    if header is None:
        raise Unavailable(f"Redis has no checkpoint of {config.name}. Start a worker, or let it catch up.")
    refuse_fixed_changes(config, header.state.timeline.project)
    return StoredIndividual(statuses[individual], header, records[0])


def statuses_of(connection: Connection, individuals: Sequence[str]) -> dict[str, Enrolment | None]:
    """As of the last checkpoints. It gives None where Redis cannot say, so that a command still goes out."""
    statuses: dict[str, Enrolment | None] = dict.fromkeys(individuals)
    with suppress(Unavailable):
        for shard, positions in batches_by_shard(individuals, connection.config.shards):
            statuses |= _inspect(connection, shard, [individuals[at] for at in positions])[2]
    return statuses


def _inspect(
    connection: Connection, shard: int, individuals: list[str]
) -> tuple[Header | None, list[bytes | None], dict[str, Enrolment]]:
    """The checkpoint's header, and each individual's record and status. Without a header there are none."""
    salt = connection.config.settings.project.salt
    tombstone_keys = [TOMBSTONE_MARK + tombstone_of(salt, each) for each in individuals]
    header, values = connection.stores[shard].inspect([*individuals, *tombstone_keys])
    records, tombstones = values[: len(individuals)], values[len(individuals) :]
    statuses: dict[str, Enrolment] = {
        each: "enrolled" if record else "forgotten" if tombstone else "unknown"
        for each, record, tombstone in zip(individuals, records, tombstones, strict=False)
    }
    return header, records, statuses


def erased_by_s(connection: Connection, recorded: Settings | None) -> float | None:
    """When a record written now will have left every topic, if a worker runs. None if a topic keeps it."""
    if recorded is None or not isinstance(recorded.retention_days, float):
        return None
    found, spans_ms = connection.topics.settings(), [recorded.retention_days * DAY_MS * (1 + _TRIM_SLACK)]
    for settings in (found[topic] for topic in EXPIRING if topic in found):
        if (limit_ms := retention_ms(settings)) is None:
            return None
        spans_ms.append(limit_ms + (int(settings["segment.ms"].value) if "segment.ms" in settings else 0))
    return time.time() + max(spans_ms) / 1000 + _BROKER_CHECK_S
