"""Turns an app's own events into outcomes and exposures, and checks them as the worker will.

One event becomes at most one record, with all of its metrics, arms and attributes. Which events are copied
never depends on which experiments exist, because an event that is copied can affect every experiment.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import compress
from operator import not_
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import numpy as np

from stream_rita.core.events.decoding import Event, Vocabulary, decode_events
from stream_rita.core.events.fields import MILLISECONDS_FROM, WANTED, Problem
from stream_rita.core.mapping import columns
from stream_rita.core.mapping.columns import EMPTY, Problems, about
from stream_rita.core.mapping.events import EventReader, Events, checked_text, parsed, picked
from stream_rita.core.mapping.paths import PLACEHOLDERS
from stream_rita.core.mapping.source import Source
from stream_rita.core.settings import VALUE, Metric

_NO_ID = PLACEHOLDERS | EMPTY
# Stands for arms that are all undeclared. An `enroll` with no arms at all would lift a `forget`.
_OTHER_ARMS = {"-": None}
_NO_DATE = ("0001-01-01", "0000-00-00")  # The zero time of Go and .NET, and MySQL's.
_NEVER_MS = 2**53
_SCALARS = {str, int, float, bool, type(None)}
_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class Mapped:
    """What becomes of a batch's events, each named by its number. Any that is not named here is skipped."""

    records: Sequence[int]  # The record that each event came from, by its place in the batch.
    copied: list[int]
    individuals: list[str]  # One for each event in `copied`, as are the outcomes.
    outcomes: list[bytes]
    no_arm: list[int]  # They match, but the app delivered no arm, so they are outside the experiment.
    problems: Problems  # Of the rejected events. They quote nothing from the event.
    bad_parts: list[tuple[int, Problem]]  # Further problems, such as one metric of an event that is copied.

    @property
    def skipped(self) -> int:
        return len(self.records) - len(self.copied) - len(self.no_arm) - len(self.problems)

    @property
    def rejections(self) -> list[tuple[int, Problem]]:
        return [*self.problems.items(), *self.bad_parts]


class _Part(NamedTuple):
    """What some events hold of one metric, or of the arms."""

    numbers: list[int]
    entries: list[Any]

    def without(self, problems: Problems) -> "_Part":
        if not problems:
            return self
        good = [number not in problems for number in self.numbers]
        return _Part(list(compress(self.numbers, good)), list(compress(self.entries, good)))

    def spread(self, numbers: list[int]) -> list[Any]:
        """An entry or None for each of these events."""
        if self.numbers == numbers:
            return self.entries
        return list(map(dict(zip(self.numbers, self.entries, strict=True)).get, numbers))


@dataclass
class _Batch:
    """What has been read from a batch's events so far."""

    events: Events
    values: dict[str, _Part] = field(default_factory=dict)
    arm: _Part = field(default_factory=lambda: _Part([], []))
    arms: _Part = field(default_factory=lambda: _Part([], []))
    no_arm: list[int] = field(default_factory=list)
    bad_parts: list[tuple[int, Problem]] = field(default_factory=list)


