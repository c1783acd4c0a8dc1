"""librdkafka is asked for offsets only where that cannot crash it."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import NewTopic

from stream_rita.backends.kafka.log import KafkaLog
from stream_rita.backends.kafka.offsets import OffsetFinder
from stream_rita.config import config_from


@pytest.fixture
def log(servers):
    experiment = {"name": "hints", "arms": ["A", "B"], "measure": "mean"}
    return KafkaLog(
        config_from({"experiment": experiment, "kafka": {"bootstrap.servers": servers.bootstrap}}), 30
    )


def test_it_asks_only_about_partitions_whose_leaders_it_has_looked_up(log):
    admin, topic = Mock(wraps=log.clients.admin()), f"t{uuid.uuid4().hex}"
    finder = OffsetFinder(admin, 30)
    with pytest.raises(KafkaException, match="UNKNOWN_TOPIC"):
        finder.find(topic, [0], "end")
    log.admin.create_topics([NewTopic(topic, 2)])[topic].result()
    log.offsets(topic, [0, 1], "end")  # Waits for the leaders.
    with pytest.raises(KafkaException, match="UNKNOWN_PARTITION"):
        finder.find(topic, [1, 2], "end")
    assert not admin.list_offsets.called

    admin.reset_mock()
    assert [finder.find(topic, [0, 1], at) for at in ("start", "end")] == [{0: 0, 1: 0}] * 2
    assert [name for name, *_ in admin.method_calls] == ["list_topics", "list_offsets", "list_offsets"]
    log.admin.delete_topics([topic])[topic].result()


def test_threads_do_not_share_an_admin_client(log):
    with ThreadPoolExecutor(1) as other:
        first, second = (other.submit(lambda: log.admin).result() for _ in range(2))
    assert first is second and first is not log.admin
