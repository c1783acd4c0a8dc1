"""Asks for the offsets of partitions, without tripping over librdkafka's cache of their leaders.

If `list_offsets` misses a leader in that cache just as new metadata arrives, two threads free the same
request, and the process crashes. So it is called only once the leaders are known, and on a client that no
other thread is using.
"""

from typing import Any, Literal

from confluent_kafka import OFFSET_INVALID, IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

# The log's start, its high watermark, its last stable offset, or a time in Unix milliseconds.
Place = Literal["start", "end", "stable"] | int


class OffsetFinder:
    """Holds one thread's admin client, and for each topic the partitions whose leaders it has cached."""

    def __init__(self, admin: AdminClient, timeout_s: float) -> None:
        self.admin, self._timeout_s = admin, timeout_s
        self._led: dict[str, set[int]] = {}

    def find(self, topic: str, partitions: list[int], at: Place) -> dict[int, int]:
        led = self._led.pop(topic, set())  # After any failure, the leaders are looked up again.
        if not led.issuperset(partitions):
            led = self._look_up_leaders(topic, partitions)
        isolation = IsolationLevel.READ_COMMITTED if at == "stable" else IsolationLevel.READ_UNCOMMITTED
        answers = self.admin.list_offsets(
            {TopicPartition(topic, partition): _spec_of(at) for partition in partitions},
            isolation_level=isolation,
            request_timeout=self._timeout_s,
        )
        found = {place.partition: answer.result().offset for place, answer in answers.items()}
        # If a partition's leader does not answer, librdkafka reports no error, and gives this offset.
        if OFFSET_INVALID in found.values():
            raise KafkaException(KafkaError(KafkaError._TRANSPORT, "a partition's leader gave no offset"))
        self._led[topic] = led
        return found

    def _look_up_leaders(self, topic: str, wanted: list[int]) -> set[int]:
        cluster = self.admin.list_topics(topic, self._timeout_s)
        if error := cluster.topics[topic].error:
            raise KafkaException(error)
        partitions = cluster.topics[topic].partitions
        led = {number for number, each in partitions.items() if each.leader in cluster.brokers}
        if not partitions.keys() >= set(wanted):
            raise KafkaException(KafkaError(KafkaError._UNKNOWN_PARTITION))
        if not led.issuperset(wanted):
            raise KafkaException(KafkaError(KafkaError.LEADER_NOT_AVAILABLE))
        return led


def _spec_of(at: Place) -> Any:
    spec: Any = OffsetSpec
    if isinstance(at, int):
        return spec.for_timestamp(at)
    return spec.earliest() if at == "start" else spec.latest()
