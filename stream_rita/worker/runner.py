"""Runs one shard: fence the last owner, recover, and then step until told to stop."""

import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from dataclasses import dataclass

import structlog

from stream_rita.backends.inbox import WAIT_S
from stream_rita.backends.ports import Log, Stamp, Store
from stream_rita.core.events.commands import Settings
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.formats import journal
from stream_rita.core.formats.header import Header
from stream_rita.core.formats.history import History
from stream_rita.core.formats.outputs import Decisions
from stream_rita.core.formats.packing import RULES_VERSION, pack
from stream_rita.core.state.counts import ShardState
from stream_rita.replica.close import Phase, Progress, digest_of
from stream_rita.replica.loading import Loaded, load
from stream_rita.replica.replica import Replica
from stream_rita.replica.waits import Wait, Waiting, for_transaction
from stream_rita.worker import upgrade
from stream_rita.worker.checkpoints import Checkpoints
from stream_rita.worker.snapshots import Snapshots
from stream_rita.worker.steps import StepCutter
from stream_rita.worker.waits import Waits

LINGER_S = 0.01  # How long a step gathers outcomes once it has caught up.
IDLE_LINGER_S, IDLE_AFTER_S = 0.1, 2.0  # Waking less often keeps an idle worker cheap.
COMMIT_EVERY_S = 0.5  # Unless it has caught up and has something to publish, which goes at once.
CHECKPOINT_EVERY_S = 5.0
QUIET_CHECKPOINT_EVERY_S = 0.5
AUDIT_EVERY_S = 2.0
LONGEST_TRANSACTION_S = 2.0  # In a close of several experiments. One experiment's is never split.
_TELL_EVERY_S = 5.0
_BACKLOG = 5_000  # A step of this many events has probably left more behind.

logger = structlog.get_logger()


@dataclass
class Gauges:
    """What other threads may read of a live shard."""

    state: ShardState  # As last committed.
    close_duration_s: float | None
    lag_records: int = 0
    lag_s: float = 0.0
    unsaved_since_s: float | None = None  # When memory first differed from Redis.
    recovery_point_s: float | None = None
    snapshot_duration_s: float = 0.0


