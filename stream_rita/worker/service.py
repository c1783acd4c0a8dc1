"""The worker process: joins the group, runs the shards that it is given, and starts over after a failure."""

import ctypes
import threading
import time
from concurrent.futures import Executor, Future, wait
from contextlib import closing
from typing import Any

import structlog

from stream_rita.backends.connection import Connection, refuse_fixed_changes
from stream_rita.backends.inbox import read_control
from stream_rita.backends.kafka import Membership, prepare_topics
from stream_rita.backends.redis.client import connect_redis, refuse_eviction
from stream_rita.config import Config
from stream_rita.core.errors import Unavailable
from stream_rita.core.events.timeline import first_settings, timeline_of
from stream_rita.core.settings import Experiment
from stream_rita.replica import continuity
from stream_rita.runtime.retrying import Service
from stream_rita.worker.runner import Runner
from stream_rita.worker.schedule import Scheduler

STUCK_AFTER_S = 180.0  # Longer than any one call to a server may take.
HANDOVER_S = 2.0  # What a shard gets to finish its step and checkpoint. Its successor needs neither.
_KAFKA_PATIENCE_S = 30.0
_TRIM_EVERY_S = 10.0
# glibc keeps what a close has freed, which is as much again as the state. Other allocators lack this call.
_trim_memory = getattr(ctypes.CDLL(None), "malloc_trim", int)

logger = structlog.get_logger()


class _Background(Executor):
    """A daemon thread a call, so that a Redis that hangs cannot keep the process from ending."""

    def submit(self, call: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(call(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


class _Owned:
    """A runner on its own thread, so that no shard waits for another in the same process."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.beat_s, self._give_up_s = runner, time.monotonic(), float("inf")
        self.done = _Background().submit(self._drive)

    def _drive(self) -> None:
        with closing(self.runner.run()) as steps:
            for _ in steps:
                self.beat_s = time.monotonic()
                if self.beat_s > self._give_up_s:
                    return

    def stop(self) -> None:
        self.runner.stopping, self._give_up_s = True, time.monotonic() + HANDOVER_S


class Worker(Service):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.retention_s: float | None = None
        self.began_s: float | None = None  # When the experiment did.
        self._owned: dict[int, _Owned] = {}
        self._membership: Membership | None = None
        self._topic_ids: dict[str, str] = {}  # Empty until this process has once been ready to join.

    @property
    def runners(self) -> list[Runner]:
        return [owned.runner for owned in list(self._owned.values())]

    def is_ready(self) -> bool:
        """In the group, as a standby or with every shard recovered."""
        membership = self._membership
        return bool(membership and membership.joined and all(runner.gauges for runner in self.runners))

    def is_healthy(self) -> bool:
        beats_s = [self._beat_s, *(owned.beat_s for owned in list(self._owned.values()))]
        return time.monotonic() - min(beats_s) < STUCK_AFTER_S

    def _serve(self) -> None:
        """One membership. Any failure ends it, so a fenced worker never fences the rightful owner back."""
        connection = Connection(self.config)
        preparing = _Background().submit(self._prepare, connection)
        while not wait([preparing], 0.1).done:  # A server that hangs must not hold up a SIGTERM.
            if self.stopping.is_set():
                return
        first = preparing.result()
        connection.log.patience_s = _KAFKA_PATIENCE_S
        scheduler = Scheduler(connection)

        def gained(shards: list[int]) -> None:
            # A standby reads nothing, so this is where it learns that the topics are gone.
            continuity.current_topics(connection.log, first, self._topic_ids)
            for shard in (shard for shard in shards if shard < first.shards):
                logger.info("Taking a shard.", shard=shard)
                runner = Runner(connection.log, connection.stores[shard], first, shard, _Background())
                self._owned[shard] = _Owned(runner)
            if not self._owned:
                logger.info("Standing by.")

        self._membership = membership = Membership(connection.log.clients, gained, self._release)
        trimmed_s = time.monotonic()
        try:
            while not self.stopping.is_set():
                self._beat_s = time.monotonic()
                if self._beat_s > trimmed_s + _TRIM_EVERY_S:
                    trimmed_s = self._beat_s
                    _trim_memory(0)
                membership.poll(0.2)
                for owned in self._owned.values():
                    if owned.done.done():
                        owned.done.result()
                if 0 in self._owned:
                    scheduler.tend(time.time())
        finally:
            self._membership = None
            self._release(list(self._owned))
            membership.close()

    def _prepare(self, connection: Connection) -> Experiment:
        """Readies both servers, and returns the settings that the experiment began with."""
        experiment, log = self.config.experiment, connection.log
        starting = not self._topic_ids
        if starting:  # Later on, checkpoints notice an eviction and write everything again.
            refuse_eviction(connect_redis(self.config))
        # With a history in Redis or in this process, missing topics are lost ones, and are not made anew.
        if any(connection.headers()) or not starting:
            found = continuity.current_topics(log, experiment, self._topic_ids)
            for topic in {"decisions", "periods"} - found.keys():
                logger.warning("A topic was deleted, and goes on without its history.", topic=topic)
        self.retention_s = prepare_topics(log, self.config)
        if self.retention_s and not self.config.topics.retention_days:
            logger.warning("The topics' retention is limited, so back Redis up.", seconds=self.retention_s)
        control = read_control(log)
        timeline = timeline_of(control, experiment)
        refuse_fixed_changes(experiment, timeline.experiment)
        topics = continuity.current_topics(log, experiment, {})
        # Only once a process: after that, a record that differs is a newer worker's.
        changed = starting and self.config.settings != timeline.recorded
        if changed or first_settings(control) is None:
            logger.info("Recording the settings.", from_next_boundary=changed)
            connection.command(self.config.settings)
            control = read_control(log)
        first = first_settings(control)
        if first is None:
            raise Unavailable("The settings just written to the control topic cannot be read yet.")
        refuse_fixed_changes(experiment, first)  # Another worker may have been first.
        self.began_s = control[0].timestamp_ms / 1000
        self._topic_ids = {topic: topics[topic].id for topic in continuity.INPUTS}
        return first

    def _release(self, shards: list[int]) -> None:
        leaving = [self._owned.pop(shard) for shard in shards if shard in self._owned]
        for owned in leaving:
            logger.info("Leaving a shard.", shard=owned.runner.number)
            owned.stop()
        wait([owned.done for owned in leaving], HANDOVER_S + 1)
