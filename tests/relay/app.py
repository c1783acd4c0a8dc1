"""An app with a topic of its own, for tests of the relay."""

import json
import threading
from contextlib import contextmanager

from confluent_kafka import Producer
from confluent_kafka.admin import NewPartitions, NewTopic

from stream_rita.config import load_config
from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Settings
from stream_rita.relay.service import Relay
from tests.support.batches import events_in

FIELDS = {"individual": "userId", "value": "result.correct", "id": "n"}


def done(n, **more):
    return {"type": "done", "userId": f"u{n % 50}", "result": {"correct": n % 2}, "n": n, "email": "x"} | more


class App:
    """An app with a topic of its own, beside an experiment that relays it."""

    def __init__(self, live, source=None, kafka=None, **settings):
        self.experiment = experiment = live(tables={"kafka": kafka or {}}, **settings)
        self.topic, self.log = f"{experiment.name}-events", experiment.connection.log
        ours = {"topic": self.topic, "where": {"type": "done"}, "fields": FIELDS}
        experiment.tables["source"] = ours | (source or {})
        experiment.path = experiment.config_file()
        self.config = load_config(experiment.path)
        experiment.connection.prepare()
        experiment.connection.command(Settings(self.config.settings.project))  # The relay adds its mapping.
        self.create()

    def create(self):
        self.log.admin.create_topics([NewTopic(self.topic, 3)])[self.topic].result()
        self.settle(3)

    def add_partition(self):
        self.log.admin.create_partitions([NewPartitions(self.topic, 4)])[self.topic].result()
        self.settle(4)

    def settle(self, partitions):
        def is_there():
            try:
                found = self.log.describe_named([self.topic]).get(self.topic)
                return (
                    found and len(self.log.offsets(self.topic, range(found.partitions), "end")) == partitions
                )
            except RitaError:
                return False

        self.experiment.wait_until(is_there)
        self.producer = Producer(
            self.experiment.client_settings() | {"log_level": 0, "enable.idempotence": True}
        )

    def send(self, events, **options):
        for n, event in enumerate(events):
            value = json.dumps(event) if isinstance(event, dict) else event
            self.producer.produce(self.topic, value, **({"partition": n % 3} | options))
        assert self.producer.flush(60) == 0

    def copied(self):
        return [event for record in self.experiment.read("outcomes") for event in events_in(record)]

    def ids(self, at_least=0):
        self.experiment.wait_until(lambda: len(self.copied()) >= at_least)
        return sorted(event["id"] for event in self.copied())

    def relay(self, **options):
        return Relay(load_config(self.experiment.path), **options)

    @contextmanager
    def relaying(self, **options):
        """A relay in this process, which starts faster than the command."""
        relay = self.relay(**options)
        thread = threading.Thread(target=relay.run)
        thread.start()
        try:
            self.experiment.wait_until(lambda: relay.is_ready() or not thread.is_alive())
            assert thread.is_alive()
            yield relay
        finally:
            relay.stopping.set()
            thread.join()

    def delete_topic(self):
        self.log.admin.delete_topics([self.topic])[self.topic].exception()

    def close(self):
        self.delete_topic()
        self.log.admin.delete_topics([name := self.log.clients.topic("bookmarks")])[name].exception()
