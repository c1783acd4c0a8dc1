"""Reads a user's log of outcomes, sorts it by time and cuts it into periods."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stream_rita.backends.files.tables import keep_rows, open_columns
from stream_rita.backends.files.times import read_times_ms
from stream_rita.core.errors import RitaError

MAX_PERIODS = 100_000

_UNIT_MS = {"s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
_LONGEST_MS = 36_500 * _UNIT_MS["d"]
_VALUE_HINT = " Or give a word its value with --word, or skip such rows with --skip-missing."


@dataclass(frozen=True, eq=False)
class OutcomeLog:
    """One outcome a row, in time order. Rows of the same millisecond keep the file's order."""

    individuals: NDArray[np.object_]  # The distinct ids, sorted as text.
    who: NDArray[np.int64]  # Each row's index into `individuals`.
    times_ms: NDArray[np.int64]
    values: NDArray[np.float64]
    arms: NDArray[np.object_] | None  # Each row's arm, or None where it names none.
    periods: NDArray[np.int64]  # Each row's period, from 1. An empty period keeps its number.
    boundary_times_ms: NDArray[np.int64]  # Period p ends at [p - 1], strictly after all its rows.
    # Each row's number in the file, for messages. It is empty for a log that was not read from a file.
    data_rows: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    skipped: dict[str, int] = field(default_factory=dict)  # How many rows were left out, by cause.


def parse_duration(text: str) -> int:
    """Milliseconds in a duration such as 90s, 15m, 1.5h, 1d or 2w."""
    # A capital M is refused, because many people write it for months.
    match = re.fullmatch(r"\s*([0-9]{1,12}(?:\.[0-9]{1,12})?)\s*([smhdwSHDW])\s*", text)
    length_ms = Fraction(match[1]) * _UNIT_MS[match[2].lower()] if match else Fraction(0)
    if not 0 < length_ms <= _LONGEST_MS or length_ms.denominator != 1:
        raise RitaError(
            f"{text!r} is not a period length. Give a number and one of s, m (minutes), h, d or w, such as "
            "12h or 1d, that makes whole milliseconds, above zero and up to 100 years."
        )
    return int(length_ms)


def read_log(
    path: str | Path,
    *,
    individual: str,
    time: str,
    value: str,
    arm: str | None = None,
    period: str = "1d",
    time_format: str | None = None,
    where: Mapping[str, Sequence[str]] | None = None,
    words: Mapping[str, float] | None = None,
    skip_missing: bool = False,
) -> OutcomeLog:
    """Reads a log, given its columns' names. Each row becomes an outcome or is counted, or this raises."""
    period_ms, skipped = parse_duration(period), {}
    names = [individual, time, value] if arm is None else [individual, time, value, arm]
    with open_columns(path, names, where) as columns:
        skipped["not matching"] = columns[value].left_out
        if skip_missing:
            valued = np.isfinite(columns[value].parse_values(words))
            skipped["without a value"] = int((~valued).sum())
            columns = keep_rows(
                columns, valued, f"has a number in {value!r}. Give words a value with --word."
            )
        times_ms = read_times_ms(columns[time], time_format)
        values = columns[value].numbers(words=words, hint=_VALUE_HINT)
        individuals, who = columns[individual].ids()
        arms = None
        if arm is not None:
            labels, codes = columns[arm].labels(may_be_blank=True)
            arms = labels[codes]
    return cut_into_periods(
        individuals, who, times_ms, values, arms, columns[value].data_rows, period_ms, skipped
    )


def cut_into_periods(
    individuals: NDArray[np.object_],
    who: NDArray[np.int64],
    times_ms: NDArray[np.int64],
    values: NDArray[np.float64],
    arms: NDArray[np.object_] | None,
    data_rows: NDArray[np.int64],
    period_ms: int,
    skipped: Mapping[str, int],
) -> OutcomeLog:
    """The log of these rows, which are in the file's order."""
    boundary_times_ms = _boundaries(int(times_ms.min()), int(times_ms.max()), period_ms)
    order = np.argsort(times_ms, kind="stable")
    return OutcomeLog(
        individuals,
        who[order],
        times_ms[order],
        values[order],
        None if arms is None else arms[order],
        np.searchsorted(boundary_times_ms, times_ms[order], side="right") + 1,
        boundary_times_ms,
        data_rows[order],
        {cause: count for cause, count in skipped.items() if count},
    )


def _boundaries(first_ms: int, last_ms: int, period_ms: int) -> NDArray[np.int64]:
    # Multiples of a week since 1970 would all fall on a Thursday, so weeks start on the first row's day.
    grid_ms = _UNIT_MS["d"] if period_ms % _UNIT_MS["w"] == 0 else period_ms
    start_ms = first_ms - first_ms % grid_ms
    count = (last_ms - start_ms) // period_ms + 1
    if count > MAX_PERIODS:
        shortest_ms = (last_ms - first_ms) // (MAX_PERIODS - 2) + 1
        unit = next((unit for unit in "wdhm" if _UNIT_MS[unit] <= shortest_ms), "s")
        enough = f"{math.ceil(shortest_ms / _UNIT_MS[unit])}{unit}"
        raise RitaError(
            f"The log runs from {_date(first_ms)} to {_date(last_ms)}, which makes {count:,} periods; the "
            f"limit is {MAX_PERIODS:,}. Use a longer period, such as {enough}, "
            "or correct the times if those dates are wrong."
        )
    return start_ms + period_ms * np.arange(1, count + 1, dtype=np.int64)


def _date(time_ms: int) -> str:
    return f"{datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=time_ms):%Y-%m-%d}"
