"""Checks the events of `.outcomes` and turns them into numpy columns, once for all experiments."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from stream_rita.core.arrays import Array, Floats, Ints, Mask, sizes_of
from stream_rita.core.events import fields
from stream_rita.core.events.fields import Problem, bad_field
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.events.parsing import Entries, Names, RawEvents, parse
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.events.times import seconds_in
from stream_rita.core.settings import VALUE, VALUE_LIMIT, Metric

NO_ARM, UNKNOWN_ARM = -1, -2
ABSENT, VALID, INVALID, REPEAT = range(4)  # What an event holds of one metric.

_NONE_IS_NO_ARM: dict[Any, int] = {None: NO_ARM}
_NUMERIC = {float, int, bool, type(None)}
_Attributes = Annotated[
    dict[str, str | int | float | bool | None], msgspec.Meta(max_length=fields.MOST_ATTRIBUTES)
]
_decode_attributes = msgspec.json.Decoder(_Attributes | None).decode


class Vocabulary:
    """Holds the names that a project declares: its metrics, and each experiment's arms."""

    def __init__(
        self, project_name: str, metrics: Mapping[str, Metric], lifecycles: Collection[Lifecycle]
    ) -> None:
        self.project_name, self.metrics = project_name, metrics
        self.lifecycles = {lifecycle.name: lifecycle for lifecycle in lifecycles}
        self.arm_ids = {each.name: {arm: at for at, arm in enumerate(each.arm_names)} for each in lifecycles}
        self.names = Names(project_name, metrics, self.lifecycles, frozenset().union(*self.arm_ids.values()))


def vocabulary_of(timeline: Timeline) -> Vocabulary:
    return Vocabulary(timeline.project.name, timeline.metrics, timeline.live)


class Values(NamedTuple):
    """One metric of some events."""

    statuses: Ints
    numbers: Floats  # Of use only where the status is VALID.


@dataclass
class Events:
    """Some events, with an entry for each in each column. Only the names that occur have a column."""

    individuals: list[str]
    timestamps_ms: Ints  # Kafka's.
    times_s: Floats
    ids: list[str | int | None] | None  # None when no event has one.
    problems: dict[int, Problem]  # Events that are rejected whole. Their other columns mean nothing.
    values: dict[str, Values] = field(default_factory=dict)  # By metric.
    arms: dict[str, Ints] = field(default_factory=dict)  # By experiment: an arm's id, NO_ARM or UNKNOWN_ARM.
    enrolls: dict[int, bool] = field(default_factory=dict)  # Whether each is plain, which is without `arms`.
    forgets: set[int] = field(default_factory=set)
    attributes: dict[int, bytes] = field(default_factory=dict)  # As JSON. None of them is empty.
    bad_entries: list[tuple[int, Problem]] = field(default_factory=list)  # The rest of their events stands.


def problems_of(events: Events) -> dict[int, Problem]:
    """The first problem of each event that has any."""
    return dict(reversed(events.bad_entries)) | events.problems


def decode_events(payloads: list[bytes], timestamps_ms: Ints, vocabulary: Vocabulary) -> Events:
    """For records that must each be one event."""
    return check_events(parse(payloads, sizes_of(payloads), vocabulary.names), timestamps_ms, vocabulary)


def check_events(raw: RawEvents, timestamps_ms: Ints, vocabulary: Vocabulary) -> Events:
    times_s = timestamps_ms / 1000.0
    if raw.times:
        times_s = np.fmin(seconds_in(raw.times, raw.problems), times_s)
    events = Events(
        raw.individuals,
        timestamps_ms,
        times_s,
        raw.ids,
        raw.problems,
        enrolls=raw.enrolls,
        forgets=raw.forgets,
    )
    # In a fixed order, as that decides which of an event's problems is reported first.
    for name in _in_order(raw.values, last=VALUE):
        events.values[name] = _values(name, raw.values[name], vocabulary.metrics[name], events)
    for name in _in_order(raw.arms, last=vocabulary.project_name):
        events.arms[name] = _arms(name, raw.arms[name], vocabulary, events)
    if raw.attributes:
        _read_attributes(events, raw.attributes)
    reject_useless(events, vocabulary)
    return events


