"""The opening lines, in experiments and files that could mislead them."""

import json
import re

import numpy as np
import pytest

from stream_rita.analysis.export import write_export
from stream_rita.analysis.export_files import Files
from stream_rita.analysis.individuals import roster_of
from stream_rita.analysis.report import sources
from stream_rita.analysis.report.spelling import likely_typos
from stream_rita.analysis.report.wording import verdict_of
from stream_rita.cli.report import make_report
from stream_rita.core.events.commands import Override
from stream_rita.core.records import Record
from stream_rita.study.simulation import Simulator, experiment_for
from stream_rita.study.worlds import BEHAVING_WORLDS, PAPER_WORLDS, Effect
from tests.analysis.test_report import ALIKE, assert_no_nan, findings_of, run, trial_file, trial_rows
from tests.support.changing import drive, first_tables
from tests.support.driver import Driver
from tests.support.exported import export_shard, history_of, simulate

SMALL = {"individuals": 3000, "periods": 8}


def verdict_in(tmp_path, world, **settings):
    return verdict_of(findings_of(tmp_path, *simulate(world, holdout=0.5, **settings)))


class App:
    """An experiment that a test drives by hand, with the decisions that it published."""

    def __init__(self, size, **settings):
        self.simulator, self.batches = Simulator(experiment_for(ALIKE, holdout=0.5, **settings)), []
        self.rows = np.arange(size)
        self._publish(self.simulator.enroll([f"u{row}" for row in self.rows]))

    def _publish(self, *decisions):
        self.batches += history_of(*decisions)

    def override(self, row, arm):
        self._publish(
            *self.simulator.shard.take_command(Record(0, 0, 0, Override(f"u{row}", arm).encode())).outputs
        )

    def period(self, values):
        self.simulator.send(self.rows, values)
        self._publish(self.simulator.close())

    def findings(self, tmp_path):
        return findings_of(tmp_path, self.simulator.shard, self.batches)


def test_losing_weak_learners_gets_the_same_words_whatever_is_added_to_the_scores(tmp_path):
    world = BEHAVING_WORLDS["switch-loses-weak"].but(**SMALL)
    verdict = verdict_in(tmp_path, world)
    assert verdict == verdict_in(tmp_path, world.but(arms={"A": Effect(mean=5.1), "B": Effect(mean=5.1)}))
    assert verdict.helped is None
    assert "people took part less under it than on A and B" in verdict.sentence
    assert verdict.outlook.startswith("More individuals will not change this")
    assert re.match(r"People took part in \d\d\.\d% fewer periods", verdict.participation)


@pytest.mark.parametrize("name", ["switch-adds-practice", "more-but-worse"])
def test_more_practice_does_not_hide_a_worse_score(tmp_path, name):
    verdict = verdict_in(tmp_path, BEHAVING_WORLDS[name].but(individuals=8000, periods=8))
    assert re.match(
        r"The policy did worse .* mean score .* lower than with everyone on A [^B]*$", verdict.sentence
    )
    assert verdict.arms.startswith("Among those kept on one arm, A is ahead")
    assert re.search(r"outcomes per individual are [\d.]+ more than on A", verdict.caveats[0])


def test_an_arm_that_is_harder_today_but_teaches_more_is_not_called_worse(tmp_path):
    arms = {"A": Effect(mean=0.8), "B": Effect(mean=0.5, teaches=0.4)}
    verdict = verdict_in(tmp_path, BEHAVING_WORLDS["harder-teaches-more"].but(arms=arms, **SMALL))
    assert verdict.arms.startswith("Among those kept on one arm, B is ahead")
    assert re.search(r"on B is [\d.]+ lower than on A .* which only the holdout shows\.$", verdict.arms)
    assert any(
        text.startswith("The holdout contradicts the immediate effect against B") for text in verdict.caveats
    )


def test_the_immediate_effect_agrees_with_the_holdout_and_needs_none(tmp_path, monkeypatch):
    world = PAPER_WORLDS[4].but(individuals=1000, periods=8)
    made = simulate(world, holdout=0.5)
    findings = findings_of(tmp_path, *made)
    for immediate, versus in zip(findings.immediate, findings.holdout.versus, strict=True):
        assert versus.score.low < immediate.effect.estimate < versus.score.high
        assert immediate.effect.low > 0 and not immediate.contradicted
    monkeypatch.setattr(sources, "_BATCH_ROWS", 2500)
    in_batches = findings_of(tmp_path, *made)
    assert (in_batches.holdout, in_batches.immediate) == (findings.holdout, findings.immediate)
    assert "higher than on" in verdict_of(findings_of(tmp_path, *simulate(world))).immediate


def test_a_zero_on_delivery_is_not_retention(tmp_path):
    app, random = App(600, measure="sum"), np.random.default_rng(0)
    for period in range(8):
        app.period(random.uniform(1, 2, 600) * ((app.rows < 240) | (period < 3)))
    groups = app.findings(tmp_path).holdout.groups
    assert sum(group.retention * group.individuals for group in groups) == pytest.approx(240)
    assert sum(group.active_periods * group.individuals for group in groups) == pytest.approx(
        240 * 8 + 360 * 3
    )


