"""The lift and the guardrails over time."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

from stream_rita.analysis.report.holdout import Holdout
from stream_rita.core.estimates.guardrails import Guardrail
from stream_rita.core.estimates.intervals import Interval
from stream_rita.core.estimates.sums import HistorySums
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.formats.history import Block
from stream_rita.core.settings import Metric

MOST_EARLIER = 24  # Points from before the console started. Each costs a pass over all individuals.
_MOST_POINTS = 200


class Point(NamedTuple):
    """The policy against the holdout, after one period."""

    period: int
    lifts: list[Interval | None]  # For each arm.
    guardrails: list[Guardrail]


def earlier_points(
    lifecycle: Lifecycle, guardrails: Mapping[str, Metric], history: Iterable[Block], before: int
) -> list[Point]:
    """Some periods before this one, from the history in order of period."""
    sums, points = HistorySums(lifecycle, guardrails, before), []
    wanted = range(1, before, before // MOST_EARLIER + 1)
    for period, blocks in groupby(history, lambda block: block.period):
        if not wanted or period > wanted[-1]:
            break
        for block in blocks:
            sums.add(block)
        if period in wanted:
            found = sums.assess(period)
            points.append(Point(period, found.verdict.lifts, found.guardrails))
    return points


def with_latest(points: list[Point], latest: Holdout) -> list[Point]:
    """Ends the trend with the report's own figures. A long one loses the point that is least missed."""
    lifts = [versus.lift for versus in latest.versus]
    points = [each for each in points if each.period < latest.period]
    points.append(Point(latest.period, lifts, latest.guardrails))
    if len(points) > _MOST_POINTS:
        del points[
            min(range(1, len(points) - 1), key=lambda at: points[at + 1].period - points[at - 1].period)
        ]
    return points