def _in_order(names: Collection[str], last: str) -> Collection[str]:
    return sorted(names, key=lambda name: (name == last, name)) if len(names) > 1 else names


def _spread(column: Array, positions: Ints, count: int, blank: int) -> Array:
    """A column for all of the events, from one for those at these positions."""
    if len(positions) == count:
        return column
    whole = np.full(count, blank, column.dtype)
    whole[positions] = column
    return whole


def _values(name: str, entries: Entries, metric: Metric, events: Events) -> Values:
    positions, given = entries
    numbers = _numbers(given)
    low, high = metric.range or (-VALUE_LIMIT, VALUE_LIMIT)
    statuses = ((numbers >= low) & (numbers <= high)).view(np.uint8)  # VALID or ABSENT.
    count, valid = len(events.individuals), int(np.count_nonzero(statuses))
    if valid == count:  # The usual case: every event has a good value.
        return Values(statuses, numbers)
    if (not_valid := len(given) - valid) and not_valid > given.count(None):
        label = VALUE if name == VALUE else f"values.{name}"
        outside = Problem(
            "out_of_range", f"`{label}` is outside the range; send a number from {low:g} to {high:g}"
        )
        no_number = Problem("invalid_field", f"`{label}` is not a number; send {fields.WANTED['value']}")
        for at in (at for at in np.flatnonzero(statuses == ABSENT).tolist() if given[at] is not None):
            statuses[at] = INVALID
            events.bad_entries.append((int(positions[at]), no_number if np.isnan(numbers[at]) else outside))
    return Values(_spread(statuses, positions, count, ABSENT), _spread(numbers, positions, count, 0))


def _numbers(given: list[Any]) -> Floats:
    if _NUMERIC.issuperset(map(type, given)):
        try:
            return np.fromiter(given, np.float64, len(given))
        except OverflowError:
            pass
    return np.fromiter(map(_number, given), np.float64, len(given))


def _number(given: Any) -> float:
    """NaN for anything that is not a number."""
    if isinstance(given, float | int) or (isinstance(given, str) and re.match(fields.NUMBER, given)):
        try:
            return float(given)
        except OverflowError:
            return np.inf
    return np.nan


def _arms(name: str, entries: Entries, vocabulary: Vocabulary, events: Events) -> Ints:
    positions, given = entries
    find = (_NONE_IS_NO_ARM | vocabulary.arm_ids[name]).get
    try:  # Nearly always, every entry is an arm's name or null.
        arms = np.fromiter(map(find, given), np.int8, len(given))
    except TypeError:  # An integer stands for its digits.
        texts = (
            arm if arm is None or isinstance(arm, str) else str(arm) if type(arm) is int else ""
            for arm in given
        )
        arms = np.fromiter(map(find, texts, repeat(UNKNOWN_ARM)), np.int8, len(given))
    if len(unknown := positions[arms == UNKNOWN_ARM]):
        label = "arm" if name == vocabulary.project_name else f"arms.{name}"
        problem = fields.unknown_arm(label, vocabulary.lifecycles[name].experiment.arms)
        events.bad_entries += zip(unknown.tolist(), repeat(problem))
    return _spread(arms, positions, len(events.individuals), NO_ARM)


def _read_attributes(events: Events, given: dict[int, bytes]) -> None:
    known = {raw: packed_attributes(raw) for raw in set(given.values())}  # Few differ.
    for position, raw in given.items():
        if isinstance(packed := known[raw], bytes):
            if packed:
                events.attributes[position] = packed
        elif position in events.enrolls:
            events.problems.setdefault(position, packed)
        else:
            events.bad_entries.append((position, packed))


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
    count = len(events.individuals)
    if not events.bad_entries:  # The usual cases: all are enrolments, or all have the same metric.
        if len(events.enrolls) == count:
            return
        for values in events.values.values():
            if int(np.count_nonzero(values.statuses)) == count:
                return
    valued, useful = np.zeros((2, count), bool)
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
    """The events that name an unknown arm of every experiment that wants their values.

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
