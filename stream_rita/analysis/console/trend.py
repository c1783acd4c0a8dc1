"""The lift and the guardrails as they stood after earlier periods."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from stream_rita.analysis.report.holdout import Holdout
from stream_rita.core.estimates.guardrails import Guardrail
from stream_rita.core.estimates.intervals import Interval
from stream_rita.core.estimates.sums import HistorySums
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.formats.history import Block
from stream_rita.core.settings import Metric

MOST_EARLIER = 24  # Each costs a pass over all individuals.


class Point(NamedTuple):
    """The policy against the holdout, after one period."""

    period: int
    lifts: list[Interval | None]  # For each arm.
    guardrails: list[Guardrail]


def trend_of(
    lifecycle: Lifecycle, guardrails: Mapping[str, Metric], history: Iterable[Block], latest: Holdout | None
) -> list[Point]:
    """Takes the history in order of period. The last point is the report's own."""
    if latest is None or not latest.versus:
        return []
    # A removed experiment can name a guardrail that the project no longer declares.
    experiment = lifecycle.experiment.model_copy(update={"guardrails": tuple(guardrails)})
    sums, points = HistorySums(replace(lifecycle, experiment=experiment), guardrails, latest.period), []
    wanted = range(1, latest.period, latest.period // MOST_EARLIER + 1)
    for period, blocks in groupby(history, lambda block: block.period):
        if period >= latest.period:
            break
        for block in blocks:
            sums.add(block)
        if period in wanted:
            found = sums.assess(period)
            points.append(Point(period, found.verdict.lifts, found.guardrails))
    return [*points, Point(latest.period, [versus.lift for versus in latest.versus], latest.guardrails)]
