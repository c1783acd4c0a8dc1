"""Closes the open period on an operator's command."""

from contextlib import closing

from stream_rita.backends.connection import Connection
from stream_rita.backends.watching import NoWorker, Summaries, wait_for_checkpoints
from stream_rita.core.closing.summary import Summary
from stream_rita.core.errors import Unavailable
from stream_rita.core.events.commands import Boundary


def close_period(connection: Connection, discard: bool, wait: bool) -> tuple[int, Summary | None]:
    """Closes the open period. There is a summary if we waited and a worker is running."""
    connection.prepare()
    with closing(Summaries(connection)) as summaries:
        # Read after the tail is open, or the summary of someone else's boundary could slip by unseen.
        period = connection.timeline().period
        connection.command(Boundary(period, discard=discard or None))
        try:
            if not wait or not connection.log.workers():
                return period, None
            summary = summaries.wait_for(period)
        except (NoWorker, Unavailable):  # An error would invite a second try, which closes a second period.
            return period, None
    wait_for_checkpoints(connection, period)
    return period, summary
