"""Topics that existed before the first worker."""

import pytest
from confluent_kafka import KafkaError
from confluent_kafka.admin import ConfigResource, NewTopic, ResourceType

from stream_rita.backends.kafka import prepare_topics, topics
from stream_rita.core.errors import RitaError

DAY_S = 86_400
KEPT = ("outcomes", "control", "journal", "decisions", "periods")


def create(experiment, settings_by_topic):
    new = [NewTopic(f"{experiment.name}.{topic}", 1, config=own) for topic, own in settings_by_topic.items()]
    for answer in experiment.connection.log.admin.create_topics(new).values():
        answer.result()


def prepare(experiment):
    return prepare_topics(experiment.connection.log, experiment.connection.config)


def limits(experiment, key="retention.ms"):
    asked = [ConfigResource(ResourceType.TOPIC, f"{experiment.name}.{topic}") for topic in KEPT]
    answers = experiment.connection.log.admin.describe_configs(asked)
    return [int(answers[resource].result()[key].value) for resource in asked]


def test_topics_that_the_brokers_made_do_not_keep_their_one_week(live):
    experiment = live()
    create(experiment, {topic: {} for topic in KEPT})
    assert prepare(experiment) is None
    experiment.wait_until(lambda: limits(experiment) == [-1] * 5)


def test_a_chosen_retention_stands_but_on_control_and_none_is_shortened(live):
    experiment, day = live(tables={"topics": {"retention_days": 2}}), {"retention.ms": str(DAY_S * 1000)}
    create(experiment, {"outcomes": day, "control": day | {"retention.bytes": "1000"}, "decisions": {}})
    assert prepare(experiment) == DAY_S
    expected = [DAY_S * 1000, -1, 2 * DAY_S * 1000, 7 * DAY_S * 1000, -1]
    experiment.wait_until(lambda: limits(experiment) == expected)
    assert limits(experiment, "retention.bytes") == [-1] * 5


def test_without_the_right_to_lift_it_only_a_limit_on_control_is_refused(live, monkeypatch):
    monkeypatch.setattr(topics, "_alter", lambda *_: KafkaError(KafkaError.TOPIC_AUTHORIZATION_FAILED))
    stamped = {"message.timestamp.type": "LogAppendTime"}
    first, second = live(), live()
    create(first, {"outcomes": stamped})
    assert prepare(first) == 7 * DAY_S
    create(second, {"control": stamped})
    with pytest.raises(RitaError, match=f"--entity-name {second.name}.control --add-config retention.ms=-1"):
        prepare(second)
