"""Turns an app's own events into outcomes: picks those that match, and builds and checks each field."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import compress
from operator import not_
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import numpy as np

from stream_rita.core.events.decoding import Event, Vocabulary, decode_events, problems_of
from stream_rita.core.events.fields import MILLISECONDS_FROM, Problem, bad_field
from stream_rita.core.mapping.events import EventReader, Events, Unreadable, picked
from stream_rita.core.mapping.paths import PLACEHOLDERS
from stream_rita.core.mapping.source import Source

# These depend on settings that can change at a boundary, so the worker decides them.
_FOR_THE_WORKER = ("out_of_range", "unknown_arm")
_NO_DATE = ("0001-01-01", "0000-00-00")  # The zero time of Go and .NET, and MySQL's.
_NEVER_MS = 2**53
_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class Mapped:
    """What becomes of a batch's events, each named by its number. Any that is not named here is skipped."""

    records: Sequence[int]  # The record that each event came from, by its place in the batch.
    copied: list[int]
    individuals: list[str]  # One for each event in `copied`, as are the outcomes.
    outcomes: list[bytes]
    no_arm: list[int]  # They match, but the app delivered no arm, so they are outside the experiment.
    problems: dict[int, Problem]  # They quote nothing from the event.

    @property
    def skipped(self) -> int:
        return len(self.records) - len(self.copied) - len(self.no_arm) - len(self.problems)


class _Columns(NamedTuple):
    """The fields of the outcomes, in the order that `Event` takes them."""

    individuals: list[Any]
    values: list[Any]
    types: list[Any]
    arms: list[Any]
    times: list[Any]
    ids: list[Any]


