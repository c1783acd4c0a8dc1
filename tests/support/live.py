"""An experiment on real servers, driven as its users drive it: the command, and plain Kafka clients."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from contextlib import suppress

from confluent_kafka import Consumer, Producer, TopicPartition
from prometheus_client.parser import text_string_to_metric_families

from stream_rita.backends.connection import Connection
from stream_rita.backends.redis.client import connect_redis
from stream_rita.config import load_config
from stream_rita.core.errors import RitaError
from stream_rita.local import free_port
from tests.support.published import histories_in
from tests.support.servers import wait_until

COMMAND = [sys.executable, "-m", "stream_rita"]
PATIENCE_S = 90
QUICK_SESSIONS = {"session.timeout.ms": 3000, "heartbeat.interval.ms": 200}


def changed_program(*preludes):
    """The command, after some Python that changes it."""
    return [sys.executable, "-c", "\n".join([*preludes, "from stream_rita.cli import main; main()"])]


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


class Process:
    """A long-running command that listens on a port of its own."""

    def __init__(self, arguments, log_path, env=None, program=COMMAND):
        self.port, self.log_path = free_port(), log_path
        with open(log_path, "wb") as log:
            self.process = subprocess.Popen(
                [*program, *arguments, "--port", str(self.port)],
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
            )

    @property
    def log(self):
        return self.log_path.read_text()

    def get(self, path):
        """The status and the text, or 0 if nothing listens."""
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self.port}{path}", timeout=10) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return 0, ""

    def metric(self, name, **labels):
        """The values of the samples with this name and these labels."""
        return [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def ready(self):
        def is_ready():
            assert self.process.poll() is None, self.log
            return self.get("/readyz")[0] == 200

        wait_until(is_ready, "the process is ready", PATIENCE_S)
        return self

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE_S)

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()


class Live:
    """`settings` go in `[experiment]`, and `tables` adds to the other tables of the config.

    If `tables` has `experiments`, the config is in the long form, and only `name` and `shards` are settings.
    """

    def __init__(self, servers, directory, tables=None, **settings):
        self.servers, self.directory, self.processes = servers, directory, []
        self.settings = {
            "name": f"t{uuid.uuid4().hex[:10]}",
            "arms": ["A", "B"],
            "measure": "mean",
        } | settings
        self.name = self.settings["name"]
        self.tables = {
            "kafka": {"bootstrap.servers": servers.bootstrap, **QUICK_SESSIONS},
            "redis": {"url": servers.redis_url},
            "topics": {"partitions": 4},
        }
        for name, table in (tables or {}).items():
            self.tables[name] = self.tables.get(name, {}) | table
        self.path = self.config_file()
        self.connection = Connection(load_config(self.path))
        self._producer = None

    def config_file(self, tables=None, **changes):
        """A config of this experiment, with some `[experiment]` settings changed or some tables replaced."""
        path = self.directory / f"{self.name}-{uuid.uuid4().hex[:4]}.toml"
        settings, tables = self.settings | changes, self.tables | (tables or {})
        if "experiments" in tables:
            tables = {
                "project": {key: settings[key] for key in ("name", "shards") if key in settings}
            } | tables
        else:
            tables = {"experiment": settings} | tables
        path.write_text("".join(f"{name} = {toml(table)}\n" for name, table in tables.items()))
        return path

    def start(self, command, *arguments, config=None, env=None, program=COMMAND):
        log_path = self.directory / f"{self.name}-{command}-{len(self.processes)}.log"
        self.processes.append(
            Process([command, *arguments, "--config", str(config or self.path)], log_path, env, program)
        )
        return self.processes[-1]

    def worker(self, **options):
        return self.start("worker", **options)

    def run(self, *arguments, config=None, check=True, program=COMMAND, **options):
        command = [*program, *map(str, arguments), "--config", str(config or self.path)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE_S, **options)
        assert "Traceback" not in done.stderr, done.stderr
        assert not check or done.returncode == 0, done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def client_settings(self):
        return {key: value for key, value in self.tables["kafka"].items() if key not in QUICK_SESSIONS}

    def send(self, events, keyed=True, topic="outcomes"):
        """Events are dicts, or bytes to send as they are. Returns once their millisecond is over."""
        if self._producer is None:
            self.connection.prepare()
            ours = {"partitioner": "murmur2_random", "enable.idempotence": True, "log_level": 0}
            self._producer = Producer(self.client_settings() | ours)
        failures = []
        for event in events:
            key = (
                str(event["individual"])
                if keyed and isinstance(event, dict) and "individual" in event
                else None
            )
            value = json.dumps(event) if isinstance(event, dict) else event
            self._producer.produce(
                f"{self.name}.{topic}", value, key, on_delivery=lambda e, _: failures.append(e)
            )
        assert self._producer.flush(PATIENCE_S) == 0
        assert not any(failures), failures
        time.sleep(0.002)

    def reconnect(self):
        """The next `send` uses a new producer, which sees partitions that were added."""
        self._producer = None

    def command(self, type, **fields):
        self.send([{"type": type, **fields}], keyed=False, topic="control")

    def boundary(self, **fields):
        self.command("boundary", **fields)

    def messages(self, topic, isolation="read_committed"):
        """Every committed record, each partition's in order. Waits for open transactions to end."""
        name, log = f"{self.name}.{topic}", self.connection.log
        ends = log.ends(topic, range(log.describe([topic])[topic].partitions))
        starts = log.starts(topic, ends)
        unread = [TopicPartition(name, p, starts[p]) for p, end in ends.items() if end > starts[p]]
        if not unread:
            return []
        ours = {
            "group.id": f"{self.name}.test",
            "enable.auto.commit": False,
            "isolation.level": isolation,
            "auto.offset.reset": "earliest",
            "fetch.wait.max.ms": 20,
            "log_level": 0,
        }
        found, deadline = [], time.monotonic() + PATIENCE_S
        with Consumer(self.client_settings() | ours | {"fetch.queue.backoff.ms": 5}) as consumer:
            consumer.assign(unread)
            while behind := [at for at in consumer.position(unread) if at.offset < ends[at.partition]]:
                if not (batch := consumer.consume(10_000, 0.02)):
                    starts = log.starts(topic, ends)  # What is left may have expired meanwhile.
                    if all(starts[at.partition] >= ends[at.partition] for at in behind):
                        break
                assert time.monotonic() < deadline, f"{name} cannot be read to its end"
                found += batch
        return [message for message in found if not message.error()]

    def read(self, topic):
        return [json.loads(message.value()) for message in self.messages(topic)]

    def decisions(self, experiment=None):
        return histories_in(self.read("decisions"), experiment or self.name)

    def summaries(self, count):
        """Waits until this many periods are closed."""
        self.wait_until(lambda: len(self.read("periods")) >= count)
        return self.read("periods")

    def checkpointed(self, period=0, records=0):
        """Waits until Redis holds this period's close, and this many records' fates. Returns the headers."""

        def reached():
            headers = self.connection.headers()
            return (
                all(header and header.state.timeline.of(None).period > period for header in headers)
                and sum(header.state.records for header in headers) >= records
            )

        self.wait_until(reached)
        return self.connection.headers()

    def wait_until(self, condition):
        try:
            wait_until(condition, "the experiment got there", PATIENCE_S)
        except Exception as error:
            error.add_note("\n".join(process.log[-3000:] for process in self.processes))
            raise

    def redis_bytes(self):
        """Every key of the experiment in Redis, with its fields and values."""
        client, found = connect_redis(self.connection.config), {}
        for key in client.scan_iter(f"*{self.name}*", 10_000):
            found[key] = client.hgetall(key) if client.type(key) == b"hash" else client.lrange(key, 0, -1)
        return found

    def empty_redis(self):
        for store in self.connection.stores:
            store.delete()

    def close(self):
        for process in self.processes:
            process.kill()
        with suppress(RitaError):  # A test may have stopped servers of its own.
            self.connection.log.patience_s = 0
            self.empty_redis()
            self.connection.topics.delete()
