"""Shares out a topic's partitions through a consumer group. Workers and relays both use it."""

from collections.abc import Callable

from confluent_kafka import OFFSET_END, Consumer, TopicPartition

from stream_rita.backends.kafka.clients import Clients, failure, kafka_errors

_DEFAULTS = {
    "session.timeout.ms": 8_000,
    "heartbeat.interval.ms": 500,
    "topic.metadata.refresh.interval.ms": 10_000,  # How soon an added partition is noticed.
}
# A newcomer disturbs no partition that stays where it is.
_COOPERATIVE = {"partition_assignment_strategy": "cooperative-sticky", "auto_offset_reset": "latest"}
# Every rebalance takes all partitions away, so a member's share lasts exactly one generation.
_EAGER = {"partition_assignment_strategy": "roundrobin", "group_protocol": "classic"}


class Membership:
    """A member that reads nothing. Other consumers read, so no rebalance falls in the middle of a batch."""

    def __init__(
        self,
        clients: Clients,
        group: str,
        topic: str,
        gained: Callable[[list[int]], object] = len,
        lost: Callable[[list[int]], object] = len,
        eager: bool = False,
    ) -> None:
        """The callbacks take partition numbers, and run inside `poll` and `close`."""
        self.joined = False
        self.partitions: set[int] = set()
        self.generation: object = None  # A new object for each generation, and None once it is over.
        self._doing = f"sharing out {topic}"
        self.consumer = clients.consumer(group, _DEFAULTS, **(_EAGER if eager else _COOPERATIVE))

        def on_assign(consumer: Consumer, assigned: list[TopicPartition]) -> None:
            numbers = [at.partition for at in assigned]
            if eager:
                consumer.assign([])
            else:  # This protocol asks each consumer what it holds, so it must really take them.
                places = [TopicPartition(topic, number, OFFSET_END) for number in numbers]
                consumer.incremental_assign(places)
                consumer.pause(places)
            self.joined, self.generation = True, object()
            self.partitions |= set(numbers)
            gained(numbers)

        def on_revoke(_: Consumer, revoked: list[TopicPartition]) -> None:
            numbers = [at.partition for at in revoked]
            self.generation, self.partitions = None, set() if eager else self.partitions - set(numbers)
            lost(numbers)

        self.consumer.subscribe([topic], on_assign, on_revoke, on_revoke)

    def poll(self, timeout_s: float) -> None:
        with kafka_errors(self._doing):
            message = self.consumer.poll(timeout_s)
        if message is not None and (error := message.error()):
            raise failure(error, self._doing)

    def close(self) -> None:
        self.consumer.close()
