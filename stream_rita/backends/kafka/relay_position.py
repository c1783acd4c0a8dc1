"""Where the relay is in the app's topic, and what it has counted.

Each batch stores a `Bookmark` twice for every source partition that it moved. One copy is the
offset of the group `<name>.relay`, with the rest in its metadata. Kafka drops those after a week without a
relay, so the other copy goes to the compacted topic `<name>.bookmarks`, which never expires.
"""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from typing import Any, Self

import msgspec
from confluent_kafka import KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import ConfigResource, ResourceType

from stream_rita.backends.kafka.clients import failure, kafka_errors
from stream_rita.backends.kafka.log import REQUEST_TIMEOUT_S, KafkaLog, error_code
from stream_rita.backends.kafka.producing import PATIENCE_S
from stream_rita.backends.kafka.publishing import Publisher
from stream_rita.backends.kafka.ranges import read_range
from stream_rita.backends.kafka.topic_definitions import BOOKMARKS, bookmarks_topic
from stream_rita.backends.kafka.topics import Topics
from stream_rita.backends.ports import TopicInfo
from stream_rita.backends.topic_ids import UNKNOWN_ID, same_topic
from stream_rita.config import Config
from stream_rita.core.errors import RitaError, Unavailable

GROUP = "relay"
FATES = ("copied", "skipped", "no_arm", "rejected")


class Counts(msgspec.Struct, frozen=True):
    """Source events by fate, and the rejected ones by reason."""

    fates: dict[str, int] = {}
    rejections: dict[str, int] = {}

    def __add__(self, other: Self) -> Self:
        return type(self)(
            dict(Counter(self.fates) + Counter(other.fates)),
            dict(Counter(self.rejections) + Counter(other.rejections)),
        )


class Bookmark(msgspec.Struct, frozen=True):
    """The relay's place in one source partition."""

    topic: str
    topic_id: str
    partition: int
    offset: int  # Everything below it has been relayed.
    # A transaction is counted on one of its partitions, so only their sum has a meaning.
    counts: Counts = Counts()

    def is_in(self, topic: TopicInfo) -> bool:
        """False if the topic has since been deleted and made again."""
        return same_topic(self.topic_id, topic.id)

    def next_offset(self, topic: TopicInfo) -> int:
        return self.offset if self.is_in(topic) else 0

    def as_group_offset(self, pending: str | None = None) -> TopicPartition:
        """A second line of metadata describes a transaction that is being published from this offset."""
        lines = filter(None, (msgspec.json.encode(self).decode(), pending))
        return TopicPartition(self.topic, self.partition, self.offset, "\n".join(lines))


Position = dict[int, Bookmark]  # By source partition.


def read_position(log: KafkaLog, topic: str, stable: bool = False) -> Position:
    """The relay's place in each partition. Empty if it has never read this topic.

    With `stable`, it raises Unavailable while a transaction is half published.
    """
    found = log.describe_named([topic]).get(topic)
    position = read_group_offsets(log, topic, found.partitions, stable) if found else {}
    if found and len(position) == found.partitions:
        return position
    return {each.partition: each for each in read_bookmarks(log) if each.topic == topic} | position


def read_group_offsets(log: KafkaLog, topic: str, partitions: int, stable: bool = False) -> Position:
    """Asks through a consumer that never joins the group.

    An admin client would crash the process, inside librdkafka, if the broker answered that it is not the
    coordinator. Brokers do that while a coordinator moves or starts.
    """
    asked = [TopicPartition(topic, p) for p in range(partitions)]

    def ask() -> list[TopicPartition]:
        # With read_committed, it would wait for any transaction that 0.1.0 left open on these offsets.
        with closing(log.clients.consumer(GROUP, isolation_level="read_uncommitted")) as consumer:
            try:
                return consumer.committed(asked, REQUEST_TIMEOUT_S)
            except KafkaException:
                if event := consumer.poll(0):  # Only this says why no coordinator was found.
                    raise KafkaException(event.error()) from None
                raise

    doing = "asking how far the relay has read"
    places = log.request(ask, doing)
    if error := next(filter(None, (at.error for at in places)), None):
        raise failure(error, doing)
    if stable and any("\n" in (at.metadata or "") for at in places):
        raise Unavailable(
            "The relay is part way through a transaction. Stop it cleanly. If it has crashed, start it first."
        )
    return {at.partition: _bookmark_of(at) for at in places if at.offset >= 0}


