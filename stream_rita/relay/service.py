"""The relay: copies the mapped fields of an app's events to `.outcomes`, exactly once."""

import time
import uuid
from collections.abc import Iterator
from contextlib import closing

import msgspec
import structlog
from confluent_kafka import Message
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stream_rita.backends.kafka import KafkaLog
from stream_rita.backends.ports import TopicInfo
from stream_rita.config import Config, SourceConfig
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.fields import Problem
from stream_rita.core.formats.outputs import Rejection
from stream_rita.core.mapping.mapper import Mapped, Mapper
from stream_rita.relay.source import MessageReader, Offsets, Source
from stream_rita.relay.transactions import Bookmark, RelayGroup, RelayWriter, read_bookmarks
from stream_rita.runtime.retrying import Service

STUCK_AFTER_S = 300.0  # Longer than the calls of one batch may take.
_BATCH_WAIT_S = 0.1
_AUDIT_EVERY_S = 5.0
HELP = {
    "relay_records": "Source records that this process has committed, by fate.",
    "relay_rejections": "Those that were rejected, by reason.",
    "relay_lost_offsets": "Offsets that aged out unread, and that --skip-lost passed over.",
    "relay_restarts": "Times this relay left the group after a failure, and tried again.",
    "relay_partitions": "Source partitions that this relay reads.",
    "relay_lag_records": "Offsets of those partitions not yet relayed.",
}

logger = structlog.get_logger()


def source_of(config: Config) -> SourceConfig:
    if config.source is None:
        raise RitaError(
            "The config has no [source] table. Add one, such as:\n"
            '  [source]\n  topic = "events"\n  fields = { individual = "userId", value = "result.correct" }'
        )
    return config.source


class Translator:
    """Maps Kafka's messages, in JSON or Avro."""

    def __init__(self, config: Config) -> None:
        source, self._avro = source_of(config), None
        self._mapper = Mapper(config.experiment, source.fields.paths, source.where)
        if source.schema_registry is not None:
            try:
                from stream_rita.relay.avro import AvroReader
            except ImportError:
                raise RitaError("Reading Avro needs an extra. Run: pip install 'stream-rita[avro]'") from None
            settings = {key: value.get_secret_value() for key, value in source.schema_registry.items()}
            self._avro = AvroReader(source.topic, settings)

    def map(self, messages: list[Message], as_worker: bool = False) -> Mapped:
        unreadable: dict[int, Problem] = {}
        if self._avro:
            payloads = self._avro.as_json(messages, unreadable)
        else:
            payloads = [message.value() or b"" for message in messages]
        mapped = self._mapper.map(payloads, [message.timestamp()[1] for message in messages], as_worker)
        mapped.problems.update(unreadable)
        return mapped


