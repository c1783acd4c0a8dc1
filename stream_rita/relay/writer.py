"""Gathers the records of one of the relay's transactions."""

from collections import Counter

import msgspec
from confluent_kafka import Message

from stream_rita.backends.kafka.relay_position import FATES, Counts
from stream_rita.backends.kafka.relaying import RelayPublisher
from stream_rita.backends.partitioning import partitions_of
from stream_rita.core.events.batches import Batch
from stream_rita.core.events.fields import RECORD_LIMIT_BYTES, Problem
from stream_rita.core.formats.outputs import Rejection
from stream_rita.core.mapping.mapped import Mapped

_TOO_LARGE = Problem(
    "too_large", f"the event's mapped fields pass {RECORD_LIMIT_BYTES // 1024} KiB; map smaller fields"
)


class Output:
    """Holds encoded batches and rejections until they are written, so that a transaction is open briefly."""

    def __init__(self, publisher: RelayPublisher) -> None:
        self._publisher = publisher
        self._keys, self._batches, self._rejections = list[str](), list[bytes](), list[bytes]()
        self.counts, self.size_bytes = Counts(), 0
        self.examples: dict[str, str] = {}  # The detail of one rejection for each reason.

    def add(self, messages: list[Message], mapped: Mapped) -> None:
        """A rejection gives only its record's place, as the content is not ours to keep."""
        too_large = self._add_batch(mapped.batch) if len(mapped.copied) else []
        rejections = [(messages[mapped.records[number]], problem) for number, problem in mapped.rejections]
        found = [(at.partition() or 0, at.offset() or 0, problem) for at, problem in rejections]
        found += [(*place, _TOO_LARGE) for place in too_large]
        for partition, offset, problem in sorted(set(found)):  # One for each problem of each record.
            packed = msgspec.json.encode(
                Rejection(*problem, messages[0].topic() or "", partition, offset, None)
            )
            self._rejections.append(packed)
            self.size_bytes += len(packed)
            self.examples.setdefault(*problem)
        copied, rejected = len(mapped.copied) - len(too_large), len(mapped.problems) + len(too_large)
        fates = dict(zip(FATES, (copied, mapped.skipped, len(mapped.no_arm), rejected), strict=True))
        self.counts += Counts(fates, Counter(problem.reason for *_, problem in found))

    def write(self) -> None:
        if self._batches:
            self._publisher.write_all("outcomes", self._keys, self._batches)
        if self._rejections:
            self._publisher.write_all("rejected", [None] * len(self._rejections), self._rejections)

    def _add_batch(self, batch: Batch) -> list[tuple[int, int]]:
        """Returns the partition and offset of each event that is too large to copy.

        Each event goes to the partition that a record keyed by its individual would go to. So it reaches
        their shard, in order with whatever the app sends about them itself.
        """
        too_large = []
        individuals = [f"{individual}" for individual in batch.individual]
        for of_partition in batch.split(partitions_of(individuals, self._publisher.outcome_partitions)):
            for part, packed in of_partition.records():
                if len(packed) <= RECORD_LIMIT_BYTES:
                    self._keys.append(f"{part.individual[0]}")
                    self._batches.append(packed)
                    self.size_bytes += len(packed)
                elif part.source:
                    too_large.append((part.source.partition[0], part.source.offset[0]))
        return too_large
