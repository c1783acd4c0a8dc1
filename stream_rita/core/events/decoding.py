"""Decodes a batch of `.outcomes` records into columns, once for all experiments."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, compress, pairwise, repeat
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from stream_rita.core.arrays import Array, Floats, Ints, Mask, grouped, starts_of
from stream_rita.core.events import fields
from stream_rita.core.events.fields import Name, Problem, Refused, Time, bad_field
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.settings import VALUE, VALUE_LIMIT, Metric

NO_ARM, UNKNOWN_ARM = -1, -2
ABSENT, VALID, INVALID, REPEAT = range(4)  # What a record holds of one metric.

# Anything but an object is ignored, so none of it is decoded.
_Entries = dict[str, Any] | list[msgspec.Raw] | str | int | float | bool | None
_NO_ATTRIBUTES = msgspec.Raw(b"null")


class Event(msgspec.Struct, gc=False, omit_defaults=True):
    """One record of `.outcomes`."""

    individual: Name
    value: float | bool | Annotated[str, msgspec.Meta(pattern=fields.NUMBER)] | None = None
    type: Literal["outcome", "enroll", "forget"] | None = None
    arm: str | int | None = None
    time: Time = None
    id: Annotated[str, msgspec.Meta(max_length=fields.NAME_LIMIT)] | int | None = None
    attributes: msgspec.Raw = _NO_ATTRIBUTES
    values: _Entries = None
    arms: _Entries = None


_Attributes = Annotated[
    dict[str, str | int | float | bool | None], msgspec.Meta(max_length=fields.MOST_ATTRIBUTES)
]
_decode_event = msgspec.json.Decoder(Event).decode
_decode_huge_numbers = msgspec.json.Decoder(Event, float_hook=float).decode  # Slower, and reads 1e999.
_decode_attributes = msgspec.json.Decoder(_Attributes | None).decode
_UNREADABLE = Event("")  # Holds a rejected record's place, so that positions stay aligned.


class Vocabulary:
    """Holds the names that a project declares: its metrics, and each experiment's arms."""

    def __init__(
        self, project_name: str, metrics: Mapping[str, Metric], lifecycles: Collection[Lifecycle]
    ) -> None:
        self.project_name, self.metrics = project_name, metrics
        self.lifecycles = {lifecycle.name: lifecycle for lifecycle in lifecycles}
        self.arm_ids = {each.name: {arm: at for at, arm in enumerate(each.arm_names)} for each in lifecycles}


def vocabulary_of(timeline: Timeline) -> Vocabulary:
    return Vocabulary(timeline.project.name, timeline.metrics, timeline.live)


class Values(NamedTuple):
    """One metric in a batch."""

    statuses: Ints
    numbers: Floats  # Of use only where the status is VALID.


@dataclass
class Events:
    """A batch, with an entry for each record in each column. Only the names that occur have a column."""

    individuals: list[str]
    times_s: Floats
    ids: list[str | int | None] | None  # None when no record has one.
    problems: dict[int, Problem]  # Records that are rejected whole. Their other columns mean nothing.
    values: dict[str, Values] = field(default_factory=dict)  # By metric.
    arms: dict[str, Ints] = field(default_factory=dict)  # By experiment: an arm's id, NO_ARM or UNKNOWN_ARM.
    enrolls: dict[int, bool] = field(default_factory=dict)  # Whether each is plain, which is without `arms`.
    forgets: set[int] = field(default_factory=set)
    attributes: dict[int, bytes] = field(default_factory=dict)  # As JSON. None of them is empty.
    bad_entries: list[tuple[int, Problem]] = field(default_factory=list)  # The rest of their records stands.


def problems_of(events: Events) -> dict[int, Problem]:
    """The first problem of each record that has any."""
    return dict(reversed(events.bad_entries)) | events.problems


def decode_events(payloads: list[bytes], timestamps_ms: Ints, vocabulary: Vocabulary) -> Events:
    problems: dict[int, Problem] = {}
    records = _parse(payloads, problems)
    enrolls, forgets = _enrolls_and_forgets(records)
    ids = [record.id for record in records]
    events = Events(
        individuals=[f"{record.individual}" for record in records],
        times_s=_times([record.time for record in records], timestamps_ms / 1000, problems),
        ids=None if _absent(ids) else ids,
        problems=problems,
        enrolls=enrolls,
        forgets=forgets,
    )
    long_values, long_arms = [record.values for record in records], [record.arms for record in records]
    values = _by_name(long_values, vocabulary.metrics, VALUE, [record.value for record in records])
    for name, column in values.items():
        events.values[name] = _values(name, column, vocabulary.metrics[name], events.bad_entries)
    arms = _by_name(
        long_arms, vocabulary.lifecycles, vocabulary.project_name, [record.arm for record in records]
    )
    for name, column in arms.items():
        events.arms[name] = _arms(name, column, vocabulary, events.bad_entries)
    # An outcome in the short form has no attributes, so there the field is ignored like any unknown one.
    long_form = (at for given in (long_values, long_arms) if not _absent(given) for at in _objects_in(given))
    _read_attributes(events, records, sorted({*enrolls, *long_form}))
    reject_useless(events, vocabulary)
    return events


