"""One experiment under steady load, with the means to catch a worker in the middle of a phase."""

import itertools
import json
import random
import re
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from confluent_kafka import Consumer, TopicPartition

from stream_rita.backends.kafka.topic_definitions import BOOKMARKS
from stream_rita.backends.redis.store import keys_of
from stream_rita.core.errors import Unavailable
from stream_rita.local import RedisServer, Servers
from tests.faults.checking import assert_fault_free
from tests.faults.links import links_to
from tests.faults.project import Changes, with_project_fields
from tests.faults.relaying import RelayedApp, source_table
from tests.support.live import Live
from tests.support.sentinel import redis_with_sentinels
from tests.support.servers import BriefKafka, kafka_cluster, redis_cluster, wait_until
from tests.support.streams import BAD_RECORDS, random_record, random_settings

PATIENCE_S = 150
REGULARS = 300
CROWD_PER_SHARD = 2_500  # More than one chunk of a checkpoint.
ATTEMPTS = 20
KAFKA = {
    "session.timeout.ms": 2000,
    "socket.timeout.ms": 10_000,
    "reconnect.backoff.max.ms": 500,
    "batch.num.messages": 100,  # Spreads a close over many requests, so that it is easy to catch half way.
}


class Setup(NamedTuple):
    brokers: int = 0  # How many the trial starts. With none, it uses the shared Kafka.
    redis_nodes: int = 1  # Two are a primary and a replica under Sentinel, and three are a cluster.
    shards: int = 1
    workers: int = 2
    relays: int = 0
    project: bool = False  # Whether it grows into several experiments.
    proxied: bool = False  # Whether each process has a `Link`. That takes one broker and one Redis.


@contextmanager
def trial_on(setup, shared_bootstrap, directory, seed):
    with ExitStack() as stack:
        watched = None
        if setup.redis_nodes == 1:
            nodes = [stack.enter_context(RedisServer())]
        elif setup.redis_nodes == 2:
            watched = stack.enter_context(redis_with_sentinels())
            nodes = watched.nodes
        else:
            nodes = stack.enter_context(redis_cluster()).nodes
        bootstrap, brokers, links = shared_bootstrap, [], []
        if setup.brokers == 1:
            broker = BriefKafka()
            links = links_to(broker, nodes[0], stack) if setup.proxied else []
            bootstrap, brokers = broker.bootstrap, [stack.enter_context(broker)]
        elif setup.brokers:
            bootstrap, brokers = stack.enter_context(kafka_cluster({"broker.session.timeout.ms": 4000}))
        settings = random_settings(seed, name=None, salt=f"seed {seed}", shards=setup.shards)
        settings["name"] = name = f"t{uuid.uuid4().hex[:10]}"
        tables = {"kafka": KAFKA} | ({"source": source_table(name)} if setup.relays else {})
        tables |= {"redis": watched.table} if watched else {}
        live = Live(Servers(bootstrap, nodes[0].url), directory, tables, **settings)
        stack.enter_context(closing(live))
        trial = stack.enter_context(closing(Trial(live, setup, brokers, nodes, seed, watched, links)))
        try:
            trial.begin()
            yield trial
        except Exception as error:
            error.add_note("\n".join(f"{w.log_path}:\n{w.log[-1000:]}" for w in live.processes[-4:]))
            raise


