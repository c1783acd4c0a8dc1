"""The relay's position outlives its group's offsets, the outcomes, an upgrade and a restore."""

import json
import time

import pytest
from confluent_kafka import OFFSET_END, ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import NewTopic

from stream_rita.backends.kafka.relay_position import (
    delete_bookmarks,
    delete_relay_group,
    read_position,
    restore_position,
)
from stream_rita.backends.kafka.relay_wait import RelayWait
from stream_rita.backends.status import read_status
from stream_rita.core.errors import RitaError
from stream_rita.relay.preview import preview
from tests.relay.app import done


def let_everything_expire(app):
    app.experiment.wait_until(lambda: delete_relay_group(app.log))
    ends = [TopicPartition(app.log.clients.topic("outcomes"), p, OFFSET_END) for p in range(4)]
    for answer in app.log.admin.delete_records(ends).values():
        answer.result()


def test_it_goes_on_exactly_after_its_offsets_and_the_outcomes_expired(app):
    app = app()
    with app.relaying():
        pass
    let_everything_expire(app)  # Before it has copied anything.
    app.send([done(n) for n in range(3)])
    with app.relaying():
        assert app.ids(3) == [0, 1, 2]
    let_everything_expire(app)
    app.send([done(3)])
    relay = read_status(app.experiment.connection).relay
    assert (relay.lag, relay.events["copied"]) == (1, 3)
    with app.relaying():
        assert app.ids(1) == [3]
    assert read_status(app.experiment.connection).relay.events["copied"] == 4


def test_it_refuses_a_bookmarks_topic_that_lets_records_expire(app):
    app = app()
    name = app.log.clients.topic("bookmarks")
    app.log.admin.create_topics([NewTopic(name, 1)])[name].result()
    app.experiment.wait_until(lambda: app.log.describe_named([name]))
    with pytest.raises(RitaError, match="position expire"):
        app.relay().run()


@pytest.mark.parametrize("kept_in", ["offsets", "header"])
def test_it_goes_on_from_where_the_first_release_left_off(app, kept_in):
    app = app()
    app.send([done(n) for n in range(6)])
    if kept_in == "offsets":
        group = f"{app.experiment.name}.relay"
        offsets = ConsumerGroupTopicPartitions(group, [TopicPartition(app.topic, p, 1) for p in range(3)])
        app.log.admin.alter_consumer_group_offsets([offsets])[group].result()
    topic_id = app.log.describe_named([app.topic])[app.topic].id
    header = json.dumps({"topic": app.topic, "topic_id": topic_id, "offsets": dict.fromkeys(range(3), 1)})
    headers = {"rita-relay" if kept_in == "header" else "trace": header}
    app.producer.produce(app.log.clients.topic("outcomes"), '{"id": 2}', headers=headers)
    assert app.producer.flush(60) == 0
    with app.relaying():
        assert app.ids(4) == [2, 3, 4, 5]


def test_a_restored_position_is_where_a_new_experiments_relay_starts(app):
    old = app()
    new = app(source={"topic": old.topic})
    with old.relaying():
        old.send([done(n) for n in range(3)])
        old.ids(3)
    old.send([done(3)])
    position = read_position(old.log, old.topic)
    assert restore_position(new.log, new.config, position) and restore_position(new.log, new.config, position)
    with new.relaying():
        assert new.ids(1) == [3]
    assert read_status(new.experiment.connection).relay.events["copied"] == 4
    with pytest.raises(RitaError, match="has already run"):
        restore_position(new.log, new.config, position)

    new.experiment.wait_until(lambda: delete_relay_group(new.log))
    delete_bookmarks(new.log)
    new.experiment.wait_until(lambda: read_position(new.log, old.topic) == {})
    old.delete_topic()
    new.experiment.wait_until(lambda: not new.log.describe_named([old.topic]))
    assert not restore_position(new.log, new.config, position)


def test_aborted_records_at_the_end_hold_up_neither_a_preview_nor_a_close(app):
    app = app()
    with app.relaying():
        pass
    app.send([done(0), done(1)], partition=0)
    app.producer = Producer(app.experiment.client_settings() | {"transactional.id": app.topic})
    app.producer.init_transactions(60)
    app.producer.begin_transaction()
    app.send([done(n) for n in range(2, 202)], partition=0)
    app.producer.abort_transaction(60)
    app.experiment.wait_until(lambda: app.log.offsets(app.topic, [0], "stable")[0] > 202)
    assert [row["outcome"]["id"] for row in preview(app.config, 5)] == [0, 1]
    wait = RelayWait(app.log, app.topic)
    assert "203 offsets" in wait.waiting_for(time.monotonic())
    with app.relaying():
        app.experiment.wait_until(lambda: wait.waiting_for(time.monotonic()) is None)