class Runner:
    """Holds a shard's replica, its transactional writer, and the journal entries that are not yet committed.

    After any exception the runner is spent: its memory is dropped, and a new one recovers.
    """

    def __init__(
        self,
        log: Log,
        store: Store,
        first_settings: Settings,
        number: int,
        executor: Executor,
        clock: Callable[[], float] = time.time,
        skip_lost: bool = False,
    ) -> None:
        self._log, self._store, self._first_settings, self.number = log, store, first_settings, number
        self._executor, self._clock, self._skip_lost = executor, clock, skip_lost
        self.stopping = False  # Set it, and `run` ends after this step, a checkpoint and a snapshot.
        self.retention_s: float | None = None  # That of `.outcomes`. The worker keeps it up to date.
        self.gauges: Gauges | None = None  # None until it is live.
        self._logger = logger.bind(shard=number)
        self.waits = Waits(self._logger, clock)
        self._entries: list[journal.Entry] = []
        self._published = self._commanded = False
        self._committed_s = self._audited_s = self._told_s = self._stepped_s = clock()
        self._newest_ms = 0  # The timestamp of the newest outcome applied.

    def run(self) -> Generator[None, None, None]:
        """Yields after each piece of work and each wait, so that its driver can stop or interleave it."""
        with ExitStack() as resources, closing(self._run(resources)) as work:
            for wait in work:
                self.waits.note("shard", wait)
                if self.gauges and self._clock() >= self._audited_s + AUDIT_EVERY_S:
                    self._audit()
                yield

    def _run(self, resources: ExitStack) -> Waiting[None]:
        # Fencing comes first: from here on, nobody else can add to the journal.
        self._writer = resources.enter_context(closing(self._log.writer(self.number)))
        loaded = yield from load(self._log, self._store, self._first_settings, self.number)
        self._replica = resources.enter_context(closing(Replica(self._log, loaded, self._skip_lost)))
        yield from self._recover(loaded)
        yield from self._go_live(loaded)
        yield from self._finish_close()
        while not self.stopping:
            yield from self._step()
        self._commit()
        while self._checkpoints.unsaved_since_s is not None and not self._checkpoints.trouble:
            self._checkpoint(every_s=0)
            self._replica.control.fill(WAIT_S)
            yield None
        if self.retention_s and self._snapshots.is_behind:  # Its input may expire before a worker is back.
            yield from self._snapshot()

    def _recover(self, loaded: Loaded) -> Waiting[None]:
        shard = self._replica.shard
        # After a crash the checkpoint can be one close behind, and lookups may go on using it. If it is
        # further behind, they must stop, because it would give them old arms.
        stored, seen, withdrawn = shard.timeline.lifecycles, None, False
        for progress in upgrade.recover_and_compare(self._replica):
            if (
                seen is not (seen := shard.timeline.lifecycles)
                and not withdrawn
                and not (loaded.stamp and _is_close_behind(stored, seen))
            ):
                self._store.withdraw()
                withdrawn = True
            self._tell("Recovering from Kafka.", events=shard.state.records)
            yield progress if isinstance(progress, Wait) else None
        if self._replica.rules < RULES_VERSION:
            for progress in upgrade.wait_for_other_shards(self._replica, self._store, self._first_settings):
                self._tell("Checking that every shard can be upgraded.")
                yield progress if isinstance(progress, Wait) else None

    def _go_live(self, loaded: Loaded) -> Waiting[None]:
        replica, shard = self._replica, self._replica.shard
        self._gauges = Gauges(shard.state.copied(), loaded.header.close_duration_s)
        self._snapshots = Snapshots(replica, loaded.trailer, self._clock)
        # Only the true owner can commit this, so Redis uses its offset to refuse earlier owners.
        self._commit_opened()
        stamp = Stamp(replica.position.topic_ids["journal"], replica.position.journal, 0)
        self._checkpoints = Checkpoints(self._store, self._executor, self._clock, stamp, loaded.stamp)
        if replica.rules < RULES_VERSION:
            yield from self._upgrade()
        if replica.skipped:
            self._logger.warning("Going on without outcomes that aged out unread.", offsets=replica.skipped)
            yield from self._finish_close()
            yield from self._snapshot()  # So that no later recovery needs them.
        self._cutter = StepCutter(replica, self._clock)
        self._snapshots.note_topic(replica.check_topics()["snapshots"].id)
        self.gauges = self._gauges
        self._logger.info("Live.", individuals=len(shard.population))

    def _upgrade(self) -> Waiting[None]:
        """The snapshot comes last and marks it as done. If it is interrupted, the next owner starts again."""
        yield from self._finish_close()
        upgrade.upgrade_state(self._replica)
        upgrade.clear_history(self._replica, self._commit_opened)

        def on_read(done: int, total: int) -> None:
            if self._tell("Building the history from the decisions.", done=done, of=total):
                self._commit_opened()  # No transaction may last as long as all of it can.

        for progress in upgrade.history_from_decisions(self._replica, on_read):
            if isinstance(progress, History):
                self._writer.append("history", progress.encode())
            yield progress if isinstance(progress, Wait) else None
        self._commit_opened()
        self._replica.rules = RULES_VERSION
        yield from self._snapshot()
        self._logger.info("Upgraded from format 1.")

    def _step(self) -> Waiting[None]:
        replica, cutter = self._replica, self._cutter

        # 1. Read.
        idle_s = self._clock() - self._stepped_s
        for wait in cutter.read(
            0 if self._commanded else IDLE_LINGER_S if idle_s > IDLE_AFTER_S else LINGER_S
        ):
            self._commit_if_due(caught_up=False)
            yield wait

        # 2. Apply what can be applied, and finish any close that it begins.
        (step, taken), events_before = cutter.cut(), replica.shard.state.records
        self._commanded = step.control != replica.position.control
        if self._commanded and self._checkpoints.is_writing and cutter.has_boundary:
            yield from self._let_checkpoint_end()
        if moved := bool(step.outcomes) or self._commanded:
            newest = (int(records.timestamps_ms[-1]) for records in taken.values())
            self._newest_ms = max([self._newest_ms, *newest])
            outputs = replica.apply(step, taken)
            step.digest = digest_of(outputs)
            self._entries.append(step)
            del taken
            while outputs:
                yield from self._publish(outputs.pop(0))
            yield from self._finish_close()
            self._checkpoints.note_change(urgent=self._commanded and not cutter.has_command)
            self._stepped_s = self._clock()

        # 3. Commit what was published together with the journal entries that explain it.
        applied = replica.shard.state.records - events_before
        self._commit_if_due(caught_up=applied < _BACKLOG and not cutter.has_command)

        # 4. Keep up with Redis, the snapshot and the other shards.
        self._checkpoint(
            CHECKPOINT_EVERY_S if cutter.arrived else QUIET_CHECKPOINT_EVERY_S, cutter.arrived > 0
        )
        idle_s = self._clock() - self._stepped_s
        # Redis goes first. A checkpoint that misses a command of the snapshot would have to be written anew.
        if not self._checkpoints.is_writing and self._snapshots.is_due(idle_s, self.retention_s):
            yield from self._snapshot()
        self._snapshots.trim_if_due()
        replica.peers.skim()
        yield for_transaction("outcomes") if cutter.has_command and not moved else None

    def _let_checkpoint_end(self) -> Iterator[Wait]:
        """A close would have to copy every member that a write still reads, which can double the memory."""
        self._commit()
        while self._checkpoints.is_worth_waiting_for():
            self._replica.control.fill(WAIT_S)
            yield Wait("redis", "A close is waiting for a checkpoint to reach Redis.")

    def _finish_close(self) -> Waiting[None]:
        """Takes any close from the phase that it is in to its end."""
        if (close := self._replica.close_in_progress) is None:
            return
        started_s = self._clock()
        while (phase := close.phase) != Phase.DONE:
            for progress in close.advance():
                if isinstance(progress, Wait):  # The other shard may be waiting for this transaction.
                    self._commit()
                yield from self._publish(progress)
            self._entries += close.entries
            if close.phase != phase or self._clock() >= self._committed_s + LONGEST_TRANSACTION_S:
                self._commit()
        self._replica.close_in_progress = None
        self._gauges.close_duration_s = seconds = self._clock() - started_s
        for closed in close.closings:
            experiment, period, *_ = closed.close
            self._logger.info(
                "Closed a period.",
                experiment=experiment,
                period=period,
                responded=closed.tally.responded,
                seconds=round(seconds, 3),
            )

    def _publish(self, progress: Progress) -> Iterator[Wait | None]:
        if progress is None or isinstance(progress, Wait):
            yield progress
            return
        history = progress.history if isinstance(progress, Decisions) else progress
        # An upgrade builds the history afterwards, from what was published.
        if isinstance(history, History) and self._replica.rules == RULES_VERSION:
            self._writer.append("history", history.encode())
        if not isinstance(progress, History):
            for messages in progress.encode():
                self._writer.publish(progress.topic, messages)
                self._published = True
                yield None

    def _commit_if_due(self, caught_up: bool) -> None:
        if (caught_up and self._published) or self._clock() >= self._committed_s + COMMIT_EVERY_S:
            self._commit()

    def _commit_opened(self) -> None:
        position = self._replica.position
        self._entries.append(
            journal.Opened(position.topic_ids, position.outcomes, position.control, RULES_VERSION)
        )
        self._commit()

    def _commit(self) -> None:
        if self._entries:
            self._replica.position.journal = self._writer.commit(list(map(pack, self._entries)))
            self._entries, self._published, self._committed_s = [], False, self._clock()
            self._gauges.state = self._replica.shard.state.copied()

    def _header(self) -> Header:
        """Commits first, because a header describes only what is committed."""
        self._commit()
        replica = self._replica
        replica.position.peers = replica.peers.offsets
        keys, duration_s = replica.shard.keys, self._gauges.close_duration_s
        return Header(replica.position, replica.shard.state, keys, self._clock(), duration_s, RULES_VERSION)

    def _checkpoint(self, every_s: float, under_load: bool = False) -> None:
        if self._checkpoints.is_due(every_s, under_load):
            self._checkpoints.save(self._replica.shard, self._header())
            self._writer.note_progress(self._replica.position.outcomes)
        self._gauges.unsaved_since_s = self._checkpoints.unsaved_since_s

    def _snapshot(self) -> Waiting[None]:
        yield from self._snapshots.write(self._writer, self._header(), self._gauges.lag_s)
        self._gauges.snapshot_duration_s = self._snapshots.duration_s
        self._logger.info("Wrote a snapshot.", seconds=round(self._snapshots.duration_s, 3))

    def _audit(self) -> None:
        """A recreated topic can stall a consumer in silence, and nothing announces a new partition."""
        self._snapshots.note_topic(self._replica.check_topics()["snapshots"].id)
        gauges, self._audited_s = self._gauges, self._clock()
        gauges.lag_records = self._cutter.lag()
        behind = gauges.lag_records and self._newest_ms
        gauges.lag_s = max(0.0, self._audited_s - self._newest_ms / 1000) if behind else 0.0
        gauges.recovery_point_s = self._snapshots.recovery_point_s
        for reason, trouble in (("redis", self._checkpoints.trouble), ("trim", self._snapshots.trouble)):
            self.waits.note(reason, Wait(reason, trouble) if trouble else None)

    def _tell(self, doing: str, **figures: int) -> bool:
        """Logs progress every few seconds, and says whether it did."""
        if due := self._clock() > self._told_s + _TELL_EVERY_S:
            self._told_s = self._clock()
            self._logger.info(doing, **figures)
        return due


def _is_close_behind(stored: dict[str, Lifecycle], now: dict[str, Lifecycle]) -> bool:
    return all(
        each.period <= (stored[name].period if name in stored else 1) + 1 for name, each in now.items()
    )
