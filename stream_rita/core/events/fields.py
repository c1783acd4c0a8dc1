"""The limits and field rules that outcomes and commands share, and the messages for breaking them."""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import accumulate
from typing import Annotated, NamedTuple, TypeVar

import msgspec
import numpy as np

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.errors import RitaError

RECORD_LIMIT_BYTES = 256 * 1024
NAME_LIMIT = 256  # Characters in an individual or an id.
DEPTH_LIMIT = 100
MOST_ATTRIBUTES = 100
ATTRIBUTES_LIMIT_BYTES = 8 * 1024
MILLISECONDS_FROM = 1e11
# How many of a number make a second, from each size upward. NaN marks the numbers that spell a date, such as
# 20270102090000, and Windows' ticks. As Unix times they would lie before 2002 or after 2590.
_UNITS = {
    MILLISECONDS_FROM: 1e3,
    1970e8: math.nan,
    2200e8: 1e3,
    1970e10: math.nan,
    2200e10: 1e3,
    1e14: 1e6,
    1970e13: math.nan,
    2200e13: 1e6,
    1e17: math.nan,
    1e18: 1e9,
}
_UNIT_EDGES, _PER_SECOND = np.array(list(_UNITS)), np.array([1, *_UNITS.values()])

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Not `\s`, which also matches separators that `float` refuses.
NUMBER = r"^[ \t\r\n]*[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?[ \t\r\n]*$"
_STRING_OR_NO_BRACKET = re.compile(rb'"(?:[^"\\]|\\.)*+"?|[^\[\]{}"]+', re.DOTALL)

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=NAME_LIMIT)] | int
Id = Annotated[str, msgspec.Meta(max_length=NAME_LIMIT)] | int | None
Time = float | str | None
T = TypeVar("T")

WANTED = {
    "type": "one of the types in the event contract",
    "individual": f"text of 1 to {NAME_LIMIT} characters, or an integer",
    "value": "a finite number, true or false",
    "arm": "the name of one of the experiment's arms",
    "time": "ISO 8601 with a zone, such as 2027-01-01T10:00:00Z, or Unix time",
    "id": f"text of up to {NAME_LIMIT} characters, or an integer",
    "attributes": f"up to {MOST_ATTRIBUTES} texts, numbers or booleans in {ATTRIBUTES_LIMIT_BYTES} bytes",
    "period": "a whole number from 1",
    "discard": "true or false",
    "periods": "an object of experiments' names and their open periods",
    "experiment": (
        "the name of one of the project's experiments, or with `settings` a valid [experiment] table"
    ),
    "project": "valid settings, as `stream-rita apply` does",
    "retention_days": 'a number above 0, or "unlimited"',
    "why": "text of up to 1,000 characters",
}


class Problem(NamedTuple):
    """Why a record is rejected."""

    reason: str
    detail: str


