"""The relay between real topics. Avro runs against a stand-in registry on loopback."""

import json
import signal
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from itertools import count

import fastavro
import pytest
from confluent_kafka import KafkaException, Producer, TopicPartition, murmur2
from confluent_kafka.admin import NewPartitions, NewTopic

from stream_rita.config import load_config
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.mapping.mapper import Mapped
from stream_rita.relay.service import Relay
from stream_rita.relay.source import Source
from stream_rita.relay.transactions import Bookmark, RelayGroup, RelayWriter, delete_relay_group

FIELDS = {"individual": "userId", "value": "result.correct", "id": "n"}


def done(n, **more):
    return {"type": "done", "userId": f"u{n % 50}", "result": {"correct": n % 2}, "n": n, "email": "x"} | more


class App:
    """An app with a topic of its own, beside an experiment that relays it."""

    def __init__(self, live, source=None, kafka=None):
        self.experiment = experiment = live(tables={"kafka": kafka or {}})
        self.topic, self.log = f"{experiment.name}-events", experiment.connection.log
        ours = {"topic": self.topic, "where": {"type": "done"}, "fields": FIELDS}
        experiment.tables["source"] = ours | (source or {})
        experiment.path = experiment.config_file()
        experiment.connection.prepare()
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
                source = Source(self.log, self.topic)
                return len(source.ends(source.describe().partitions)) == partitions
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

    def ids(self, at_least=0):
        self.experiment.wait_until(lambda: len(self.experiment.messages("outcomes")) >= at_least)
        return sorted(outcome["id"] for outcome in self.experiment.read("outcomes"))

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

    def close(self):
        self.log.admin.delete_topics([self.topic])[self.topic].exception()


@pytest.fixture
def app(live):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(App(live, **options)))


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
        outcome = json.loads(message.value())
        n = outcome["id"]
        assert outcome == {"individual": f"u{n % 50}", "value": n % 2, "time": 1_700_000_000_000, "id": n}
        assert message.partition() == murmur2(outcome["individual"].encode(), 4)
    assert [
        (each["reason"], each["topic"], each["partition"], each["offset"], each["original"])
        for each in experiment.read("rejected")
    ] == [("missing_field", app.topic, 0, 26, None), ("invalid_json", app.topic, 0, 27, None)]
    assert sum(Source(app.log, app.topic).ends(3).values()) == 74

    assert "Relays are still" in experiment.run("destroy", "--confirm", experiment.name, check=False).stderr
    assert relay.stop() == 0


def test_a_preview_shows_the_newest_records_and_writes_nothing(app):
    app = app(source={"fields": FIELDS | {"arm": "hint"}})
    for n, event in enumerate([done(0), done(1), {"type": "login"}, done(2, userId=None)]):
        app.send([event], partition=n % 3, timestamp=1_700_000_000_000 + n)

    rows = app.experiment.json("relay", "--preview", "--records", 3)
    assert [row["fate"] for row in rows] == ["copied", "skipped", "rejected"]
    assert rows[0]["outcome"] == {"individual": "u1", "value": 1, "time": 1_700_000_000_001, "id": 1}
    text = app.experiment.run("relay", "--preview").stdout
    assert "2 copied, 1 skipped, 1 rejected" in text
    assert "None has hint" in text
    assert app.ids() == []
    with closing(RelayGroup(app.log.clients, app.topic)) as group:
        assert group.committed(3) == {}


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


def test_a_commit_from_a_past_generation_is_refused_whole(app):
    app = app()
    clients = app.log.clients
    with closing(RelayGroup(clients, app.topic)) as group, closing(RelayWriter(clients, "late")) as writer:
        group.begin_at({0: 0, 1: 0, 2: 0})
        group.join()
        app.experiment.wait_until(lambda: group.poll(0.05) or group.share)
        past = group.generation
        with closing(RelayGroup(clients, app.topic)) as other:
            other.join()
            app.experiment.wait_until(lambda: group.poll(0.02) or other.poll(0.02) or other.share)
            batch = Mapped([0], ["u"], [b'{"id": 0}'], {})
            with pytest.raises(Unavailable):
                writer.commit(batch, [], {0: 1}, Bookmark(app.topic, "", {}), past)
    assert app.ids() == []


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
        app.close()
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
        samples = {sample.name: sample.value for family in relay.collect() for sample in family.samples}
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
        ({"topic": "{name}.outcomes"}, "experiment's own"),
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


SCHEMA = {
    "type": "record",
    "name": "Event",
    "fields": [
        {"name": "type", "type": "string"},
        {"name": "userId", "type": "string"},
        {"name": "n", "type": "long"},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {
            "name": "result",
            "type": ["null", {"type": "record", "name": "R", "fields": [{"name": "correct", "type": "int"}]}],
        },
    ],
}


def avro(event, schema_id=1):
    body = BytesIO()
    fastavro.schemaless_writer(body, SCHEMA, event | {"at": datetime(2026, 5, 1, tzinfo=UTC)})
    return b"\0" + schema_id.to_bytes(4) + body.getvalue()


@pytest.fixture
def registry():
    """Knows schema 1, and fails while `down`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = 404, {"error_code": 40403, "message": "Schema not found"}
            if server.down:
                server.refusals += 1
                status, body = 500, {"error_code": 50001, "message": "Error in the backend data store"}
            elif self.path.partition("?")[0] == "/schemas/ids/1":
                status, body = 200, {"schema": json.dumps(SCHEMA)}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.down, server.refusals, server.url = True, 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_avro_is_read_and_a_registry_outage_rejects_nothing(app, registry):
    app = app(source={"schema_registry": {"url": registry.url}, "fields": FIELDS | {"time": "at"}})
    with app.relaying():
        events = [done(0), done(1, type="login"), done(2, result=None)]
        app.send([*map(avro, events), avro(done(3), 9), avro(done(4))[:8], avro(done(5))], partition=0)
        app.experiment.wait_until(lambda: registry.refusals >= 2)
        assert app.experiment.read("rejected") == []
        registry.down = False
        assert app.ids(2) == [0, 5]
        app.experiment.wait_until(lambda: app.experiment.read("rejected"))
    assert {outcome["time"] for outcome in app.experiment.read("outcomes")} == {"2026-05-01T00:00:00Z"}
    assert [(each["offset"], each["reason"]) for each in app.experiment.read("rejected")] == [
        (2, "missing_field"),
        (3, "unknown_schema"),
        (4, "invalid_avro"),
    ]
