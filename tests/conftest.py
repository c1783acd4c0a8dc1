"""Fixtures for the whole suite. Servers start only when a test asks for them."""

import os
import signal
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
from hypothesis import settings

from stream_rita.local import Servers, local_servers
from stream_rita.local.kafka import BROKER_SETTINGS
from tests.support.live import Live

settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
settings.load_profile("repeatable")


def pytest_configure():
    # A background job inherits Ctrl-C as ignored, and would pass that on to the commands under test.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def servers():
    """A real Kafka and Redis. Tests share them, so each uses names of its own and flushes nothing."""
    named = Servers(os.environ.get("RITA_TEST_KAFKA"), os.environ.get("RITA_TEST_REDIS"))
    if all(named):
        yield named
    elif any(named):
        pytest.fail("Set both RITA_TEST_KAFKA and RITA_TEST_REDIS, or neither.", pytrace=False)
    else:
        with containers() if docker_answers() else local_servers() as started:
            yield started


@pytest.fixture(scope="session")
def shared_data():
    """The directory of public logs, which are not part of the repository."""
    path = Path(os.environ.get("RITA_TEST_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data")
    if not path.is_dir():
        pytest.skip("needs public logs that are not part of the repository; see docs/testing.md")
    return path


def docker_answers():
    from docker.errors import DockerException
    from testcontainers.core.docker_client import DockerClient

    try:
        with closing(DockerClient(timeout=5).client) as client:
            return client.ping()
    except (DockerException, OSError):
        return False


@contextmanager
def containers():
    from testcontainers.community.kafka import KafkaContainer
    from testcontainers.community.redis import RedisContainer

    kafka = KafkaContainer().with_kraft()
    for key, value in BROKER_SETTINGS.items():
        kafka.with_env("KAFKA_" + key.upper().replace(".", "_"), str(value))
    with kafka, RedisContainer("redis:8") as redis:
        address = f"{redis.get_container_host_ip()}:{redis.get_exposed_port(redis.port)}"
        yield Servers(kafka.get_bootstrap_server(), f"redis://{address}/0")


@pytest.fixture
def live(request, tmp_path):
    """Makes experiments on the shared servers, or on those given, and removes them afterwards."""
    with ExitStack() as stack:

        def make(servers=None, **options):
            made = Live(servers or request.getfixturevalue("servers"), tmp_path, **options)
            return stack.enter_context(closing(made))

        yield make
