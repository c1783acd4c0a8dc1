"""Reads one setting of a mapping from many events at once: its conditions, a field, or a metric's values.

Each function notes in `problems` the events for which it cannot, by their numbers.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np

from stream_rita.core.arrays import Ints, Mask
from stream_rita.core.events.fields import NUMBER, WANTED, Problem
from stream_rita.core.mapping.events import AppEvents, Unreadable
from stream_rita.core.mapping.source import MetricMapping, Value, Where, listed

Problems = dict[int, Problem]
EMPTY = frozenset({""})
_NUMBERS = {int, float, bool}
SCALARS = {str, type(None), *_NUMBERS}
_UNWANTED, _UNREADABLE, _FIRST_WANTED = range(3)


class Conditions:
    """Finds which of some events meet each of several `where` tables, and reads each path only once."""

    def __init__(self, wheres: Collection[Where], events: AppEvents, numbers: Ints) -> None:
        self._events, self._numbers = events, numbers
        self._codes: dict[str, dict[Any, int]] = {}  # For each path, a number for each value that is wanted.
        for path, wanted in (condition for where in wheres for condition in where.items()):
            codes = self._codes.setdefault(path, {})
            for value in wanted:
                codes.setdefault(value, _FIRST_WANTED + len(codes))
        self._found = {path: self._read(path) for path in self._codes}

    def matching(self, where: Where, problems: Problems, among: Mask | bool = True) -> Ints:
        """An event that cannot be read at some path has a problem, unless another condition rules it out."""
        matches = np.full(len(self._numbers), among, bool)
        for path, wanted in where.items():
            accepted = np.zeros(_FIRST_WANTED + len(self._codes[path]), bool)
            accepted[[_UNREADABLE, *map(self._codes[path].__getitem__, wanted)]] = True
            matches &= accepted.take(self._found[path])
        numbers: Ints = self._numbers[matches]
        for path in () if self._events.plain else where:
            _readable(path, self._events, numbers, problems)
        return numbers

    def _read(self, path: str) -> Ints:
        column, find = self._events.column(path, self._numbers), self._codes[path].get
        if self._events.plain:
            with suppress(TypeError):  # A list or an object in the column cannot be hashed.
                return np.fromiter(map(find, column, repeat(_UNWANTED)), np.intp, len(column))
        codes = (
            _UNREADABLE
            if type(each) is Unreadable
            else find(each, _UNWANTED)
            if type(each) in SCALARS
            else _UNWANTED
            for each in column
        )
        return np.fromiter(codes, np.intp, len(column))


def field(
    paths: Value | None, blanks: frozenset[str], events: AppEvents, numbers: Ints, problems: Problems
) -> list[Any]:
    """For each event, what the first of the paths that has anything holds, or None. `blanks` are nothing."""
    column: list[Any] = [None] * len(numbers)
    for tried, path in enumerate(listed(paths)):
        if not tried:
            column = _without(blanks, _readable(path, events, numbers, problems))
            continue
        empty = [at for at, value in enumerate(column) if value is None]
        found = _without(blanks, _readable(path, events, numbers[empty], problems))
        for at, value in zip(empty, found, strict=True):
            column[at] = value
    return column


def values(
    label: str, metric: MetricMapping, events: AppEvents, numbers: Ints, problems: Problems
) -> list[Any]:
    """`label` is the metric's name in a message."""
    if isinstance(metric.value, float):
        return [metric.value] * len(numbers)
    column = field(metric.value, EMPTY, events, numbers, problems)
    if set(map(type, column)) <= _NUMBERS:
        return column
    missing = about(label, metric.value, f"is missing; send {WANTED['value']}", "missing_field")
    no_number = about(label, metric.value, f"is not a number; send {WANTED['value']}, or map it in `words`")
    column = column.copy()
    for at, value in enumerate(column):
        if value is None and metric.default is None:
            problems.setdefault(int(numbers[at]), missing)
        elif value is None:
            column[at] = metric.default
        elif type(value) is str and value in metric.words:
            column[at] = metric.words[value]
        elif not (type(value) in _NUMBERS or (type(value) is str and re.match(NUMBER, value))):
            problems.setdefault(int(numbers[at]), no_number)
    return column


def about(label: str, paths: Value | None, what: str, reason: str = "invalid_field") -> Problem:
    """A problem that says where in the app's event the field came from."""
    return Problem(reason, f"`{label}`, from `{'` or `'.join(listed(paths))}`, {what}")


def _readable(path: str, events: AppEvents, numbers: Ints, problems: Problems) -> list[Any]:
    column = events.column(path, numbers)
    if events.plain:
        return column
    for number, value in zip(numbers.tolist(), column, strict=True):
        if isinstance(value, Unreadable):
            problems.setdefault(number, Problem("invalid_json", f"`{path}` {value.why}"))
    return [None if isinstance(value, Unreadable) else value for value in column]


def _without(blanks: frozenset[str], column: list[Any]) -> list[Any]:
    with suppress(TypeError):  # A list or an object in the column cannot be hashed.
        if not blanks or blanks.isdisjoint(column):
            return column
    return [None if type(value) is str and value in blanks else value for value in column]
