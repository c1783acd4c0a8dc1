"""Records the settings that a worker starts with, unless its file is one that was recorded before."""

import structlog
from msgspec.structs import replace

from stream_rita.backends.connection import Connection
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.fields import Refused
from stream_rita.core.events.timeline import Timeline

logger = structlog.get_logger()


def record_settings(connection: Connection, timeline: Timeline) -> Timeline:
    """Returns the timeline afterwards."""
    ours, recorded = connection.config.settings, timeline.recorded
    if recorded is None:
        wanted = replace(ours, retention_days=connection.topics.first_days(connection.topics.settings()))
    else:
        if ours.retention_days not in (None, recorded.retention_days):
            logger.warning(
                "The file's retention_days is not the project's. `stream-rita apply` changes it.",
                file=ours.retention_days,
                recorded=recorded.retention_days or "as set on the topics",
            )
        # A worker's file may leave out the relay's table. Only `apply` removes a mapping, or deletes records.
        wanted = replace(ours, source=ours.source or recorded.source, retention_days=recorded.retention_days)
        changed = [change.setting for change in wanted.changes_from(recorded)]
        if not changed:
            return timeline
        if ours.fingerprints.issubset(timeline.fingerprints):
            logger.warning(
                "This file has settings that were replaced, as after a rolled-back deploy. The recorded ones "
                "stay in force. To go back on purpose, run `stream-rita apply`.",
                differences=changed,
            )
            return timeline
    logger.info("Recording the settings.", from_next_boundary=recorded is not None)
    try:
        connection.command(timeline.planned(wanted))
    except Refused as refused:
        raise RitaError(f"The file's settings cannot be recorded: {refused}") from None
    if (timeline := connection.timeline()).recorded is None:
        raise Unavailable("The settings just written to the control topic cannot be read yet.")
    if changed := [change.setting for change in wanted.changes_from(timeline.recorded)]:
        logger.warning(
            "Other settings were recorded at the same moment, and are in force. To use this file's, run "
            "`stream-rita apply`.",
            differences=changed,
        )
    return timeline
