"""A project's topics on Apache Kafka."""

from stream_rita.backends.kafka.clients import Clients, kafka_errors
from stream_rita.backends.kafka.group import Membership
from stream_rita.backends.kafka.log import KafkaLog
from stream_rita.backends.kafka.producing import Sender

__all__ = ["Clients", "KafkaLog", "Membership", "Sender", "kafka_errors"]
