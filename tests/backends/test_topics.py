"""The settings of the topics: new ones, those that a platform team made, and those changed later."""

import re
import shlex
from types import SimpleNamespace

import pytest
import yaml
from confluent_kafka import KafkaError
from confluent_kafka.admin import NewTopic
from msgspec.structs import replace
from typer.testing import CliRunner

from stream_rita.backends.history import read_history
from stream_rita.backends.individuals import erased_by_s
from stream_rita.backends.kafka import topics
from stream_rita.backends.kafka.log import TOPICS
from stream_rita.backends.kafka.relay_position import create_bookmarks, delete_bookmarks
from stream_rita.backends.kafka.topic_definitions import (
    DAY_MS,
    strimzi_resources,
)
from stream_rita.backends.kafka.topics import Topics
from stream_rita.cli import app
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.replica.continuity import current_topics
from stream_rita.worker.watch import TopicWatch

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


@pytest.mark.parametrize("value", ["absent", None])
def test_a_broker_may_leave_out_every_setting(live, monkeypatch, value):
    settings_of = topics._settings_of
    blank = SimpleNamespace(value=None)
    monkeypatch.setattr(
        topics, "_settings_of", lambda found: settings_of({} if value else dict.fromkeys(found, blank))
    )
    experiment = live()
    connection = experiment.connection
    create(experiment, {"outcomes": {}})
    connection.prepare()
    assert connection.topics.settings() == {topic: {} for topic in TOPICS}
    watch = TopicWatch(connection)
    watch.look()
    assert watch.retention_s is None
    assert erased_by_s(connection, replace(connection.config.settings, retention_days=1.0)) is None


def printed(experiment, form):
    return CliRunner().invoke(app, ["init", "--print-topics", form, "--config", str(experiment.path)]).stdout


def defined_by_commands(experiment):
    for words in map(shlex.split, printed(experiment, "commands").splitlines()):
        options = list(zip(words[4::2], words[5::2], strict=True))
        settings = dict(value.split("=") for option, value in options if option == "--config")
        given = dict(options)
        yield given["--topic"], int(given["--partitions"]), int(given["--replication-factor"]), settings


def test_topics_made_from_the_printed_definitions_need_no_change(live, monkeypatch):
    experiment = live(shards=2, tables={"topics": {"retention_days": 3, "replication": 1}})
    config, log = experiment.connection.config, experiment.connection.log
    defined = list(defined_by_commands(experiment))
    specs = [each["spec"] for each in yaml.safe_load_all(printed(experiment, "strimzi"))]
    assert [(s["topicName"], s["partitions"], s["replicas"], s["config"]) for s in specs] == defined
    experiment.connection.topics.create([NewTopic(*shape, config=settings) for *shape, settings in defined])
    experiment.wait_until(lambda: len(log.describe_named([name for name, *_ in defined])) == len(defined))

    for change in ("create", "_alter"):
        monkeypatch.setattr(Topics, change, lambda *asked: pytest.fail(f"It asked for {asked[1:]}."))
    experiment.connection.prepare()
    current_topics(log, config.settings.project, {})
    create_bookmarks(log, config)
    assert delete_bookmarks(log)
    expect(experiment, 3, 3, 3)


def test_strimzi_resources_have_distinct_names_that_kubernetes_allows():
    projects = ["my-app", "My-App", "my_app", "app-", "_", "1e3", "x" * 100]
    topics = [NewTopic(f"{project}.outcomes", 1, config={"a": "b"}) for project in projects]
    names = {each["metadata"]["name"] for each in yaml.safe_load_all(strimzi_resources(topics))}
    label = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
    assert len(names) == len(projects) and all(re.fullmatch(rf"{label}(\.{label})*", name) for name in names)
    assert "my-app.outcomes" in names


def test_reading_a_deleted_topic_is_an_outage_and_no_crash(live):
    with pytest.raises(Unavailable, match="history topic does not exist"):
        next(read_history(live().connection.log))
