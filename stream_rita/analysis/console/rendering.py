"""Fills the console's templates."""

import json
import time
from datetime import UTC, datetime
from typing import Any

import msgspec
from markupsafe import Markup

from stream_rita.analysis.report.page import templates_in
from stream_rita.core.words import counted_noun

_UNITS_S = {"days": 86_400, "hours": 3_600, "min": 60}


def render(template: str, values: dict[str, Any]) -> str:
    return _environment.get_template(template).render(values)


def _utc(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _from_now(time_s: float) -> str:
    """Such as "3 min ago" and "in 5 hours"."""
    gap_s = time_s - time.time()
    unit, size_s = next((each for each in _UNITS_S.items() if abs(gap_s) >= 2 * each[1]), ("s", 1))
    span = f"{abs(gap_s) / size_s:,.0f} {unit}"
    return f"in {span}" if gap_s > 0 else f"{span} ago"


def _with_code(text: str) -> Markup:
    """A message, with the parts that it has in backticks set as code."""
    parts = enumerate(text.split("`"))
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in parts)


def _spelled(setting: Any) -> str:
    return "not set" if setting is None else json.dumps(setting, ensure_ascii=False)


_environment = templates_in("stream_rita.analysis.console", "templates")
_environment.filters |= {
    "counted": counted_noun,
    "utc": _utc,
    "from_now": _from_now,
    "with_code": _with_code,
    "spelled": _spelled,
    "json": lambda value: msgspec.json.encode(value).decode(),
}
