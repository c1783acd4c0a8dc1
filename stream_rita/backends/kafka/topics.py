"""Creates an experiment's topics, and checks the settings that the promises rest on."""

import time
from collections.abc import Mapping

from confluent_kafka import KafkaError
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ConfigSource, ResourceType
from confluent_kafka.cimpl import NewTopic

from stream_rita.backends.kafka.clients import Denied, kafka_errors
from stream_rita.backends.kafka.log import TOPICS, KafkaLog, error_code
from stream_rita.config import Config
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.records import Topic

_DAY_MS = 86_400_000
_UNLIMITED = -1
_REJECTED_RETENTION_DAYS = 7
_STAMPED: tuple[Topic, ...] = ("outcomes", "control")
_REPLAYED: tuple[Topic, ...] = (*_STAMPED, "journal")
_KEPT: tuple[Topic, ...] = (*_REPLAYED, "decisions", "periods")
_TIMESTAMPS, _BY_BROKER = "message.timestamp.type", "LogAppendTime"
_CREATION_PATIENCE_S = 30


def prepare_topics(log: KafkaLog, config: Config) -> float | None:
    """Returns the shortest retention, in seconds, among the topics that recovery reads; None if unlimited."""
    _create_missing(log, config)
    retentions_ms = []
    for topic, entries in _read_settings(log).items():
        if topic in _REPLAYED and "compact" in str(entries["cleanup.policy"].value):
            raise RitaError(
                f"{log.clients.topic(topic)} is compacted, which drops records that the worker needs. Run:\n"
                + _alter_command(log, topic, {"cleanup.policy": "delete"})
            )
        if topic in _STAMPED and entries[_TIMESTAMPS].value != _BY_BROKER:
            need = f"use {_BY_BROKER}, because periods are cut by the brokers' clock"
            _insist(log, topic, {_TIMESTAMPS: _BY_BROKER}, need)
        retention_ms = _lift_retention(log, config, topic, entries)
        if topic in _REPLAYED and retention_ms >= 0:
            retentions_ms.append(retention_ms)
    return min(retentions_ms) / 1000 if retentions_ms else None


def delete_topics(log: KafkaLog) -> list[str]:
    """Deletes those of the experiment's six topics that exist, and returns their names."""
    names = [log.clients.topic(topic) for topic in log.describe()]
    for name, answer in (log.admin.delete_topics(names) if names else {}).items():
        with kafka_errors(f"deleting {name}"):
            answer.result()
    return names


def _create_missing(log: KafkaLog, config: Config) -> None:
    existing = log.describe()
    missing = [topic for topic in TOPICS if topic not in existing]
    if not missing:
        return
    new_topics = [_new_topic(log, config, topic) for topic in missing]
    answers = log.admin.create_topics(new_topics, request_timeout=_CREATION_PATIENCE_S)
    for name, answer in answers.items():
        if error_code(answer) == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise Denied(
                f"{name} does not exist, and Kafka does not let this user create it. Have the topics made:\n"
                + "\n".join(_create_command(log, topic) for topic in new_topics)
            )
        if error_code(answer) != KafkaError.TOPIC_ALREADY_EXISTS:
            with kafka_errors(f"creating {name}"):
                answer.result()
    # Brokers hear of a topic a moment after the controller has made it.
    deadline = time.monotonic() + _CREATION_PATIENCE_S
    while len(existing := log.describe()) < len(TOPICS):
        if time.monotonic() > deadline:
            raise Unavailable(
                "Kafka accepted the new topics but does not list them. Check the brokers' logs."
            )
        time.sleep(0.02)
    for topic in missing:
        log.ends(topic, range(existing[topic].partitions))  # Waits for every partition's leader.


def _new_topic(log: KafkaLog, config: Config, topic: Topic) -> NewTopic:
    partitions = {"outcomes": config.partitions, "decisions": config.partitions}
    partitions["journal"] = config.experiment.shards
    settings = {"cleanup.policy": "delete"} | {key: str(n) for key, n in _retention(config, topic).items()}
    if topic in _STAMPED:
        settings[_TIMESTAMPS] = _BY_BROKER
    replicas = config.topics.replication or -1  # The brokers' default.
    return NewTopic(log.clients.topic(topic), partitions.get(topic, 1), replicas, config=settings)