class Mapper:
    """One mapping, ready to apply to batches of JSON records."""

    def __init__(self, vocabulary: Vocabulary, source: Source) -> None:
        self.source, self._vocabulary, self._reader = source, vocabulary, EventReader(source)
        self._metrics = {name: each for name, each in source.metrics.items() if name in vocabulary.metrics}
        self.tree = self._reader.tree
        self._no_arms = _no_arms(vocabulary)
        # Ranges and arms can change at a boundary, so only the worker can check them.
        self._lenient = Vocabulary(
            vocabulary.project_name, dict.fromkeys(self._metrics, Metric(measure="sum")), ()
        )

    def is_for(self, vocabulary: Vocabulary, source: Source | None) -> bool:
        """Whether a new mapper of these settings would copy the same."""
        ours = self.source, self._vocabulary.metrics.keys(), self._no_arms
        return ours == (source, vocabulary.metrics.keys(), _no_arms(vocabulary))

    def map(
        self,
        payloads: list[bytes],
        timestamps_ms: list[int],
        as_worker: bool = False,
        envelopes: list[dict[str, Any]] | None = None,
    ) -> Mapped:
        """With `as_worker`, it also rejects what the worker would under the project's settings.

        `envelopes` has each record's key and headers. They are needed only if `tree` has a path into them.
        """
        batch = _Batch(events := self._reader.read(payloads, envelopes))
        numbers = list(range(len(events.structs)))
        if not events.plain:
            numbers = [number for number in numbers if events.structs[number] is not None]
            timestamps_ms = [timestamps_ms[record] for record in events.records]
        numbers = columns.matching(self.source.where, events, numbers, events.problems)
        for name in self._metrics:
            self._read_metric(name, batch, numbers)
        if self.source.fields.arms:
            self._read_arms(batch, numbers)

        parts = [part.numbers for part in (*batch.values.values(), batch.arms) if part.numbers]
        numbers = parts[0] if len(parts) == 1 else sorted(set[int]().union(*parts))
        stamps_ms = picked(timestamps_ms, numbers)
        records = self._records(batch, numbers, stamps_ms)
        individuals, encoded = self._encode_and_check(batch, numbers, records, stamps_ms, as_worker)
        return _settled(batch, numbers, individuals, encoded)

    def _read_metric(self, name: str, batch: _Batch, numbers: list[int]) -> None:
        events, metric, problems = batch.events, self._metrics[name], Problems()
        if events.metrics:
            numbers = [number for number in numbers if name in events.metrics.get(number, (name,))]
        numbers, arms = columns.matching(metric.where, events, numbers, problems), None
        if name == VALUE and self.source.fields.arm:
            blanks = self._no_arms.get(self._vocabulary.project_name, _NO_ID)
            arms = columns.field(self.source.fields.arm, blanks, events, numbers, problems)
            if not all(arms):
                delivered = [arm is not None and arm is not False for arm in arms]  # 0 can be an arm.
                batch.no_arm = list(compress(numbers, map(not_, delivered)))
                numbers, arms = list(compress(numbers, delivered)), list(compress(arms, delivered))
        values = columns.values(
            name if name == VALUE else f"values.{name}", metric, events, numbers, problems
        )
        batch.values[name] = _Part(numbers, values).without(problems)
        if arms:
            batch.arm = _Part(numbers, arms).without(problems)
        batch.bad_parts += problems.items()

    def _read_arms(self, batch: _Batch, numbers: list[int]) -> None:
        paths, problems = self.source.fields.arms, Problems()
        column = columns.field(paths, _NO_ID, batch.events, numbers, problems)
        no_object = about("arms", paths, "is not an object; send one of experiments' names and their arms")
        known: dict[bytes, Any] = {}  # Few differ within a batch.
        for number, given in compress(zip(numbers, column, strict=True), column):
            if (key := _encode(given)) not in known:
                known[key] = self._declared(checked_text(parsed(given)))
            if (arms := known[key]) is None:
                problems.setdefault(number, no_object)
            elif arms:
                batch.arms.numbers.append(number)
                batch.arms.entries.append(arms)
        batch.arms = batch.arms.without(problems)
        batch.bad_parts += problems.items()

    def _declared(self, given: Any) -> dict[str, Any] | None:
        """The arms of declared experiments. It is empty only if `given` is, and None if that is no object."""
        if not isinstance(given, dict):
            return {} if given == [] else None  # PHP writes an empty object as a list.
        if not given:
            return {}
        arms: dict[str, Any] = {}
        for name, arm in given.items():
            if name not in self._no_arms or arm is None or arm is False:
                continue
            # The worker rejects `true` as an unknown arm, and nothing else is copied.
            if type(arm) is not str:
                arms[name] = arm if type(arm) is int else True
            elif arm not in self._no_arms[name]:
                arms[name] = arm
        return arms or _OTHER_ARMS

    def _records(self, batch: _Batch, numbers: list[int], stamps_ms: list[int]) -> list[Event]:
        events, nothing = batch.events, [None] * len(numbers)
        individuals = columns.field(self.source.fields.individual, _NO_ID, events, numbers, events.problems)
        # The worker reads attributes only beside the long form.
        short = None if self.source.attributes else batch.values.get(VALUE)
        records = list(
            map(
                Event,
                individuals,
                short.spread(numbers) if short else nothing,
                nothing,
                batch.arm.spread(numbers) if batch.arm.numbers else nothing,
                self._times(events, numbers, stamps_ms),
                self._ids(events, numbers),
            )
        )
        long = {name: part for name, part in batch.values.items() if part is not short and part.numbers}
        by_number = dict(zip(numbers, records, strict=True)) if long or batch.arms.numbers else {}
        for name, part in long.items():
            for record, value in zip(map(by_number.__getitem__, part.numbers), part.entries, strict=True):
                if isinstance(record.values, dict):
                    record.values[name] = value
                else:
                    record.values = {name: value}
        for record, arms in zip(
            map(by_number.__getitem__, batch.arms.numbers), batch.arms.entries, strict=True
        ):
            if record.value is None and record.values is None:
                record.type, record.arms, record.time, record.id = "enroll", arms, None, None
            elif arms is not _OTHER_ARMS:
                record.arms = arms
        if self.source.attributes:
            self._describe(batch, numbers, records)
        return records

    def _describe(self, batch: _Batch, numbers: list[int], records: list[Event]) -> None:
        found, keys = [], self.source.attributes
        for key, paths in keys.items():
            problems = Problems()
            column = columns.field(paths, EMPTY, batch.events, numbers, problems)
            if not set(map(type, column)) <= _SCALARS:
                bad = about(f"attributes.{key}", paths, "is not a single value; name a field inside it")
                problems |= {
                    n: bad for n, value in zip(numbers, column, strict=True) if type(value) not in _SCALARS
                }
                column = [value if type(value) in _SCALARS else None for value in column]
            found.append(column)
            batch.bad_parts += problems.items()
        for record, row in zip(records, zip(*found, strict=True), strict=True):
            if given := {key: value for key, value in zip(keys, row, strict=True) if value is not None}:
                record.attributes = msgspec.Raw(_encode(given))

    def _times(self, events: Events, numbers: list[int], stamps_ms: list[int]) -> list[Any]:
        times = columns.field(self.source.fields.time, EMPTY, events, numbers, events.problems)
        if zone := self.source.timezone:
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
        ids, suffixes = (
            columns.field(self.source.fields.id, _NO_ID, events, numbers, events.problems),
            events.id_suffixes,
        )
        for at, number in enumerate(numbers if suffixes else ()):
            if number in suffixes and type(ids[at]) in (str, int):
                ids[at] = f"{ids[at]}{suffixes[number]}"
        return ids

    def _encode_and_check(
        self, batch: _Batch, numbers: list[int], records: list[Event], stamps_ms: list[int], as_worker: bool
    ) -> tuple[list[str], list[bytes]]:
        """Checks with the worker's own decoder, and caps each time at its source record's timestamp.

        The worker caps a time too, but at the moment of copying, which is late if the relay is behind.
        """
        vocabulary = self._vocabulary if as_worker else self._lenient
        encoded, stamps = list(map(_encode, records)), np.array(stamps_ms, np.int64)
        stamped = stamps >= MILLISECONDS_FROM
        # The decoder caps at what it is given. One millisecond more shows which times were later.
        limits_ms = np.where(stamped, stamps + 1, _NEVER_MS)
        checked = decode_events(encoded, limits_ms, vocabulary)
        replaced = (checked.times_s >= limits_ms / 1000) | (checked.times_s == 0)
        replaced[list(checked.enrolls)] = False
        no_date = [at for at in checked.problems if str(records[at].time).startswith(_NO_DATE)]
        for at in [*np.flatnonzero(replaced).tolist(), *no_date]:
            records[at].time = stamps_ms[at] if stamped[at] else None
            encoded[at] = _encode(records[at])
        if no_date:  # Their time was refused, which may have hidden another problem.
            checked = decode_events(encoded, limits_ms, vocabulary)
        for at, problem in checked.problems.items():
            if as_worker or problem.reason != "out_of_range":
                batch.events.problems.setdefault(numbers[at], self._naming_paths(problem))
        if as_worker:
            batch.bad_parts += [(numbers[at], problem) for at, problem in checked.bad_entries]
        return checked.individuals, encoded

    def _naming_paths(self, problem: Problem) -> Problem:
        """Adds to the decoder's message where in the app's event the field came from."""
        for name, paths in self.source.fields:
            if paths and problem.detail.startswith(start := f"`{name}` "):
                if name == "individual" and "got `null`" in problem.detail:
                    return about(
                        name, paths, f"is missing or a placeholder; send {WANTED[name]}", "missing_field"
                    )
                return about(name, paths, problem.detail.removeprefix(start), problem.reason)
        return problem