def _absent(column: list[Any]) -> bool:
    return not column or (column[0] is None and column.count(None) == len(column))


def _objects_in(column: list[Any]) -> list[int]:
    return list(compress(range(len(column)), map(isinstance, column, repeat(dict))))


def _parse(payloads: list[bytes], problems: dict[int, Problem]) -> list[Event]:
    harmless = 2 * fields.DEPTH_LIMIT  # Too few bytes to break a limit and still be JSON.
    if max(map(len, payloads), default=0) > harmless:
        payloads = payloads.copy()
        for position, payload in enumerate(payloads):
            if len(payload) > harmless and (problem := fields.over_limit(payload)):
                problems[position], payloads[position] = problem, b""
    records: list[Event] = []
    decoded = map(_decode_event, payloads)
    while len(records) < len(payloads):
        try:
            records.extend(decoded)  # Keeps what came before a bad record, and resumes after it.
        except ValueError as error:
            record = _UNREADABLE
            if "out of range" in str(error):  # One such entry of `values` must not cost the others.
                with suppress(ValueError):
                    record = _decode_huge_numbers(payloads[len(records)])
            if record is _UNREADABLE:
                problems.setdefault(len(records), fields.explain(error))
            records.append(record)
    return records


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


def _by_name(
    long: list[Any], declared: Collection[str], short_name: str, short: list[Any]
) -> dict[str, list[Any]]:
    """Turns each record's object into a column for each declared name. The short field wins a conflict."""
    columns: dict[str, list[Any]] = {}
    if not _absent(long):
        positions = _objects_in(long)
        objects = [long[position] for position in positions]
        names = sorted(set(chain.from_iterable(objects)).intersection(declared))
        numbers = {name: number for number, name in enumerate(names)}
        which = np.fromiter(map(numbers.get, chain.from_iterable(objects), repeat(len(names))), np.int64)
        entries = np.fromiter(chain.from_iterable(map(dict.values, objects)), object, len(which))
        owners, order = np.repeat(np.array(positions, np.int64), list(map(len, objects))), grouped(which)
        edges = [*np.flatnonzero(starts_of(which[order])).tolist(), len(order)]
        for name, (start, end) in zip(names, pairwise(edges), strict=False):  # The undeclared come last.
            column: Array = np.full(len(long), None, object)
            column[owners[order[start:end]]] = entries[order[start:end]]
            columns[name] = column.tolist()
    if short_name in declared and not _absent(short):
        others = columns.get(short_name)
        columns[short_name] = (
            [a if a is not None else b for a, b in zip(short, others, strict=True)] if others else short
        )
    return columns


def _values(name: str, given: list[Any], metric: Metric, bad_entries: list[tuple[int, Problem]]) -> Values:
    label = VALUE if name == VALUE else f"values.{name}"
    numbers = None
    with suppress(OverflowError):
        if set(map(type, given)) <= {float, int, bool, type(None)}:
            numbers = np.fromiter(given, np.float64, len(given))
    if numbers is None:
        numbers = np.fromiter(map(_number, given), np.float64, len(given))
    low, high = metric.range or (-VALUE_LIMIT, VALUE_LIMIT)
    statuses = ((numbers >= low) & (numbers <= high)).view(np.uint8)  # VALID or ABSENT.
    outside = Problem(
        "out_of_range", f"`{label}` is outside the range; send a number from {low:g} to {high:g}"
    )
    no_number = Problem("invalid_field", f"`{label}` is not a number; send {fields.WANTED['value']}")
    doubtful = np.flatnonzero(statuses == ABSENT)
    if len(doubtful) and len(doubtful) > given.count(None):
        for position in (position for position in doubtful.tolist() if given[position] is not None):
            statuses[position] = INVALID
            bad_entries.append((position, no_number if np.isnan(numbers[position]) else outside))
    return Values(statuses, numbers)


def _number(given: Any) -> float:
    """NaN for anything that is not a number."""
    if isinstance(given, float | int) or (isinstance(given, str) and re.match(fields.NUMBER, given)):
        try:
            return float(given)
        except OverflowError:
            return np.inf
    return np.nan


def _arms(
    name: str, given: list[Any], vocabulary: Vocabulary, bad_entries: list[tuple[int, Problem]]
) -> Ints:
    ids = vocabulary.arm_ids[name]
    if not set(map(type, given)) <= {str, type(None)}:  # An integer stands for its digits.
        given = [
            arm if arm is None or isinstance(arm, str) else str(arm) if type(arm) is int else ""
            for arm in given
        ]
    known: dict[Any, int] = {None: NO_ARM}
    find = (known | ids).get
    arms = np.fromiter(map(find, given, repeat(UNKNOWN_ARM)), np.int8, len(given))
    label = "arm" if name == vocabulary.project_name else f"arms.{name}"
    unknown = fields.unknown_arm(label, vocabulary.lifecycles[name].experiment.arms)
    bad_entries += zip(np.flatnonzero(arms == UNKNOWN_ARM).tolist(), repeat(unknown))
    return arms


