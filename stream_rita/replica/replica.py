"""A shard tied to its inputs. A live worker, a recovering one and `verify` all advance it the same way."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager

from stream_rita.backends.inbox import WAIT_S, Inbox, Taken, read_batches
from stream_rita.backends.ports import Log, TopicInfo
from stream_rita.backends.snapshots import latest_trailer
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.formats import journal
from stream_rita.core.formats.header import Position
from stream_rita.core.formats.packing import RULES_VERSION
from stream_rita.core.records import Records, Topic
from stream_rita.core.shard import Output
from stream_rita.replica import continuity
from stream_rita.replica.close import CloseInProgress, Phase, Progress, digest_of
from stream_rita.replica.loading import Loaded
from stream_rita.replica.peers import Peers
from stream_rita.replica.waits import Waiting, for_transaction


class Unreproducible(RitaError):
    """Repeating the journal gave other decisions than were published."""


class Replica:
    """Holds a shard, its position in each input, the readers of those inputs, and any close in progress."""

    def __init__(self, log: Log, loaded: Loaded, skip_lost: bool = False) -> None:
        """With `skip_lost`, it passes over outcomes that aged out before any worker read them."""
        self.log, self.shard, self.position = log, loaded.shard, loaded.header.position
        self.rules = loaded.header.rules  # The version under which the published decisions were made.
        self.close_in_progress: CloseInProgress | None = None
        self.steps_repeated, self._loaded_at = 0, self.position.journal
        self.skipped: dict[int, int] = {}  # How many offsets of each partition `skip_lost` passed over.
        self._skip_lost, self._resources, self._opened = skip_lost, ExitStack(), False

    def close(self) -> None:
        self._resources.close()

    def recover(self, until: int | None = None) -> Iterator[Progress]:
        """Repeats the journal up to this offset, or as far as it reaches now. It can be called again.

        It yields what the entries published, and raises Unreproducible if their digests say otherwise.
        """
        with self._unless_covered():
            yield from self._recover(until)

    @contextmanager
    def _unless_covered(self) -> Iterator[None]:
        """Records may go at any time once a snapshot covers them. The next attempt starts from that."""
        try:
            yield
        except continuity.Gone:
            trailer = latest_trailer(self.log, self.shard.number)
            if trailer and trailer.header.position.journal > self._loaded_at:
                raise Unavailable("Records expired while they were read. Try again.") from None
            raise

    def _recover(self, until: int | None) -> Iterator[Progress]:
        log, number, project = self.log, self.shard.number, self.shard.project
        topics = continuity.current_topics(log, project, self.position.topic_ids)
        continuity.check_reach(log, project, "journal", {number: self.position.journal})
        if self.position.topic_ids and not self._opened:
            self._open_inputs()
        ends = log.ends("journal", [number]) if until is None else {number: until}
        for records in read_batches(log, "journal", {number: self.position.journal}, ends):
            for record in records.rows():
                entry = journal.unpack_entry(record.value)
                if not self.position.topic_ids:
                    self._begin_with(entry, topics)
                yield from self._repeat(entry)
            yield None if len(records) else for_transaction("journal")
        if not self.position.topic_ids:
            continuity.check_fresh_start(log, project, topics)
            partitions = range(number, topics["outcomes"].partitions, project.shards)
            self.position = continuity.first_position(log, topics, partitions)
            self._open_inputs()
        self.position.journal = max(self.position.journal, ends[number])

    def check_topics(self) -> dict[Topic, TopicInfo]:
        """Also starts reading any partitions that were added."""
        project = self.shard.project
        topics = continuity.current_topics(self.log, project, self.position.topic_ids)
        if "snapshots" not in topics:
            raise Unavailable(f"{project.name}.snapshots was deleted. A worker makes it again as it starts.")
        with self._unless_covered():
            self._follow(range(self.shard.number, topics["outcomes"].partitions, project.shards))
        return topics

    def apply(self, step: journal.Step, outcomes: Taken) -> list[Output]:
        """Applies a step whose outcomes are these, and whose command, if any, has been read."""
        parts = [outcomes[partition] for partition in sorted(outcomes)]
        if step.latest_ms is not None:
            parts = [part.capped(step.latest_ms) for part in parts]
        outputs = self.shard.take_outcomes(Records.merge(parts))
        for commands in self.control.take_below({0: step.control}).values():
            for command in commands.rows():
                caused, closings = self.shard.take_command(command, step.latest_ms)
                outputs += caused
                if closings:
                    self.close_in_progress = CloseInProgress(closings, self.shard, self.peers)
        self.position.outcomes |= step.outcomes
        self.position.control = step.control
        return outputs

    def _begin_with(self, entry: journal.Entry, topics: dict[Topic, TopicInfo]) -> None:
        if not isinstance(entry, journal.Opened):  # The project was restored from a backup.
            raise continuity.lost_snapshot(self.shard.project, self.shard.number)
        continuity.check_ids(self.shard.project, topics, entry.topic_ids)
        self.position, self.rules = (
            Position(0, entry.control, entry.outcomes, {}, entry.topic_ids),
            entry.rules,
        )
        self._open_inputs()

    def _open_inputs(self) -> None:
        log, position, project = self.log, self.position, self.shard.project
        continuity.check_reach(log, project, "control", {0: position.control})
        others = [shard for shard in range(project.shards) if shard != self.shard.number]
        # Old steps of a peer may be gone harmlessly. `Peers` notices if a ballot went with them.
        peers = {
            s: max(start, position.peers.get(s, 0)) for s, start in log.starts("journal", others).items()
        }
        keep = self._resources.enter_context
        self.control = keep(closing(Inbox(log.reader("control"), {0: position.control})))
        position.outcomes = self._readable(position.outcomes)
        self.outcomes = keep(closing(Inbox(log.reader("outcomes"), position.outcomes)))
        self.peers = keep(closing(Peers(log, peers, keep_tallies=self.shard.number == 0)))
        self._opened = True
        self.check_topics()

    def _follow(self, partitions: Iterable[int]) -> None:
        if added := [partition for partition in partitions if partition not in self.position.outcomes]:
            for partition, offset in self._readable(dict.fromkeys(added, 0)).items():
                self.position.outcomes[partition] = offset
                self.outcomes.follow(partition, offset)

    def _readable(self, offsets: dict[int, int]) -> dict[int, int]:
        if self._skip_lost:
            starts = self.log.starts("outcomes", offsets)
            self.skipped |= {p: starts[p] - offset for p, offset in offsets.items() if starts[p] > offset}
            offsets = {p: max(starts[p], offset) for p, offset in offsets.items()}
        continuity.check_reach(self.log, self.shard.project, "outcomes", offsets)
        return offsets

    def _repeat(self, entry: journal.Entry) -> Iterator[Progress]:
        match entry:
            case journal.Step():
                outputs = self.apply(entry, (yield from self._read_step(entry)))
                self.steps_repeated += 1
                yield from outputs
                if entry.digest not in (None, digest_of(outputs)):
                    raise self._unreproducible()
            case journal.BallotPiece(last=True) | journal.Decided() | journal.Summarised():
                yield from self._repeat_phase(entry)
            case journal.Opened() if entry.rules > RULES_VERSION:
                raise RitaError("A later release of stream-rita has run this project. Upgrade this one.")
            case journal.Snapshotted() if self.rules < RULES_VERSION:  # The rules changed at that snapshot.
                raise continuity.lost_snapshot(self.shard.project, self.shard.number)

    def _repeat_phase(self, entry: journal.Entry) -> Iterator[Progress]:
        if (close := self.close_in_progress) is None:
            raise self._unreproducible()
        yield from close.advance()
        if close.phase == Phase.DONE:
            self.close_in_progress = None
        if isinstance(entry, journal.Decided):
            ours = [each for each in close.entries if isinstance(each, journal.Decided)]
            # Format 1 wrote no digest.
            if entry not in (*ours, *(journal.Decided(each.period, each.tally) for each in ours)):
                raise self._unreproducible()

    def _unreproducible(self) -> Unreproducible:
        return Unreproducible(
            f"Recovering shard {self.shard.number} gives other decisions than were published, so nothing "
            "was written. Run the release that published them, on the same kind of processor, until it has "
            "checkpointed and stopped cleanly. If that release is this one, `stream-rita verify` names the "
            "first difference."
        )

    def _read_step(self, step: journal.Step) -> Waiting[Taken]:
        parts: dict[int, list[Records]] = defaultdict(list)
        self._follow(step.outcomes)  # Its writer may have seen a new partition before we did.
        if lost := self.skipped.keys() & step.outcomes.keys():  # A worker did read them, so they are needed.
            continuity.check_reach(
                self.log,
                self.shard.project,
                "outcomes",
                {p: self.position.outcomes[p] - self.skipped[p] for p in lost},
            )
        while True:
            for partition, records in self.outcomes.take_below(step.outcomes).items():
                parts[partition].append(records)
            if not self.outcomes.has_read(step.outcomes):
                yield None if self.outcomes.fill(WAIT_S) else for_transaction("outcomes")
            elif not self.control.has_read({0: step.control}):
                yield None if self.control.fill(WAIT_S) else for_transaction("control")
            else:
                return {partition: Records.join(pieces) for partition, pieces in parts.items()}