def _no_arms(vocabulary: Vocabulary) -> dict[str, frozenset[str]]:
    """For each experiment, the texts that stand for no arm."""
    return {name: _NO_ID.difference(arms) for name, arms in vocabulary.arm_ids.items()}


def _settled(batch: _Batch, numbers: list[int], individuals: list[str], encoded: list[bytes]) -> Mapped:
    """Gives each event one fate. One with a bad part is rejected if no part of it is left to copy."""
    problems, bad_parts = batch.events.problems, []
    useful = set(numbers) if batch.bad_parts or batch.no_arm else set()
    for number, problem in batch.bad_parts:
        if number in useful or number in problems:
            bad_parts.append((number, problem))
        else:
            problems[number] = problem
    if problems:
        good = [number not in problems for number in numbers]
        numbers, individuals = list(compress(numbers, good)), list(compress(individuals, good))
        encoded = list(compress(encoded, good))
    no_arm = [number for number in batch.no_arm if number not in problems and number not in useful]
    return Mapped(batch.events.records, numbers, individuals, encoded, no_arm, problems, bad_parts)


def _in_zone(time: str, zone: ZoneInfo) -> str:
    with suppress(ValueError):
        # Without the dash it may be a Unix time, which can also read as a date.
        if time[4:5] == "-" and (moment := datetime.fromisoformat(time)).tzinfo is None:
            return moment.replace(tzinfo=zone).isoformat()
    return time
