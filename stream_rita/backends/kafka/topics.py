"""Creates an experiment's topics, and checks the settings that the promises rest on."""

import time

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType
from confluent_kafka.cimpl import NewTopic

from stream_rita.backends.config import Config
from stream_rita.backends.kafka.clients import Denied, kafka_errors
from stream_rita.backends.kafka.log import TOPICS, KafkaLog, error_code
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.records import Topic

_DAY_MS = 86_400_000
_REJECTED_RETENTION_DAYS = 7
_STAMPED: tuple[Topic, ...] = ("outcomes", "control")
_REPLAYED: tuple[Topic, ...] = (*_STAMPED, "journal")
_TIMESTAMPS, _BY_BROKER = "message.timestamp.type", "LogAppendTime"
_CREATION_PATIENCE_S = 30


def prepare_topics(log: KafkaLog, config: Config) -> float | None:
    """Returns the shortest retention, in seconds, among the topics that recovery reads; None if unlimited."""
    _create_missing(log, config)
    resources = {topic: ConfigResource(ResourceType.TOPIC, log.clients.topic(topic)) for topic in _REPLAYED}

    def describe() -> dict[Topic, dict[str, ConfigEntry]]:
        answers = log.admin.describe_configs(list(resources.values()))
        return {topic: answers[resource].result() for topic, resource in resources.items()}

    settings = log.request(describe, "reading the topics' settings")
    for topic, entries in settings.items():
        if "compact" in str(entries["cleanup.policy"].value):
            raise RitaError(
                f"{log.clients.topic(topic)} is compacted, which drops records that the worker needs. Run:\n"
                + _alter_command(log, topic, "cleanup.policy=delete")
            )
        if topic in _STAMPED and entries[_TIMESTAMPS].value != _BY_BROKER:
            _stamp_by_broker(log, topic)
    retentions_ms = [int(str(entries["retention.ms"].value)) for entries in settings.values()]
    return min((retention / 1000 for retention in retentions_ms if retention >= 0), default=None)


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
    # `.control` and `.periods` are tiny, and the first holds the experiment's settings.
    days = None if topic in ("control", "periods") else config.topics.retention_days
    if topic == "rejected":
        days = min(days or _REJECTED_RETENTION_DAYS, _REJECTED_RETENTION_DAYS)
    settings = {"cleanup.policy": "delete", "retention.ms": str(round(days * _DAY_MS) if days else -1)}
    if topic != "rejected":
        settings["retention.bytes"] = "-1"
    if topic in _STAMPED:
        settings[_TIMESTAMPS] = _BY_BROKER
    replicas = config.topics.replication or -1  # The brokers' default.
    return NewTopic(log.clients.topic(topic), partitions.get(topic, 1), replicas, config=settings)


def _stamp_by_broker(log: KafkaLog, topic: Topic) -> None:
    name = log.clients.topic(topic)
    entry = ConfigEntry(_TIMESTAMPS, _BY_BROKER, incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource(ResourceType.TOPIC, name, incremental_configs=[entry])
    try:
        log.admin.incremental_alter_configs([resource])[resource].result()
    except KafkaException as error:
        raise RitaError(
            f"{name} must use {_BY_BROKER}, because periods are cut by the brokers' clock, and setting it "
            f"failed ({error.args[0].str()}). Run:\n"
            + _alter_command(log, topic, f"{_TIMESTAMPS}={_BY_BROKER}")
        ) from None
    time.sleep(0.5)  # Brokers apply the change shortly after the controller confirms it.


def _create_command(log: KafkaLog, topic: NewTopic) -> str:
    replicas = f" --replication-factor {topic.replication_factor}" * (topic.replication_factor > 0)
    return (
        f"  kafka-topics.sh --bootstrap-server {log.clients.servers} --create --topic {topic.topic} "
        f"--partitions {topic.num_partitions}{replicas}"
        + "".join(f" --config {key}={value}" for key, value in (topic.config or {}).items())
    )


def _alter_command(log: KafkaLog, topic: Topic, setting: str) -> str:
    return (
        f"  kafka-configs.sh --bootstrap-server {log.clients.servers} --alter --entity-type topics "
        f"--entity-name {log.clients.topic(topic)} --add-config {setting}"
    )