def _read_attributes(events: Events, records: list[Event], positions: list[int]) -> None:
    known: dict[bytes, bytes | Problem] = {}  # Few differ within a batch.
    for position in positions:
        if (raw := records[position].attributes) is not _NO_ATTRIBUTES:
            if (packed := known.get(key := bytes(raw))) is None:
                packed = known[key] = packed_attributes(key)
            if isinstance(packed, Problem) and position in events.enrolls:
                events.problems.setdefault(position, packed)
            elif isinstance(packed, Problem):
                events.bad_entries.append((position, packed))
            elif packed:
                events.attributes[position] = packed


def packed_attributes(raw: bytes) -> bytes | Problem:
    """The attributes as they are stored, without nulls. Empty if there are none."""
    try:
        given = {key: value for key, value in (_decode_attributes(raw) or {}).items() if value is not None}
    except ValueError as error:
        return bad_field("attributes", f"is not valid ({error})")
    packed = msgspec.json.encode(given) if given else b""
    if len(packed) > fields.ATTRIBUTES_LIMIT_BYTES:
        return bad_field("attributes", f"is not valid ({len(packed)} bytes)")
    return packed


def reject_useless(events: Events, vocabulary: Vocabulary) -> None:
    """An outcome without a declared metric is rejected whole. So is one whose every entry is bad."""
    valued, useful = np.zeros((2, len(events.individuals)), bool)
    for values in events.values.values():
        valued |= values.statuses != ABSENT
        useful |= values.statuses == VALID
    if not events.bad_entries and valued.all():
        return
    if any((arms == UNKNOWN_ARM).any() for arms in events.arms.values()):
        useful &= ~_of_use_to_nobody(events, vocabulary)
    for name, arms in events.arms.items():  # An exposure stands, unless its own experiment's value is bad.
        own = events.values.get(vocabulary.lifecycles[name].experiment.metric)
        useful |= valued & (arms >= 0) & (own.statuses != INVALID if own else True)
    described = list(events.attributes)  # All experiments share these, so they stand whichever there are.
    useful[described] = valued[described]
    useful[[*events.enrolls, *events.forgets]] = True
    if list(vocabulary.metrics) == [VALUE]:
        missing = bad_field("value", "is missing", "missing_field")
    else:
        some = ", ".join(list(vocabulary.metrics)[:10])
        missing = Problem(
            "missing_field", f"`values` has none of the project's metrics; send one such as {some}"
        )
    firsts = dict(reversed(events.bad_entries))
    for position in np.flatnonzero(~useful).tolist():
        events.problems.setdefault(position, firsts[position] if valued[position] else missing)
    events.bad_entries = [entry for entry in events.bad_entries if entry[0] not in events.problems]


def _of_use_to_nobody(events: Events, vocabulary: Vocabulary) -> Mask:
    """The records that name an unknown arm of every experiment that wants their values.

    One with an id is never among them, because the ids remembered must not depend on the experiments.
    """
    spoilt, wanted = np.zeros((2, len(events.individuals)), bool)
    for name, lifecycle in vocabulary.lifecycles.items():
        unknown = events.arms.get(name, np.array(NO_ARM)) == UNKNOWN_ARM
        spoilt |= unknown
        for metric in events.values.keys() & {lifecycle.experiment.metric, *lifecycle.experiment.guardrails}:
            wanted |= (events.values[metric].statuses == VALID) & ~unknown
    if events.ids is not None:
        wanted |= np.array([event_id not in (None, "") for event_id in events.ids])
    return spoilt & ~wanted


def _times(given: list[Any], stamps_s: Floats, problems: dict[int, Problem]) -> Floats:
    if _absent(given):
        return stamps_s
    seconds = _uniform_times(given)
    if seconds is None:
        seconds = stamps_s.copy()
        for position, time in enumerate(given):
            try:
                if time is not None:
                    seconds[position] = fields.seconds_of(time)
            except Refused as refused:
                problems.setdefault(position, refused.problem)
    return np.fmin(seconds, stamps_s)


def _uniform_times(given: list[Any]) -> Floats | None:
    """`seconds_of` for a column of only good dates or only good numbers, with NaN where there is none."""
    if str not in set(map(type, given)):
        numbers = np.fromiter(given, np.float64, len(given))
        seconds = fields.unix_seconds(numbers)
        return seconds if ((seconds >= 0) | np.isnan(numbers)).all() else None
    parse, epoch = datetime.fromisoformat, fields.EPOCH
    with suppress(ValueError, TypeError):
        spans = [None if time is None else (parse(time) - epoch).total_seconds() for time in given]
        seconds = np.fromiter(spans, np.float64, len(given))
        return None if (seconds < 0).any() else seconds
    return None
