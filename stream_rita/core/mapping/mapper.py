"""Turns an app's own events into a batch of outcomes and exposures.

One event becomes at most one of those, with all of its metrics, arms and attributes. Which events are copied
never depends on which experiments exist, because an event that is copied can affect every experiment.
Ranges and arms can change at a boundary, so they are left for the worker to check.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import compress
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from stream_rita.core.arrays import Floats, Ints, Mask
from stream_rita.core.events.batches import Batch, Column
from stream_rita.core.events.decoding import Vocabulary
from stream_rita.core.events.fields import WANTED, Problem
from stream_rita.core.events.parsing import Entries, as_field, by_name
from stream_rita.core.events.times import seconds_in
from stream_rita.core.mapping import columns
from stream_rita.core.mapping.columns import EMPTY, SCALARS, Conditions, Problems, about
from stream_rita.core.mapping.events import AppEvents, EventReader, checked_text, parsed
from stream_rita.core.mapping.mapped import Mapped
from stream_rita.core.mapping.paths import PLACEHOLDERS
from stream_rita.core.mapping.source import Source
from stream_rita.core.settings import VALUE

_NO_ID = PLACEHOLDERS | EMPTY
_NO_DATE = ("0001-01-01", "0000-00-00")  # The zero time of Go and .NET, and MySQL's.


@dataclass
class _Read:
    """What has been read from some events so far. Entries are placed by the events' numbers."""

    events: AppEvents
    valued: Mask  # Which events give a value, and which name any arm, declared or not.
    exposed: Mask
    values: dict[str, Entries] = field(default_factory=dict)
    arms: dict[str, Entries] = field(default_factory=dict)
    short_arms: Entries | None = None
    no_arm: list[int] = field(default_factory=list)
    bad_parts: list[tuple[int, Problem]] = field(default_factory=list)


