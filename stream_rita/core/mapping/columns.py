"""Reads one setting of a mapping from many events at once: its conditions, a field, or a metric's values.

Each function notes in `problems` the events for which it cannot, by their numbers.
"""

import re
from contextlib import suppress
from itertools import compress
from typing import Any

from stream_rita.core.events.fields import NUMBER, WANTED, Problem
from stream_rita.core.mapping.events import Events, Unreadable
from stream_rita.core.mapping.source import MetricMapping, Value, Where, listed

Problems = dict[int, Problem]
EMPTY = frozenset({""})
_NUMBERS = {int, float, bool}


def matching(where: Where, events: Events, numbers: list[int], problems: Problems) -> list[int]:
    """An event that cannot be read at some path has a problem, unless another condition rules it out."""
    for path, wanted in where.items():
        found = events.column(path, numbers)
        if not events.plain:
            found = [wanted[0] if isinstance(value, Unreadable) else value for value in found]
        numbers = list(compress(numbers, map(wanted.__contains__, found)))
    for path in () if events.plain else where:
        _readable(path, events, numbers, problems)
    return numbers


def field(
    paths: Value | None, blanks: frozenset[str], events: Events, numbers: list[int], problems: Problems
) -> list[Any]:
    """For each event, what the first of the paths that has anything holds, or None. `blanks` are nothing."""
    column: list[Any] = [None] * len(numbers)
    for tried, path in enumerate(listed(paths)):
        if not tried:
            column = _without(blanks, _readable(path, events, numbers, problems))
            continue
        empty = [at for at, value in enumerate(column) if value is None]
        found = _without(blanks, _readable(path, events, [numbers[at] for at in empty], problems))
        for at, value in zip(empty, found, strict=True):
            column[at] = value
    return column


def values(
    label: str, metric: MetricMapping, events: Events, numbers: list[int], problems: Problems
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
            problems.setdefault(numbers[at], missing)
        elif value is None:
            column[at] = metric.default
        elif type(value) is str and value in metric.words:
            column[at] = metric.words[value]
        elif not (type(value) in _NUMBERS or (type(value) is str and re.match(NUMBER, value))):
            problems.setdefault(numbers[at], no_number)
    return column


def about(label: str, paths: Value | None, what: str, reason: str = "invalid_field") -> Problem:
    """A problem that says where in the app's event the field came from."""
    return Problem(reason, f"`{label}`, from `{'` or `'.join(listed(paths))}`, {what}")


def _readable(path: str, events: Events, numbers: list[int], problems: Problems) -> list[Any]:
    column = events.column(path, numbers)
    if events.plain:
        return column
    for number, value in zip(numbers, column, strict=True):
        if isinstance(value, Unreadable):
            problems.setdefault(number, Problem("invalid_json", f"`{path}` {value.why}"))
    return [None if isinstance(value, Unreadable) else value for value in column]


def _without(blanks: frozenset[str], column: list[Any]) -> list[Any]:
    with suppress(TypeError):  # A list or an object in the column cannot be hashed.
        if not blanks or blanks.isdisjoint(column):
            return column
    return [None if type(value) is str and value in blanks else value for value in column]
