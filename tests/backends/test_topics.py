"""The settings of the topics: new ones, those that existed before the first worker, and those changed
later.
"""

import pytest
from confluent_kafka import KafkaError
from confluent_kafka.admin import NewTopic

from stream_rita.backends.kafka.topics import DAY_MS, Topics
from stream_rita.core.errors import RitaError

KEPT = ("control", "journal", "periods", "snapshots", "history")


def create(experiment, settings_by_topic):
    new = [NewTopic(f"{experiment.name}.{topic}", 1, config=own) for topic, own in settings_by_topic.items()]
    for answer in experiment.connection.log.admin.create_topics(new).values():
        answer.result()
    experiment.wait_until(lambda: experiment.connection.log.describe().keys() >= settings_by_topic.keys())


def days(experiment):
    """Each topic's retention, with None for unlimited."""
    limits = {
        topic: int(found["retention.ms"].value)
        for topic, found in experiment.connection.topics.settings().items()
    }
    return {topic: None if limit < 0 else limit / DAY_MS for topic, limit in limits.items()}


def expect(experiment, outcomes, decisions, rejected):
    expected = dict.fromkeys(KEPT) | {"outcomes": outcomes, "decisions": decisions, "rejected": rejected}
    experiment.wait_until(lambda: days(experiment) == expected)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (30, 30, 7)),
        ({"retention_days": 0.5}, (0.5,) * 3),
        ({"retention_days": "unlimited"}, (None, None, 7)),
    ],
)
def test_only_the_topics_that_hold_ids_expire(live, given, expected):
    experiment = live(tables={"topics": given})
    experiment.connection.prepare()
    expect(experiment, *expected)


def test_topics_that_the_brokers_made_do_not_keep_their_one_week(live):
    experiment = live()
    create(experiment, {topic: {} for topic in (*KEPT, "outcomes", "decisions")})
    experiment.connection.prepare()
    expect(experiment, 30, 30, 7)


def test_a_retention_that_was_chosen_for_the_outcomes_becomes_the_experiments(live):
    experiment, day = live(), {"retention.ms": str(DAY_MS)}
    create(experiment, {"outcomes": day, "control": day | {"retention.bytes": "1000"}, "decisions": {}})
    experiment.connection.prepare()
    expect(experiment, 1, 1, 1)
    assert {found["retention.bytes"].value for found in experiment.connection.topics.settings().values()} == {
        "-1"
    }


def test_a_longer_retention_that_was_chosen_is_not_shortened(live):
    experiment = live(tables={"topics": {"retention_days": 2}})
    create(experiment, {"outcomes": {"retention.ms": "-1"}, "decisions": {"retention.ms": str(DAY_MS)}})
    experiment.connection.prepare()
    expect(experiment, None, 2, 7)


def test_without_the_right_to_lift_it_only_a_limit_on_what_never_expires_is_refused(live, monkeypatch):
    monkeypatch.setattr(Topics, "_alter", lambda *_: KafkaError(KafkaError.TOPIC_AUTHORIZATION_FAILED))
    stamped = {"message.timestamp.type": "LogAppendTime"}
    first, second = live(), live()
    create(first, {"outcomes": stamped})
    first.connection.prepare()
    expect(first, 7, 30, 7)
    create(second, {"control": stamped})
    with pytest.raises(RitaError, match=f"--entity-name {second.name}.control --add-config retention.ms=-1"):
        second.connection.prepare()