def test_overridden_individuals_are_in_no_group_even_once_released(tmp_path):
    app, random = App(600), np.random.default_rng(0)
    for row in range(50):
        app.override(row, "B")
    for period in range(4):
        if period == 2:
            app.override(0, None)
        app.period(random.normal(5, 1, 600) + 1000 * (app.rows < 50))
    findings = app.findings(tmp_path)
    assert sum(group.individuals for group in findings.holdout.groups) == 550
    assert [group.score for group in findings.holdout.groups] == pytest.approx([5] * 3, abs=0.2)
    assert list(findings.arms.means.values()) == pytest.approx([5] * 2, abs=0.2)
    assert findings.holdout.overridden == 50
    assert findings.notes == ["Individuals left out because they were overridden: 50."]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"individuals": 60},
            r"A first comparison would take about \d+ more individuals\. Nobody has joined",
        ),
        (
            {"individuals": 1500, "late_joiners": 0.8, "noise_sd": 0.5},
            r"helped would take about [\d,]+ more individuals\. At the recent rate .* \d+ more p",
        ),
        (
            {"individuals": 8000, "noise_sd": 2, "periods": 10},
            r"With the present individuals alone, it would take about \d+ more p",
        ),
    ],
)
def test_it_says_what_a_verdict_would_take(tmp_path, changes, expected):
    world = PAPER_WORLDS[4].but(**{"individuals": 600, "periods": 8} | changes)
    findings = findings_of(tmp_path, *simulate(world, holdout=0.5))
    assert re.search(expected, verdict_of(findings).outlook)
    assert_no_nan(findings)


def test_rounding_error_is_no_fall_in_participation(tmp_path):
    verdict = verdict_in(tmp_path, PAPER_WORLDS[4].but(individuals=1500, periods=8, late_joiners=0.8))
    assert (verdict.helped, verdict.caveats) == (True, [])
    assert verdict.participation == "People took part in as many periods under the policy as on any one arm."


def test_the_json_has_the_keys_that_scripts_read(tmp_path):
    path = export_shard(tmp_path / "out.parquet", *simulate(ALIKE, holdout=0.4))
    found = json.loads(run(path, "--json"))
    holdout = found["holdout"]
    for part, keys in (
        (found, "verdict title individuals settings ended_in holdout arms course diagnosis notes"),
        (found["verdict"], "helped sentence caveats arms"),
        (holdout, "period alpha retained_from groups versus"),
        (holdout["groups"][0], "holdout_arm individuals total outcomes retention uncredited_share"),
        (holdout["versus"][0], "arm total outcomes retention"),
        (holdout["versus"][0]["total"], "estimate low high"),
    ):
        assert set(keys.split()) <= set(part)


def test_the_sentence_on_arms_ignores_a_constant(tmp_path):
    rows = trial_rows()
    plain, shifted = (
        verdict_of(make_report(trial_file(tmp_path, [(*row[:4], row[4] + add) for row in rows]), None)).arms
        for add in (0, 100)
    )
    assert plain == shifted
    assert re.match(r"Within a single period, the response on B is 1\.\d+ higher than on A", plain)


@pytest.mark.parametrize(
    ("reference", "rest"),
    [("A", r"It is [01]\.\d+ higher than on A"), ("B", r"Next comes A, where it is .* lower")],
)
def test_of_three_arms_the_winner_is_named(tmp_path, reference, rest):
    rows = [(*row[:4], row[4] - 9 * (row[2] == "C")) for row in trial_rows("ABC")]
    sentence = verdict_of(make_report(trial_file(tmp_path, rows), None, reference)).arms
    assert re.match(rf"Within a single period, the response is highest on B\. {rest}", sentence)


def test_a_stray_spelling_is_named_and_costs_no_estimate(tmp_path):
    rows = trial_rows(["notify", "quiet"])
    clean = make_report(trial_file(tmp_path, rows), None)
    stray = make_report(trial_file(tmp_path, [*rows, ("u0", 9, "Notfy", 0.5, 1)]), None)
    assert (stray.arms, stray.course) == (clean.arms, clean.course)
    assert stray.notes[0].startswith("The arm 'Notfy', in 1 row, may be a typo for 'notify'. It is left out.")


def test_arms_that_only_look_alike_are_no_typos():
    assert likely_typos({"variant_1": 90, "variant_2": 80, "other": 3}) == {}
    assert likely_typos({"variant_1": 9, "variant_2": 8}) == {}
    assert likely_typos({"new hint": 90, "New_Hint": 40, "A": 50, "a ": 1}) == {
        "New_Hint": "new hint",
        "a ": "A",
    }


def test_a_report_survives_changed_arms_and_says_when_they_changed(tmp_path):
    tables = first_tables()

    driver = Driver(tables)
    drive(driver, tables, range(1, 9))
    roster = roster_of(driver.shards, "hints", lambda: driver.history)
    write_export(Files.of(tmp_path / "out.parquet"), roster, driver.history, [])
    findings = make_report(tmp_path / "out.parquet", None)
    assert [versus.arm for versus in findings.holdout.versus] == ["A", "B", "D"]
    assert list(findings.course.shares) == ["A", "B", "D", "C"] and findings.course.shares["C"][0] > 0
    assert any(note.startswith("The arm C was removed in period 4") for note in findings.notes)
    assert any(note.startswith("The arm D was added in period 3") for note in findings.notes)
    later = np.array(findings.course.responses)[np.array(findings.course.periods) > 4]
    assert 0 < findings.arms.responses <= later.sum() < sum(findings.course.responses)
    assert_no_nan(findings)
