"""Decodes a batch of `.outcomes` records into columns."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import compress
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.events import fields
from stream_rita.core.events.fields import Name, Problem, Refused, Time, bad_field
from stream_rita.core.settings import VALUE_LIMIT, Experiment

NO_ARM = -1
_UNKNOWN_ARM = -2
_NOT_AN_OUTCOME = float("nan")  # As a value. JSON cannot spell it, so no sender can.


class Event(msgspec.Struct, gc=False, omit_defaults=True):
    """One record of `.outcomes`."""

    individual: Name
    value: float | bool | Annotated[str, msgspec.Meta(pattern=fields.NUMBER)] | None = None
    type: Literal["outcome", "enroll", "forget"] | None = None
    arm: str | int | None = None
    time: Time = None
    id: Annotated[str, msgspec.Meta(max_length=fields.NAME_LIMIT)] | int | None = None
    attributes: msgspec.Raw = msgspec.Raw(b"null")  # Left unread on an outcome, like any unknown field.


_Attributes = Annotated[
    dict[str, str | int | float | bool | None], msgspec.Meta(max_length=fields.MOST_ATTRIBUTES)
]
_decode_event = msgspec.json.Decoder(Event).decode
_decode_attributes = msgspec.json.Decoder(_Attributes | None).decode
_UNREADABLE = Event("", 0.0)  # Holds a rejected record's place, so that positions stay aligned.


@dataclass(frozen=True)
class Events:
    """A batch, one entry a record. Those in `problems` hold nothing of use in the other columns."""

    individuals: list[str]
    values: Floats
    times_s: Floats
    arms: Ints | None  # None, here and for ids, when no record has one.
    ids: list[str | int | None] | None
    enrolls: dict[int, bytes]  # Position to attributes as JSON, empty if there are none.
    forgets: set[int]
    problems: dict[int, Problem]


def decode_events(payloads: list[bytes], timestamps_ms: Ints, experiment: Experiment) -> Events:
    problems: dict[int, Problem] = {}
    events = _parse(payloads, problems)
    enrolls, forgets = _enrolls_and_forgets(events, problems)
    ids = [event.id for event in events]
    return Events(
        individuals=[f"{event.individual}" for event in events],
        values=_values([event.value for event in events], experiment, problems),
        times_s=_times([event.time for event in events], timestamps_ms / 1000, problems),
        arms=_arms([event.arm for event in events], experiment, problems),
        ids=None if _absent(ids) else ids,
        enrolls=enrolls,
        forgets=forgets,
        problems=problems,
    )


def _absent(column: list[Any]) -> bool:
    return not column or (column[0] is None and column.count(None) == len(column))


def _parse(payloads: list[bytes], problems: dict[int, Problem]) -> list[Event]:
    harmless = 2 * fields.DEPTH_LIMIT  # Too few bytes to break a limit and still be JSON.
    if max(map(len, payloads), default=0) > harmless:
        payloads = payloads.copy()
        for position, payload in enumerate(payloads):
            if len(payload) > harmless and (problem := fields.over_limit(payload)):
                problems[position], payloads[position] = problem, b""
    events: list[Event] = []
    decoded = map(_decode_event, payloads)
    while len(events) < len(payloads):
        try:
            events.extend(decoded)  # Keeps what came before a bad record, and resumes after it.
        except ValueError as error:
            problems.setdefault(len(events), fields.explain(error))
            events.append(_UNREADABLE)
    return events


def _enrolls_and_forgets(
    events: list[Event], problems: dict[int, Problem]
) -> tuple[dict[int, bytes], set[int]]:
    enrolls: dict[int, bytes] = {}
    forgets: set[int] = set()
    types = [event.type for event in events]
    if _absent(types) or types.count("outcome") == len(types):
        return enrolls, forgets
    for position in compress(range(len(types)), types):
        event = events[position]
        if event.type == "outcome":
            continue
        if event.type == "forget":
            forgets.add(position)
        else:
            try:
                enrolls[position] = _attributes(event.attributes)
            except ValueError as error:
                problems[position] = bad_field("attributes", f"is not valid ({error})")
        # These two have no outcome fields, so no range, arm or time can count against them.
        events[position] = Event(event.individual, _NOT_AN_OUTCOME)
    return enrolls, forgets


def _attributes(raw: msgspec.Raw) -> bytes:
    given = {key: value for key, value in (_decode_attributes(raw) or {}).items() if value is not None}
    packed = msgspec.json.encode(given) if given else b""
    if len(packed) > fields.ATTRIBUTES_LIMIT_BYTES:
        raise ValueError(f"{len(packed)} bytes")
    return packed


def _values(given: list[Any], experiment: Experiment, problems: dict[int, Problem]) -> Floats:
    values = np.fromiter(given, np.float64, len(given))
    low, high = experiment.range or (-VALUE_LIMIT, VALUE_LIMIT)
    missing = bad_field("value", "is missing", "missing_field")
    outside = Problem("out_of_range", f"`value` is outside the range; send a number from {low:g} to {high:g}")
    for position in np.flatnonzero(~((values >= low) & (values <= high))).tolist():
        if given[position] is not _NOT_AN_OUTCOME:
            problems.setdefault(position, missing if given[position] is None else outside)
    return values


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


def _arms(given: list[Any], experiment: Experiment, problems: dict[int, Problem]) -> Ints | None:
    if _absent(given):
        return None
    numbers = {name: number for number, name in enumerate(experiment.arms)}
    known = {arm: NO_ARM if arm is None else numbers.get(str(arm), _UNKNOWN_ARM) for arm in set(given)}
    arms = np.fromiter(map(known.__getitem__, given), np.int8, len(given))
    unknown = unknown_arm(experiment)
    for position in np.flatnonzero(arms == _UNKNOWN_ARM).tolist():
        problems.setdefault(position, unknown)
    return arms


def unknown_arm(experiment: Experiment) -> Problem:
    return Problem("unknown_arm", f"`arm` is not in this experiment; send one of {list(experiment.arms)}")
