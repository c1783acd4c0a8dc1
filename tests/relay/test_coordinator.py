"""Reading the relay's position while its group's coordinator moves.

No real broker gives this answer on cue, so librdkafka's own mock cluster does.
"""

import ctypes
from contextlib import closing, contextmanager

from confluent_kafka import TopicPartition, cimpl

from stream_rita.backends.kafka.log import KafkaLog
from stream_rita.backends.kafka.relay_position import GROUP, read_group_offsets
from stream_rita.config import config_from

OFFSET_FETCH, NOT_COORDINATOR = 9, 16


@contextmanager
def broker_that_is_twice_not_the_coordinator():
    library = ctypes.CDLL(cimpl.__file__)
    library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    owner = ctypes.c_void_p(library.rd_kafka_new(0, None, None, ctypes.c_size_t(0)))
    cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(owner, 1))
    library.rd_kafka_mock_topic_create(cluster, b"events", 2, 1)
    errors = [NOT_COORDINATOR] * 2
    library.rd_kafka_mock_push_request_errors(cluster, OFFSET_FETCH, ctypes.c_size_t(len(errors)), *errors)
    yield library.rd_kafka_mock_cluster_bootstraps(cluster).decode()
    library.rd_kafka_mock_cluster_destroy(cluster)
    library.rd_kafka_destroy(owner)


def test_it_asks_again_and_does_not_crash():
    with broker_that_is_twice_not_the_coordinator() as address:
        experiment = {"name": "hints", "arms": ["A", "B"], "measure": "mean"}
        log = KafkaLog(config_from({"experiment": experiment, "kafka": {"bootstrap.servers": address}}))
        with closing(log.clients.consumer(GROUP)) as relay:
            relay.commit(offsets=[TopicPartition("events", 1, 7)], asynchronous=False)
        position = read_group_offsets(log, "events", 2)
    assert {partition: bookmark.offset for partition, bookmark in position.items()} == {1: 7}
