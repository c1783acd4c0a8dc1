"""Implements `Log` on Kafka: describes a project's topics, finds offsets, and opens readers and writers."""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar, cast, get_args

from confluent_kafka import (
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient

from stream_rita.backends.kafka.clients import Clients, Denied, failure
from stream_rita.backends.kafka.offsets import OffsetFinder, Place
from stream_rita.backends.kafka.reading import KafkaReader
from stream_rita.backends.kafka.writer import KafkaWriter
from stream_rita.backends.ports import TopicInfo
from stream_rita.config import Config
from stream_rita.core.errors import Unavailable
from stream_rita.core.records import Topic

TOPICS: tuple[Topic, ...] = get_args(Topic)
REQUEST_TIMEOUT_S = 5.0
_REFRESH_TIMEOUT_S = 0.5
_UNANSWERED = (KafkaError._TIMED_OUT, KafkaError._TRANSPORT)
_METADATA_LAG_S = 2.0  # How far one broker's view of the topics may trail another's.
T = TypeVar("T")


class _Existing(dict[Topic, TopicInfo]):
    """Holds the topics that exist. Asking for a missing one raises `Unavailable`, and not `KeyError`."""

    def __missing__(self, topic: Topic) -> TopicInfo:
        raise Unavailable(f"The project's {topic} topic does not exist. A worker creates it.")


class KafkaLog:
    """Holds an admin client for each thread, and the names of the topics that it has seen."""

    def __init__(self, config: Config, patience_s: float = REQUEST_TIMEOUT_S) -> None:
        """Requests that fail are tried again for `patience_s`, which rides out a change of leader."""
        self.clients, self.patience_s = Clients(config), patience_s
        self._own = threading.local()
        self._seen: set[str] = set()
        self._finder()  # Bad settings are refused at once.

    @property
    def admin(self) -> AdminClient:
        return self._finder().admin

    def _finder(self) -> OffsetFinder:
        """Each thread has its own."""
        if not hasattr(self._own, "finder"):
            self._own.finder = OffsetFinder(self.clients.admin(), REQUEST_TIMEOUT_S)
        return cast(OffsetFinder, self._own.finder)

    def describe(self, topics: Iterable[Topic] = TOPICS) -> dict[Topic, TopicInfo]:
        """Those of the project's topics that exist."""
        names = {self.clients.topic(topic): topic for topic in topics}
        return _Existing({names[name]: info for name, info in self.describe_named(names).items()})

    def describe_named(self, names: Collection[str]) -> dict[str, TopicInfo]:
        """Describes topics by their full names. One that was seen before is given a moment to reappear."""

        def ask() -> dict[str, TopicInfo]:
            answers = self.admin.describe_topics(
                TopicCollection(list(names)), request_timeout=REQUEST_TIMEOUT_S
            )
            return {
                name: TopicInfo(str(answer.result().topic_id), len(answer.result().partitions))
                for name, answer in answers.items()
                if error_code(answer) != KafkaError.UNKNOWN_TOPIC_OR_PART
            }

        deadline, expected = time.monotonic() + _METADATA_LAG_S, self._seen & set(names)
        while expected - (found := self.request(ask, "looking for the topics")).keys():
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
        self._seen = self._seen - expected | found.keys()
        return found

    def starts(self, topic: Topic, partitions: Iterable[int]) -> dict[int, int]:
        return self.offsets(self.clients.topic(topic), partitions, "start")

    def ends(self, topic: Topic, partitions: Iterable[int]) -> dict[int, int]:
        return self.offsets(self.clients.topic(topic), partitions, "end")

    def stable_ends(self, topic: Topic, partitions: Iterable[int]) -> dict[int, int]:
        return self.offsets(self.clients.topic(topic), partitions, "stable")

    def offsets_at(self, topic: Topic, partitions: Iterable[int], time_ms: int) -> dict[int, int]:
        ends = self.stable_ends(topic, partitions)  # First, so that no newer record lies before them.
        found = self.offsets(self.clients.topic(topic), ends, max(time_ms, 0))
        return {partition: offset if offset >= 0 else ends[partition] for partition, offset in found.items()}

    def trim(self, topic: Topic, partition: int, offset: int) -> None:
        place = TopicPartition(self.clients.topic(topic), partition, offset)

        def ask() -> None:
            self._finder().find(place.topic, [partition], "start")  # Deleting needs a cached leader too.
            for answer in self.admin.delete_records([place], request_timeout=REQUEST_TIMEOUT_S).values():
                answer.result()

        self.request(ask, f"deleting old records of {place.topic}")

    def reader(self, topic: Topic) -> KafkaReader:
        return KafkaReader(self.clients.consumer("reader"), self.clients.topic(topic))

    def writer(self, shard: int) -> KafkaWriter:
        return KafkaWriter(self, shard)

    def workers(self) -> list[tuple[str, list[int]]]:
        """The host of each worker in the group, with the shards that it owns."""
        group = f"{self.clients.name}.workers"

        def ask() -> Any:
            admin = self.clients.admin()  # An older client would go on asking a coordinator that has moved.
            answer = admin.describe_consumer_groups([group], request_timeout=REQUEST_TIMEOUT_S)[group]
            return [] if error_code(answer) == KafkaError.GROUP_ID_NOT_FOUND else answer.result().members

        return [
            (member.host.lstrip("/"), sorted(at.partition for at in member.assignment.topic_partitions))
            for member in self.request(ask, "asking who the workers are")
        ]

    def request(self, ask: Callable[[], T], doing: str) -> T:
        """Calls `ask` until it succeeds or `patience_s` has passed."""
        deadline = time.monotonic() + self.patience_s
        while True:
            try:
                return ask()
            except KafkaException as error:
                cause = failure(error.args[0], doing)
                if isinstance(cause, Denied):
                    raise cause from None
                if unanswered := error.args[0].code() in _UNANSWERED:
                    self._refresh_brokers()
                if time.monotonic() >= deadline:
                    self.admin.poll(0)
                    if unanswered:
                        why = "".join(self.clients.trouble) or error.args[0].str()
                        raise Unavailable(
                            f"Kafka at {self.clients.servers} does not answer ({why}). "
                            "Check the [kafka] settings, and that the brokers are up."
                        ) from None
                    raise cause from None
                time.sleep(0.05)

    def _refresh_brokers(self) -> None:
        """librdkafka sends most admin requests to one broker, and keeps to it for minutes after it dies."""
        with suppress(KafkaException):
            self.admin.list_topics(self.clients.topic("control"), _REFRESH_TIMEOUT_S)

    def offsets(self, name: str, partitions: Iterable[int], at: Place) -> dict[int, int]:
        """Offsets of any topic, by its full name. A time gives -1 where no record is as late."""
        if not (wanted := list(partitions)):
            return {}
        return self.request(
            lambda: self._finder().find(name, wanted, at), f"asking for the offsets of {name}"
        )


def error_code(answer: "Future[Any]") -> int | None:
    error = answer.exception()
    return error.args[0].code() if isinstance(error, KafkaException) else None
