"""Turns a loaded column of text into times, without guessing where it could mean two things."""

from contextlib import suppress

import duckdb
import numpy as np
from numpy.typing import NDArray

from stream_rita.backends.files.columns import ROUNDED_BY_SPREADSHEET, Column
from stream_rita.core.arrays import Floats
from stream_rita.core.errors import RitaError
from stream_rita.core.events.fields import unix_seconds

_UNIT_MS = {"seconds": 1e3, "milliseconds": 1.0, "microseconds": 1e-3, "nanoseconds": 1e-6}
_DAY_MS = 86_400_000
_SPREADSHEET_EPOCH_DAY = 25_569  # 1970-01-01 as a spreadsheet counts days
_SPREADSHEET_DAYS = (36_526, 54_789)  # 2000 to 2050
_TIME_RANGE_MS = (-2_208_988_800_000, 7_258_118_400_000)  # 1900 to 2200
_YEAR_MS = 365 * _DAY_MS
_LONGEST_GAP_YEARS = 10

# DuckDB's cast alone is too generous: it reads 01/02/24 as the year 1, and BST as Bangladesh's time.
_ISO = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z| UTC|[+-]\d\d(:?\d\d)?)?)?"
# DuckDB's sniffer knows no month names, and picks an order for 01/02/2024 in silence.
_DATES = (
    *("%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d/%m/%y", "%m/%d/%y", "%y/%m/%d", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d.%m.%Y", "%d.%m.%y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y"),
)
_CLOCKS = (" %H:%M:%S", " %H:%M", "", " %I:%M:%S %p", " %I:%M %p")
# UTC, GMT or a name such as Europe/London. DuckDB's %Z also takes abbreviations, and picks one meaning.
_CLEAR_ZONE = r"(?i).*(UTC|GMT|[a-z]/[a-z]).*"


def read_times_ms(column: Column, time_format: str | None = None) -> NDArray[np.int64]:
    """Unix milliseconds. `time_format` is a strptime pattern, a unit such as seconds, or spreadsheet."""
    column.refuse_blanks()
    if time_format is None:
        times = _inferred(column)
    elif time_format in _UNIT_MS:
        times = column.parse_numbers() * _UNIT_MS[time_format]
    elif time_format == "spreadsheet":
        times = np.round((column.parse_numbers() - _SPREADSHEET_EPOCH_DAY) * _DAY_MS)
    else:
        times = _by_pattern(column, time_format)
    column.refuse(
        np.isnan(times),
        f"does not match the time format {time_format!r}. Correct the row or the format."
        if time_format
        else "is not a time, or is not written like the other rows. Write it like "
        "2024-01-31T09:30:00Z, or give a time format such as '%d/%m/%Y %H:%M'.",
    )
    column.refuse(
        ~_plausible(times),
        "is not between the years 1900 and 2200. Correct it, or give a time format such as "
        "microseconds, nanoseconds or '%Y%m%d%H%M%S'.",
    )
    # R writes the odd round number exactly, as 1.70208e+12, so a small e counts only if every row has one.
    all_rounded = column.matches(f"(?i){ROUNDED_BY_SPREADSHEET}").all()
    column.refuse_rounded(column.matches(ROUNDED_BY_SPREADSHEET) | all_rounded)
    _refuse_placeholders(column, times)
    # Round to microseconds first: 1.001 s is a hair under 1001 ms in floating point.
    return np.round(times * 1000).astype(np.int64) // 1000


def _plausible(times: Floats) -> NDArray[np.bool_]:
    return (times >= _TIME_RANGE_MS[0]) & (times < _TIME_RANGE_MS[1])


def _refuse_placeholders(column: Column, times: Floats) -> None:
    """Programs write 0, 1900-01-01 or 2099-12-31 for a missing time, which would add years of empty periods.

    A log may count from its own start, so 0 is wrong only when it is far from the other rows.
    """
    ordered = np.sort(times)
    for before_gap in ordered[:-1][np.diff(ordered) > _LONGEST_GAP_YEARS * _YEAR_MS]:
        early = times <= before_gap
        column.refuse(
            early if before_gap < _YEAR_MS or early.mean() < 0.5 else ~early,
            f"is over {_LONGEST_GAP_YEARS} years from the rest of the log, so it may stand for a missing "
            "time. Correct it or remove the row.",
        )


def _inferred(column: Column) -> Floats:
    """The first row decides between ISO 8601, numbers and other dates."""
    if (iso := column.matches(_ISO))[0]:
        cast = column.floats(f"epoch_us(try_cast({column.cell} AS TIMESTAMPTZ)) // 1000")
        return np.where(iso, cast, np.nan)
    numbers = column.parse_numbers()
    if np.isnan(numbers[0]):
        return _dates(column)
    if column.matches(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d(\d\d)?)?").all():
        column.refuse_row(
            0, "may be a date or a count. Give a time format: '%Y%m%d' or the like, or seconds."
        )
    if ((numbers >= _SPREADSHEET_DAYS[0]) & (numbers < _SPREADSHEET_DAYS[1])).all():
        column.refuse_row(
            0, "may be seconds or a spreadsheet's day number. Give a time format: seconds or spreadsheet."
        )
    return unix_seconds(numbers) * 1000


def _dates(column: Column) -> Floats:
    """Reads the column in each spelling that fits its first row. Those that fit every row must agree."""
    readings = {}
    for date in _DATES:
        patterns = [date + clock for clock in _CLOCKS]
        if fitting := [one for one in patterns if _plausible(_strptime(column, [one], rows=1))[0]]:
            readings[fitting[0]] = _strptime(column, patterns)
    complete = {pattern: times for pattern, times in readings.items() if not np.isnan(times).any()}
    if complete:
        column.refuse(
            np.ptp(list(complete.values()), axis=0) > 0,
            "is ambiguous: no row shows the order of day, month and year. Give a time format, such as "
            f"{' or '.join(map(repr, complete))}.",
        )
    return min(readings.values(), key=lambda times: np.isnan(times).sum(), default=column.floats("NULL"))


def _by_pattern(column: Column, pattern: str) -> Floats:
    if "%Z" in pattern:
        column.refuse(
            ~column.matches(_CLEAR_ZONE),
            "has no clear time zone: an abbreviation such as BST has several meanings. Write UTC or a name "
            "such as Europe/London, or write an offset such as +01:00 and use %z.",
        )
    with suppress(duckdb.Error):
        if "%" in pattern:
            return _strptime(column, [pattern])
    raise RitaError(
        f"{pattern!r} is not a time format. Give a strptime pattern such as '%d/%m/%Y %H:%M', "
        f"or one of {', '.join(_UNIT_MS)}, spreadsheet."
    )


def _strptime(column: Column, patterns: list[str], rows: int | None = None) -> Floats:
    tidy = f"regexp_replace({column.cell}, '\\pZ', ' ', 'g')"
    return column.floats(f"epoch_us(try_strptime({tidy}, ?)) // 1000", patterns, rows=rows)
