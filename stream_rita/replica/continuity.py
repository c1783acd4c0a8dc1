"""The checks that a shard's topics are still those it has been reading, and still reach back far enough.

A failure here is one of the few things that stop a worker, because going on would lose or repeat decisions.
"""

from stream_rita.backends.ports import Log, TopicInfo
from stream_rita.backends.topic_ids import UNKNOWN_ID, same_topic
from stream_rita.core.errors import RitaError
from stream_rita.core.formats.header import Position
from stream_rita.core.project import Project
from stream_rita.core.records import Topic

INPUTS: tuple[Topic, ...] = ("outcomes", "control", "journal")
_START_AFRESH = "give the project a new name, or run `stream-rita destroy` to start again from period 1"
_RESTORE = "run `stream-rita destroy`, and then `stream-rita restore` with a backup or start from period 1"


class Gone(RitaError):
    """Records that a recovery needs are no longer there."""


def current_topics(log: Log, project: Project, known_ids: dict[str, str]) -> dict[Topic, TopicInfo]:
    topics, name, shards = log.describe(), project.name, project.shards
    check_ids(project, topics, known_ids)
    if (count := topics["outcomes"].partitions) % shards:
        raise RitaError(
            f"{name}.outcomes has {count} partitions, which {shards} shards cannot share evenly. "
            f"Add partitions until there are {count + -count % shards}."
        )
    for topic in ("journal", "snapshots", "history"):
        if topic in topics and topics[topic].partitions < shards:
            raise RitaError(f"{name}.{topic} needs a partition for each shard. Raise it to {shards}.")
    if topics["control"].partitions > 1:
        raise RitaError(
            f"{name}.control has several partitions, so its commands have no order. "
            f"It must have one: {_START_AFRESH}."
        )
    return topics


def check_ids(project: Project, topics: dict[Topic, TopicInfo], known_ids: dict[str, str]) -> None:
    for topic in INPUTS:
        if topic not in topics or not same_topic(known_ids.get(topic, UNKNOWN_ID), topics[topic].id):
            raise lost_topic(project, topic)


def lost_topic(project: Project, topic: Topic) -> RitaError:
    return RitaError(
        f"{project.name}.{topic} was deleted or recreated, and the project's history went with it. "
        f"Connect to the cluster that has the original, or {_RESTORE}."
    )


def reaches(log: Log, topic: Topic, offsets: dict[int, int]) -> bool:
    return all(start <= offsets[partition] for partition, start in log.starts(topic, offsets).items())


def check_reach(log: Log, project: Project, topic: Topic, offsets: dict[int, int]) -> None:
    starts, ends = log.starts(topic, offsets), log.ends(topic, offsets)
    for partition, offset in offsets.items():
        where = f"{project.name}.{topic} partition {partition}"
        if offset < starts[partition]:
            skipping = "If no worker had read them, `stream-rita worker --skip-lost` goes on without them. "
            raise Gone(
                f"{where} now starts at offset {starts[partition]}, and the worker needs it from {offset}: "
                f"those records aged out. {skipping * (topic == 'outcomes')}Otherwise {_RESTORE}."
            )
        if offset > ends[partition]:
            raise RitaError(
                f"{where} ends at offset {ends[partition]}, yet it was read up to {offset}: Kafka has lost "
                f"records. Restore the brokers' data, or {_RESTORE}."
            )


def lost_snapshot(project: Project, shard: int) -> RitaError:
    return Gone(
        f"Neither Redis nor {project.name}.snapshots holds shard {shard}, and its journal does not "
        f"go back to period 1. If a restore was interrupted, run it again. Otherwise put back a copy of "
        f"Redis, or {_RESTORE}."
    )


def check_fresh_start(log: Log, project: Project, topics: dict[Topic, TopicInfo]) -> None:
    """Every shard journals before it publishes, so output beside an empty journal means a lost journal."""
    outputs: list[Topic] = [topic for topic in ("decisions", "periods") if topic in topics]
    published = any(any(log.ends(topic, range(topics[topic].partitions)).values()) for topic in outputs)
    if published and not any(log.ends("journal", range(project.shards)).values()):
        raise lost_topic(project, "journal")


def first_position(log: Log, topics: dict[Topic, TopicInfo], partitions: range) -> Position:
    ids: dict[str, str] = {topic: topics[topic].id for topic in INPUTS}
    return Position(0, 0, log.starts("outcomes", partitions), {}, ids)