def _bookmark_of(at: TopicPartition) -> Bookmark:
    try:
        stored = msgspec.json.decode((at.metadata or "").partition("\n")[0], type=Bookmark)
        return msgspec.structs.replace(stored, offset=at.offset)
    except ValueError:  # An earlier release or Kafka's own tools committed it.
        return Bookmark(at.topic, UNKNOWN_ID, at.partition, at.offset)


def read_bookmarks(log: KafkaLog) -> list[Bookmark]:
    """The latest for each partition of every topic that the relay has read."""
    name, latest = log.clients.topic(BOOKMARKS), dict[Any, bytes]()
    if not log.describe_named([name]):
        return []
    progress_s = time.monotonic()
    for messages in read_range(log, name, log.offsets(name, [0], "start"), log.offsets(name, [0], "end")):
        latest |= {message.key(): message.value() or b"" for message in messages}
        progress_s = time.monotonic() if messages else progress_s
        if time.monotonic() > progress_s + PATIENCE_S:
            raise Unavailable(f"A transaction on {name} is still open. Check the relay's log.")
    try:
        return [msgspec.json.decode(value, type=Bookmark) for value in latest.values()]
    except ValueError:
        raise RitaError(f"{name} holds a record that no relay wrote. Only relays may write there.") from None


def write_bookmarks(publisher: Publisher, bookmarks: Iterable[Bookmark]) -> None:
    for each in bookmarks:
        publisher.write(
            BOOKMARKS, msgspec.json.encode(each), key=f"{each.topic}:{each.partition}", partition=0
        )


def create_bookmarks(log: KafkaLog, config: Config) -> None:
    """Creates the topic, or checks that the one which exists keeps its records."""
    name = log.clients.topic(BOOKMARKS)
    if not log.describe_named([name]):
        Topics(log, config).create([bookmarks_topic(config)])
        log.offsets(name, [0], "end")  # Waits for its leader.
        return
    resource = ConfigResource(ResourceType.TOPIC, name)
    found = log.request(
        lambda: log.admin.describe_configs([resource], request_timeout=REQUEST_TIMEOUT_S)[resource].result(),
        f"reading the settings of {name}",
    )
    if "cleanup.policy" in found and found["cleanup.policy"].value != "compact":
        raise RitaError(
            f"{name} lets the relay's position expire. Set its cleanup.policy to compact, and start again."
        )


def restore_position(log: KafkaLog, config: Config, position: Position) -> bool:
    """Makes a relay that has not run yet go on from a position that `read_position` gave. It can be repeated.

    Returns False, and stores nothing, if this cluster lacks the very topic that the offsets belong to.
    """
    if not position:
        return True
    first = position[min(position)]
    found = log.describe_named([first.topic]).get(first.topic)
    if not (found and first.is_in(found)):
        return False
    if read_position(log, first.topic) not in ({}, position):
        raise RitaError(f"The relay of {log.clients.name} has already run. Restore into a new project.")
    create_bookmarks(log, config)
    with closing(Publisher(log, f"{GROUP}-restore", [BOOKMARKS], {})) as publisher:
        publisher.settle()
        write_bookmarks(publisher, position.values())
        publisher.commit()
    return True


def delete_relay_group(log: KafkaLog) -> bool:
    """Drops the group's offsets, which leaves the bookmarks. Returns False if relays are running."""
    group = f"{log.clients.name}.{GROUP}"

    def ask() -> bool:
        answer = log.admin.delete_consumer_groups([group], request_timeout=REQUEST_TIMEOUT_S)[group]
        if (code := error_code(answer)) not in (KafkaError.NON_EMPTY_GROUP, KafkaError.GROUP_ID_NOT_FOUND):
            answer.result()
        return code != KafkaError.NON_EMPTY_GROUP

    return log.request(ask, f"deleting the group {group}")


def delete_bookmarks(log: KafkaLog) -> list[str]:
    """Returns the topic's name, if it existed."""
    names = list(log.describe_named([log.clients.topic(BOOKMARKS)]))
    for name in names:
        with kafka_errors(f"deleting {name}"):
            log.admin.delete_topics([name])[name].result()
    return names
