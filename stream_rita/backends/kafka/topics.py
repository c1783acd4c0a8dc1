"""Creates a project's topics, and keeps the topic settings that the guarantees depend on."""

import time
from collections.abc import Mapping
from textwrap import indent
from typing import NamedTuple

import structlog
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ConfigSource, ResourceType
from confluent_kafka.cimpl import NewTopic

from stream_rita.backends.kafka.clients import Denied, failure, kafka_errors
from stream_rita.backends.kafka.log import REQUEST_TIMEOUT_S, TOPICS, KafkaLog, error_code
from stream_rita.backends.kafka.topic_definitions import (
    BY_BROKER,
    BY_SHARD,
    DAY_MS,
    DEFAULT_RETENTION_DAYS,
    EXPIRING,
    STAMPED,
    TIMESTAMPS,
    Days,
    create_commands,
    new_topic,
    retention_settings,
    wanted_settings,
)
from stream_rita.config import Config
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.commands import Settings
from stream_rita.core.records import Topic

_RECOVERED_FROM: tuple[Topic, ...] = (*STAMPED, "journal", "snapshots")
_CREATION_PATIENCE_S = 30
_TRANSIENT = (KafkaError.REQUEST_TIMED_OUT, KafkaError.NOT_CONTROLLER, KafkaError.UNKNOWN_TOPIC_OR_PART)
# Too high a replication factor is not among these, because more brokers may be starting.
_REFUSED_FOR_GOOD = (
    KafkaError.POLICY_VIOLATION,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.INVALID_REQUEST,
    KafkaError.TOPIC_EXCEPTION,
)

logger = structlog.get_logger()


class Setting(NamedTuple):
    value: str
    chosen: bool  # Whether it is set on the topic, and is not the brokers' default.


Found = dict[Topic, dict[str, Setting]]  # A broker may leave out any setting.


def retention_ms(found: Mapping[str, Setting]) -> int | None:
    """A topic's retention by time, or None if it is unlimited or the brokers do not say."""
    limit_ms = int(found["retention.ms"].value) if "retention.ms" in found else -1
    return limit_ms if limit_ms >= 0 else None


def _has_chosen_retention(found: Mapping[str, Setting]) -> bool:
    return "retention.ms" in found and found["retention.ms"].chosen


