"""Reads a whole column of `time` fields as Unix seconds.

`fields.seconds_of` defines what each one means. The quicker ways here give the same result, or none.
"""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np

from stream_rita.core.arrays import Floats
from stream_rita.core.events import fields
from stream_rita.core.events.fields import Problem, Refused

_IN_UTC = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?)(Z|\+00:00)", re.ASCII)
_WORTH_NUMPY = 16  # Python reads fewer texts than this sooner.
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


def seconds_in(times: list[Any], problems: dict[int, Problem]) -> Floats:
    """NaN where there is no time, and where there is a bad one, which is noted in `problems`."""
    kinds = set(map(type, times))
    if str not in kinds:
        seconds = _from_numbers(times)
    elif len(kinds) == 1:
        seconds = _from_texts(times)
    else:
        column, is_text = np.array(times, object), np.array([type(time) is str for time in times])
        seconds = np.empty(len(times))
        seconds[is_text] = _from_texts(column[is_text].tolist())
        seconds[~is_text] = _from_numbers(column[~is_text].tolist())
    for position in (seconds < 0).nonzero()[0].tolist():
        try:
            seconds[position] = fields.seconds_of(times[position])
        except Refused as refused:
            seconds[position] = np.nan
            problems.setdefault(position, refused.problem)
    return seconds


def _from_numbers(times: list[float | None]) -> Floats:
    """Negative for any that needs a closer look."""
    numbers = np.fromiter(times, np.float64, len(times))
    seconds = fields.unix_seconds(numbers)
    return np.where(np.isnan(seconds) & ~np.isnan(numbers), -1, seconds)


def _from_texts(times: list[str]) -> Floats:
    """Negative for any that needs a closer look."""
    if len(times) >= _WORTH_NUMPY:
        with suppress(ValueError):
            if (seconds := _from_one_layout(times)) is not None:
                return seconds
    found, parse, epoch = list[float](), datetime.fromisoformat, fields.EPOCH
    for time in times:
        try:
            found.append((parse(time) - epoch).total_seconds())
        except (ValueError, TypeError):
            found.append(-1)
    return np.array(found, np.float64)


def _from_one_layout(times: list[str]) -> Floats | None:
    """Most apps write UTC with a fixed number of digits, which numpy reads faster than Python."""
    if not (first := _IN_UTC.fullmatch(times[0])):
        return None
    lines, layout = "\n".join(times).encode() + b"\n", f"{times[0]}\n".encode().translate(_DIGITS_AS_ZERO)
    if lines.translate(_DIGITS_AS_ZERO) != layout * len(times):
        return None
    if first[2] != "Z" and lines.count(first[2].encode()) < len(times):
        return None
    without_zone = np.ndarray(len(times), f"S{first.end(1)}", lines, strides=(len(layout),))
    # Not `astype`, which crashes the process if one of over 500 texts is no date, such as February 30.
    seconds: Floats = np.array(without_zone.tolist(), "datetime64[us]").view(np.int64) / 1e6
    return np.where(seconds < 2**53 / 1e6, seconds, -1)  # A float holds no more microseconds exactly.
