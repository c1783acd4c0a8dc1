"""Says what a project's topics look like, and writes that out for a team that creates topics itself."""

import json
import re
import shlex
from collections.abc import Iterable
from typing import Literal

from confluent_kafka.cimpl import NewTopic
from xxhash import xxh32_hexdigest

from stream_rita.backends.kafka.log import TOPICS
from stream_rita.config import Config
from stream_rita.core.records import Topic

Days = float | Literal["unlimited"]

DEFAULT_RETENTION_DAYS = 30.0
DAY_MS = 86_400_000
BOOKMARKS = "bookmarks"
# Kafka's retention removes the records of these. Workers trim `.control`, `.journal` and `.snapshots`
# themselves, because only they know what a snapshot covers.
EXPIRING: tuple[Topic, ...] = ("outcomes", "decisions", "rejected")
STAMPED: tuple[Topic, ...] = ("outcomes", "control")  # Periods are cut by the brokers' timestamps on these.
BY_SHARD: tuple[Topic, ...] = ("journal", "snapshots", "history")
TIMESTAMPS, BY_BROKER = "message.timestamp.type", "LogAppendTime"
_REJECTED_RETENTION_DAYS = 7.0
_SEGMENTS = 10  # Kafka deletes whole segments, so a record can outlive its retention by the span of one.
_UNLIMITED = -1
_BROKERS_DEFAULT = -1
# Only a closed segment is compacted, and by default one stays open for a week.
_BOOKMARK_SETTINGS = {"cleanup.policy": "compact", "segment.ms": str(4 * 3_600_000)}


def new_topic(config: Config, topic: Topic, days: Days) -> NewTopic:
    partitions = dict.fromkeys(BY_SHARD, config.shards)
    partitions |= {"outcomes": config.partitions, "decisions": config.partitions}
    return _named(config, topic, partitions.get(topic, 1), wanted_settings(topic, days))


def bookmarks_topic(config: Config) -> NewTopic:
    return _named(config, BOOKMARKS, 1, _BOOKMARK_SETTINGS)


def every_topic(config: Config) -> list[NewTopic]:
    """This includes the relay's, so that adding a `[source]` later needs no second request."""
    days = config.topics.retention_days or DEFAULT_RETENTION_DAYS
    return [*(new_topic(config, topic, days) for topic in TOPICS), bookmarks_topic(config)]


def _named(config: Config, suffix: str, partitions: int, settings: dict[str, str]) -> NewTopic:
    replicas = config.topics.replication or _BROKERS_DEFAULT
    return NewTopic(f"{config.name}.{suffix}", partitions, replicas, config=settings)


def wanted_settings(topic: Topic, days: Days) -> dict[str, str]:
    settings = {"cleanup.policy": "delete"} | retention_settings(topic, days)
    return settings | ({TIMESTAMPS: BY_BROKER} if topic in STAMPED else {})


def retention_settings(topic: Topic, days: Days) -> dict[str, str]:
    if topic == "rejected":  # It may be limited by size too.
        days = _REJECTED_RETENTION_DAYS if isinstance(days, str) else min(days, _REJECTED_RETENTION_DAYS)
    settings = {"retention.ms": _UNLIMITED} | ({} if topic == "rejected" else {"retention.bytes": _UNLIMITED})
    if topic in EXPIRING and not isinstance(days, str):
        limit_ms = max(round(days * DAY_MS), 1)
        settings |= {"retention.ms": limit_ms, "segment.ms": max(limit_ms // _SEGMENTS, 1000)}
    return {key: str(value) for key, value in settings.items()}


def definitions(config: Config, form: Literal["commands", "strimzi"]) -> str:
    topics = every_topic(config)
    return create_commands(config, topics) if form == "commands" else strimzi_resources(topics)


def create_commands(config: Config, topics: Iterable[NewTopic]) -> str:
    lines = []
    for topic in topics:
        words = ["kafka-topics.sh", "--bootstrap-server", config.kafka_settings["bootstrap.servers"]]
        words += ["--create", "--topic", topic.topic, "--partitions", str(topic.num_partitions)]
        if topic.replication_factor != _BROKERS_DEFAULT:
            words += ["--replication-factor", str(topic.replication_factor)]
        for key, value in (topic.config or {}).items():
            words += ["--config", f"{key}={value}"]
        lines.append(shlex.join(words))
    return "\n".join(lines)


def strimzi_resources(topics: Iterable[NewTopic]) -> str:
    """KafkaTopic resources in YAML. Text is quoted as JSON, which YAML reads too."""
    lines = ["# Replace my-cluster with the name of your Kafka resource."]
    for topic in topics:
        lines += [
            "---",
            "apiVersion: kafka.strimzi.io/v1",
            "kind: KafkaTopic",
            "metadata:",
            f"  name: {json.dumps(_resource_name(topic.topic))}",
            "  labels:",
            "    strimzi.io/cluster: my-cluster",
            "spec:",
            f"  topicName: {json.dumps(topic.topic)}",
            f"  partitions: {topic.num_partitions}",
        ]
        if topic.replication_factor != _BROKERS_DEFAULT:
            lines.append(f"  replicas: {topic.replication_factor}")
        lines.append("  config:")
        lines += [f"    {key}: {json.dumps(value)}" for key, value in (topic.config or {}).items()]
    return "\n".join(lines)


def _resource_name(topic: str) -> str:
    """Kubernetes allows fewer names than Kafka. A hash keeps those that had to change apart."""
    if re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?\.[a-z]+", topic):
        return topic
    return "-".join([*re.findall("[a-z0-9]+", topic.lower()), xxh32_hexdigest(topic.encode())])