class Mapper:
    """One mapping, ready to apply to JSON records."""

    def __init__(self, vocabulary: Vocabulary, source: Source) -> None:
        self.source, self.vocabulary, self._reader = source, vocabulary, EventReader(source)
        self._metrics = {name: each for name, each in source.metrics.items() if name in vocabulary.metrics}
        self.tree = self._reader.tree
        self._no_arms = _no_arms(vocabulary)

    def is_for(self, vocabulary: Vocabulary, source: Source | None) -> bool:
        """Whether a new mapper of these settings would copy the same."""
        ours = self.source, self.vocabulary.metrics.keys(), self._no_arms
        return ours == (source, vocabulary.metrics.keys(), _no_arms(vocabulary))

    def map(self, payloads: list[bytes], envelopes: list[dict[str, Any]] | None = None) -> Mapped:
        """`envelopes` has each record's key and headers. They are needed only if `tree` has a path there."""
        events, where = self._reader.read(payloads, envelopes), self.source.where
        found = _Read(events, *np.zeros((2, len(events.structs)), bool))
        numbers: Ints = np.arange(len(events.structs))
        if not events.plain:
            numbers = numbers[[struct is not None for struct in events.structs]]
        numbers = Conditions([where], events, numbers).matching(where, events.problems)
        conditions = Conditions([metric.where for metric in self._metrics.values()], events, numbers)
        for name in self._metrics:
            self._read_metric(name, found, conditions, numbers)
        if self.source.fields.arms:
            self._read_arms(found, numbers)
        return self._gather(found)

    def _read_metric(self, name: str, found: _Read, conditions: Conditions, numbers: Ints) -> None:
        events, metric, problems = found.events, self._metrics[name], Problems()
        among: Mask | bool = True
        if events.metrics:
            among = np.array([name in events.metrics.get(number, (name,)) for number in numbers.tolist()])
        numbers, arms = conditions.matching(metric.where, problems, among), None
        if name == VALUE and self.source.fields.arm:
            blanks = self._no_arms.get(self.vocabulary.project_name, _NO_ID)
            arms = columns.field(self.source.fields.arm, blanks, events, numbers, problems)
            if not all(arms):
                # 0 can be an arm.
                delivered = np.array([arm is not None and arm is not False for arm in arms])
                found.no_arm = numbers[~delivered].tolist()
                numbers, arms = numbers[delivered], list(compress(arms, delivered))
        label = name if name == VALUE else f"values.{name}"
        values = Entries(numbers, columns.values(label, metric, events, numbers, problems))
        found.values[name] = _without(problems, values)
        found.valued[found.values[name].positions] = True
        if arms:
            numbers, arms = _without(problems, Entries(numbers, arms))
            found.short_arms = Entries(numbers, self._typed("arm", arms, numbers, events.problems))
        found.bad_parts += problems.items()

    def _read_arms(self, found: _Read, numbers: Ints) -> None:
        paths, problems = self.source.fields.arms, Problems()
        column = columns.field(paths, _NO_ID, found.events, numbers, problems)
        if not set(map(type, column)) <= {dict, type(None)}:
            column = [checked_text(parsed(given)) if type(given) is str else given for given in column]
            no_object = about(
                "arms", paths, "is not an object; send one of experiments' names and their arms"
            )
            for number, given in zip(numbers.tolist(), column, strict=True):
                if given and not isinstance(given, dict):  # PHP writes an empty object as a list.
                    problems.setdefault(number, no_object)
        numbers, column = _without(problems, Entries(numbers, column))
        found.exposed[numbers] = np.fromiter(map(bool, column), bool, len(column))
        for name, (places, arms) in by_name(column, self._no_arms).items():
            found.arms[name] = _delivered(Entries(numbers[places], arms), self._no_arms[name])
        found.bad_parts += problems.items()

    def _gather(self, found: _Read) -> Mapped:
        """Reads what all metrics share, and gives each event one fate."""
        events, fields = found.events, self.source.fields
        useful = found.valued | found.exposed
        numbers, places, problems = np.flatnonzero(useful), np.cumsum(useful) - 1, events.problems
        valued = numbers if found.valued[numbers].all() else np.flatnonzero(found.valued)

        def column_of(entries: Entries) -> Column:
            if len(entries.given) == len(numbers):
                return entries.given
            return dict(zip(places[entries.positions].tolist(), entries.given, strict=True))

        individuals = columns.field(fields.individual, _NO_ID, events, numbers, problems)
        batch = Batch(self._typed("individual", individuals, numbers, problems))
        batch.attributes = {key: self._attribute(key, found, numbers) for key in self.source.attributes}
        times_s = np.full(len(numbers), np.nan)
        if fields.time:
            times_s[places[valued]] = self._times(events, valued)
        if fields.id:
            ids = column_of(Entries(valued, self._ids(events, valued)))
            batch.id = ids if isinstance(ids, list) else list(map(ids.get, range(len(numbers))))
        if short := found.short_arms:  # It wins a conflict, as in an event that is sent alone.
            project = self.vocabulary.project_name
            found.arms[project] = _overlaid(found.arms[project], short) if project in found.arms else short
        batch.values = {name: column_of(each) for name, each in found.values.items() if each.given}
        batch.arms = {name: column_of(each) for name, each in found.arms.items() if each.given}
        batch.exposures = np.flatnonzero(~found.valued[numbers]).tolist()

        mapped = Mapped(events.records, numbers, batch, times_s, [], problems)
        for number, problem in found.bad_parts:  # An event is rejected if no part of it is left to copy.
            if useful[number] or number in problems:
                mapped.bad_parts.append((number, problem))
            else:
                problems[number] = problem
        mapped.no_arm = [number for number in found.no_arm if number not in problems and not useful[number]]
        mapped.leave_out_rejected()
        return mapped

    def _attribute(self, key: str, found: _Read, numbers: Ints) -> list[Any]:
        paths, problems = self.source.attributes[key], Problems()
        column = columns.field(paths, EMPTY, found.events, numbers, problems)
        if not set(map(type, column)) <= SCALARS:
            bad = about(f"attributes.{key}", paths, "is not a single value; name a field inside it")
            single = np.array([type(value) in SCALARS for value in column])
            problems |= dict.fromkeys(numbers[~single].tolist(), bad)
            column = [value if type(value) in SCALARS else None for value in column]
        found.bad_parts += problems.items()
        return column

    def _times(self, events: AppEvents, numbers: Ints) -> Floats:
        times = columns.field(self.source.fields.time, EMPTY, events, numbers, events.problems)
        if zone := self.source.timezone:
            times = [_in_zone(time, zone) if type(time) is str else time for time in times]
        if not all(times):
            times = [time or None for time in times]
        times, bad = self._typed("time", times, numbers, events.problems), Problems()
        seconds = seconds_in(times, bad)
        self._note(
            {at: bad[at] for at in bad if not str(times[at]).startswith(_NO_DATE)}, numbers, events.problems
        )
        return np.where(seconds == 0, np.nan, seconds)

    def _ids(self, events: AppEvents, numbers: Ints) -> list[Any]:
        """Without its suffix, every event of a list but the first would be taken for a repeat."""
        ids = columns.field(self.source.fields.id, _NO_ID, events, numbers, events.problems)
        for at, number in enumerate(numbers.tolist() if events.id_suffixes else ()):
            if number in events.id_suffixes and type(ids[at]) in (str, int):
                ids[at] = f"{ids[at]}{events.id_suffixes[number]}"
        return self._typed("id", ids, numbers, events.problems)

    def _typed(self, name: str, column: list[Any], numbers: Ints, problems: Problems) -> list[Any]:
        """Checks a field's type as the worker does, which would otherwise reject the whole batch."""
        column = as_field(name, column, bad := Problems())
        self._note(bad, numbers, problems)
        return column

    def _note(self, bad: Problems, numbers: Ints, problems: Problems) -> None:
        """Notes the problems of a column's entries under their events' numbers."""
        named = {problem: self._naming_paths(problem) for problem in set(bad.values())}
        for at, problem in bad.items():
            problems.setdefault(int(numbers[at]), named[problem])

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


def _without(problems: Problems, entries: Entries) -> Entries:
    return entries.kept(~np.isin(entries.positions, list(problems))) if problems else entries


def _overlaid(below: Entries, above: Entries) -> Entries:
    merged = {
        at: entry
        for each in (below, above)
        for at, entry in zip(each.positions.tolist(), each.given, strict=True)
    }
    return Entries(np.array(positions := sorted(merged)), list(map(merged.get, positions)))


def _delivered(entries: Entries, no_arms: frozenset[str]) -> Entries:
    """Drops what stands for no arm.

    Any other entry that is no name becomes `true`, which is an unknown arm.
    """
    with suppress(TypeError):  # A list or an object cannot be hashed.
        distinct = set(entries.given)
        if all(type(arm) is str and arm not in no_arms for arm in distinct - {None}):
            return entries.kept(np.array(list(map(bool, entries.given)))) if None in distinct else entries
    arms = [arm if type(arm) in (str, int, bool, type(None)) else True for arm in entries.given]
    named = [not (arm is None or arm is False or arm in no_arms) for arm in arms]
    return Entries(entries.positions, arms).kept(np.array(named))


def _in_zone(time: str, zone: ZoneInfo) -> str:
    with suppress(ValueError):
        # Without the dash it may be a Unix time, which can also read as a date.
        if time[4:5] == "-" and (moment := datetime.fromisoformat(time)).tzinfo is None:
            return moment.replace(tzinfo=zone).isoformat()
    return time
