"""The worker process: joins the group, runs the shards that it is given, and starts over after a failure."""

import math
import time
from concurrent.futures import wait
from contextlib import closing

import structlog

from stream_rita.backends.connection import Connection, refuse_fixed_changes
from stream_rita.backends.kafka import Membership
from stream_rita.backends.redis.client import connect_redis, refuse_eviction
from stream_rita.config import Config
from stream_rita.core.events.commands import Settings
from stream_rita.core.formats.packing import RULES_VERSION
from stream_rita.core.state.counts import ShardState
from stream_rita.replica import continuity
from stream_rita.replica.waits import Wait
from stream_rita.runtime.retrying import Service
from stream_rita.worker.background import Background
from stream_rita.worker.guard import Guard
from stream_rita.worker.memory import Trimmer
from stream_rita.worker.runner import Runner
from stream_rita.worker.schedule import Scheduler
from stream_rita.worker.settings import record_settings
from stream_rita.worker.upgrade import is_undecided
from stream_rita.worker.waits import Waits
from stream_rita.worker.watch import TopicWatch, keep_lookups_directed

STUCK_AFTER_S = 180.0  # Longer than any one call to a server may take.
# What a shard gets to finish its step, checkpoint and snapshot. A successor needs none of them, but after
# a stop there may be no successor.
HANDOVER_S, STOP_S = 2.0, 10.0
_KAFKA_PATIENCE_S = 30.0
_POLL_S = 0.2

logger = structlog.get_logger()


