"""Decodes records of `.outcomes` a chunk at a time, and knows where each event of a chunk came from."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from stream_rita.core.arrays import Ints, runs_of, sizes_of
from stream_rita.core.events.batches import Batch
from stream_rita.core.events.decoding import Events, Vocabulary, check_events
from stream_rita.core.events.parsing import parse
from stream_rita.core.records import Records

# A chunk's objects should stay in the processor's cache, where they cost half as much. Each experiment adds
# numpy's overhead to every chunk, so with more experiments larger chunks are the lesser cost.
_CHUNK_BYTES, _MORE_FOR_EACH_EXPERIMENT, _MOST_CHUNK_BYTES = 192 * 1024, 96 * 1024, 4 * 1024 * 1024
_LEAST_RECORD_BYTES = 32


@dataclass(frozen=True)
class DecodedRecords:
    """Holds some records, those of them that are batches by their positions, and all of their events."""

    records: Records
    batches: dict[int, Batch]
    events: Events

    def origins(self, positions: Ints, project: str) -> tuple[list[str], Records]:
        """The topic and the record that a rejection names, for each of these events, which are in order.

        An event of a batch is quoted alone. If the batch says which record it came from, that one is named.
        """
        counts = _counts(self.records, self.batches)
        ends = np.cumsum(counts)
        owners = np.searchsorted(ends, positions, side="right")
        topics, found = [f"{project}.outcomes"] * len(positions), self.records[owners]
        for some in runs_of(owners) if self.batches else ():
            owner = int(owners[some.start])
            if (batch := self.batches.get(owner)) is None:
                continue
            inside = (positions[some] - ends[owner] + counts[owner]).tolist()
            found.values[some] = list(map(msgspec.json.encode, batch.events(inside, project)))
            if source := batch.source:
                topics[some] = [source.topic] * len(inside)
                found.partitions[some] = [source.partition[at] for at in inside]
                found.offsets[some] = [source.offset[at] for at in inside]
        return topics, found


def decode_in_chunks(records: Records, vocabulary: Vocabulary) -> Iterator[DecodedRecords]:
    payloads = records.values.tolist()
    sizes = sizes_of(payloads)
    chunk_bytes = min(
        _CHUNK_BYTES + _MORE_FOR_EACH_EXPERIMENT * len(vocabulary.lifecycles), _MOST_CHUNK_BYTES
    )
    filled = np.cumsum(sizes.clip(_LEAST_RECORD_BYTES)) // chunk_bytes
    for run in runs_of(filled):
        some, batches = records[run], dict[int, Batch]()
        raw = parse(payloads[run], sizes[run], vocabulary.names, batches)
        timestamps_ms = some.timestamps_ms.repeat(_counts(some, batches)) if batches else some.timestamps_ms
        yield DecodedRecords(some, batches, check_events(raw, timestamps_ms, vocabulary))


def _counts(records: Records, batches: dict[int, Batch]) -> Ints:
    """How many events each record holds."""
    counts = np.ones(len(records), np.int64)
    counts[list(batches)] = list(map(len, batches.values()))
    return counts