class Trial:
    def __init__(self, live, setup, brokers, redis_nodes, seed, watched, links):
        self._links, self.link_of = links, {}  # By process.
        self.watched = watched  # The sentinels, if any.
        self.live, self.setup, self.brokers, self.redis_nodes = live, setup, brokers, redis_nodes
        self.rng, self._load_rng = random.Random(f"faults {seed}"), random.Random(f"load {seed}")
        self.workers, self.relays = [], []  # Those that must be running.
        self.app = RelayedApp(live) if setup.relays else None
        self.changes = Changes(live)
        self.sent = self.boundaries = self.compared = 0
        self.history_was_deleted = False
        # Held while anything is sent, since a write in flight may fall on either side of a boundary.
        self.sending = threading.RLock()
        self._newcomers = (f"new{number}" for number in itertools.count())
        self._summarised, self._periods = 0, None
        self._load_ends, self._load, self._pool = threading.Event(), None, ThreadPoolExecutor(1)

    def begin(self):
        self.staff()  # They race to create the topics.
        self.wait_until_ready()
        for relay in self.relays:
            relay.ready()
        self._periods = Consumer(self.live.client_settings() | {"group.id": self.live.name, "log_level": 0})
        self._periods.assign([TopicPartition(f"{self.live.name}.periods", 0, 0)])
        self.send(BAD_RECORDS, keyed=False)
        if self.setup.project:
            self.changes.apply_next()
        self.send(self.events(60))  # A quick round could otherwise end before the load begins.
        self._load = self._pool.submit(self._keep_sending)
        self.recover()

    def check(self):
        """Ends the load, and compares everything with a run without faults."""
        self._load_ends.set()
        self._load.result()
        self.recover()
        expected = assert_fault_free(self.live, self.history_was_deleted)
        assert expected.fates.total() == self.sent
        if self.app:
            self.app.assert_relayed_once()
        self.compared = len(expected.decisions)
        self.assert_clean_logs()

    def assert_clean_logs(self):
        """Nothing but JSON below the level of an error, up to the message with which a worker stops."""
        for worker in self.live.processes:
            for line in worker.log.partition("\nError: ")[0].split("\n")[:-1]:
                assert line.startswith("{") and json.loads(line)["level"] != "error", worker.log

    def close(self):
        self._load_ends.set()
        self._pool.shutdown()
        if self._periods:
            self._periods.close()

    # Input

    def send(self, events, **options):
        with self.sending:
            self.live.send(events, **options)
            self.sent += len(events)

    def events(self, count):
        """Every spelling of an event, some bad, by regulars and a few newcomers. Each has its key."""
        rng, now_ms = self._load_rng, int(time.time()) * 1000
        names = [f"u{rng.randrange(REGULARS)}" if n % 10 else next(self._newcomers) for n in range(count)]
        events = [json.loads(random_record(rng, name, now_ms, ("A", "B"), forget=True)) for name in names]
        return [with_project_fields(event, rng) for event in events] if self.setup.project else events

    def send_crowd(self):
        """Makes the next close and its checkpoint long enough to be caught."""
        crowd = range(CROWD_PER_SHARD * self.setup.shards)
        with self.sending:
            self.send([{"individual": f"c{n}", "value": self._load_rng.random()} for n in crowd])

    def boundary(self, freezing=None):
        """`freezing` is a worker to freeze first. Its open transaction on `.rejected` can hold up a relay."""
        with self.sending:
            if self.app:
                self.wait_until(self.app.is_relayed, "the relay has caught up")
            if freezing:
                freeze(freezing)
            self.live.boundary(experiment="*")
            self.boundaries += 1

    def _keep_sending(self):
        """It slows down on a busy machine, where a steady load would leave no CPU for the faults."""
        took_s = 0
        while not self._load_ends.wait(min(max(0.25, 10 * took_s), 2)):
            with self.sending:
                began_s = time.monotonic()
                self.send(self.events(60))
                if self.app:
                    self.sent += self.app.send(60)
                took_s = time.monotonic() - began_s

    # Waiting

    def wait_until(self, condition, what):
        began_s = time.monotonic()

        def holds():
            time.sleep(min((time.monotonic() - began_s) / 10, 0.5))  # A long wait need not look so often.
            for each in (*self.workers, *self.relays):
                status = each.process.poll()
                assert status is None, f"a process stopped with {status}:\n{each.log[-3000:]}"
            if self._load and self._load.done():
                self._load.result()
            with suppress(Unavailable):
                return condition()

        wait_until(holds, what, PATIENCE_S)

    def wait_until_ready(self):
        self.wait_until(lambda: all(w.get("/readyz")[0] == 200 for w in self.workers), "all are ready")

    def wait_for_summaries(self):
        def published():
            summaries = (json.loads(m.value()) for m in self._periods.consume(100, 0) if not m.error())
            self._summarised += sum(summary["experiment"] == self.live.name for summary in summaries)
            return self._summarised >= self.boundaries

        self.wait_until(published, f"period {self.boundaries} is summarised")

    def wait_for_checkpoints(self, records=0):
        def stored():
            headers = self.live.connection.headers()
            return (
                all(header and header.state.timeline.of(None).period > self.boundaries for header in headers)
                and sum(header.state.records for header in headers) >= records
            )

        self.wait_until(stored, f"Redis holds period {self.boundaries} and {records} records")

    def close_period(self):
        self.boundary()
        self.wait_for_summaries()

    def recover(self):
        """What must work after any fault: a period closes, and Redis comes to hold it."""
        self.staff()
        self.close_period()
        self.wait_for_checkpoints()

    # Workers

    def start(self, command, **options):
        """In a proxied trial, the process gets a link that no running process has."""
        if not self._links:
            return self.live.start(command, **options)
        link = self.free_link()
        process = self.live.start(command, env=link.variables, **options)
        self.link_of[process] = link
        return process

    def free_link(self):
        taken = [link for each, link in self.link_of.items() if each.process.poll() is None]
        return next(link for link in self._links if link not in taken)

    def start_worker(self, **options):
        self.workers.append(self.start("worker", **options))
        return self.workers[-1]

    def staff(self):
        while len(self.workers) < self.setup.workers:
            self.start_worker()
        while len(self.workers) > self.setup.workers:
            self.stop(self.rng.choice(self.workers))
        while len(self.relays) > self.setup.relays:
            self.stop(self.rng.choice(self.relays))
        while len(self.relays) < self.setup.relays:
            self.relays.append(self.start("relay"))

    def kill(self, process):
        self._dismiss(process)
        process.kill()

    def stop(self, process):
        self.wait_until(lambda: "Serving metrics." in process.log, "it handles signals")
        self._dismiss(process)
        process.process.terminate()
        thaw(process)
        assert process.process.wait(PATIENCE_S) == 0, process.log

    def _dismiss(self, process):
        (self.relays if process in self.relays else self.workers).remove(process)

    def any_shard(self):
        return self.rng.randrange(self.setup.shards)

    def worker_that(self, state, shard, besides=None):
        found = []

        def exists():
            found[:] = [w for w in self.workers if w is not besides and state_of(w, shard) == state]
            return found

        self.wait_until(exists, f"a worker says {state!r} of shard {shard}")
        return found[0]

    # Catching a phase

    def catch(self, shard, provoke):
        """Returns the shard's owner, frozen at a moment when it is provably in a phase.

        `provoke(owner)` sets the phase off, and returns a function that looks from outside and says True in
        the phase, False before it and None after. The owner runs in slow motion, and is judged while frozen.
        """
        for _ in range(ATTEMPTS):
            self.wait_until_ready()
            self.wait_for_summaries()
            owner = self.worker_that(LIVE, shard)
            in_phase, deadline = provoke(owner), time.monotonic() + 20
            while time.monotonic() < deadline:
                freeze(owner)
                if (verdict := in_phase()) is None or state_of(owner, shard) != LIVE:
                    break
                if verdict:
                    time.sleep(0.1)  # A request that it had already sent may yet end the phase.
                    if in_phase():
                        return owner
                thaw(owner)
                time.sleep(self.rng.uniform(0.001, 0.004))
            thaw(owner)
        raise AssertionError(f"the phase was missed {ATTEMPTS} times")

    def catch_ingesting(self, shard):
        """With no boundary pending, an open transaction holds enrolments."""

        def in_phase():
            committed, end = self.open_span("decisions", shard)
            return committed < end

        return self.catch(shard, lambda _: in_phase)

    def catch_closing(self, shard):
        """With all else applied, the first transaction after a boundary holds that close's decisions."""

        def settled():
            committed, end = self.open_span("decisions", shard)
            return committed == end

        def provoke(owner):
            with self.sending:
                self.send_crowd()
                self.wait_for_checkpoints(self.sent)
                self.wait_until(settled, "no transaction is open")
                before, _ = self.open_span("decisions", shard)
                self.boundary(freezing=owner)

            def in_phase():
                committed, end = self.open_span("decisions", shard)
                return end > before if committed == before else None

            return in_phase

        return self.catch(shard, provoke)

    def catch_checkpointing(self, shard, sealed):
        """Chunks are staged. Once `sealed`, they are being folded into the records."""
        store, (head, _, staged) = self.live.connection.stores[shard], keys_of(self.live.name, shard)
        redis = store._client

        def in_phase():
            if redis.llen(staged):
                return redis.hexists(head, "sealed_header") == sealed
            return False if store.inspect([])[0].state.timeline.of(None).period <= self.boundaries else None

        def provoke(owner):
            self.wait_for_checkpoints()
            with self.sending:
                self.send_crowd()
                self.boundary(freezing=owner)
            return in_phase

        return self.catch(shard, provoke)

    def catch_relaying(self):
        """Returns a relay, frozen while it or another has a batch half written."""
        log = self.live.connection.log
        topic, deadline = log.clients.topic(BOOKMARKS), time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            freeze(relay := self.rng.choice(self.relays))
            if log.offsets(topic, [0], "end")[0] > log.offsets(topic, [0], "stable")[0]:
                return relay
            thaw(relay)
            time.sleep(self.rng.uniform(0.002, 0.01))
        raise AssertionError("no relay was seen with an open transaction")

    def catch_snapshotting(self, shard):
        """A shard writes a snapshot once it has been idle for a while, so hold `sending` around this."""

        def provoke(_):
            self.send_crowd()
            _, before = self.open_span("snapshots", shard)

            def in_phase():
                committed, end = self.open_span("snapshots", shard)
                return committed < end or (False if end == before else None)

            return in_phase

        return self.catch(shard, provoke)

    def open_span(self, topic, shard):
        """The last stable offset and the end of a partition that only this shard writes."""
        log = self.live.connection.log
        end = log.ends(topic, [shard])[shard]
        return log.stable_ends(topic, [shard])[shard], end


RECOVERING, LIVE, LEFT = "Taking a shard.", "Live.", "Leaving a shard."
_STATE_LINE = re.compile(rf'^{{.*"(?:{RECOVERING}|{LIVE}|{LEFT})".*\n', re.MULTILINE)


def state_of(worker, shard):
    """From its log, which can be read while it is frozen or dead."""
    lines = map(json.loads, _STATE_LINE.findall(worker.log))
    states = [line["event"] for line in lines if line.get("shard") == shard]
    if states[-2:] == [LEFT, LIVE]:  # Told to leave while recovering, it still finishes that and checkpoints.
        return LEFT
    return states[-1] if states else None


def freeze(worker):
    worker.process.send_signal(signal.SIGSTOP)


def thaw(worker):
    worker.process.send_signal(signal.SIGCONT)
