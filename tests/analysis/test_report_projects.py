"""The report on guardrails, on a judge, and on experiments that changed as they ran."""

import re
from dataclasses import asdict, replace

import duckdb
import numpy as np
import pytest

from benchmarks import guardrails as benchmark
from stream_rita.analysis.export import write_export
from stream_rita.analysis.export_files import Files
from stream_rita.analysis.individuals import roster_of
from stream_rita.analysis.report.findings import find
from stream_rita.analysis.report.page import render
from stream_rita.analysis.report.sources import live_evidence
from stream_rita.analysis.report.wording import verdict_of
from stream_rita.analysis.row_files import RowFiles
from stream_rita.cli.report import make_report
from stream_rita.core.estimates.sums import HistorySums, can_extend
from stream_rita.core.estimates.verdict import Result
from stream_rita.study.worlds import Effect
from tests.analysis.test_report import assert_no_nan
from tests.support import changing
from tests.support.driver import Driver

TABLES = {
    "project": {"name": "app", "shards": 2},
    "metrics": {"xp": {"measure": "sum"}, "test": {"measure": "mean"}, "Test": {"measure": "level"}},
}
DESIGN = {"arms": ["A", "B"], "metric": "xp", "holdout": 0.5}


def tables_with(**design):
    return TABLES | {"experiments": {"app": DESIGN | design}}


def report_on(tmp_path, shards, history, name="app", file="out.parquet"):
    write_export(Files.of(tmp_path / file), roster_of(shards, name, lambda: history), history, [])
    findings = make_report(tmp_path / file, None)
    assert_no_nan(findings)
    return findings


def report_after(tmp_path, study, periods=None):
    run = benchmark.Run(study, seed=0)
    for number in run.periods():
        if number == periods:
            break
    return report_on(tmp_path, [run.shard], run.history, benchmark.NAME)


@pytest.mark.parametrize("file", ["out.parquet", "out.csv"])
def test_the_worker_and_the_report_find_the_same_figures(tmp_path, file):
    driver, random = Driver(tables_with(guardrails=["Test"], judge="test")), np.random.default_rng(0)
    for period in range(1, 6):
        names = [f"u{number}" for number in range(300 + 40 * period) if random.random() < 0.8]
        driver.send(*({"type": "enroll", "individual": name, "arms": {"app": "A"}} for name in names))
        driver.command("override", individual=names[period], arm="B")
        for _ in range(2):
            values = (dict(zip(TABLES["metrics"], random.normal(size=3), strict=True)) for _ in names)
            arms = ({"app": "A"} if random.random() < 0.2 else {} for _ in names)  # Some go uncredited.
            driver.send(*({"individual": name, "values": next(values), "arms": next(arms)} for name in names))
        if period == 5:
            driver.command("end", arm="A")
        driver.close(discard=period == 2)
    holdout = report_on(tmp_path, driver.shards, driver.history, file=file).holdout
    sums = HistorySums(driver.part.lifecycle, driver.shards[0].timeline.metrics, until=4)
    for block in driver.history:
        sums.add(block)
    found = sums.assess(4)

    def figures(lifts, totals, guardrails):
        intervals = [*lifts, *totals, *(check.difference for each in guardrails for check in each.versus)]
        return [end for each in intervals for end in (each.low, each.estimate, each.high)]

    assert [each.name for each in holdout.guardrails] == ["participation", "Test", "test"]
    lifts, totals = zip(*((each.lift, each.total) for each in holdout.versus), strict=True)
    assert figures(found.verdict.lifts, found.optimised.lifts, found.guardrails) == pytest.approx(
        figures(lifts, totals, holdout.guardrails)
    )


def leaves(value):
    if isinstance(value, dict):
        return leaves(list(value.items()))
    return [leaf for each in value for leaf in leaves(each)] if isinstance(value, list | tuple) else [value]


def assert_alike(found, expected):
    assert leaves(asdict(found)) == pytest.approx(leaves(asdict(expected)))


def test_findings_from_only_the_new_periods_equal_those_from_a_whole_export(tmp_path):
    tables = changing.first_tables(shards=2)
    driver, earlier, resumed = Driver(tables), None, 0
    for period in range(1, 9):
        changing.drive(driver, tables, [period])
        driver.send(
            *(
                {"individual": f"u{n}", "values": {"correct": n % 3}, "arms": {"hints": "A"}}
                for n in range(150)
            )
        )
        roster = roster_of(driver.shards, "hints", list)
        if earlier and can_extend(earlier, roster.lifecycle):
            resumed += 1
        else:
            files = RowFiles(tmp_path / "rows")
        new = [block for block in driver.history if block.period >= files.open_period]
        found, earlier = find(live_evidence(roster, files, new, [])), roster.lifecycle
        assert_alike(found, report_on(tmp_path, driver.shards, driver.history, "hints"))
    assert resumed >= 4 and found.holdout.removed and found.holdout.overridden and found.arms.responses

    kept = [
        (name, period, roster.lifecycle.arm_names[row["arm"][0]], row["outcomes"][0], row["decided_in"][0])
        for name, serial in zip(roster.columns["individual"], roster.columns["serial"], strict=True)
        for period, row in files.rows_of(serial, range(10))
    ]
    columns = "individual, period, arm, outcomes, decided_in"
    exported = duckdb.read_parquet(str(tmp_path / "out.parquet")).select(columns).fetchall()
    assert sorted(kept) == sorted(exported) and any(outcomes == 0 for *_, outcomes, _ in kept)