class Mapper:
    """One mapping, ready to apply to batches of JSON records."""

    def __init__(self, vocabulary: Vocabulary, source: Source) -> None:
        self._vocabulary, self._source, self._paths = vocabulary, source, source.fields.paths
        self._reader = EventReader(source)
        no_id = PLACEHOLDERS | {""}
        # The texts that stand for an absent field.
        self._blanks = {
            "individual": no_id,
            "id": no_id,
            "arm": no_id - set(vocabulary.arm_ids.get(vocabulary.project_name, ())),
        }
        for name in ("value", "time"):
            if len(self._paths.get(name, ())) > 1 or source.default is not None:  # Else it changes nothing.
                self._blanks[name] = frozenset({""})

    def map(self, payloads: list[bytes], timestamps_ms: list[int], as_worker: bool = False) -> Mapped:
        """With `as_worker`, it also rejects what the worker would under the experiment's settings."""
        events = self._reader.read(payloads)
        numbers, no_arm, arms = self._matching(events), [], None
        if "arm" in self._paths:
            arms = self._field("arm", events, numbers)
            if not all(arms):
                delivered = [arm is not None and arm is not False for arm in arms]  # 0 can be an arm.
                no_arm = list(compress(numbers, map(not_, delivered)))
                numbers, arms = list(compress(numbers, delivered)), list(compress(arms, delivered))

        if not events.plain:
            timestamps_ms = [timestamps_ms[record] for record in events.records]
        stamps_ms = picked(timestamps_ms, numbers)
        nothing = [None] * len(numbers)
        columns = _Columns(
            self._field("individual", events, numbers),
            self._values(events, numbers),
            nothing,
            arms or nothing,
            self._times(events, numbers, stamps_ms),
            self._ids(events, numbers),
        )
        individuals, encoded, refused = self._encode_and_check(columns, stamps_ms)

        problems = events.problems
        for at, problem in refused.items():
            if as_worker or problem.reason not in _FOR_THE_WORKER:
                problems.setdefault(numbers[at], self._naming_paths(problem))
        if problems:
            good = [number not in problems for number in numbers]
            numbers, individuals = list(compress(numbers, good)), list(compress(individuals, good))
            encoded, no_arm = list(compress(encoded, good)), [n for n in no_arm if n not in problems]
        return Mapped(events.records, numbers, individuals, encoded, no_arm, problems)

    def _matching(self, events: Events) -> list[int]:
        """An event that cannot be read at some path is rejected, unless another condition rules it out."""
        numbers = list(range(len(events.structs)))
        if not events.plain:
            numbers = [number for number in numbers if events.structs[number] is not None]
        for path, wanted in self._source.where.items():
            found = events.column(path, numbers)
            if not events.plain:
                found = [wanted[0] if isinstance(value, Unreadable) else value for value in found]
            numbers = list(compress(numbers, map(wanted.__contains__, found)))
        for path in () if events.plain else self._source.where:
            _readable(path, events, numbers)
        return numbers

    def _field(self, name: str, events: Events, numbers: list[int]) -> list[Any]:
        """For each event, what the first of the field's paths that has anything holds, or None."""
        blanks, column = self._blanks.get(name, frozenset()), list[Any]([None] * len(numbers))
        for tried, path in enumerate(self._paths.get(name, ())):
            if not tried:
                column = _without(blanks, _readable(path, events, numbers))
                continue
            empty = [at for at, value in enumerate(column) if value is None]
            found = _without(blanks, _readable(path, events, [numbers[at] for at in empty]))
            for at, value in zip(empty, found, strict=True):
                column[at] = value
        return column

    def _values(self, events: Events, numbers: list[int]) -> list[Any]:
        values, words, default = (
            self._field("value", events, numbers),
            self._source.words,
            self._source.default,
        )
        if words:
            values = [words.get(value, value) if type(value) is str else value for value in values]
        if default is not None:
            values = [default if value is None else value for value in values]
        return values

    def _times(self, events: Events, numbers: list[int], stamps_ms: list[int]) -> list[Any]:
        times = self._field("time", events, numbers)
        if zone := self._source.timezone:
            times = [_in_zone(time, zone) if type(time) is str else time for time in times]
        if all(times):
            return times
        # A record without a timestamp has -1, and a small one would be read as seconds.
        return [
            time or (stamp_ms if stamp_ms >= MILLISECONDS_FROM else None)
            for time, stamp_ms in zip(times, stamps_ms, strict=True)
        ]

    def _ids(self, events: Events, numbers: list[int]) -> list[Any]:
        """Without its suffix, every event of a list but the first would be taken for a repeat."""
        ids, suffixes = self._field("id", events, numbers), events.id_suffixes
        for at, number in enumerate(numbers if suffixes else ()):
            if number in suffixes and type(ids[at]) in (str, int):
                ids[at] = f"{ids[at]}{suffixes[number]}"
        return ids

    def _encode_and_check(
        self, columns: _Columns, stamps_ms: list[int]
    ) -> tuple[list[str], list[bytes], dict[int, Problem]]:
        """Checks with the worker's own decoder, and caps each time at its source record's timestamp.

        The worker caps a time too, but at the moment of copying, which is late if the relay is behind.
        """
        encoded, stamps = list(map(_encode, map(Event, *columns))), np.array(stamps_ms, np.int64)
        stamped = stamps >= MILLISECONDS_FROM
        # The decoder caps at what it is given. One millisecond more shows which times were later.
        limits_ms = np.where(stamped, stamps + 1, _NEVER_MS)
        checked = decode_events(encoded, limits_ms, self._vocabulary)
        later = checked.times_s >= limits_ms / 1000
        no_date = [at for at in checked.problems if str(columns.times[at]).startswith(_NO_DATE)]
        for at in [*np.flatnonzero(later | (checked.times_s == 0)).tolist(), *no_date]:
            columns.times[at] = stamps_ms[at] if stamped[at] else None
            encoded[at] = _encode(Event(*[column[at] for column in columns]))
        if no_date:  # Their time was refused, which may have hidden another problem.
            checked = decode_events(encoded, limits_ms, self._vocabulary)
        return checked.individuals, encoded, problems_of(checked)

    def _naming_paths(self, problem: Problem) -> Problem:
        """Adds to the decoder's message where in the app's event the field came from."""
        for name, paths in self._paths.items():
            if problem.detail.startswith(field := f"`{name}`"):
                rest = problem.detail.removeprefix(field)
                if name == "individual" and "got `null`" in rest:
                    missing = bad_field(name, "is missing or a placeholder", "missing_field")
                    return self._naming_paths(missing)
                return Problem(problem.reason, f"{field}, from `{'` or `'.join(paths)}`,{rest}")
        return problem


def _readable(path: str, events: Events, numbers: list[int]) -> list[Any]:
    """The column at this path. Where it cannot be read, it has None and the event gets a problem."""
    column = events.column(path, numbers)
    for at, value in enumerate(() if events.plain else column):
        if isinstance(value, Unreadable):
            events.problems.setdefault(numbers[at], Problem("invalid_json", f"`{path}` {value.why}"))
            column[at] = None
    return column


def _without(blanks: frozenset[str], column: list[Any]) -> list[Any]:
    with suppress(TypeError):  # A list or an object in the column cannot be hashed.
        if not blanks or blanks.isdisjoint(column):
            return column
    return [None if type(value) is str and value in blanks else value for value in column]


def _in_zone(time: str, zone: ZoneInfo) -> str:
    with suppress(ValueError):
        # Without the dash it may be a Unix time, which can also read as a date.
        if time[4:5] == "-" and (moment := datetime.fromisoformat(time)).tzinfo is None:
            return moment.replace(tzinfo=zone).isoformat()
    return time
