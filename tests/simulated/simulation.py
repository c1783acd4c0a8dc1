"""Runs workers as coroutines, switching between them and injecting faults at their effects."""

import random
from collections import Counter
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import cache
from unittest.mock import patch

import structlog
from greenlet import getcurrent, greenlet

from stream_rita.admin import verify
from stream_rita.admin.matching import Difference
from stream_rita.backends import inbox
from stream_rita.backends.ports import Listing
from stream_rita.backends.redis.store import RedisStore
from stream_rita.core.errors import Unavailable
from stream_rita.core.formats import checkpoint, journal, outputs, packing, snapshot
from stream_rita.core.settings import Experiment
from stream_rita.worker import checkpoints, runner, snapshots
from tests.frozen.archive import FOLDER, Archive, Stack
from tests.simulated import checkers
from tests.simulated.inputs import Sequel, Upstream
from tests.simulated.log import Broker, MemoryLog
from tests.simulated.project import ProjectUpstream
from tests.simulated.store import Client, Server
from tests.support.driver import first_settings
from tests.support.streams import random_settings

FAULTS = ("crash", "error", "zombie", "handover", "outage", "flush", "rollback", "recreate")
# Most effects are idle reads, so the rare ones get faults more often.
RISK = {"log": 1, "commit": 8, "committed": 8, "store": 3, "stored": 3, "trim": 16}
RISK |= {"snapshot": 8, "snapshot commit": 16, "snapshot committed": 16}
UPGRADE_EVERY = 10  # One seed in this many starts from a frozen experiment.
MOST_FAULTS = 12
PATIENCE_TURNS = 20_000
IDLE_MS = 7_000  # Longer than any of the runner's timers.


def last_trailer(records):
    if not records:
        return None
    pieces = records[-1 - snapshot.unpack_record(records[-1].value).earlier :]
    return snapshot.join_trailer([snapshot.unpack_record(each.value) for each in pieces])


