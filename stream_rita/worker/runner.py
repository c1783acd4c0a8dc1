"""Runs one shard: fence the last owner, recover, then step until told to stop."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from copy import copy
from dataclasses import dataclass

import structlog

from stream_rita.backends.inbox import WAIT_S, Taken
from stream_rita.backends.partitioning import ownership
from stream_rita.backends.ports import Log, Stamp, Store
from stream_rita.core.formats import journal
from stream_rita.core.formats.checkpoint import Header, Position
from stream_rita.core.settings import Experiment
from stream_rita.core.shard import Shard
from stream_rita.core.state.assignment import ShardState
from stream_rita.replica import continuity
from stream_rita.replica.replica import Outputs, Replica
from stream_rita.worker.checkpoints import Checkpoints, Loaded, load

LINGER_S = 0.01  # How long a step gathers outcomes once it has caught up.
IDLE_LINGER_S, IDLE_AFTER_S = 0.1, 2.0  # Waking less often keeps an idle worker cheap.
COMMIT_EVERY_S = 0.5  # Unless it has caught up and has something to publish, which goes at once.
CHECKPOINT_EVERY_S = 5.0
QUIET_CHECKPOINT_EVERY_S = 0.5
AUDIT_EVERY_S = 2.0
_BACKLOG = 10_000  # A read that brings this many has probably left more behind.

logger = structlog.get_logger()


@dataclass
class Gauges:
    """What other threads may read of a live shard."""

    state: ShardState  # As last committed.
    close_duration_s: float | None
    lag_records: int = 0
    lag_s: float = 0.0
    unsaved_since_s: float | None = None


class Runner:
    """After any exception the runner is spent: memory is dropped, and a new one recovers."""

    def __init__(
        self,
        log: Log,
        store: Store,
        first_settings: Experiment,
        number: int,
        executor: Executor,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._log, self._store, self._first_settings, self.number = log, store, first_settings, number
        self._executor, self._clock = executor, clock
        self.stopping = False  # Set it, and `run` ends after this step and a last checkpoint.
        self.gauges: Gauges | None = None  # None until it is live.
        self._logger = logger.bind(shard=number)
        self._entries: list[journal.Entry] = []  # Applied in memory, and not yet committed.
        self._published = self._commanded = False
        self._committed_s = self._audited_s = 0.0
        self._audited_ends: dict[int, int] = {}  # `_control_end` is newer than the outcomes below these.
        self._cut_ends: dict[int, int] = {}
        self._cut_covers = 0  # The commands below this offset were seen before `_cut_ends` was fetched.
        self._newest_ms = 0

    def run(self) -> Generator[None, None, None]:
        """Yields after each piece of work and each wait, so that its driver can stop or interleave it."""
        with ExitStack() as resources:
            # Fencing comes first: from here on, the journal cannot grow behind our back.
            self._writer = resources.enter_context(closing(self._log.writer(self.number)))
            loaded = yield from load(self._store, self.number)
            loaded = self._if_ours(loaded)
            if loaded is None:  # Whatever is there is in part, or of another journal, and unfit for lookups.
                self._store.withdraw()
            shard = (
                loaded.shard
                if loaded
                else Shard.at_start(
                    self._first_settings, self.number, ownership(self.number, self._first_settings.shards)
                )
            )
            position = loaded.header.position if loaded else Position()
            self._replica = resources.enter_context(closing(Replica(self._log, shard, position)))
            yield from self._catch_up()
            self._go_live(loaded)
            yield from self._finish_close()
            while not self.stopping:
                yield from self._step()
            self._commit()
            while self._checkpoints.unsaved_since_s is not None:
                self._checkpoint(every_s=0)
                self._replica.control.fill(WAIT_S)
                yield

    def _if_ours(self, loaded: Loaded | None) -> Loaded | None:
        """A checkpoint of another journal is an old backup, unless ours is empty and so was recreated."""
        topics = continuity.current_topics(self._log, self._first_settings, {})
        if loaded is None or loaded.stamp.journal_id == topics["journal"].id:
            return loaded
        if not self._log.ends("journal", [self.number])[self.number]:
            raise continuity.lost_topic(self._first_settings, "journal")
        return None

    def _catch_up(self) -> Iterator[None]:
        timeline, told_s = self._replica.shard.timeline, self._clock()
        stored_period, withdrawn = timeline.period, False
        for _ in self._replica.replay():
            # One close behind is a checkpoint that a crash cut off. More is an old backup, unfit for lookups.
            if timeline.period > stored_period + 1 and not withdrawn:
                self._store.withdraw()
                withdrawn = True
            if self._clock() > told_s + 5:
                told_s = self._clock()
                events = sum(self._replica.shard.state.events.values())
                self._logger.info("Rebuilding from Kafka.", period=timeline.period, events=events)
            yield

    def _go_live(self, loaded: Loaded | None) -> None:
        shard, position = self._replica.shard, self._replica.position
        # Only the true owner can commit this, so its offset ranks the store's writers.
        opened = journal.Opened(position.topic_ids, position.outcomes, position.control)
        position.journal = self._writer.commit([journal.pack(opened)])
        stamp = Stamp(position.topic_ids["journal"], position.journal, 0)
        base = loaded.stamp if loaded else None
        self._checkpoints = Checkpoints(self._store, self._executor, self._clock, stamp, base)
        self._gauges = Gauges(_snapshot(shard.state), loaded.header.close_duration_s if loaded else None)
        self.gauges = self._gauges
        self._control_end = self._log.ends("control", [0])  # Replay may have read outcomes ahead.
        self._logger.info("Live.", period=shard.timeline.period, individuals=len(shard.population))

    def _step(self) -> Iterator[None]:
        replica = self._replica
        outcomes, control, position = replica.outcomes, replica.control, replica.position

        # 1. Read outcomes, and then the next command, if the broker had one by then.
        linger_s = IDLE_LINGER_S if self._clock() > self._committed_s + IDLE_AFTER_S else LINGER_S
        arrived = outcomes.fill(0 if self._commanded else linger_s)
        if arrived and any(offset > self._audited_ends.get(p, 0) for p, offset in outcomes.read_to.items()):
            self._control_end = self._log.ends("control", [0])
        control.fill(0)
        while not control.has_passed(self._control_end):
            self._commit_if_due(caught_up=False)
            control.fill(WAIT_S)
            yield

        # 2. Apply the outcomes that precede the next command, and the command too if none can be missing.
        taken, control_offset = self._cut()
        moved = {p: offset for p, offset in outcomes.offsets.items() if offset != position.outcomes[p]}
        self._commanded = control_offset != position.control
        if moved or self._commanded:
            step = journal.Step(moved, control_offset)
            self._entries.append(step)
            self._newest_ms = max([self._newest_ms, *(int(r.timestamps_ms[-1]) for r in taken.values())])
            yield from self._publish([replica.apply(step, taken)])
            del taken
            yield from self._finish_close()
            self._checkpoints.note_change(urgent=self._commanded and control.first(0) is None)

        # 3. Commit what was published together with the journal entries that explain it.
        self._commit_if_due(caught_up=arrived < _BACKLOG and control.first(0) is None)

        # 4. Keep up with Redis and the other shards.
        self._checkpoint(CHECKPOINT_EVERY_S if arrived else QUIET_CHECKPOINT_EVERY_S, under_load=arrived > 0)
        replica.peers.skim()
        if self._clock() >= self._audited_s + AUDIT_EVERY_S:
            self._audit()
        yield

    def _cut(self) -> tuple[Taken, int]:
        """The outcomes of this step, and the `.control` offset that it reaches."""
        replica = self._replica
        command = replica.control.first(0)
        if command is None:
            return replica.outcomes.take_all(), replica.position.control
        if command.offset >= self._cut_covers:
            self._cut_covers = replica.control.read_to[0]
            replica.check_topics()
            self._cut_ends = self._log.ends("outcomes", replica.position.outcomes)
        taken = replica.outcomes.take_through(command.timestamp_ms)
        reached = replica.outcomes.has_passed(self._cut_ends)
        return taken, command.offset + 1 if reached else replica.position.control

    def _finish_close(self) -> Iterator[None]:
        """Takes a close from wherever it stands to its end. Each part is one transaction."""
        replica, started_s = self._replica, self._clock()
        if (closing := replica.closing) is None:
            return
        period = closing.close.period
        if self._entries and replica.shard.experiment.shards > 1:  # Else it went with the step we replayed.
            self._entries += journal.ballot_pieces(period, closing.ballot)
            self._commit()
        if replica.decided != period:
            yield from self._publish(replica.decide(closing))
            self._entries.append(journal.Decided(period, replica.tally))
            self._commit()
        if self.number == 0:
            yield from self._publish(replica.summarise(closing))
            self._entries.append(journal.Summarised(period))
            self._commit()
        self._gauges.close_duration_s = seconds = self._clock() - started_s
        self._logger.info(
            "Closed a period.", period=period, responded=replica.tally.responded, seconds=round(seconds, 3)
        )

    def _publish(self, batches: Iterable[Outputs]) -> Iterator[None]:
        for outputs in batches:
            for output in outputs:
                for messages in output.encode():
                    self._writer.publish(output.topic, messages)
                    self._published = True
                    yield
            yield

    def _commit_if_due(self, caught_up: bool) -> None:
        if (caught_up and self._published) or self._clock() >= self._committed_s + COMMIT_EVERY_S:
            self._commit()

    def _commit(self) -> None:
        if self._entries:
            self._replica.position.journal = self._writer.commit(list(map(journal.pack, self._entries)))
            self._entries, self._published, self._committed_s = [], False, self._clock()
            self._gauges.state = _snapshot(self._replica.shard.state)

    def _checkpoint(self, every_s: float, under_load: bool = False) -> None:
        if self._checkpoints.is_due(every_s, under_load):
            self._commit()
            replica, population = self._replica, self._replica.shard.population
            replica.position.peers = replica.peers.offsets
            keys, duration_s = len(population) + len(population.tombstones), self._gauges.close_duration_s
            header = Header(replica.position, replica.shard.state, keys, self._clock(), duration_s)
            self._checkpoints.save(replica.shard, header)
            self._writer.note_progress(replica.position.outcomes)
        self._gauges.unsaved_since_s = self._checkpoints.unsaved_since_s

    def _audit(self) -> None:
        """A recreated topic can stall a consumer in silence, and nothing announces a new partition."""
        self._replica.check_topics()
        offsets, self._audited_s = self._replica.position.outcomes, self._clock()
        self._audited_ends = self._log.ends("outcomes", offsets)
        self._control_end = self._log.ends("control", [0])  # One question then serves a whole backlog.
        lag = sum(max(0, end - offsets[p]) for p, end in self._audited_ends.items())
        self._gauges.lag_records = lag
        self._gauges.lag_s = (
            max(0.0, self._audited_s - self._newest_ms / 1000) if lag and self._newest_ms else 0.0
        )


def _snapshot(state: ShardState) -> ShardState:
    """Shallow, because the core replaces a standing's lists and dicts and never changes them in place."""
    snapshot = copy(state)
    snapshot.timeline = copy(state.timeline)
    return snapshot
