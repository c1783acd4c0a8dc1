"""What is known of one individual, and when the topics will have let go of their id."""

import time
from typing import Literal, NamedTuple

from stream_rita.backends.connection import Connection, refuse_fixed_changes
from stream_rita.backends.kafka.topic_definitions import DAY_MS, EXPIRING
from stream_rita.backends.kafka.topics import retention_ms
from stream_rita.backends.partitioning import shard_of
from stream_rita.core.draws import tombstone_of
from stream_rita.core.errors import Unavailable
from stream_rita.core.events.commands import Settings
from stream_rita.core.formats.checkpoint import TOMBSTONE_MARK
from stream_rita.core.formats.header import Header

_BROKER_CHECK_S = 300  # How often brokers look for expired records, by default.
_TRIM_SLACK = 0.1  # Workers trim `.control` at least once in this share of the retention.

Status = Literal["enrolled", "forgotten", "unknown"]


class Known(NamedTuple):
    status: Status
    header: Header
    record: bytes | None


def look_for(connection: Connection, individual: str) -> Known:
    """As of the last checkpoint."""
    project = connection.config.settings.project
    tombstone_key = TOMBSTONE_MARK + tombstone_of(project.salt, individual)
    header, values = connection.stores[shard_of(individual, project.shards)].inspect(
        [individual, tombstone_key]
    )
    if header is None:
        raise Unavailable(f"Redis has no checkpoint of {project.name}. Start a worker, or let it catch up.")
    refuse_fixed_changes(connection.config, header.state.timeline.project)
    record, tombstone = values
    return Known("enrolled" if record else "forgotten" if tombstone else "unknown", header, record)


def erased_by_s(connection: Connection, recorded: Settings | None) -> float | None:
    """When no topic will hold a record written now, while a worker runs. None if one keeps it for good."""
    if recorded is None or not isinstance(recorded.retention_days, float):
        return None
    found, spans_ms = connection.topics.settings(), [recorded.retention_days * DAY_MS * (1 + _TRIM_SLACK)]
    for settings in (found[topic] for topic in EXPIRING if topic in found):
        if (limit_ms := retention_ms(settings)) is None:
            return None
        spans_ms.append(limit_ms + (int(settings["segment.ms"].value) if "segment.ms" in settings else 0))
    return time.time() + max(spans_ms) / 1000 + _BROKER_CHECK_S
