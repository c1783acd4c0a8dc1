"""An app whose events reach a trial through a relay."""

import json

from confluent_kafka.admin import NewTopic

from stream_rita.backends.kafka.relay_position import read_group_offsets
from tests.support.batches import events_in

PARTITIONS = 3
BAD_EVERY = 20


def source_table(name):
    return {"topic": f"{name}.app", "fields": {"individual": "individual", "value": "score", "id": "n"}}


def is_the_relays(rejection):
    """What a relay rejects never reaches a shard. A shard names the source record too, but quotes it."""
    return rejection["topic"].endswith(".app") and rejection["original"] is None


class AppTopic:
    """Creates the topic that a project relays, and counts what is sent to it."""

    def __init__(self, live):
        self._live, self._log, self.topic = live, live.connection.log, live.tables["source"]["topic"]
        self._log.admin.create_topics([NewTopic(self.topic, PARTITIONS)])[self.topic].result()
        self._log.offsets(self.topic, range(PARTITIONS), "end")  # Waits for the leaders.
        self.sent = 0

    def publish(self, events):
        self._live.send(events, topic="app")
        self.sent += len(events)

    def is_relayed(self):
        position = read_group_offsets(self._log, self.topic, PARTITIONS)
        return sum(at.offset for at in position.values()) == self.sent


class RelayedApp(AppTopic):
    """Numbers its events, so that one that is lost or repeated shows. Some lack a value."""

    def send(self, count):
        """Returns how many of them the relay must copy."""
        events = [
            {"individual": f"relayed{n % 200}", "n": n} | ({"score": n % 7} if n % BAD_EVERY else {})
            for n in range(self.sent, self.sent + count)
        ]
        self.publish(events)
        return sum("score" in event for event in events)

    def assert_relayed_once(self):
        batches = (m for m in self._live.messages("outcomes") if (m.key() or b"").startswith(b"relayed"))
        by_individual = {}
        for event in (event for batch in batches for event in events_in(json.loads(batch.value()))):
            by_individual.setdefault(event["individual"], []).append(event["id"])
        assert all(numbers == sorted(numbers) for numbers in by_individual.values()), "events changed order"
        copied = sorted(n for numbers in by_individual.values() for n in numbers)
        assert copied == [n for n in range(self.sent) if n % BAD_EVERY], "events were lost or repeated"
        rejected = [(r["partition"], r["offset"]) for r in self._live.read("rejected") if is_the_relays(r)]
        assert len(set(rejected)) == len(rejected) == self.sent - len(copied), (
            "rejections were lost or repeated"
        )
