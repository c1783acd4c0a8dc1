"""A shard tied to its inputs. A live worker, a recovering one and `verify` all advance it the same way."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing

import structlog

from stream_rita.backends.inbox import WAIT_S, Inbox, Taken, read_batches
from stream_rita.backends.ports import Log
from stream_rita.core.closing.close import Closing
from stream_rita.core.closing.summary import Summary
from stream_rita.core.formats import journal
from stream_rita.core.formats.checkpoint import Position
from stream_rita.core.formats.outputs import Decisions, Rejections
from stream_rita.core.records import Records
from stream_rita.core.shard import Shard
from stream_rita.replica import continuity
from stream_rita.replica.peers import Peers, Waiting

Outputs = list[Decisions | Rejections | Summary]
logger = structlog.get_logger()


class Replica:
    """Its generators yield what there is to publish, and an empty list each time they wait."""

    def __init__(self, log: Log, shard: Shard, position: Position) -> None:
        """A position without topic ids is the start of the journal."""
        self.log, self.shard, self.position = log, shard, position
        self.closing: Closing | None = None
        self.decided = 0  # The last period decided here, whose counts are in `tally`.
        self._resources, self._opened = ExitStack(), False

    def close(self) -> None:
        self._resources.close()

    def replay(self, until: int | None = None) -> Iterator[Outputs]:
        """Repeats the journal's entries up to this offset, or as far as it reaches now. It can be resumed."""
        log, number, experiment = self.log, self.shard.number, self.shard.experiment
        topics = continuity.current_topics(log, experiment, self.position.topic_ids)
        continuity.check_reach(log, experiment, "journal", {number: self.position.journal})
        if self.position.topic_ids and not self._opened:
            self._open_inputs()
        ends = log.ends("journal", [number]) if until is None else {number: until}
        for records in read_batches(log, "journal", {number: self.position.journal}, ends):
            for record in records.rows():
                entry = journal.unpack_entry(record.value)
                if isinstance(entry, journal.Opened) and not self.position.topic_ids:
                    continuity.check_ids(experiment, topics, entry.topic_ids)
                    self.position = Position(0, entry.control, entry.outcomes, {}, entry.topic_ids)
                    self._open_inputs()
                yield from self._repeat(entry)
            yield []
        if not self.position.topic_ids:
            continuity.check_fresh_start(log, experiment, topics)
            partitions = range(number, topics["outcomes"].partitions, experiment.shards)
            self.position = continuity.first_position(log, topics, partitions)
            self._open_inputs()
        self.position.journal = ends[number]

    def check_topics(self) -> None:
        """Also starts reading any partitions that were added."""
        experiment = self.shard.experiment
        topics = continuity.current_topics(self.log, experiment, self.position.topic_ids)
        self._follow(range(self.shard.number, topics["outcomes"].partitions, experiment.shards))

    def apply(self, step: journal.Step, outcomes: Taken) -> Outputs:
        """Applies a step whose outcomes are these, and whose command, if any, has been read."""
        outputs: Outputs = [*self.shard.take_outcomes(Records.merge([outcomes[p] for p in sorted(outcomes)]))]
        for commands in self.control.take_below({0: step.control}).values():
            for command in commands.rows():
                result = self.shard.take_command(command)
                if isinstance(result, Closing):
                    self.closing = result
                else:
                    outputs += result
        self.position.outcomes |= step.outcomes
        self.position.control = step.control
        return outputs

    def decide(self, closing: Closing) -> Iterator[Outputs]:
        ballots = yield from self.peers.ballots(closing.close.period)
        decisions, self.tally = closing.decide([closing.ballot, *ballots])
        self.closing = closing if self.shard.number == 0 else None  # Only shard 0 has anything left to do.
        self.decided = closing.close.period
        yield [*decisions]

    def summarise(self, closing: Closing) -> Iterator[Outputs]:
        tallies = yield from self.peers.tallies(closing.close.period)
        self.closing = None
        yield [closing.summarise([self.tally, *tallies])]

    def _open_inputs(self) -> None:
        log, position, experiment = self.log, self.position, self.shard.experiment
        continuity.check_reach(log, experiment, "control", {0: position.control})
        continuity.check_reach(log, experiment, "outcomes", position.outcomes)
        others = [shard for shard in range(experiment.shards) if shard != self.shard.number]
        # Old steps of a peer may age out harmlessly. `Peers` notices if a ballot went with them.
        peers = {
            s: max(start, position.peers.get(s, 0)) for s, start in log.starts("journal", others).items()
        }
        keep = self._resources.enter_context
        self.control = keep(closing(Inbox(log.reader("control"), {0: position.control})))
        self.outcomes = keep(closing(Inbox(log.reader("outcomes"), position.outcomes)))
        self.peers = keep(closing(Peers(log, peers, keep_tallies=self.shard.number == 0)))
        self._opened = True
        self.check_topics()

    def _follow(self, partitions: Iterable[int]) -> None:
        for partition in partitions:
            if partition not in self.position.outcomes:
                self.position.outcomes[partition] = 0
                self.outcomes.follow(partition, 0)

    def _repeat(self, entry: journal.Entry) -> Iterator[Outputs]:
        if isinstance(entry, journal.Step):
            outcomes = yield from self._read_step(entry)
            yield self.apply(entry, outcomes)
        elif isinstance(entry, journal.Decided) and self.closing:
            yield from self.decide(self.closing)
            if self.tally != entry.tally:
                logger.error(
                    "Replay differs from the journal. Run `stream-rita verify`.", period=entry.period
                )
        elif isinstance(entry, journal.Summarised) and self.closing:
            yield from self.summarise(self.closing)

    def _read_step(self, step: journal.Step) -> Waiting[Taken]:
        parts: dict[int, list[Records]] = defaultdict(list)
        self._follow(step.outcomes)  # Its writer may have seen a new partition before we did.
        while True:
            for partition, records in self.outcomes.take_below(step.outcomes).items():
                parts[partition].append(records)
            if not self.outcomes.has_read(step.outcomes):
                self.outcomes.fill(WAIT_S)
            elif self.control.has_read({0: step.control}):
                return {partition: Records.join(pieces) for partition, pieces in parts.items()}
            else:
                self.control.fill(WAIT_S)
            yield []
