"""Settings under `[kafka]` reach every kind of client, so one that suits the worker must suit the relay."""

from contextlib import closing

import pytest

from stream_rita.backends.kafka.relay_position import create_bookmarks, delete_bookmarks
from stream_rita.backends.kafka.relaying import RelayPublisher
from stream_rita.backends.kafka.writer import ShardPublisher


@pytest.mark.parametrize(
    "settings",
    [
        {"message.timeout.ms": 300_000},
        {"delivery.timeout.ms": 120_000, "request.timeout.ms": 60_000},
        {"socket.timeout.ms": 60_000},
        {"linger.ms": 25_000},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_timeouts_that_the_worker_accepts_suit_the_relay(live, settings):
    connection = live(tables={"kafka": settings}).connection
    connection.prepare()
    create_bookmarks(connection.log, connection.config)
    with closing(ShardPublisher(connection.log, 0)), closing(RelayPublisher(connection.log, None)) as relay:
        relay.write("outcomes", b"{}", key="u", partition=0)
        relay.commit()
    assert connection.log.stable_ends("outcomes", [0])[0] > 0
    delete_bookmarks(connection.log)
