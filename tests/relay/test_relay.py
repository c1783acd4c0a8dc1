"""The relay between real topics."""

import json
import signal
from contextlib import closing, suppress
from itertools import count

import pytest
from confluent_kafka import KafkaException, Producer, TopicPartition, murmur2

from stream_rita.backends.kafka import Membership
from stream_rita.backends.kafka.relay_position import (
    Bookmark,
    create_bookmarks,
    delete_relay_group,
    read_position,
)
from stream_rita.backends.kafka.relaying import RelayPublisher
from stream_rita.config import load_config
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.relay.metrics import RelayMetrics
from stream_rita.relay.service import Relay
from tests.relay.app import FIELDS, done
from tests.support.batches import events_in


def test_it_copies_from_the_end_skips_rejects_and_counts(app):
    app = app()
    experiment = app.experiment
    app.send([done(n) for n in range(100, 110)])
    relay = experiment.start("relay").ready()
    app.send([done(n) for n in range(60)], timestamp=1_700_000_000_000)
    app.send([{"type": "login"}, None, done(60, result={}), b"not json"], partition=0)

    experiment.wait_until(lambda: sum(relay.metric("rita_relay_records_total")) == 64)
    fates = {"copied": 60, "skipped": 2, "rejected": 2}
    assert {fate: relay.metric("rita_relay_records_total", fate=fate)[0] for fate in fates} == fates
    assert relay.metric("rita_relay_rejections_total", reason="missing_field") == [1]
    assert relay.get("/healthz")[0] == 200
    assert app.ids() == list(range(60))
    for message in experiment.messages("outcomes"):
        for outcome in events_in(json.loads(message.value())):
            n, rest = outcome["id"], {"time": 1_700_000_000}
            assert outcome == {"individual": f"u{n % 50}", "values": {"value": n % 2}, "id": n} | rest
            assert message.partition() == murmur2(outcome["individual"].encode(), 4)
    assert [
        (each["reason"], each["topic"], each["partition"], each["offset"], each["original"])
        for each in experiment.read("rejected")
    ] == [("missing_field", app.topic, 0, 26, None), ("invalid_json", app.topic, 0, 27, None)]
    assert sum(app.log.offsets(app.topic, range(3), "end").values()) == 74

    assert "Relays are still" in experiment.run("destroy", "--confirm", experiment.name, check=False).stderr
    assert relay.stop() == 0


def test_the_workers_rejections_name_the_apps_record_and_an_oversized_event_costs_no_other(app):
    app = app(source={"fields": FIELDS | {"arm": "hint"}}, range=[0, 1], shards=2)
    events = [done(n, hint="A") for n in range(6)]
    events[1]["result"]["correct"], events[3]["hint"], events[4]["hint"] = 7, "Z", "Z" * 300_000
    app.experiment.worker(), app.experiment.worker()
    with app.relaying():
        app.send(events, partition=2)
        app.experiment.wait_until(lambda: len(app.experiment.read("rejected")) == 3)
    rejected = sorted(app.experiment.read("rejected"), key=lambda each: each["offset"])
    assert [(each["reason"], each["topic"], each["partition"], each["offset"]) for each in rejected] == [
        ("out_of_range", app.topic, 2, 1),
        ("unknown_arm", app.topic, 2, 3),
        ("too_large", app.topic, 2, 4),
    ]
    assert json.loads(rejected[0]["original"]).items() >= {"individual": "u1", "value": 7, "id": 1}.items()
    assert app.ids() == [0, 1, 2, 3, 5]


