"""What the charts show."""

import pytest

from stream_rita.analysis.console import charts
from stream_rita.analysis.console.past import Row
from stream_rita.analysis.report.evidence import open_evidence
from stream_rita.analysis.report.findings import find
from stream_rita.study.worlds import PAPER_WORLDS
from tests.support.exported import export_shard, simulate


def findings_after(periods, tmp_path, individuals=600, most_looks=0, **settings):
    world = PAPER_WORLDS[4].but(individuals=individuals, periods=periods)
    with open_evidence(export_shard(tmp_path / "rows.parquet", *simulate(world, **settings))) as evidence:
        return find(evidence, most_looks=most_looks)


def test_the_lift_at_an_earlier_period_is_what_a_report_said_then(tmp_path):
    lift = charts.of_experiment(findings_after(8, tmp_path, most_looks=4, holdout=0.3))[0]
    assert (lift.name, lift.periods) == ("lift", [1, 4, 7, 8])
    for at in (1, 3):
        then = findings_after(lift.periods[at], tmp_path, holdout=0.3).holdout.versus
        for series, versus in zip(lift.series, then, strict=True):
            shown = series.values[at], series.lows[at], series.highs[at]
            assert shown == pytest.approx((versus.score.estimate, versus.score.low, versus.score.high))


def test_a_long_experiment_without_a_holdout_shows_some_periods_and_always_the_last(tmp_path):
    findings = findings_after(202, tmp_path, individuals=10)
    shares, *others = charts.of_experiment(findings)
    assert [chart.name for chart in others] == ["switches", "probabilities"]
    assert shares.periods == list(range(2, 203, 2))
    assert shares.series[0].values == [findings.course.shares["A"][period - 1] for period in shares.periods]


def test_another_arms_probability_is_shown_only_where_it_follows_from_the_row():
    rows = [Row(2, "B", 0.75, None, None, 0, "policy"), Row(1, "A", 0.5, 3.0, 0.5, 1, "enrolled")]

    def probabilities(arms):
        return [series.values for series in charts.of_individual(rows, arms)[0].series]

    assert probabilities("AB") == [[0.5, 0.25], [0.5, 0.75]]
    assert probabilities("ABC") == [[0.5, None], [None, 0.75], [None, None]]
