import json
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
from typer.testing import CliRunner

from stream_rita.analysis.report.page import render
from stream_rita.analysis.report.wording import verdict_of
from stream_rita.cli import app
from stream_rita.cli.demo import write_report
from stream_rita.cli.report import make_report
from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Boundary, End
from stream_rita.core.records import Record
from stream_rita.core.settings import Experiment
from stream_rita.core.shard import Shard
from stream_rita.study.worlds import PAPER_WORLDS, Effect, World
from tests.support.browser import chromium
from tests.support.driver import first_settings
from tests.support.exported import export_shard, part_of, simulate

HEADER = "individual,period,arm,probability,response\n"
SMALL = {"individuals": 1500, "periods": 10}


def run(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False).stdout


def findings_of(tmp_path, shard, batches, name="out.parquet"):
    return make_report(export_shard(tmp_path / name, shard, batches), None)


def trial_file(tmp_path, rows):
    (tmp_path / "trial.csv").write_text(HEADER + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return tmp_path / "trial.csv"


def trial_rows(arms="AB", size=100, periods=6):
    random = np.random.default_rng(0)
    drawn = random.integers(0, len(arms), (size, periods))
    return [
        (f"u{who}", period, arms[arm], 1 / len(arms), arm + random.normal())
        for (who, period), arm in np.ndenumerate(drawn)
    ]


def assert_no_nan(findings):
    def finite(value):
        inside = (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else []
        )
        return all(map(finite, inside)) and (not isinstance(value, float) or np.isfinite(value))

    assert finite(msgspec.to_builtins(findings, enc_hook=str))
    assert not re.search(r"\b(nan|inf|None)\b", re.sub(r'src="[^"]*"', "", render(findings)))


def test_drink_less_gives_the_known_effect(shared_data, tmp_path):
    found = json.loads(run(shared_data / "drinkless.csv", "--json", "--out", tmp_path / "page.html"))
    notify = found["arms"]["contrasts"]["notify"]
    assert round(notify["difference"]["estimate"], 4) == 0.0894
    assert round(notify["standard_error"], 4) == 0.0085
    assert list(notify["ratio"].values()) == pytest.approx([3.480, 2.871, 4.217], rel=0.002)
    assert (found["individuals"], found["arms"]["responses"], found["verdict"]["caveats"]) == (
        349,
        10_470,
        [],
    )
    assert all(figure in (tmp_path / "page.html").read_text() for figure in ("+0.0894", "0.0085", "3.480"))


@pytest.mark.parametrize(("goal", "direction"), [("maximize", "higher"), ("minimize", "lower")])
def test_the_policy_helps_where_individuals_differ_whichever_way_is_better(tmp_path, goal, direction):
    shard, batches = simulate(PAPER_WORLDS[4].but(**SMALL), holdout=0.5, goal=goal)
    findings = findings_of(tmp_path, shard, batches)
    verdict = verdict_of(findings)
    assert verdict.helped is True
    assert re.match(
        rf"The policy helped: by period 10, .* {direction} than with everyone on B", verdict.sentence
    )
    totals, reasons = (part_of(shard).members[name][:1500] for name in ("lifetime_total", "reason"))
    on_b = totals[(reasons == 4) & (part_of(shard).members["arm"][:1500] == 1)]
    assert findings.holdout.versus[1].total.estimate == pytest.approx(
        totals[reasons != 4].mean() - on_b.mean()
    )
    assert findings.arms.responses == 10 * np.count_nonzero(reasons != 4)
    assert findings_of(tmp_path, shard, batches, "out.csv").holdout == findings.holdout


def test_it_says_so_when_one_arm_for_all_is_better(tmp_path):
    verdict = verdict_of(findings_of(tmp_path, *simulate(PAPER_WORLDS[1].but(**SMALL), holdout=0.2)))
    assert verdict.helped is False
    assert re.match(r"The policy did worse .* lower than with everyone on A \([^)]*\)\.$", verdict.sentence)


def test_fewer_errors_from_those_who_left_is_no_help(tmp_path):
    shard, batches = simulate(PAPER_WORLDS[4].but(**SMALL), holdout=0.5, goal="minimize")
    leavers = np.flatnonzero(part_of(shard).members["reason"][:1500] != 4)[::3]
    part_of(shard).members["last_period"][leavers] = 2
    verdict = verdict_of(findings_of(tmp_path, shard, batches))
    assert verdict.helped is None
    assert "people took part less under it than on A and B" in verdict.sentence
    assert re.match(r"Retention is lower under the policy than on A, by 33\.\d", verdict.caveats[0])


def test_more_practice_is_reported_beside_the_verdict(tmp_path):
    shard, batches = simulate(PAPER_WORLDS[4].but(presence=0.8, **SMALL), holdout=0.5)
    assert verdict_of(findings_of(tmp_path, shard, batches)).caveats == []
    on_policy = np.flatnonzero(part_of(shard).members["reason"][:1500] != 4)
    for column in ("lifetime_total", "lifetime_count"):
        part_of(shard).members[column][on_policy] *= 2
    caveats = verdict_of(findings_of(tmp_path, shard, batches)).caveats
    assert re.match(r"The verdict is on how well .* are [78]\.\d\d more than on A and", caveats[0])


def test_totals_and_looks_stop_at_the_end(tmp_path):
    shard, batches = simulate(PAPER_WORLDS[4].but(individuals=400, periods=4), holdout=0.4)
    shard.take_command(Record(0, 0, 10**9, End("A").encode()))
    at_end = findings_of(tmp_path, shard, batches)
    part_of(shard).enter(shard.add([f"late{number}" for number in range(100)]), lambda _: [])
    for _ in range(3):
        (closing,) = shard.take_command(Record(0, 0, 10**9, Boundary().encode())).closings
        list(closing.decide([closing.ballot]))
    assert findings_of(tmp_path, shard, batches).holdout == at_end.holdout
    assert at_end.holdout.groups[0].retention == 1


ALIKE = World(arms={"A": Effect(mean=1), "B": Effect(mean=1)}, individuals=400, periods=3)


@pytest.mark.parametrize(
    ("world", "holdout", "because"),
    [
        (None, 0.1, "no period has closed"),
        (ALIKE, 0, "has no holdout"),
        (ALIKE.but(individuals=2, periods=1), 0.1, "needs 30 individuals, and the holdout on A has 0"),
        (ALIKE.but(noise_sd=0), 0.4, "the same result"),
        (ALIKE, 0.4, "everyone on A and B is within the margin of error"),
    ],
)
def test_too_little_to_go_on_gives_the_reason(tmp_path, world, holdout, because):
    empty = Shard.at_start(
        first_settings(Experiment(name="x", arms=("A", "B"), measure="sum", holdout=holdout))
    )
    findings = findings_of(tmp_path, *(simulate(world, holdout=holdout) if world else (empty, [])))
    assert re.match(
        f"Whether the policy helped cannot be said yet, because .*{because}", verdict_of(findings).sentence
    )
    assert_no_nan(findings)


@pytest.mark.parametrize(
    ("rows", "because"),
    [
        ([("u", 1, "A", 0.5, 1)], "there is only one"),
        ([("u", 1, "A", 0.5, ""), ("u", 10**9, "B", 0.5, "")], "A has 0"),
        ([(*row[:3], 1, row[4]) for row in trial_rows()], "A has 0"),
        ([(*row[:4], 3) for row in trial_rows()], "do not vary"),
    ],
)
def test_a_degenerate_file_gives_the_reason(tmp_path, rows, because):
    findings = make_report(trial_file(tmp_path, rows), None)
    assert re.search(f"cannot be said yet, because .*{because}", verdict_of(findings).arms)
    assert_no_nan(findings)


def test_eight_arms_a_chosen_reference_and_rows_without_a_draw(tmp_path):
    rows = trial_rows("ABCDEFGH", size=300)
    found = make_report(trial_file(tmp_path, [*rows, ("x", 1, "A", 1, 10**6)]), tmp_path / "page.html", "C")
    assert (found.arms.not_drawn, list(found.arms.contrasts)) == (1, list("ABDEFGH"))
    for arm, contrast in found.arms.contrasts.items():
        for interval in (contrast.difference, contrast.normalised_difference):
            assert interval.low < ord(arm) - ord("C") < interval.high


def test_the_course_counts_shares_switches_and_probabilities(tmp_path):
    rows = [("a", 1, "A", 0.5, 0), ("b", 1, "A", 0.5, 0), ("a", 2, "B", 0.7, 0), ("b", 5, "A", 0.95, 0)]
    course = make_report(trial_file(tmp_path, [*rows, ("a", 5, "A", 0.1, 0)][::-1]), None).course
    assert (course.periods, course.shares["A"], course.switch_rates) == ([1, 2, 5], [1, 0, 1], [None, 1, 0.5])
    assert [np.flatnonzero(row).tolist() for row in course.probability_shares] == [[5], [3], [1, 9]]


def test_the_probability_of_one_arm_given_for_all_rows_is_noticed(tmp_path):
    drawn = np.random.default_rng(0).random(1000) < 0.7
    rows = [(who, 1, "AB"[int(arm)], 0.7, who % 7) for who, arm in enumerate(drawn)]
    assert "Do not trust the average effect" in run(trial_file(tmp_path, rows), "--out", tmp_path / "r.html")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("u", 2, "A", 60, 1), "row 2, column 'probability': '60' is not usable"),
        (("u", 2, "A", 0, 1), "row 2, column 'probability'"),
        (("u", 2.5, "A", 0.5, 1), "'2.5' is not a period"),
        (("u", 2, "A", 0.5, 1e300), "Use a larger unit"),
        (("u", 1, "B", 0.5, 1), "'u' has an earlier row"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(RitaError, match=message):
        run(trial_file(tmp_path, [("u", 1, "A", 0.5, 1), row]), "--json")


def test_bad_options_are_refused_and_the_data_is_kept(tmp_path):
    path = trial_file(tmp_path, trial_rows())
    with pytest.raises(RitaError, match=r"End its name in \.html"):
        run(path, "--out", path)
    with pytest.raises(RitaError, match="Choose from 'A', 'B'"):
        run(path, "--json", "--reference", "a")
    assert path.read_text().startswith(HEADER)
    with pytest.raises(RitaError, match="9 different arms"):
        run(trial_file(tmp_path, trial_rows("ABCDEFGHI")), "--json")


def test_the_demos_report_takes_a_free_name_and_needs_no_extra_to_succeed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("report.html").write_text("mine")
    assert "Wrote report-2.html" in write_report(trial_file(tmp_path, trial_rows()))
    assert Path("report.html").read_text() == "mine"
    script = (
        "import sys, pathlib; sys.modules.update(dict.fromkeys(['scipy', 'pandas', 'pyarrow', 'jinja2']))\n"
        "import stream_rita.analysis.export, stream_rita.cli.demo as demo\n"
        "print(demo.write_report(pathlib.Path('trial.csv')))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert 'pip install ".[study]"' in done.stdout


INSPECT = """page => ({
  opening: page.querySelector("p").innerText,
  text: page.body.innerText,
  injected: page.querySelectorAll("script, marquee, img:not(figure > img)").length,
  drawn: [...page.images].filter(image => image.naturalWidth > 0).map(image => image.parentNode.id),
  overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
})"""


def test_a_real_browser_shows_every_figure_and_users_text_as_text(tmp_path):
    arms = ["_$\\x$ <marquee>学", "</td><img src=/x>\x01"]
    name, value = "<script>alert(1)</script>", "{{ 7 * 7 }} <img src=/y> é"
    world = PAPER_WORLDS[4].but(arms=dict(zip(arms, PAPER_WORLDS[4].arms.values(), strict=True)), **SMALL)
    made = simulate(
        world, lambda number, group: {name: value if group else 0, "odd": number % 2}, holdout=0.5
    )
    findings = make_report(export_shard(tmp_path / "out.csv", *made), tmp_path / "page.html")
    assert [(found.attribute, found.significant) for found in findings.diagnosis] == [
        (name, True),
        ("odd", False),
    ]

    with chromium() as browser:
        page, requested = browser.new_page(viewport={"width": 900, "height": 900}), []
        page.on("request", lambda asked: requested.append(asked.url))
        page.goto(address := (tmp_path / "page.html").as_uri())
        seen = page.evaluate(f"({INSPECT})(document)")
    assert seen["opening"].startswith("The policy helped")
    assert seen["drawn"] == [
        f"figure-{figure}" for figure in ("holdout", "shares", "switches", "probabilities")
    ]
    assert all(text in seen["text"] for text in (arms[0], arms[1][:-1], name, value))
    assert (seen["injected"], seen["overflows"], requested) == (0, False, [address])