def test_a_preview_shows_the_newest_records_and_writes_nothing(app):
    app = app(source={"fields": FIELDS | {"arm": "hint"}})
    for n, event in enumerate([done(0), done(1), {"type": "login"}, done(2, userId=None, hint="A")]):
        app.send([event], partition=n % 3, timestamp=1_700_000_000_000 + n)

    rows = app.experiment.json("relay", "--preview", "--records", 3)
    assert [row["fate"] for row in rows] == ["no_arm", "skipped", "rejected"]
    assert rows[0]["outcome"] == {"individual": "u1", "value": 1, "time": "2023-11-14T22:13:20.001Z", "id": 1}
    text = app.experiment.run("relay", "--preview").stdout
    assert "2 no_arm, 1 skipped, 1 rejected" in text
    assert "None has hint" in text
    assert app.ids() == []
    assert read_position(app.log, app.topic) == {}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--records 20", "--records goes with --preview"),
        ("--json", "--json goes with --preview"),
        ("--preview --skip-lost", "--skip-lost does not apply to --preview"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(live, tmp_path, options, words):
    refused = live().run("relay", *options.split(), config=tmp_path / "unread.toml", check=False)
    assert refused.returncode == 2
    assert words in refused.stderr


def test_each_event_is_copied_once_through_a_freeze_and_a_kill(app):
    app = app(kafka={"transaction.timeout.ms": 5000})
    experiment, numbers = app.experiment, count()
    frozen, killed = experiment.start("relay"), experiment.start("relay")

    def send_until(condition):
        def step():
            app.send([done(next(numbers)) for _ in range(200)])
            return condition()

        experiment.wait_until(step)

    def shares(*relays):
        return sorted(share for relay in relays for share in relay.metric("rita_relay_partitions"))

    frozen.ready()
    send_until(lambda: shares(frozen, killed) == [1, 2])
    send_until(
        lambda: all(relay.metric("rita_relay_records_total", fate="copied")[0] for relay in (frozen, killed))
    )
    frozen.process.send_signal(signal.SIGSTOP)
    send_until(lambda: shares(killed) == [3])
    frozen.process.send_signal(signal.SIGCONT)
    send_until(lambda: shares(frozen, killed) == [1, 2])
    killed.kill()
    send_until(lambda: shares(frozen) == [3])

    sent = next(numbers)
    experiment.wait_until(lambda: len(set(app.ids())) == sent)
    assert app.ids() == list(range(sent))


def test_a_commit_from_an_evicted_relay_is_refused_whole(app):
    """Even once the group is empty, when Kafka takes offsets from anyone who was never a member."""
    app = app(kafka={"max.poll.interval.ms": 3000})
    del app.experiment.tables["kafka"]["max.poll.interval.ms"]  # It is not for the test's own consumers.
    log, name = app.log, f"{app.experiment.name}.relay"
    create_bookmarks(log, app.config)

    def members():
        return log.admin.describe_consumer_groups([name])[name].result().members

    with (
        closing(Membership(log.clients, "relay", app.topic, eager=True)) as group,
        closing(RelayPublisher(log, group.consumer)) as publisher,
    ):
        app.experiment.wait_until(lambda: group.poll(0.05) or group.partitions)
        publisher.take_over(app.topic, group.partitions)
        app.experiment.wait_until(lambda: not members())
        publisher.write_all("outcomes", ["u"], [b'{"id": 0}'])
        with pytest.raises(Unavailable, match="Unknown member"):
            publisher.commit_batch({0: Bookmark(app.topic, "", 0, 0)}, [Bookmark(app.topic, "", 0, 1)])
    assert (app.ids(), read_position(log, app.topic)) == ([], {})


def test_nothing_is_lost_while_it_is_down(app):
    """Before its first copy, on a partition added since, and once its group's offsets have expired."""
    app = app()
    app.send([done(n) for n in range(100, 106)])
    with app.relaying():
        pass
    app.send([done(n) for n in range(6)])
    app.add_partition()
    app.send([done(6)], partition=3)
    with app.relaying():
        assert app.ids(7) == list(range(7))

    app.experiment.wait_until(lambda: delete_relay_group(app.log))
    app.send([done(n) for n in range(7, 10)])
    with app.relaying():
        assert app.ids(10) == list(range(10))


def test_a_running_relay_takes_up_a_new_partition(app):
    app = app(kafka={"topic.metadata.refresh.interval.ms": 500})
    with app.relaying():
        app.add_partition()
        app.send([done(0)], partition=3)
        assert app.ids(1) == [0]


def test_a_recreated_source_is_read_from_its_start(app):
    app = app()

    def recreated():
        with suppress(KafkaException):  # The old one may still be going.
            app.create()
            return True

    with app.relaying():
        app.send([done(n) for n in range(3)])
        app.ids(3)
        app.delete_topic()
        app.experiment.wait_until(recreated)
        app.send([done(n) for n in range(3, 12)])
        assert app.ids(12) == list(range(12))


def test_input_that_aged_out_stops_it_until_someone_accepts_the_loss(app):
    app = app()
    with app.relaying():
        pass
    app.send([done(n) for n in range(5)], partition=0)
    for answer in app.log.admin.delete_records([TopicPartition(app.topic, 0, 3)]).values():
        answer.result()

    with pytest.raises(RitaError, match=r"3 offsets of partitions \[0\] aged out.*--skip-lost"):
        app.relay().run()
    assert app.ids() == []
    with app.relaying(skip_lost=True) as relay:
        assert app.ids(2) == [3, 4]
        samples = {each.name: each.value for kind in RelayMetrics(relay).collect() for each in kind.samples}
        assert samples["rita_relay_lost_offsets_total"] == 3


def test_aborted_events_are_not_copied(app):
    app = app()
    with app.relaying():
        app.producer = Producer(app.experiment.client_settings() | {"transactional.id": app.topic})
        app.producer.init_transactions(60)
        for n, end in enumerate((app.producer.abort_transaction, app.producer.commit_transaction)):
            app.producer.begin_transaction()
            app.send([done(n)])
            end(60)
        assert app.ids(1) == [1]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, r"no \[source\] table"),
        ({"topic": "{name}-absent"}, "Check source.topic"),
        ({"topic": "{name}.outcomes"}, "project's own"),
        ({"topic": "events", "schema_registry": "me:secret@127.0.0.1"}, "url must start with http"),
    ],
)
def test_a_source_that_cannot_work_is_named(live, source, words):
    experiment = live()
    if source:
        topic = source["topic"].format(name=experiment.name)
        experiment.tables["source"] = source | {"topic": topic, "fields": FIELDS}
    with pytest.raises(RitaError, match=words) as raised:
        Relay(load_config(experiment.config_file())).run()
    assert "secret" not in str(raised.value)
