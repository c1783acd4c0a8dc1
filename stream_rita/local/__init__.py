"""Real Apache Kafka and Redis as child processes on loopback, for the demo and the tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stream_rita.local.install import program
from stream_rita.local.kafka import KafkaServer
from stream_rita.local.redis import RedisServer
from stream_rita.local.server import free_port, running

__all__ = ["KafkaServer", "RedisServer", "Servers", "free_port", "local_servers", "program", "running"]


class Servers(NamedTuple):
    """Where to reach a Kafka and a Redis."""

    bootstrap: str
    redis_url: str


@contextmanager
def local_servers() -> Iterator[Servers]:
    """Run an empty Kafka and an empty Redis until the block ends."""
    kafka, redis = KafkaServer(), RedisServer()
    with running(redis, kafka):
        yield Servers(kafka.bootstrap, redis.url)
