"""What each chart shows. `static/charts.js` draws it, and the page repeats its figures in a table."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from stream_rita.analysis.console.past import Row
from stream_rita.analysis.console.trend import Point
from stream_rita.analysis.report.findings import Course, Findings
from stream_rita.analysis.report.holdout import Holdout
from stream_rita.core.estimates.guardrails import State
from stream_rita.core.estimates.intervals import Interval

_MOST_POINTS = 200


class Series(msgspec.Struct):
    name: str
    values: Sequence[float | None]  # One for each of the chart's periods.
    lows: Sequence[float | None] = ()  # These two are the ends of an interval, if the values have one.
    highs: Sequence[float | None] = ()


class Chart(msgspec.Struct):
    name: str
    title: str
    caption: str
    periods: Sequence[int]
    series: list[Series]
    kind: Literal["lines", "intervals", "points", "heat"] = "lines"
    percent: bool = True
    spans: Sequence[float] = (0, 1)  # Values that its axis reaches, whatever the figures are.


def of_experiment(findings: Findings, trend: list[Point]) -> list[Chart]:
    compared = _of_holdout(findings.holdout, trend) if findings.holdout and trend else []
    return _with_figures([*compared, *_of_course(findings.course)])


def _of_holdout(holdout: Holdout, trend: list[Point]) -> list[Chart]:
    def chart(name: str, title: str, figure: str, sign: int, rows: list[list[Interval | None]]) -> Chart:
        """Takes a row for each point, with an interval for each arm."""
        series = [
            Series(
                f"Against {versus.arm}",
                *([getattr(each, part, None) for each in intervals] for part in ("estimate", "low", "high")),
            )
            for versus, intervals in zip(holdout.versus, zip(*rows, strict=True), strict=True)
        ]
        caption = (
            f"The policy minus each holdout arm, in {figure} so far, with intervals. "
            f"{'Above' if sign > 0 else 'Below'} zero, the policy is ahead."
        )
        periods, percent = [point.period for point in trend], name == "participation"
        return Chart(
            name, title, caption, periods, series, "intervals", percent, [-0.01, 0.01] if percent else [0]
        )

    charts = [chart("lift", "Lift", holdout.judged_on, holdout.sign, [point.lifts for point in trend])]
    for at, guardrail in enumerate(holdout.guardrails):
        rows = [[check.difference for check in point.guardrails[at].versus] for point in trend]
        name = f"guardrail-{guardrail.metric}" if guardrail.metric else "participation"
        figure = guardrail.figure if guardrail.metric else "active periods"
        title = f"Guardrail: {guardrail.name}" + " (shows harm)" * (guardrail.state == State.harm)
        charts.append(chart(name, title, figure, guardrail.sign, rows))
    return charts


def _of_course(course: Course) -> list[Chart]:
    # Of a long experiment, only some periods are shown. The last is always among them.
    step = len(course.periods) // _MOST_POINTS + 1
    shown = slice((len(course.periods) - 1) % step, None, step)
    periods, tenths = course.periods[shown], zip(*course.probability_shares[shown], strict=True)
    return [
        Chart(
            "shares",
            "Arm shares",
            "The share of each period's responses that came on each arm, outside the holdout.",
            periods,
            [Series(arm, shares[shown]) for arm, shares in course.shares.items()],
        ),
        Chart(
            "switches",
            "Oscillation",
            "The share of responses on another arm than the same individual's response before.",
            periods,
            [Series("Switched", course.switch_rates[shown])],
            spans=[0, 0.05],
        ),
        Chart(
            "probabilities",
            "The spread of probabilities",
            f"The share of each period's responses at each probability of "
            f"{course.probability_of or 'the arm received'}.",
            periods,
            [Series(f"{at / 10:.1f} to {(at + 1) / 10:.1f}", shares) for at, shares in enumerate(tenths)],
            kind="heat",
        ),
    ]


def of_individual(rows: list[Row], arms: Sequence[str]) -> list[Chart]:
    """`arms` are all that the experiment has had."""
    rows = sorted(rows)
    periods = [row.period for row in rows]

    def probability(row: Row, arm: str) -> float | None:
        """A row has only that of the arm received. With two arms, it gives the other."""
        return row.probability if row.arm == arm else 1 - row.probability if len(arms) == 2 else None

    probabilities = Chart(
        "probabilities",
        "Probabilities",
        f"The probability that {'each arm' if len(arms) == 2 else 'their arm'} had in each period's draw.",
        periods,
        [Series(arm, [probability(row, arm) for row in rows]) for arm in arms],
        kind="lines" if len(arms) == 2 else "points",
    )
    responses = Chart(
        "responses",
        "Responses",
        "Their response in each period, marked by the arm that they were on.",
        periods,
        [Series(arm, [row.response if row.arm == arm else None for row in rows]) for arm in arms],
        kind="points",
        percent=False,
        spans=[],
    )
    return _with_figures([probabilities, responses])


def _with_figures(charts: list[Chart]) -> list[Chart]:
    return [each for each in charts if any(v is not None for series in each.series for v in series.values)]