class Process:
    """Holds one runner, or `verify`. It is the runner's executor too."""

    def __init__(self, simulation, faulty=True):
        self._simulation, self.faulty = simulation, faulty
        self.threads, self.runner, self.frozen_until = [], None, 0
        self.log = MemoryLog(simulation.broker, self._effect)

    def store(self, shard):
        client = Client(self._simulation.server, self._effect)
        return RedisStore(client, self._simulation.experiment.name, shard)

    def drive(self, steps):
        def run():
            try:
                with closing(steps):
                    for _ in steps:
                        pass
            except Unavailable:  # Anything else would stop a real worker, and fails the seed.
                pass
            except Difference as difference:  # It is right about a decision that went with its topic.
                if not (
                    self._simulation.broker.deleted["history"] and "history is missing" in str(difference)
                ):
                    raise

        self.threads.append(greenlet(run, self._simulation.scheduler))
        self.main = self.threads[-1]

    def submit(self, call, *arguments):
        future = Future()

        def run():
            try:
                future.set_result(call(*arguments))
            except Unavailable as error:
                future.set_exception(error)

        self.threads.append(greenlet(run, self._simulation.scheduler))
        return future

    def _effect(self, name):
        self._simulation.effect(self, name)


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self._begin(seed)
        self.scheduler, self.turn, self._effects_left = getcurrent(), 0, 0
        self._trailers = {}
        self.injected = Counter()  # By fault and effect.
        # Each seed has its own few faults, because a mix of all of them hides what one does repeatedly.
        self._faults = rng.sample(FAULTS, rng.randint(1, len(FAULTS)))
        self._fault_rate = rng.choice([0.001, 0.003, 0.01])
        self._outage_until, self._faults_left = 0, MOST_FAULTS
        self._processes, self._abandoned, self._owners = [], [], {}

    def _begin(self, seed):
        rng, shards = self.rng, self.rng.choice([1, 1, 1, 2, 2, 3, 4])
        self.experiment = Experiment(**random_settings(seed, shards=shards, min_ranked=2))
        self.broker, self.server = Broker(rng, shards * rng.randint(1, 3), shards), Server()
        self._retention_s = rng.choice([None, 2, 5, 15])
        days = self._retention_s / 86_400 if self._retention_s else "unlimited"
        self.upstream = (Upstream if seed % 3 else ProjectUpstream)(rng, self.broker, self.experiment, days)

    def _check(self):
        checkers.check(self.broker, self.server.history, self.experiment, self.upstream)

    def run(self):
        try:
            self._storm()
            self._calm()
            if self._retention_s:
                self._outlast_the_retention()
            if self.rng.random() < 0.5:
                self._recover_from_kafka_alone()
        finally:
            self._effects_left = float("inf")
            for thread in (thread for each in self._processes + self._abandoned for thread in each.threads):
                thread.throw()
        self._check()

    def effect(self, process, name):
        rng = self.rng
        self._effects_left -= 1
        if self._effects_left < 0:
            self.scheduler.switch()
        if not process.faulty:
            return
        if rng.random() < self._fault_rate * RISK[name] and self._faults_left:
            self._faults_left -= 1
            fault = rng.choice(self._faults)
            self.injected[fault, name] += 1
            self._inject(fault, process)
        if name == "store" and self.turn < self._outage_until:
            raise Unavailable("Redis is away.")

    def _inject(self, fault, process):
        rng, shard = self.rng, process.runner.number
        match fault:
            case "crash":
                self._kill(process)
                self.scheduler.switch()
            case "error":  # Around a commit, this is the doubt: it did not happen, or it did.
                raise Unavailable("The request timed out.")
            case "zombie":
                if self._owners[shard] is process:
                    self._take(shard)
                process.frozen_until = self.turn + rng.choice([0, 5, 20, 100])
                self.scheduler.switch()
            case "handover":
                process.runner.stopping = True
            case "outage":
                self._outage_until = self.turn + rng.choice([3, 20, 60])
            case "flush" if not self._depends_on_redis():
                self.server.restore({})
            case "rollback" if not self._depends_on_redis():
                self.server.restore(rng.choice(self.server.history[-rng.choice([4, 12, 10_000]) :]))
            case "recreate":
                self._recreate()

    def _recreate(self):
        """Losing the snapshots is survivable only while Redis has all that they had."""
        trailers = enumerate(map(self._trailer, range(self.experiment.shards)))
        covered = all(
            self._stored_offset(at) >= each.header.position.journal for at, each in trailers if each
        )
        if self.rng.random() < 0.3:
            self.broker.recreate("history")
        elif covered or not self._retention_s:
            self.broker.recreate("snapshots")

    def _depends_on_redis(self):
        shards = range(self.experiment.shards)
        return self._retention_s and self.broker.deleted["snapshots"] and not all(map(self._trailer, shards))

    def _stored_offset(self, shard):
        head, _ = checkers.stored(self.server.keys, self.experiment, shard)
        return checkers.header_of(head[b"header"]).position.journal if b"header" in head else 0

    def _trailer(self, shard):
        partition = self.broker.topics["snapshots"][shard]
        key = partition, len(partition.entries), tuple(each.committed for each in partition.unmarked)
        if key not in self._trailers:  # It is asked for at every expiry, and is slow to decode.
            self._trailers[key] = last_trailer(partition.committed())
        return self._trailers[key]

    def _expire(self, whatever_is_old=False):
        """Faults can hold a worker up for longer than the retention, so outcomes wait for a snapshot."""
        broker, cutoff_ms = self.broker, self.broker.now_ms - 1000 * self._retention_s
        for topic in ("outcomes", "decisions", "rejected"):
            for partition in broker.topics[topic]:
                start = partition.first_since(cutoff_ms)
                if topic == "outcomes" and not whatever_is_old:
                    trailer = self._trailer(partition.number % self.experiment.shards)
                    start = min(
                        start, trailer.header.position.outcomes.get(partition.number, 0) if trailer else 0
                    )
                self.injected["expiry", topic] |= start > partition.start
                partition.start = max(partition.start, start)

    def _outlast_the_retention(self):
        """Promise 10, from when the workers fell quiet. Each look at the other shards takes many turns."""
        broker, shards = self.broker, self.experiment.shards
        dates_ms = (
            each.timestamp_ms for parts in broker.topics.values() for p in parts for each in p.entries
        )
        until_ms = max(broker.now_ms, *dates_ms) + 1100 * self._retention_s + 1000
        while broker.now_ms < until_ms:
            self._take_turn(500 // shards)
        for _ in range(60 * shards**2):
            self._take_turn(50 // shards)
        self._expire(whatever_is_old=True)
        forgotten = checkers.check_erasure(broker, self.server.keys, self.experiment, self.upstream.names)
        self.injected["erasure", "checked"] += forgotten

    def _recover_from_kafka_alone(self):
        for process in self._processes.copy():
            self._kill(process)
        self.server.restore({})
        self._calm()

    def _storm(self):
        rng = self.rng
        verify_at = rng.randrange(400)
        turns_per_record = rng.choice([0, 1, 3, 6]) * self.experiment.shards
        for _ in self.upstream.send():
            for _ in range(rng.randint(0, 2 * turns_per_record)):
                self._take_turn(rng.choice([1, 1, 5, 50, 300]))
                if rng.random() < 0.02:
                    self._direct_lookups()
                if self.turn == verify_at:
                    self._verify()
        for _ in range(rng.choice([30, 100]) * self.experiment.shards):
            self._take_turn(rng.choice([1, 1, 5, 50, 300]))

    def _calm(self):
        """Without faults, the workers must catch up, and then write nothing."""
        self._fault_rate = self._outage_until = 0
        for process in self._processes.copy():
            if process.faulty and process not in self._owners.values():
                self._kill(process)
        quiet_since_ms, writes, deadline = self.broker.now_ms, None, self.turn + PATIENCE_TURNS
        while self.broker.now_ms < quiet_since_ms + IDLE_MS:
            assert self.turn < deadline, "The workers never caught up, or never stopped writing."
            for writer in self.broker.writers.values():  # Transactions time out.
                if all(writer.log is not process.log for process in self._processes):
                    self.broker.end(writer.transaction, False)
            caught_up = self._caught_up()
            self._take_turn(1000 // self.experiment.shards if caught_up else 100)
            if not caught_up or writes != (writes := (self.broker.appended, len(self.server.history))):
                quiet_since_ms = self.broker.now_ms

    def _caught_up(self):
        if self.broker.ending or len(self._processes) > self.experiment.shards:
            return False
        topics, shards = self.broker.topics, self.experiment.shards
        for shard in range(shards):
            head, _ = checkers.stored(self.server.keys, self.experiment, shard)
            if b"notice" not in head or b"writing" in head or not self._owners[shard].runner.gauges:
                return False
            position = checkers.header_of(head[b"header"]).position
            # A zombie may open the shard and die. An idle owner then learns of it only at its next commit.
            later = topics["journal"][shard].committed(position.journal)
            if {type(journal.unpack_entry(record.value)) for record in later} - {
                journal.Opened,
                journal.Snapshotted,
            }:
                return False
            read_to = [(topics["control"][0], position.control)]
            read_to += [(p, position.outcomes.get(p.number, 0)) for p in topics["outcomes"][shard::shards]]
            if any(partition.committed(offset) for partition, offset in read_to):
                return False
            if self._trailer(shard) is None and checkers.header_of(head[b"header"]).state.timeline.recorded:
                return False
        return True

    def _take_turn(self, elapsed_ms):
        rng = self.rng
        self.turn += 1
        self.broker.now_ms += elapsed_ms
        while self.broker.ending and rng.random() < 0.6:
            self.broker.write_marker()
        if self._retention_s and rng.random() < 0.1:
            self._expire()
        for shard in range(self.experiment.shards):
            if self._owners.get(shard) not in self._processes or self._owners[shard].main.dead:
                self._take(shard)
        awake = [each for each in self._processes if each.frozen_until <= self.turn]
        if awake:
            process = rng.choice(awake)
            thread, self._effects_left = rng.choice(process.threads), rng.choice([1, 2, 6, 20])
            thread.switch()
            if thread.dead:  # A write may outlive its runner.
                process.threads.remove(thread)
                if not process.threads:
                    self._processes.remove(process)

    def _clock(self):
        return self.broker.now_ms / 1000

    def _take(self, shard):
        self._owners[shard] = process = Process(self)
        store = process.store(shard)
        process.runner = runner.Runner(
            process.log, store, first_settings(self.experiment), shard, process, self._clock
        )
        process.runner.retention_s = self._retention_s
        process.drive(process.runner.run())
        self._processes.append(process)

    def _kill(self, process):
        self._processes.remove(process)
        self._abandoned.append(process)

    def _direct_lookups(self):
        """As a command or a worker's own thread does, from the end of `.control`. It can be slow about it."""
        process, control = Process(self, faulty=False), self.broker.topics["control"][0]
        directory = checkers.directory_at(self.broker, self.experiment, control.stable_end)
        listing = Listing("control", control.stable_end, packing.pack(directory))
        process.drive(process.store(shard).direct(listing) for shard in range(self.experiment.shards))
        process.frozen_until = self.turn + self.rng.choice([0, 0, 30])
        self._processes.append(process)

    def _verify(self):
        """Beside the workers and their faults, it must find no difference."""
        process = Process(self, faulty=False)
        stores = list(map(process.store, range(self.experiment.shards)))
        process.drive(
            verify.Verifier(process.log, stores, first_settings(self.experiment), sleep=lambda _: None).run()
        )
        self._processes.append(process)
        self.injected["verify", "beside"] += 1


class Upgrade(Simulation):
    """Starts from an experiment that format 1 stored, with its last checkpoint, an older one or none."""

    def _begin(self, seed):
        self._archive = archive = self.rng.choice(_frozen())
        stack = Stack.of(archive, self.rng.choice([archive.redis, archive.redis, archive.older_redis, {}]))
        self.experiment, self.broker, self.server = stack.experiment, stack.broker, stack.server
        self.broker.rng, self.broker.now_ms, self._retention_s = self.rng, archive.sequel[0][2], None
        self.upstream = Sequel(self.rng, self.broker, archive)

    def _check(self):
        checkers.check_upgrade(self.broker, self.server.history, self.experiment, self._archive)
        self.injected["upgrade", "checked"] += 1

    def _recreate(self):
        """Nothing but the snapshot reaches across an upgrade, so it stays."""

    def _verify(self):
        """It has nothing to start from until every shard is upgraded."""
        if all(runner.gauges for runner in (owner.runner for owner in self._owners.values())):
            super()._verify()


@cache
def _frozen():
    return list(map(Archive.read, sorted(FOLDER.glob("format-1/*.msgpack.gz"))))


def simulate(seed):
    """Raises if a promise is broken. Returns how often each fault was injected at each kind of effect."""
    rng, silent = random.Random(f"sizes {seed}"), structlog.wrap_logger(structlog.ReturnLogger(), [_drop])
    replaced = [  # Sizes at which a few individuals fill several chunks, pieces and buffers.
        (checkpoint, "_CHUNK", rng.choice([2, 5, 100])),
        (outputs, "_CHUNK", rng.choice([2, 100])),
        (packing, "PIECE_BYTES", rng.choice([160, 10_000])),
        (inbox, "HOLD_BYTES", rng.choice([1_200, 12_000, 12_000_000])),
        (runner, "_BACKLOG", rng.choice([1, 5_000])),
        (snapshot, "_CHUNK", rng.choice([2, 5, 100])),
        (snapshots, "LEAST_WORK", rng.choice([1, 1_000, 1_000_000])),
        (snapshots, "IDLE_AFTER_S", rng.choice([0.2, 5.0])),
        (snapshots, "_REST", 0),  # A snapshot takes seconds on the simulated clock.
        (runner, "LONGEST_TRANSACTION_S", rng.choice([0, 2.0, 1e9])),
        (verify, "READ_ATTEMPTS", 3),
        (runner, "logger", silent),
        (checkpoints, "logger", silent),
    ]
    with ExitStack() as stack:
        for replacement in replaced:
            stack.enter_context(patch.object(*replacement))
        simulation = (Simulation if (seed + 1) % UPGRADE_EVERY else Upgrade)(seed)
        try:
            simulation.run()
        except Exception as error:
            error.add_note(f"To repeat it: python -m tests.simulated --first {seed} --seeds 1")
            raise
    return simulation.injected


def _drop(*_):
    raise structlog.DropEvent
