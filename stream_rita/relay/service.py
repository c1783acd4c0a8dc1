"""The relay process: copies the mapped fields of an app's events to `.outcomes`, exactly once."""

import time
from contextlib import closing
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from stream_rita.backends.connection import Connection
from stream_rita.backends.kafka import KafkaLog, Membership
from stream_rita.backends.kafka.ranges import Offsets, open_reader
from stream_rita.backends.kafka.reading import KafkaReader
from stream_rita.backends.kafka.relay_position import (
    GROUP,
    Bookmark,
    Counts,
    Position,
    create_bookmarks,
    read_position,
    write_bookmarks,
)
from stream_rita.backends.kafka.relaying import RelayPublisher
from stream_rita.backends.ports import TopicInfo
from stream_rita.backends.topic_ids import same_topic
from stream_rita.config import Config
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.decoding import vocabulary_of
from stream_rita.core.mapping.mapper import Mapper
from stream_rita.core.mapping.source import Source
from stream_rita.core.words import counted_noun
from stream_rita.relay.bookmarks import first_bookmarks
from stream_rita.relay.formats import Format
from stream_rita.relay.mapping import mapping_in_force
from stream_rita.relay.source import describe_source
from stream_rita.relay.writer import Output
from stream_rita.runtime.retrying import Service

STUCK_AFTER_S = 300.0  # Longer than the calls of one transaction may take.
# So few records at a time that their objects stay in the processor's cache, which nearly doubles the rate.
# Each read makes a batch for every partition of `.outcomes`, and those must not be tiny either.
_READ_RECORDS, _READ_FOR_EACH_PARTITION = 1_000, 80
_GATHERING_S, _LONGEST_GATHERING_S = 0.1, 1.0
_BACKLOG = 10_000  # Offsets.
_MOST_GATHERED_BYTES = 32 * 1024 * 1024
_IDLE_CHECK_EVERY_S = 1.0

logger = structlog.get_logger()


class _Session(NamedTuple):
    """What lasts for one membership of the group, which is under one mapping."""

    connection: Connection
    source: Source
    mapper: Mapper
    group: Membership
    publisher: RelayPublisher


class _MappingChanged(Exception):
    pass