class Relay(Service, Collector):
    def __init__(self, config: Config, skip_lost: bool = False) -> None:
        super().__init__()
        self.config = config
        self._translator, self._skip_lost = Translator(config), skip_lost
        self._source = Source(KafkaLog(config), source_of(config).topic)
        # One for the process: after a failure, its next producer ends the transaction that the last left.
        self._instance = uuid.uuid4().hex
        self._ready = False
        self._fates = {"copied": 0, "skipped": 0, "rejected": 0}
        self._rejections: dict[str, int] = {}
        self._lost = self._partitions = self._lag = 0

    def is_ready(self) -> bool:
        """In the group and reading, or standing by. From the first time it is, nothing is missed."""
        return self._ready

    def is_healthy(self) -> bool:
        return time.monotonic() - self._beat_s < STUCK_AFTER_S

    def collect(self) -> Iterator[Metric]:
        experiment = self.config.experiment.name
        for name, label, counts in (
            ("relay_records", "fate", self._fates),
            ("relay_rejections", "reason", self._rejections),
        ):
            family = CounterMetricFamily(f"rita_{name}", HELP[name], labels=["experiment", label])
            for key, count in counts.copy().items():
                family.add_metric([experiment, key], count)
            yield family
        for kind, name, value in (
            (CounterMetricFamily, "relay_lost_offsets", self._lost),
            (CounterMetricFamily, "relay_restarts", self.restarts),
            (GaugeMetricFamily, "relay_partitions", self._partitions),
            (GaugeMetricFamily, "relay_lag_records", self._lag),
        ):
            single = kind(f"rita_{name}", HELP[name], labels=["experiment"])
            single.add_metric([experiment], value)
            yield single

    def _serve(self) -> None:
        """One membership. Any failure ends it, and the next starts from the committed offsets."""
        log, topic = self._source.log, self._source.describe()
        if len(log.describe(["outcomes", "rejected"])) < 2:
            raise Unavailable("The experiment's topics do not exist yet. Start `stream-rita worker`.")
        with closing(RelayGroup(log.clients, self._source.topic)) as group:
            if not group.committed(topic.partitions):
                group.begin_at(self._starting_point(topic))
            with closing(RelayWriter(log.clients, self._instance)) as writer:
                group.join()
                while not self.stopping.is_set():
                    self._beat_s = time.monotonic()
                    group.poll(0.05)
                    if group.share is not None:
                        self._relay_share(group, group.share, writer)

    def _starting_point(self, topic: TopicInfo) -> Offsets:
        """For a group with no offsets: it is new, they expired, or the source topic was made again."""
        ends = self._source.ends(topic.partitions)
        offsets, relayed_before, told_s = dict.fromkeys(ends, 0), False, time.monotonic()
        for bookmarks in read_bookmarks(self._source.log):
            self._beat_s = time.monotonic()
            if self.stopping.is_set():
                raise Unavailable("Stopped while looking for the relay's last position.")
            if self._beat_s > told_s + 5:
                told_s = self._beat_s
                logger.info("Searching the outcomes for the relay's last position.")
            for bookmark in (bookmark for bookmark in bookmarks if bookmark.topic == self._source.topic):
                relayed_before = True
                if bookmark.topic_id == topic.id:
                    offsets = {p: max(offset, bookmark.offsets.get(p, 0)) for p, offset in offsets.items()}
        if relayed_before:
            logger.warning("The group's offsets are gone. Resuming after the last outcomes relayed.")
            return offsets
        logger.info("Starting at the end of the source topic.", topic=self._source.topic)
        return ends

    def _relay_share(self, group: RelayGroup, share: list[int], writer: RelayWriter) -> None:
        """Runs for one generation of the group."""
        source, generation, topic = self._source, group.generation, self._source.describe()
        committed = group.committed(topic.partitions)
        if not committed:
            raise Unavailable("The relay's group has lost its offsets.")
        # A partition with no offset was added after the relay began, so none of it is history.
        wanted = {partition: committed.get(partition, 0) for partition in share}
        starts = self._readable(wanted, topic)
        logger.info("Relaying." if share else "Standing by.", partitions=share)
        audited_s = time.monotonic()
        try:
            with closing(MessageReader(source.log.clients, source.topic, starts)) as reader:
                self._partitions, self._ready = len(share), True
                while group.generation is generation and not self.stopping.is_set():
                    self._beat_s = time.monotonic()
                    messages = reader.read(_BATCH_WAIT_S)
                    moved = not reader.positions.items() <= committed.items()
                    if moved or self._beat_s > audited_s + _AUDIT_EVERY_S:
                        audited_s = self._beat_s
                        if source.describe().id != topic.id:
                            raise Unavailable(f"{source.topic} was deleted and made again.")
                    if moved:
                        committed |= reader.positions
                        bookmark = Bookmark(source.topic, topic.id, committed)
                        mapped = self._translator.map(messages)
                        rejections = _rejections(source.topic, messages, mapped.problems)
                        writer.commit(mapped, rejections, reader.positions, bookmark, generation)
                        self._count(len(messages), mapped)
                    self._lag = reader.lag()
                    group.poll(0)
        finally:
            self._partitions, self._lag, self._ready = 0, 0, False

    def _readable(self, wanted: Offsets, topic: TopicInfo) -> Offsets:
        starts, ends = self._source.starts(topic.partitions), self._source.ends(topic.partitions)
        readable = {p: min(max(offset, starts[p]), ends[p]) for p, offset in wanted.items()}
        if lost := {p: abs(readable[p] - offset) for p, offset in wanted.items() if readable[p] != offset}:
            what = (
                f"{self._source.topic} no longer holds the relay's position: {sum(lost.values())} offsets "
                f"of partitions {sorted(lost)} aged out unread, or were truncated."
            )
            if not self._skip_lost:
                raise RitaError(f"{what} To go on without them, run `stream-rita relay --skip-lost` once.")
            logger.warning(f"{what} Going on without them.")
            self._lost += sum(lost.values())
        return readable

    def _count(self, records: int, mapped: Mapped) -> None:
        self._fates["copied"] += len(mapped.outcomes)
        self._fates["rejected"] += len(mapped.problems)
        self._fates["skipped"] += records - len(mapped.outcomes) - len(mapped.problems)
        for reason, detail in mapped.problems.values():
            if reason not in self._rejections:
                logger.warning("Rejecting records. Only the first of a kind is logged.", detail=detail)
            self._rejections[reason] = self._rejections.get(reason, 0) + 1


def _rejections(topic: str, messages: list[Message], problems: dict[int, Problem]) -> list[bytes]:
    """By position alone, because the rest of the app's event is not ours to keep."""
    places = (
        (problems[at], messages[at].partition() or 0, messages[at].offset() or 0) for at in sorted(problems)
    )
    return [
        msgspec.json.encode(Rejection(reason, detail, topic, partition, offset, None))
        for (reason, detail), partition, offset in places
    ]