def test_a_removed_arms_comparison_counts_uncredited_outcomes(tmp_path):
    driver, random = Driver(tables_with(arms=["A", "B", "C"], policy="pooled")), np.random.default_rng(0)
    for period in range(1, 5):
        if period == 4:
            then = report_on(tmp_path, driver.shards, driver.history).holdout
            driver.apply(tables_with(policy="pooled"))
        for arm in "AB":  # An outcome that names another arm than their own goes uncredited.
            values = enumerate(random.exponential(size=400))
            driver.send(
                *({"individual": f"u{n}", "values": {"xp": xp}, "arms": {"app": arm}} for n, xp in values)
            )
        driver.close()
    (look,) = report_on(tmp_path, driver.shards, driver.history, file="out.csv").holdout.removed
    assert then.groups[0].uncredited_share > 0.3 and then.versus[2].lift
    assert_alike(look.versus[0], then.versus[2])


def test_a_removed_experiment_is_still_judged_on_a_metric_that_is_no_longer_declared(tmp_path):
    driver, random = Driver(tables_with(judge="test")), np.random.default_rng(0)
    driver.send(*({"type": "enroll", "individual": f"u{n}", "arms": {"app": "A"}} for n in range(300)))
    driver.send(*({"individual": f"u{n}", "values": {"xp": 1, "test": random.normal()}} for n in range(300)))
    driver.close()
    driver.command("end", arm="A")
    before = report_on(tmp_path, driver.shards, driver.history)
    driver.apply(TABLES | {"metrics": {"xp": {"measure": "sum"}}, "experiments": {}})
    roster = roster_of(driver.shards, "app", lambda: driver.history)
    assert roster.lifecycle.removed and "test" not in driver.shards[0].timeline.metrics
    after = find(live_evidence(roster, RowFiles(tmp_path / "rows"), driver.history, []))
    assert after.holdout.judged_on == "mean score in test" and after.holdout.versus[0].lift
    assert_alike(after, before)


def test_a_judge_shows_the_harm_that_right_answers_hide(tmp_path):
    findings = report_after(tmp_path, benchmark.STUDIES["harder-teaches-more"])
    verdict = verdict_of(findings)
    assert verdict.sentence.startswith(
        "The policy did worse than a single arm: by period 60, the mean score in test"
    )
    assert "lower than with everyone on B" in verdict.sentence
    assert re.match(
        r"Among those kept on one arm, B .*: its mean score in test is [\d.]+ higher", verdict.arms
    )
    assert verdict.guardrails == "There is harm: the mean score in test is lower under the policy than on B."
    assert [versus.score.side() for versus in findings.holdout.versus] == [0, 0]
    page = render(findings)
    assert verdict.guardrails in page and page.count("<b>yes</b>") == 1


def test_a_removed_arm_is_compared_as_it_was_when_it_went(tmp_path):
    study = benchmark.STUDIES["arm-removed"]
    study = study.but(arms=study.world.arms | {"C": Effect(mean=0)}, periods=8)
    then, findings = report_after(tmp_path, study, periods=4), report_after(tmp_path, study)
    ((look,), expected) = findings.holdout.removed, then.holdout.versus[2]
    assert (look.period, [each.arm for each in findings.holdout.versus]) == (4, ["A", "B"])
    assert (look.versus[0].arm, look.versus[0].result) == ("C", Result.better)
    for name in ("lift", "total", "participation", "retention"):
        assert vars(getattr(look.versus[0], name)) == pytest.approx(vars(getattr(expected, name)))
    assert "The removed arm <bdi>C</bdi>" in render(findings)


def test_arms_that_beat_each_other_in_a_circle_have_no_leader(tmp_path):
    findings = report_after(tmp_path, benchmark.STUDIES["arm-added"].but(periods=8))
    circle = zip(findings.holdout.between, ("AB", "BC", "CA"), strict=True)
    between = [replace(pair, holdout_arm=first, arm=second) for pair, (first, second) in circle]
    verdict = verdict_of(replace(findings, holdout=replace(findings.holdout, between=between)))
    assert verdict.arms.startswith("Among those kept on one arm, no arm is ahead of all the others.")


def test_it_names_a_change_of_policy_and_warns_of_outsiders_on_another_arm(tmp_path):
    driver, french = Driver(tables_with(eligible={"course": "fr"})), {"course": "fr"}
    driver.send({"type": "enroll", "individual": "in", "arms": {"app": "A"}, "attributes": french})
    driver.send({"type": "enroll", "individual": "out", "arms": {"app": "A"}})
    driver.close()
    assert report_on(tmp_path, driver.shards, driver.history).notes == []
    driver.apply(tables_with(eligible=french, policy="pooled"))
    driver.send(*({"type": "enroll", "individual": f"out{n}", "arms": {"app": "B"}} for n in range(7)))
    driver.close()
    outsiders, policy = report_on(tmp_path, driver.shards, driver.history).notes
    assert outsiders.startswith(
        "Records of people outside the experiment who got another arm than the default: 7."
    )
    assert policy == "The policy changed from rita to pooled in period 3."
