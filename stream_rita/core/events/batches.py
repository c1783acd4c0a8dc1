"""A batch: one record of `.outcomes` that holds many events, in columns. The relay writes these."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from stream_rita.core.arrays import Ints, positions_by_group
from stream_rita.core.events.fields import MOST_ATTRIBUTES, NAME_LIMIT, RECORD_LIMIT_BYTES, Id, Name, Time
from stream_rita.core.settings import VALUE

# An entry for each event, or the entries of only some events by their positions.
Column = list[Any] | dict[int, Any]
_Key = Annotated[str, msgspec.Meta(max_length=NAME_LIMIT)]
_encode = msgspec.json.Encoder().encode


class Places(msgspec.Struct):
    """The app's record that each event came from."""

    topic: Annotated[str, msgspec.Meta(max_length=NAME_LIMIT)]
    partition: list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
    offset: list[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]]


class Batch(msgspec.Struct, tag="batch", omit_defaults=True):
    """Its fields are those of a single event, each with a column in place of a value."""

    individual: Annotated[list[Name], msgspec.Meta(min_length=1)]
    time: list[Time] | None = None
    id: list[Id] | None = None
    values: dict[_Key, Column] = {}
    arms: dict[_Key, Column] = {}
    attributes: Annotated[dict[_Key, Column], msgspec.Meta(max_length=MOST_ATTRIBUTES)] = {}
    exposures: list[int] = []  # The positions of the events that are an `enroll` with `arms`.
    source: Places | None = None

    def __post_init__(self) -> None:
        count = len(self)
        places = (self.source.partition, self.source.offset) if self.source else ()
        named = (*self.values.values(), *self.arms.values(), *self.attributes.values())
        for column in (self.time, self.id, *places, *named, dict.fromkeys(self.exposures)):
            if isinstance(column, dict):
                if column and not 0 <= min(column) <= max(column) < count:
                    raise ValueError("a position is past the end of `individual`")
            elif column is not None and len(column) != count:
                raise ValueError("a list is not as long as `individual`")

    def __len__(self) -> int:
        return len(self.individual)

    def events(self, positions: Sequence[int], project: str) -> Iterator[dict[str, Any]]:
        """These events as they would be sent one by one, in the short form where that means the same."""
        exposures = set(self.exposures)
        unnamed: dict[str, Column] = {"time": self.time or {}, "id": self.id or {}}
        rows = [_rows(each, positions) for each in (self.values, self.arms, self.attributes, unnamed)]
        for at in positions:
            values, arms, attributes, time_and_id = (each[at] for each in rows)
            event: dict[str, Any] = {"individual": self.individual[at]}
            if at in exposures:
                event = {"type": "enroll", **event, "arms": arms}
            elif attributes or values.keys() != {VALUE} or arms.keys() - {project}:
                event |= {"values": values} | ({"arms": arms} if arms else {})
            else:
                event |= {"value": values[VALUE]} | ({"arm": arms[project]} if arms else {})
            event |= time_and_id
            yield event | ({"attributes": attributes} if attributes else {})

    def split(self, groups: Ints) -> list["Batch"]:
        """A batch for each different number in `groups`, which has one for each event. The order is kept."""
        splitter = _Splitter(groups)

        def whole(column: Sequence[Any] | None) -> list[Any]:
            return [None] * splitter.count if column is None else splitter.lists(column)

        places = whole(None)
        if source := self.source:
            numbers = zip(whole(source.partition), whole(source.offset), strict=True)
            places = [Places(source.topic, *each) for each in numbers]
        exposures = map(list, splitter.objects(dict.fromkeys(self.exposures)))
        named = map(splitter.named, (self.values, self.arms, self.attributes))
        return list(map(Batch, *map(whole, (self.individual, self.time, self.id)), *named, exposures, places))

    def records(self) -> Iterator[tuple["Batch", bytes]]:
        """Its JSON, cut into parts that fit a record. Only a part of one event can still be too large."""
        packed = _encode(self)
        if len(packed) <= RECORD_LIMIT_BYTES or len(self) == 1:
            yield self, packed
            return
        parts = len(packed) // RECORD_LIMIT_BYTES + 1
        for part in self.split(np.arange(len(self)) * parts // len(self)):
            yield from part.records()


@lru_cache(maxsize=4)
def decoder_of_batches(arms: frozenset[str]) -> Callable[[bytes], Batch]:
    """Accepts only these arms. It gives the same string for each, where a general decoder makes a new one."""
    arm: Any = Literal[(None, *arms)]
    kind: Any = msgspec.defstruct(
        "Batch", [("arms", dict[_Key, list[arm] | dict[int, arm]], {})], bases=(Batch,)
    )
    return msgspec.json.Decoder(kind).decode


def _rows(columns: dict[str, Column], positions: Sequence[int]) -> dict[int, dict[str, Any]]:
    """Goes by entry, as a small record can have very many events and very many columns that are empty."""
    rows: dict[int, dict[str, Any]] = {at: {} for at in positions}
    for name, column in columns.items():
        for at, entry in enumerate(column) if isinstance(column, list) else column.items():
            if entry is not None and at in rows:
                rows[at][name] = entry
    return rows


class _Splitter:
    """Holds the part that each event of a batch goes to, and its position there."""

    def __init__(self, groups: Ints) -> None:
        self._runs = positions_by_group(groups)
        self.count = len(self._runs)
        self._parts, self._positions = np.empty((2, len(groups)), np.int64)
        for part, run in enumerate(self._runs):
            self._parts[run], self._positions[run] = part, np.arange(len(run))

    def lists(self, column: Sequence[Any]) -> list[list[Any]]:
        entries = np.fromiter(column, object, len(column))
        return [entries.take(run).tolist() for run in self._runs]

    def objects(self, column: dict[int, Any]) -> list[dict[int, Any]]:
        found: list[dict[int, Any]] = [{} for _ in self._runs]
        before = np.fromiter(column, np.int64, len(column))
        places = zip(self._parts[before].tolist(), self._positions[before].tolist(), strict=True)
        for (part, position), entry in zip(places, column.values(), strict=True):
            found[part][position] = entry
        return found

    def named(self, columns: dict[str, Column]) -> list[dict[str, Column]]:
        found: list[dict[str, Column]] = [{} for _ in self._runs]
        for name, column in columns.items():
            pieces: Sequence[Column] = (
                self.lists(column) if isinstance(column, list) else self.objects(column)
            )
            for part, piece in zip(found, pieces, strict=True):
                if piece:
                    part[name] = piece
        return found
