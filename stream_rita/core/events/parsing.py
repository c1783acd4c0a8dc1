"""Parses the JSON of `.outcomes` into columns. It checks each field's type, and none of its content."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, chain, compress, repeat
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from stream_rita.core.arrays import Ints, Mask, positions_by_group
from stream_rita.core.events import fields
from stream_rita.core.events.batches import Batch, Column, decoder_of_batches
from stream_rita.core.events.fields import Id, Name, Problem, Time
from stream_rita.core.settings import VALUE

# Anything but an object is ignored, so none of it is decoded.
_Object = dict[str, Any] | list[msgspec.Raw] | str | int | float | bool | None
_NO_ATTRIBUTES = msgspec.Raw(b"null")
_SAYS_BATCH = re.compile(rb'"type"\s*:\s*"batch"').search


class Event(msgspec.Struct, gc=False, omit_defaults=True):
    """A record of `.outcomes` that holds one event."""

    individual: Name
    value: float | bool | Annotated[str, msgspec.Meta(pattern=fields.NUMBER)] | None = None
    type: Literal["outcome", "enroll", "forget"] | None = None
    arm: str | int | None = None
    time: Time = None
    id: Id = None
    attributes: msgspec.Raw = _NO_ATTRIBUTES
    values: _Object = None
    arms: _Object = None


class _Minimal(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """An event with only these two fields. A run of them is spared the search for the other seven."""

    individual: Name
    value: float


_decode_event = msgspec.json.Decoder(Event).decode
_decode_minimal = msgspec.json.Decoder(_Minimal).decode
_decode_huge_numbers = msgspec.json.Decoder(Event, float_hook=float).decode  # Slower, and reads 1e999.
_decode_any_batch = msgspec.json.Decoder(Batch, float_hook=float).decode
_encode = msgspec.json.Encoder().encode
_FIELD_TYPES = {each.name: each.type for each in msgspec.structs.fields(Event)}
_UNREADABLE = Event("")  # Holds a rejected record's place, so that positions stay aligned.


class Entries(NamedTuple):
    """What some events give for one metric or experiment. An entry of None is no entry."""

    positions: Ints  # In order.
    given: list[Any]

    def kept(self, keep: Mask) -> "Entries":
        return Entries(self.positions[keep], list(compress(self.given, keep.tolist())))


@dataclass
class RawEvents:
    """Events as they were sent, by position. Only the declared names that occur have a column."""

    individuals: list[str]
    times: list[Any] | None  # None when no event has one, and the same for ids.
    ids: list[Any] | None
    values: dict[str, Entries]
    arms: dict[str, Entries]
    attributes: dict[int, bytes]  # As JSON.
    enrolls: dict[int, bool]  # Whether each is plain, which is without `arms`.
    forgets: set[int] = field(default_factory=set)
    problems: dict[int, Problem] = field(default_factory=dict)  # Of the records that could not be parsed.


class Names(NamedTuple):
    """What a project calls itself, its metrics, its experiments and any of their arms."""

    project: str
    metrics: Collection[str]
    experiments: Collection[str]
    arms: frozenset[str]


def parse(
    payloads: list[bytes], sizes: Ints, names: Names, batches: dict[int, Batch] | None = None
) -> RawEvents:
    """Adds each record that is a batch to `batches`, by its position. Without that, a batch is rejected."""
    problems = fields.over_limits(payloads, sizes)
    if problems:
        payloads = [b"" if at in problems else payload for at, payload in enumerate(payloads)]
    elif VALUE in names.metrics and payloads:
        with suppress(ValueError):
            return _from_minimal(list(map(_decode_minimal, payloads)))
    records = _parse_each(payloads, problems, names, batches)
    if not batches:
        return _from_records(records, problems, names)
    parts, start = [], 0
    for end in [*batches, len(records)]:
        if start < end:
            own = {at - start: problems[at] for at in range(start, end) if at in problems}
            parts.append(_from_records(records[start:end], own, names))
        if end in batches:
            parts.append(from_batch(batches[end], names))
        start = end + 1
    return _joined(parts)


def as_field(name: str, column: list[Any], problems: dict[int, Problem]) -> list[Any]:
    """The column as this field of an `Event` holds it, with None for each entry that is of a wrong type."""
    with suppress(msgspec.ValidationError):
        return list(msgspec.convert(column, list[_FIELD_TYPES[name]]))  # type: ignore[valid-type]
    converted = []
    for position, entry in enumerate(column):
        try:
            converted.append(getattr(msgspec.convert({"individual": 0, name: entry}, Event), name))
        except msgspec.ValidationError as error:
            converted.append(None)
            problems.setdefault(position, fields.explain(error))
    return converted


def by_name(objects: list[Any], declared: Collection[str]) -> dict[str, Entries]:
    """Turns an object for each event into the entries of each declared name. Anything else is ignored."""
    if _absent(objects):
        return {}
    are_objects = list(map(isinstance, objects, repeat(dict)))
    positions, objects = np.array(are_objects).nonzero()[0], list(compress(objects, are_objects))
    keys = list(chain.from_iterable(objects))
    given = list(chain.from_iterable(map(dict.values, objects)))
    first = list(objects[0]) if objects else []
    # Usually they all have the same names in the same order. With many names, slicing beats looking each up.
    if keys == first * len(objects):
        names = sorted(name for name in first if name in declared)
        return {name: Entries(positions, given[first.index(name) :: len(first)]) for name in names}
    names = sorted(set(keys).intersection(declared))
    if len(names) * len(objects) <= 2 * len(keys):  # Most events give most names, so it asks each for each.
        return {name: Entries(positions, list(map(dict.get, objects, repeat(name)))) for name in names}
    numbers = {name: number for number, name in enumerate(names)}
    which = np.fromiter(map(numbers.get, keys, repeat(len(names))), np.int64, len(keys))
    entries = np.fromiter(given, object, len(keys))
    owners = np.repeat(positions, list(map(len, objects)))
    return {
        name: Entries(owners[some], entries[some].tolist())
        for name, some in zip(names, positions_by_group(which), strict=False)  # The undeclared come last.
    }


def from_batch(batch: Batch, names: Names) -> RawEvents:
    """An exposure has no time and no values, like an `enroll` that is sent alone."""
    values = {name: _entries(each) for name, each in batch.values.items() if name in names.metrics}
    times = batch.time
    if batch.exposures:
        outcomes = np.ones(len(batch), bool)
        outcomes[batch.exposures] = False
        values = {name: each.kept(outcomes[each.positions]) for name, each in values.items()}
        times = times and np.where(outcomes, np.fromiter(times, object, len(times)), np.array(None)).tolist()
    return RawEvents(
        individuals=[f"{individual}" for individual in batch.individual],
        times=times,
        ids=batch.id,
        values=values,
        arms={name: _entries(each) for name, each in batch.arms.items() if name in names.experiments},
        attributes=_attributes_in(batch),
        enrolls=dict.fromkeys(batch.exposures, False),
    )


def _absent(column: list[Any]) -> bool:
    return not column or (column[0] is None and column.count(None) == len(column))


def _parse_each(
    payloads: list[bytes], problems: dict[int, Problem], names: Names, batches: dict[int, Batch] | None
) -> list[Event]:
    records: list[Event] = []
    decoded = map(_decode_event, payloads)
    while len(records) < len(payloads):
        try:
            records.extend(decoded)  # Keeps what came before a bad record, and resumes after it.
        except ValueError as error:
            position, record = len(records), _UNREADABLE
            if batches is not None and _SAYS_BATCH(payloads[position]):
                try:
                    batches[position] = _batch_in(payloads[position], names)
                except ValueError as why:
                    problems[position] = _bad_batch(why)
            else:
                if "out of range" in str(error):  # One such entry of `values` must not cost the others.
                    with suppress(ValueError):
                        record = _decode_huge_numbers(payloads[position])
                if record is _UNREADABLE:
                    problems.setdefault(position, fields.explain(error))
            records.append(record)
    return records


def _batch_in(payload: bytes, names: Names) -> Batch:
    try:
        return decoder_of_batches(names.arms)(payload)
    except msgspec.ValidationError:
        # An unknown arm, or a number past a float's range, must not cost the rest.
        return _decode_any_batch(payload)


def _bad_batch(error: ValueError) -> Problem:
    if not isinstance(error, msgspec.ValidationError):
        return fields.explain(error)
    detail = f"the batch is not valid ({str(error)[:200]}); send the columns that the event contract lists"
    return Problem("invalid_field", detail)


def _from_minimal(records: list[_Minimal]) -> RawEvents:
    values = {VALUE: _entries([record.value for record in records])}
    return RawEvents([f"{record.individual}" for record in records], None, None, values, {}, {}, {})


def _from_records(records: list[Event], problems: dict[int, Problem], names: Names) -> RawEvents:
    enrolls, forgets = _enrolls_and_forgets(records)
    times, ids = [record.time for record in records], [record.id for record in records]
    long_values, long_arms = [record.values for record in records], [record.arms for record in records]
    any_long = not (_absent(long_values) and _absent(long_arms))
    values = by_name(long_values, names.metrics) if any_long else {}
    arms = by_name(long_arms, names.experiments) if any_long else {}
    if VALUE in names.metrics:
        _add_short(values, VALUE, [record.value for record in records])
    if names.project in names.experiments:
        _add_short(arms, names.project, [record.arm for record in records])
    attributes = {}
    if enrolls or any_long:
        # An outcome in the short form has no attributes, so there the field is ignored like any unknown one.
        attributes = {
            at: bytes(record.attributes)
            for at, record in enumerate(records)
            if record.attributes is not _NO_ATTRIBUTES
            and (type(record.values) is dict or type(record.arms) is dict or at in enrolls)
        }
    return RawEvents(
        [f"{record.individual}" for record in records],
        None if _absent(times) else times,
        None if _absent(ids) else ids,
        values,
        arms,
        attributes,
        enrolls,
        forgets,
        problems,
    )


def _enrolls_and_forgets(records: list[Event]) -> tuple[dict[int, bool], set[int]]:
    """Also blanks the fields that these two types do not have, so that none can count against them."""
    enrolls: dict[int, bool] = {}
    forgets: set[int] = set()
    types = [record.type for record in records]
    if _absent(types) or types.count("outcome") == len(types):
        return enrolls, forgets
    for position in compress(range(len(types)), types):
        record = records[position]
        if record.type == "forget":
            forgets.add(position)
            records[position] = Event(record.individual)
        elif record.type == "enroll":
            enrolls[position] = not isinstance(record.arms, dict)
            records[position] = Event(
                record.individual, arm=record.arm, attributes=record.attributes, arms=record.arms
            )
    return enrolls, forgets


def _add_short(columns: dict[str, Entries], name: str, short: list[Any]) -> None:
    """The short field wins a conflict."""
    if _absent(short):
        return
    if long := columns.get(name):
        for position, entry in zip(long.positions.tolist(), long.given, strict=True):
            if short[position] is None:
                short[position] = entry
    columns[name] = _entries(short)


def _entries(column: Column) -> Entries:
    if isinstance(column, list):
        return Entries(np.arange(len(column)), column)
    positions = sorted(column)
    return Entries(np.array(positions, np.int64), list(map(column.get, positions)))


def _attributes_in(batch: Batch) -> dict[int, bytes]:
    if not batch.attributes:
        return {}
    columns = (
        column if isinstance(column, list) else map(column.get, range(len(batch)))
        for column in batch.attributes.values()
    )
    rows = list(map(_encode, zip(*columns, strict=True)))
    objects = {}
    for row in set(rows):  # Few differ.
        pairs = zip(batch.attributes, msgspec.json.decode(row), strict=True)
        objects[row] = _encode({key: value for key, value in pairs if value is not None})
    return dict(enumerate(map(objects.__getitem__, rows)))


def _joined(parts: list[RawEvents]) -> RawEvents:
    starts = [0, *accumulate(len(part.individuals) for part in parts[:-1])]

    def lists(columns: Sequence[list[Any] | None]) -> list[Any]:
        whole: list[Any] = []
        for part, column in zip(parts, columns, strict=True):
            whole += column or [None] * len(part.individuals)
        return whole

    def named(columns: Iterable[dict[str, Entries]]) -> dict[str, Entries]:
        positions, given = defaultdict(list), defaultdict[str, list[Any]](list)
        for start, some in zip(starts, columns, strict=True):
            for name, entries in some.items():
                positions[name].append(entries.positions + start)
                given[name] += entries.given
        return {name: Entries(np.concatenate(positions[name]), given[name]) for name in sorted(given)}

    def shifted(columns: Iterable[dict[int, Any]]) -> dict[int, Any]:
        pairs = zip(starts, columns, strict=True)
        return {start + at: entry for start, column in pairs for at, entry in column.items()}

    times, ids = [part.times for part in parts], [part.ids for part in parts]
    return RawEvents(
        lists([part.individuals for part in parts]),
        lists(times) if any(times) else None,
        lists(ids) if any(ids) else None,
        named(part.values for part in parts),
        named(part.arms for part in parts),
        shifted(part.attributes for part in parts),
        shifted(part.enrolls for part in parts),
        set(shifted(dict.fromkeys(part.forgets) for part in parts)),
        shifted(part.problems for part in parts),
    )