def _retention(config: Config, topic: Topic) -> dict[str, int]:
    # `.control` and `.periods` are tiny, and the first holds the experiment's settings.
    days = None if topic in ("control", "periods") else config.topics.retention_days
    days = None if isinstance(days, str) else days
    if topic == "rejected":
        days = min(days or _REJECTED_RETENTION_DAYS, _REJECTED_RETENTION_DAYS)
        return {"retention.ms": round(days * _DAY_MS)}
    return {"retention.ms": round(days * _DAY_MS) if days else _UNLIMITED, "retention.bytes": _UNLIMITED}


def _read_settings(log: KafkaLog) -> dict[Topic, dict[str, ConfigEntry]]:
    """Leaves out an output topic whose settings this user may not read."""
    resources = {topic: ConfigResource(ResourceType.TOPIC, log.clients.topic(topic)) for topic in _KEPT}

    def ask() -> dict[Topic, dict[str, ConfigEntry]]:
        answers = log.admin.describe_configs(list(resources.values()))
        return {
            topic: answers[resource].result()
            for topic, resource in resources.items()
            if topic in _REPLAYED or error_code(answers[resource]) != KafkaError.TOPIC_AUTHORIZATION_FAILED
        }

    return log.request(ask, "reading the topics' settings")


def _lift_retention(log: KafkaLog, config: Config, topic: Topic, entries: dict[str, ConfigEntry]) -> int:
    """A topic that the brokers made for an early client keeps a week, which nobody chose.

    Returns the topic's `retention.ms`. Nothing is ever shortened.
    """
    found, longer = {key: int(str(entries[key].value)) for key in _retention(config, topic)}, {}
    for key, wanted in _retention(config, topic).items():
        chosen = ConfigSource(entries[key].source) == ConfigSource.DYNAMIC_TOPIC_CONFIG
        shorter = found[key] >= 0 and (wanted == _UNLIMITED or found[key] < wanted)
        if shorter and (topic == "control" or not chosen):
            longer[key] = wanted
    if longer and topic == "control":
        _insist(log, topic, longer, "keep every record, because periods are counted from its first")
    elif longer and _alter(log, topic, longer):  # It was refused, and a worker can run without.
        longer = {}
    return (found | longer)["retention.ms"]


def _insist(log: KafkaLog, topic: Topic, settings: Mapping[str, object], need: str) -> None:
    if error := _alter(log, topic, settings):
        raise RitaError(
            f"{log.clients.topic(topic)} must {need}, and setting it failed ({error.str()}). Run:\n"
            + _alter_command(log, topic, settings)
        )
    time.sleep(0.5)  # Brokers apply the change shortly after the controller confirms it.


def _alter(log: KafkaLog, topic: Topic, settings: Mapping[str, object]) -> KafkaError | None:
    entries = [
        ConfigEntry(key, str(value), incremental_operation=AlterConfigOpType.SET)
        for key, value in settings.items()
    ]
    resource = ConfigResource(ResourceType.TOPIC, log.clients.topic(topic), incremental_configs=entries)
    error = log.admin.incremental_alter_configs([resource])[resource].exception()
    return error.args[0] if error else None


def _create_command(log: KafkaLog, topic: NewTopic) -> str:
    replicas = f" --replication-factor {topic.replication_factor}" * (topic.replication_factor > 0)
    return (
        f"  kafka-topics.sh --bootstrap-server {log.clients.servers} --create --topic {topic.topic} "
        f"--partitions {topic.num_partitions}{replicas}"
        + "".join(f" --config {key}={value}" for key, value in (topic.config or {}).items())
    )


def _alter_command(log: KafkaLog, topic: Topic, settings: Mapping[str, object]) -> str:
    setting = ",".join(f"{key}={value}" for key, value in settings.items())
    return (
        f"  kafka-configs.sh --bootstrap-server {log.clients.servers} --alter --entity-type topics "
        f"--entity-name {log.clients.topic(topic)} --add-config {setting}"
    )
