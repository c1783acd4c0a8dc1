"""What the charts show."""

from types import SimpleNamespace

import numpy as np
import pytest

from stream_rita.analysis.console import charts
from stream_rita.analysis.console.past import Row
from stream_rita.analysis.console.trend import earlier_points, with_latest
from stream_rita.analysis.export import write_export
from stream_rita.analysis.export_files import Files
from stream_rita.analysis.individuals import roster_of
from stream_rita.analysis.report.findings import find
from stream_rita.analysis.report.sources import open_evidence
from stream_rita.study.worlds import PAPER_WORLDS
from tests.support.driver import Driver
from tests.support.exported import export_shard, simulate


def findings_after(periods, tmp_path, individuals):
    world = PAPER_WORLDS[4].but(individuals=individuals, periods=periods)
    with open_evidence(export_shard(tmp_path / "rows.parquet", *simulate(world))) as evidence:
        return find(evidence)


def test_the_lift_and_guardrails_at_an_earlier_period_are_what_a_report_said_then(tmp_path):
    metrics = {
        "correct": {"measure": "mean"},
        "test": {"measure": "mean"},
        "crashes": {"measure": "sum", "goal": "minimize"},
    }
    design = {
        "arms": ["A", "B"],
        "metric": "correct",
        "holdout": 0.4,
        "guardrails": ["test"],
        "judge": "test",
    }
    tables = {"project": {"name": "app", "shards": 2}, "metrics": metrics, "experiments": {"app": design}}
    driver, random, reports = Driver(tables), np.random.default_rng(0), []
    for period in range(1, 5):
        if period == 3:
            design["guardrails"] = ["test", "crashes"]
            driver.apply(tables)
        for number in range(400):  # Some name A while they are on B, and so go uncredited.
            values = dict(zip(metrics, random.normal(size=3), strict=True))
            driver.send(
                {
                    "individual": f"u{number}",
                    "values": values,
                    "arms": {"app": "A"} if number % 4 == period % 4 or period == 1 else {},
                }
            )
        driver.close()
        roster = roster_of(driver.shards, "app", list)
        write_export(Files.of(tmp_path / "rows.parquet"), roster, driver.history, [])
        with open_evidence(tmp_path / "rows.parquet") as evidence:
            reports.append(find(evidence))

    history = sorted(driver.history, key=lambda block: block.period)
    trend = with_latest(earlier_points(roster.lifecycle, roster.guardrails, history, 4), reports[-1].holdout)
    lift, _, _, crashes, *_ = charts.of_experiment(reports[-1], trend)
    assert (lift.periods, crashes.title) == ([1, 2, 3, 4], "Guardrail: crashes")
    assert "in test" in lift.caption and "Below zero" in crashes.caption

    def shown(chart, at):
        return [part[at] for each in chart.series for part in (each.values, each.lows, each.highs)]

    def reported(intervals):
        return pytest.approx([end for each in intervals for end in (each.estimate, each.low, each.high)])

    for at, report in enumerate(reports):
        assert shown(lift, at) == reported(versus.lift for versus in report.holdout.versus)
    assert shown(crashes, 1) == [None] * 6
    assert shown(crashes, 2) == reported(
        check.difference for check in reports[2].holdout.guardrails[2].versus
    )


def test_a_long_trend_keeps_its_ends_and_stays_evenly_spread():
    trend = []
    for period in [*range(1, 1001), 1000]:  # A change of settings repeats a period.
        trend = with_latest(trend, SimpleNamespace(period=period, versus=[], guardrails=[]))
    periods = [point.period for point in trend]
    assert (len(periods), periods[0], periods[-1]) == (200, 1, 1000)
    assert np.diff(periods).min() > 0 and np.diff(periods).max() <= 10


def test_a_long_experiment_without_a_holdout_shows_some_periods_and_always_the_last(tmp_path):
    findings = findings_after(202, tmp_path, individuals=10)
    shares, *others = charts.of_experiment(findings, [])
    assert [chart.name for chart in others] == ["switches", "probabilities"]
    assert shares.periods == list(range(2, 203, 2))
    assert shares.series[0].values == [findings.course.shares["A"][period - 1] for period in shares.periods]


def test_another_arms_probability_is_shown_only_where_it_follows_from_the_row():
    rows = [Row(2, "B", 0.75, None, None, 0, "policy"), Row(1, "A", 0.5, 3.0, 0.5, 1, "enrolled")]

    def probabilities(arms):
        return [series.values for series in charts.of_individual(rows, arms)[0].series]

    assert probabilities("AB") == [[0.5, 0.25], [0.5, 0.75]]
    assert probabilities("ABC") == [[0.5, None], [None, 0.75], [None, None]]