class Refused(RitaError):
    """Raised for a record or a field that has a `Problem`."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem.detail}."


def bad_field(field: str, why: str, reason: str = "invalid_field") -> Problem:
    return Problem(reason, f"`{field}` {why}; send {WANTED[field]}")


def unknown_arm(field: str, arms: Sequence[str]) -> Problem:
    return Problem("unknown_arm", f"`{field}` is not in this experiment; send one of {list(arms)}")


@lru_cache(maxsize=1024)
def _explain(message: str, well_formed: bool) -> Problem:
    if not well_formed:
        return Problem("invalid_json", f"{message}; send one JSON object in UTF-8")
    if missing := re.match(r"Object missing required field `(\w+)`", message):
        return bad_field(missing[1], "is missing", "missing_field")
    why, _, place = message.rpartition(" - at `$.")
    field = re.split(r"\W", place)[0]
    if why and field in WANTED:
        why = "text that is not a number" if "matching regex" in why else why
        return bad_field(field, f"is not valid ({why[:200]})")
    return Problem("invalid_json", f"{message[:200]}; send one JSON object a record")


def explain(error: Exception) -> Problem:
    """Words for what a JSON decoder raised."""
    return _explain(str(error), isinstance(error, msgspec.ValidationError))


def over_limit(payload: bytes, limit_bytes: int = RECORD_LIMIT_BYTES) -> Problem | None:
    """Depth is checked here because the decoder's own limit moves with the call stack, and a recovery must
    refuse exactly what the live run refused."""
    if len(payload) > limit_bytes:
        return Problem("too_large", f"the record has {len(payload)} bytes; send at most {limit_bytes}")
    if payload.count(b"[") + payload.count(b"{") > DEPTH_LIMIT:
        brackets = _STRING_OR_NO_BRACKET.sub(b"", payload)
        if any(depth > DEPTH_LIMIT for depth in accumulate(1 if b in b"[{" else -1 for b in brackets)):
            return Problem("too_large", f"the record nests over {DEPTH_LIMIT} deep; send a flatter one")
    return None


def over_limits(payloads: list[bytes], sizes: Ints) -> dict[int, Problem]:
    """`over_limit` for many records of these sizes, by position."""
    # `argmax`, because `max` takes several times as long to start, and the client checks one record a call.
    if not payloads or sizes[sizes.argmax()] <= 2 * DEPTH_LIMIT:
        return {}  # Too few bytes to break a limit and still be JSON.
    # The two opening brackets differ in one bit.
    brackets = np.flatnonzero(np.frombuffer(b"".join(payloads), np.uint8) | 0x20 == ord("{"))
    counts = np.diff(np.searchsorted(brackets, np.cumsum(sizes)), prepend=0)
    doubtful = (sizes > RECORD_LIMIT_BYTES) | ((counts > DEPTH_LIMIT) & (sizes > 2 * DEPTH_LIMIT))
    return {at: problem for at in np.flatnonzero(doubtful).tolist() if (problem := over_limit(payloads[at]))}


def decode_one(decode: Callable[[bytes], T], payload: bytes, limit_bytes: int) -> T:
    if problem := over_limit(payload, limit_bytes):
        raise Refused(problem)
    try:
        return decode(payload)
    except ValueError as error:
        raise Refused(explain(error)) from None


def individual_of(given: object) -> str:
    """The id as it is stored. Events, commands, lookups and the command line all go through this."""
    if isinstance(given, (str, int, np.integer)) and not isinstance(given, bool):
        name = str.__str__(given) if isinstance(given, str) else str(int(given))
        # A lone surrogate has no UTF-8 form.
        if 0 < len(name) <= NAME_LIMIT and (name.isascii() or name.encode(errors="ignore").decode() == name):
            return name
    raise Refused(
        Problem("invalid_field", f"`individual` is not valid. An individual is {WANTED['individual']}")
    )


def seconds_of(time: float | str) -> float:
    """Unix seconds for a `time` field."""
    seconds = None
    if isinstance(time, str):
        try:  # A date first, as for a whole column: some text reads as both a date and a number.
            seconds = (datetime.fromisoformat(_plain_iso(time)) - EPOCH).total_seconds()
        except (ValueError, TypeError) as error:
            if not re.match(NUMBER, time):
                why = "has no zone" if isinstance(error, TypeError) else "is not a date"
                raise Refused(bad_field("time", why)) from None
    if seconds is None:
        seconds = float(unix_seconds(np.array(float(time))))
    if math.isnan(seconds):
        raise Refused(bad_field("time", "looks like a date without separators, or like Windows ticks"))
    if seconds < 0:
        raise Refused(bad_field("time", "is before 1970"))
    return seconds


def unix_seconds(numbers: Floats) -> Floats:
    """Reads Unix times in the unit that their size implies. One that spells a date becomes NaN."""
    seconds: Floats = numbers / _PER_SECOND[np.searchsorted(_UNIT_EDGES, numbers, side="right")]
    return seconds


def _plain_iso(time: str) -> str:
    """Java appends the zone's name to the offset, and BigQuery and Go write UTC as a word."""
    return re.sub(r"( ?\+0000)? UTC$", "Z", re.sub(r"\[[\w/+:-]+\]$", "", time))


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