class Topics:
    """Holds a project's log and config, with which it creates the topics and corrects their settings."""

    def __init__(self, log: KafkaLog, config: Config) -> None:
        self._log, self._config = log, config
        self._warned: set[Topic] = set()

    def create_missing(self) -> None:
        log, existing = self._log, self._log.describe()
        if not (missing := [topic for topic in TOPICS if topic not in existing]):
            return
        found = self.settings()  # A topic that replaces a deleted one follows those that are there.
        days = self._chosen_days(found) or self.first_days(found)
        new_topics = [new_topic(self._config, topic, days) for topic in missing]
        self.create(new_topics)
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

    def create(self, new_topics: list[NewTopic]) -> None:
        answers = self._log.admin.create_topics(new_topics, request_timeout=_CREATION_PATIENCE_S)
        codes = {name: error_code(answer) for name, answer in answers.items()}
        failed = [
            each for each in new_topics if codes[each.topic] not in (None, KafkaError.TOPIC_ALREADY_EXISTS)
        ]
        if not failed:
            return
        name, commands = failed[0].topic, indent(create_commands(self._config, failed), "  ")
        try:
            answers[name].result()
        except KafkaException as raised:
            error = raised.args[0]
        if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise Denied(
                f"{name} does not exist, and Kafka does not let this user create it. "
                f"Have the topics made:\n{commands}"
            )
        if error.code() in _REFUSED_FOR_GOOD:
            raise RitaError(
                f"Kafka refuses to create {name}: {error.str().rstrip('.')}. "
                f"Change [topics] to meet that rule, or have the topics made:\n{commands}"
            )
        raise failure(error, f"creating {name}")

    def delete(self) -> list[str]:
        """Deletes those that exist, and returns their names."""
        names = [self._log.clients.topic(topic) for topic in self._log.describe()]
        for name, answer in (self._log.admin.delete_topics(names) if names else {}).items():
            with kafka_errors(f"deleting {name}"):
                answer.result()
        return names

    def settings(self) -> Found:
        """Leaves out a missing topic, and an output topic whose settings this user may not read."""
        log = self._log
        resources = {
            topic: ConfigResource(ResourceType.TOPIC, log.clients.topic(topic)) for topic in log.describe()
        }

        def ask() -> Found:
            answers = log.admin.describe_configs(list(resources.values()), request_timeout=REQUEST_TIMEOUT_S)
            return {
                topic: _settings_of(answers[resource].result())
                for topic, resource in resources.items()
                if topic in _RECOVERED_FROM
                or error_code(answers[resource]) != KafkaError.TOPIC_AUTHORIZATION_FAILED
            }

        return log.request(ask, "reading the topics' settings") if resources else {}

    def first_days(self, found: Found) -> Days:
        """The retention that a new project records."""
        return self._config.topics.retention_days or self._chosen_days(found) or DEFAULT_RETENTION_DAYS

    def refuse_compacted(self, found: Found) -> None:
        for topic in _RECOVERED_FROM:
            policy = found.get(topic, {}).get("cleanup.policy")
            if policy and "compact" in policy.value:
                raise RitaError(
                    f"{self._log.clients.topic(topic)} is compacted, which drops records that the "
                    f"worker needs. Run:\n{self._alter_command(topic, {'cleanup.policy': 'delete'})}"
                )

    def mend(self, found: Found, recorded: Settings | None) -> None:
        """Puts back the settings that someone changed. It never shortens a retention that someone chose.

        Read `found` before `recorded`, or a retention that `apply` has just shortened would look like damage.
        """
        days = recorded.retention_days if recorded else self.first_days(found)
        for topic, settings in found.items():
            wanted = wanted_settings(topic, days or "unlimited")
            # Format 1 recorded no retention, so whatever was set on the topic is kept.
            open_ended = days is None and topic in EXPIRING
            wrong = {
                key: value
                for key, value in wanted.items()
                if key in settings
                and _is_wrong(key, settings[key], value)
                and not (open_ended and key.endswith(".ms") and settings[key].chosen)
            }
            if topic == "rejected" and _has_chosen_retention(settings):  # Nothing depends on its records.
                continue
            # No worker reads the other topics, so their users may compact them.
            if topic not in (*_RECOVERED_FROM, "history"):
                wrong.pop("cleanup.policy", None)
            if "retention.ms" not in wrong:
                wrong.pop("segment.ms", None)
            if wrong:
                self._put_back(topic, wrong, {key: settings[key].value for key in wrong})

    def set_retention(self, days: Days) -> None:
        for topic in EXPIRING:
            settings = retention_settings(topic, days)
            if error := self._alter(topic, settings):
                raise self._refusal(topic, settings, error, "get its new retention")

    def _put_back(self, topic: Topic, wanted: dict[str, str], found: dict[str, str]) -> None:
        name = self._log.clients.topic(topic)
        if (error := self._alter(topic, wanted)) is None:
            logger.warning("Changed a topic's settings.", topic=name, found=found, now=wanted)
            if TIMESTAMPS in wanted:
                time.sleep(0.5)  # Brokers apply it shortly after the controller has.
        elif TIMESTAMPS in wanted:
            need = f"use {BY_BROKER}, because periods are cut by the brokers' clock"
            raise self._refusal(topic, wanted, error, need)
        elif topic in ("control", *BY_SHARD) or (
            topic == "outcomes" and wanted.keys() - {"retention.ms", "segment.ms"}
        ):
            raise self._refusal(topic, wanted, error, "keep every record for as long as the worker needs it")
        elif topic not in self._warned:  # Snapshots follow the retention that the topic really has.
            self._warned.add(topic)
            logger.warning(str(self._refusal(topic, wanted, error, "get the project's retention")))

    def _chosen_days(self, found: Found) -> Days | None:
        if not _has_chosen_retention(found.get("outcomes", {})):
            return None
        limit_ms = retention_ms(found["outcomes"])
        return "unlimited" if limit_ms is None else limit_ms / DAY_MS

    def _alter(self, topic: Topic, settings: Mapping[str, str]) -> KafkaError | None:
        """Returns the brokers' refusal, if any. Raises if they do not answer."""
        name, admin = self._log.clients.topic(topic), self._log.admin
        entries = [
            ConfigEntry(key, value, incremental_operation=AlterConfigOpType.SET)
            for key, value in settings.items()
        ]
        resource = ConfigResource(ResourceType.TOPIC, name, incremental_configs=entries)
        answers = admin.incremental_alter_configs([resource], request_timeout=REQUEST_TIMEOUT_S)
        raised = answers[resource].exception()
        error: KafkaError | None = raised.args[0] if raised else None
        if error and (error.code() < 0 or error.code() in _TRANSIENT):  # The client's own codes are negative.
            raise failure(error, f"changing the settings of {name}")
        return error

    def _refusal(self, topic: Topic, settings: Mapping[str, str], error: KafkaError, need: str) -> RitaError:
        return RitaError(
            f"{self._log.clients.topic(topic)} must {need}, and setting it failed ({error.str()}). Run:\n"
            + self._alter_command(topic, settings)
        )

    def _alter_command(self, topic: Topic, settings: Mapping[str, str]) -> str:
        clients, setting = self._log.clients, ",".join(f"{key}={value}" for key, value in settings.items())
        return (
            f"  kafka-configs.sh --bootstrap-server {clients.servers} --alter --entity-type topics "
            f"--entity-name {clients.topic(topic)} --add-config {setting}"
        )


def _settings_of(entries: Mapping[str, ConfigEntry]) -> dict[str, Setting]:
    return {
        key: Setting(entry.value, ConfigSource(entry.source) == ConfigSource.DYNAMIC_TOPIC_CONFIG)
        for key, entry in entries.items()
        if entry.value is not None
    }


def _is_wrong(key: str, found: Setting, wanted: str) -> bool:
    if key == "retention.ms" and found.chosen:
        return int(found.value) >= 0 and not 0 <= int(wanted) <= int(found.value)
    return found.value != wanted