class Relay(Service):
    """Holds the counts of this process. The relay's position is in Kafka alone."""

    def __init__(self, config: Config, skip_lost: bool = False) -> None:
        super().__init__()
        self.config = config
        self.counts = Counts()
        self.lost_offsets = self.partitions = self.lag = 0
        self._format, self._skip_lost = Format(config), skip_lost
        self._ready = False
        self._is_starting = True

    def is_ready(self) -> bool:
        """In the group, and reading or standing by. From the first time it is, no event is missed."""
        return self._ready

    def is_healthy(self) -> bool:
        return time.monotonic() - self._beat_s < STUCK_AFTER_S

    def _serve(self) -> None:
        """One membership. A failure or a new mapping ends it, and the next starts from what was committed."""
        connection = Connection(self.config)
        mapper = mapping_in_force(connection, self._is_starting)
        source, log = mapper.source, connection.log
        # A source that goes missing later may be back, because the app can make it again.
        describe_source(log, source.topic, RitaError if self._is_starting else Unavailable)
        self._is_starting = False
        create_bookmarks(log, self.config)
        with (
            closing(Membership(log.clients, GROUP, source.topic, eager=True)) as group,
            closing(RelayPublisher(log, group.consumer)) as publisher,
        ):
            session = _Session(connection, source, mapper, group, publisher)
            try:
                while not self.stopping.is_set():
                    self._beat_s = time.monotonic()
                    group.poll(0.05)
                    if group.generation is not None:
                        self._serve_generation(session)
            except _MappingChanged:
                logger.info("The mapping, the metrics or the experiments have changed.")

    def _serve_generation(self, session: _Session) -> None:
        log, topic, group = session.connection.log, session.source.topic, session.group
        generation, share = group.generation, sorted(group.partitions)
        found = describe_source(log, topic, Unavailable)
        session.publisher.take_over(topic, share)
        position = read_position(log, topic)
        if not position:
            if 0 in share:  # One relay decides for all of them, and the others look again.
                self._begin(session, found, generation)
            return
        # A partition with no bookmark was added after the relay began, so it is read from its start.
        wanted = {p: position[p].next_offset(found) if p in position else 0 for p in share}
        ours = {
            p: Bookmark(topic, found.id, p, offset, position[p].counts if p in position else Counts())
            for p, offset in self._readable(log, topic, wanted).items()
        }
        # Stored at once, in case only one of the position's two copies was there.
        self._commit_position(session, found, list(ours.values()))
        logger.info("Relaying." if share else "Standing by.", topic=topic, partitions=share)
        try:
            self.partitions, self._ready = len(share), True
            self._copy(session, found, ours, generation)
        finally:
            self.partitions, self.lag, self._ready = 0, 0, False

    def _begin(self, session: _Session, found: TopicInfo, generation: object) -> None:
        def keep_alive() -> None:
            self._beat_s = time.monotonic()
            session.group.poll(0)
            if self.stopping.is_set():
                raise Unavailable("Stopped while looking for the relay's last position.")

        log, timeline = session.connection.log, session.connection.timeline()
        period_began_s = min(
            (max(each.boundary_s or 0, each.began_s or timeline.began_s or 0) for each in timeline.live),
            default=0,
        )
        bookmarks = first_bookmarks(log, session.source.topic, found, period_began_s, keep_alive)
        if session.group.generation is generation:  # Otherwise another relay may have decided meanwhile.
            self._commit_position(session, found, bookmarks)

    def _copy(self, session: _Session, found: TopicInfo, ours: Position, generation: object) -> None:
        """Copies events for as long as this generation lasts."""
        starts, checked_s = {p: bookmark.offset for p, bookmark in ours.items()}, time.monotonic()
        with closing(open_reader(session.connection.log, session.source.topic, starts)) as reader:
            while session.group.generation is generation and not self.stopping.is_set():
                self._beat_s = time.monotonic()
                output = self._gather(session, reader)
                moved = [
                    replace(ours[p], offset=at) for p, at in reader.positions().items() if at > ours[p].offset
                ]
                if moved:
                    self._commit(session, found, output, ours, moved)
                    ours |= {bookmark.partition: bookmark for bookmark in moved}
                    checked_s = self._beat_s
                elif self._beat_s > checked_s + _IDLE_CHECK_EVERY_S:
                    self._check(session, found)
                    checked_s = self._beat_s
                self.lag = reader.lag()
                session.group.poll(0)

    def _gather(self, session: _Session, reader: KafkaReader) -> Output:
        """Reads for a moment, or for longer while there is a backlog, because a commit is slow."""
        output, began_s = Output(session.publisher), time.monotonic()
        most = max(_READ_RECORDS, _READ_FOR_EACH_PARTITION * session.publisher.outcome_partitions)
        until_s = began_s + _GATHERING_S
        while (left_s := until_s - time.monotonic()) > 0 and output.size_bytes < _MOST_GATHERED_BYTES:
            if messages := reader.messages(left_s, most):
                output.add(messages, self._format.map(session.mapper, messages))
            if (
                until_s < (now_s := time.monotonic()) < began_s + _LONGEST_GATHERING_S
                and reader.lag() > _BACKLOG
            ):
                until_s = now_s + _GATHERING_S
        return output

    def _commit(
        self, session: _Session, found: TopicInfo, output: Output, ours: Position, moved: list[Bookmark]
    ) -> None:
        """Adds the output's counts to the first of `moved`."""
        moved[0] = replace(moved[0], counts=moved[0].counts + output.counts)
        output.write()
        self._write_position(session, found, moved)
        session.publisher.commit_batch(ours, moved)
        for reason, detail in output.examples.items():
            if reason not in self.counts.rejections:
                logger.warning("Rejecting events. Only one of each kind is logged.", detail=detail)
        self.counts += output.counts

    def _commit_position(self, session: _Session, found: TopicInfo, bookmarks: list[Bookmark]) -> None:
        if bookmarks:
            self._write_position(session, found, bookmarks)
            session.publisher.commit_position(bookmarks)

    def _write_position(self, session: _Session, found: TopicInfo, bookmarks: list[Bookmark]) -> None:
        write_bookmarks(session.publisher, bookmarks)
        session.publisher.flush()
        # The brokers have dated the outcomes by now. If the mapping still holds, they come before the
        # boundary that changes it, so no period mixes two mappings.
        self._check(session, found)

    def _check(self, session: _Session, found: TopicInfo) -> None:
        timeline = session.connection.timeline()
        if not session.mapper.is_for(vocabulary_of(timeline), timeline.source):
            raise _MappingChanged
        if not same_topic(
            describe_source(session.connection.log, session.source.topic, Unavailable).id, found.id
        ):
            raise Unavailable(f"{session.source.topic} was deleted and made again.")

    def _readable(self, log: KafkaLog, topic: str, wanted: Offsets) -> Offsets:
        """Refuses to pass over records that aged out unread, unless the operator has allowed it."""
        starts, ends = log.offsets(topic, wanted, "start"), log.offsets(topic, wanted, "end")
        readable = {p: min(max(offset, starts[p]), ends[p]) for p, offset in wanted.items()}
        if lost := {p: abs(readable[p] - offset) for p, offset in wanted.items() if readable[p] != offset}:
            what = (
                f"{topic} no longer holds the relay's position: {counted_noun(sum(lost.values()), 'offset')} "
                f"of partitions {sorted(lost)} aged out unread, or were truncated."
            )
            if not self._skip_lost:
                raise RitaError(f"{what} To go on without them, run `stream-rita relay --skip-lost` once.")
            logger.warning(f"{what} Going on without them.")
            self.lost_offsets += sum(lost.values())
        return readable
