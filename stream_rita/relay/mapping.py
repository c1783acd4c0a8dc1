"""Finds the mapping that the relay must follow, which is the one in force in `.control`."""

import msgspec
import structlog

from stream_rita.backends.connection import Connection
from stream_rita.backends.kafka.clients import Denied
from stream_rita.backends.kafka.log import TOPICS
from stream_rita.core.errors import Unavailable
from stream_rita.core.events.decoding import vocabulary_of
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.mapping.mapper import Mapper
from stream_rita.core.mapping.source import Source
from stream_rita.relay.source import describe_source, source_of

logger = structlog.get_logger()


def mapping_in_force(connection: Connection, is_starting: bool = True) -> Mapper:
    """Records the file's mapping if there has never been one. Raises Unavailable while there is none.

    Only a start warns of a difference, because the file may have been edited and applied since it was read.
    """
    ours = source_of(connection.config)
    timeline = connection.timeline() if len(connection.log.describe()) == len(TOPICS) else None
    if timeline is None or timeline.source is None:
        describe_source(connection.log, ours.topic)
        _record(connection, timeline, ours)
        timeline = connection.timeline()
    if timeline.source is None or timeline.recorded is None:
        raise Unavailable("The mapping was removed just after it was recorded.")
    if is_starting and ours != timeline.recorded.source:
        logger.warning(
            "The file's [source] differs from the recorded mapping, and the relay follows the record. "
            "To change the mapping, run `stream-rita apply`."
        )
    elif ours == timeline.recorded.source != timeline.source:
        logger.info("The file's mapping is recorded, and holds from the next boundary.")
    topic, coming = timeline.source.topic, timeline.recorded.source
    if coming and coming.topic != topic and not connection.log.describe_named([topic]):
        raise Unavailable(
            f"The mapping in force names {topic}, which does not exist, and {coming.topic} replaces it only "
            "at the next boundary. To start on it now, run `stream-rita close --all`."
        )
    return Mapper(vocabulary_of(timeline), timeline.source)


def _record(connection: Connection, timeline: Timeline | None, ours: Source) -> None:
    if timeline is None or timeline.recorded is None:
        raise Unavailable("The experiment has not begun. Start `stream-rita worker`.")
    settings = msgspec.structs.replace(timeline.recorded, source=ours)
    if settings.fingerprints.issubset(timeline.fingerprints):
        raise Unavailable(
            "The mapping was removed from the recorded settings, so nothing is relayed. "
            "To put it back, run `stream-rita apply`."
        )
    logger.info("Recording the file's mapping.")
    try:
        connection.command(settings)
    except Denied:
        raise Denied(
            "No mapping is recorded, and this user may not record one. Have an operator run "
            "`stream-rita apply`."
        ) from None