class _Owned:
    """A runner on its own thread, so that no shard waits for another in the same process."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.beat_s, self._give_up_s = runner, time.monotonic(), math.inf
        self.done = Background().submit(self._drive)

    def _drive(self) -> None:
        with closing(self.runner.run()) as steps:
            for _ in steps:
                self.beat_s = time.monotonic()
                if self.beat_s > self._give_up_s:
                    return

    def stop(self, patience_s: float) -> None:
        self.runner.stopping = True
        self._give_up_s = time.monotonic() + (patience_s if self.runner.gauges else 0)


class Worker(Service):
    """Holds the process's place in the consumer group, and a runner for each shard that it is given."""

    def __init__(self, config: Config, skip_lost: bool = False) -> None:
        super().__init__()
        self.config, self._skip_lost = config, skip_lost
        self.waits = Waits(logger, time.time)
        self.guard = Guard(config)
        self._watch = TopicWatch(Connection(config))
        self._owned: dict[int, _Owned] = {}
        self._settled = False  # Whether the group has finished sharing out the shards since this one joined.
        self._unrecorded = False  # Whether recording its file's settings waits for an upgrade.
        self._topic_ids: dict[str, str] = {}  # Empty until this process has once been ready to join.

    @property
    def runners(self) -> list[Runner]:
        return [owned.runner for owned in list(self._owned.values())]

    @property
    def retention_s(self) -> float | None:
        return self._watch.retention_s

    def is_ready(self) -> bool:
        """Kafka answers, and this worker is a standby or has recovered all of its shards."""
        return self._settled and not self._watch.trouble and all(runner.gauges for runner in self.runners)

    def is_healthy(self) -> bool:
        beats_s = [self._beat_s, *(owned.beat_s for owned in list(self._owned.values()))]
        return time.monotonic() - min(beats_s) < STUCK_AFTER_S

    def _serve(self) -> None:
        """Any failure leaves the group, so a fenced worker never fences the rightful owner back."""
        connection = Connection(self.config)
        preparing = Background().submit(self._prepare, connection)
        while not wait([preparing], 0.1).done:  # A server that hangs must not hold up a SIGTERM.
            if self.stopping.is_set():
                return
        first = preparing.result()
        connection.log.patience_s = _KAFKA_PATIENCE_S

        def gained(shards: list[int]) -> None:
            # A standby reads nothing, so this is where it learns that the topics are gone.
            continuity.current_topics(connection.log, first.project, self._topic_ids)
            for shard in (shard for shard in shards if shard < first.project.shards):
                logger.info("Taking a shard.", shard=shard)
                store = connection.stores[shard]
                runner = Runner(connection.log, store, first, shard, Background(), skip_lost=self._skip_lost)
                runner.retention_s = self.retention_s
                self._owned[shard] = _Owned(runner)
            if not self._owned:
                logger.info("Standing by.")

        clients = connection.log.clients
        membership = Membership(clients, "workers", clients.topic("journal"), gained, self._release)
        try:
            self._take_part(connection, membership)
        finally:
            self._settled = False
            self._watch.stopping.set()
            self._release(list(self._owned), STOP_S if self.stopping.is_set() else HANDOVER_S)
            membership.close()

    def _take_part(self, connection: Connection, membership: Membership) -> None:
        scheduler, watching = Scheduler(connection), Background().submit(self._watch.run, self.waits)
        directing = Background().submit(
            keep_lookups_directed,
            Connection(self.config),
            self._watch.stopping,
            lambda: any(runner.gauges for runner in self.runners),
        )
        guarding = Background().submit(self.guard.run, self._state_of_shard_0, self._watch.stopping)
        trimmer, all_owned = Trimmer(), False
        while not self.stopping.is_set():
            self._beat_s = time.monotonic()
            trimmer.trim_if_due(self._beat_s)
            membership.poll(_POLL_S)
            # A newcomer first gets nothing, and its shards in a second round. The poll after that has them.
            self._settled = all_owned
            all_owned = all_owned or (membership.joined and self._all_owned(connection))
            for running in (watching, directing, guarding, *(owned.done for owned in self._owned.values())):
                if running.done():
                    running.result()
            for runner in self.runners:
                runner.retention_s = self.retention_s
            if self._unrecorded and self.is_ready() and not is_undecided(connection.log):
                record_settings(connection, connection.timeline())
                self._unrecorded = False
            if 0 in self._owned and not self._watch.trouble:
                scheduler.tend(time.time())
            held_up = scheduler.waiting_for if 0 in self._owned else None
            self.waits.note("schedule", Wait("relay", held_up) if held_up else None)

    def _state_of_shard_0(self) -> ShardState | None:
        owned = self._owned.get(0)
        return owned.runner.gauges.state if owned and owned.runner.gauges else None

    def _all_owned(self, connection: Connection) -> bool:
        shards = set(range(self.config.shards))
        others = shards - self._owned.keys()
        return not others or shards <= {shard for _, owned in connection.log.workers() for shard in owned}

    def _prepare(self, connection: Connection) -> Settings:
        """Readies both servers, and returns the settings that the project began with."""
        project, log = self.config.settings.project, connection.log
        starting = not self._topic_ids
        if starting:  # Later on, checkpoints notice an eviction and write everything again.
            refuse_eviction(connect_redis(self.config))
        # If Redis or this process has seen the project run, a missing input topic is lost, and is not
        # created.
        headers = [header for header in connection.headers() if header]
        if headers or not starting:
            found = continuity.current_topics(log, project, self._topic_ids)
            upgrading = any(header.rules < RULES_VERSION for header in headers)
            for topic in {"decisions", "periods", *(() if upgrading else ("history",))} - found.keys():
                logger.warning("A topic was deleted, and goes on without its past records.", topic=topic)
        # Compaction fails a write at once, often before the watch has turned it off again.
        timeline = connection.prepare(watched=not starting)
        topics = continuity.current_topics(log, project, {})
        # Only once in a process: after that, a record that differs is newer than this worker's file.
        if starting and is_undecided(log):  # The previous release would reject the record.
            self._unrecorded = True
        elif starting or timeline.recorded is None:
            timeline = record_settings(connection, timeline)
        first = timeline.first_settings
        refuse_fixed_changes(self.config, first.project)  # Another worker may have been first.
        self._topic_ids = {topic: topics[topic].id for topic in continuity.INPUTS}
        self._watch = TopicWatch(Connection(self.config))
        self._watch.look()
        return first

    def _release(self, shards: list[int], patience_s: float = HANDOVER_S) -> None:
        leaving = [self._owned.pop(shard) for shard in shards if shard in self._owned]
        for owned in leaving:
            logger.info("Leaving a shard.", shard=owned.runner.number)
            owned.stop(patience_s)
        wait([owned.done for owned in leaving], patience_s + 1)
