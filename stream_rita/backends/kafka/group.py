"""Shares out the shards: whoever the group gives a `.journal` partition owns that shard."""

from collections.abc import Callable

from confluent_kafka import OFFSET_END, Consumer, TopicPartition

from stream_rita.backends.kafka.clients import Clients, failure, kafka_errors

_DEFAULTS = {"session.timeout.ms": 8_000, "heartbeat.interval.ms": 500}


class Membership:
    def __init__(
        self, clients: Clients, gained: Callable[[list[int]], None], lost: Callable[[list[int]], None]
    ) -> None:
        """The callbacks run inside `poll` and `close`."""
        self.joined = False
        self._consumer = clients.consumer(
            "workers",
            _DEFAULTS,
            partition_assignment_strategy="cooperative-sticky",  # A newcomer disturbs no other shard.
            auto_offset_reset="latest",
        )

        def on_assign(consumer: Consumer, partitions: list[TopicPartition]) -> None:
            for partition in partitions:
                partition.offset = OFFSET_END
            consumer.incremental_assign(partitions)
            consumer.pause(partitions)  # This consumer is only here to be a member.
            self.joined = True
            gained([partition.partition for partition in partitions])

        def on_revoke(_: Consumer, partitions: list[TopicPartition]) -> None:
            lost([partition.partition for partition in partitions])

        self._consumer.subscribe([clients.topic("journal")], on_assign, on_revoke, on_revoke)

    def poll(self, timeout_s: float) -> None:
        with kafka_errors("sharing out the shards"):
            message = self._consumer.poll(timeout_s)
        if message is not None and (error := message.error()):
            raise failure(error, "sharing out the shards")

    def close(self) -> None:
        self._consumer.close()
