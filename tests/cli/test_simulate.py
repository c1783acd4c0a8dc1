import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from stream_rita.cli import app
from stream_rita.core.errors import RitaError

SMALL = ("--individuals", 200, "--periods", 20, "--seeds", 2)


def invoke(*arguments):
    return CliRunner().invoke(app, ["simulate", *map(str, arguments)], catch_exceptions=False)


def simulate(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def without_the_extra(*arguments):
    hide = "import sys; sys.modules.update(dict.fromkeys(['matplotlib', 'scipy', 'statsmodels', 'jinja2']))"
    command = [sys.executable, "-c", f"{hide}; from stream_rita.cli import main; main()", "simulate"]
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture
def log(tmp_path):
    right = np.random.default_rng(0).integers(2, size=(4, 40, 10))
    rows = [f"u{who};2026-03-{day + 1:02d}T10:00:00Z;{each}" for (day, who, _), each in np.ndenumerate(right)]
    path = tmp_path / "log.csv"
    path.write_text("\n".join(["learner;time;value", *rows]))
    return path


@pytest.fixture
def project(tmp_path):
    """No experiment has the project's name."""
    path = tmp_path / "project.toml"
    path.write_text(
        'project = {name = "app"}\nmetrics.correct = {measure = "mean"}\n'
        'experiments.hints = {arms = ["x", "y"], default = "y", caliper = 0.25}\n'
        'experiments.tone = {arms = ["x", "y"], policy = "pooled"}\n'
    )
    return path


def test_a_world_needs_no_extra_and_lists_every_system():
    lines = without_the_extra("--world", 4, *SMALL).stdout.splitlines()
    assert "rita beats a plain trial" in lines[0]
    assert [line.split()[0] for line in lines[3:9]] == [
        "rita",
        "rct",
        "longitudinal",
        "moderator",
        "bandit",
        "oracle",
    ]


@pytest.mark.parametrize("arguments", ["--paper --out {}", "--world 1 --diagnose"])
def test_the_missing_extra_is_named(tmp_path, arguments):
    result = without_the_extra(*(argument.format(tmp_path) for argument in arguments.split()))
    assert result.returncode == 1
    assert 'pip install ".[study]"' in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(("world", "finding"), [(2, "G shows no link to"), (4, "G goes with")])
def test_the_diagnosis_finds_the_attribute_only_where_it_matters(world, finding):
    assert finding in simulate("--world", world, "--seeds", 1, "--diagnose")


def test_flags_go_over_the_config_and_reach_the_policy(tmp_path):
    config = tmp_path / "rita.toml"
    config.write_text(
        '[experiment]\nname = "x"\narms = ["x", "y"]\nmeasure = "level"\ncaliper = 0.5\nshards = 4'
    )
    plain = json.loads(simulate("--world", 2, *SMALL, "--json"))
    held = json.loads(simulate("--world", 2, *SMALL, "--json", "--config", config, "--caliper", 0))
    assert [held["settings"][key] for key in ("measure", "caliper")] == ["level", 0]
    assert held["systems"]["rita"]["switch_rate"] < plain["systems"]["rita"]["switch_rate"] - 0.05
    assert held["systems"]["rct"] == plain["systems"]["rct"]


@pytest.mark.parametrize(("name", "policy"), [("hints", "rita"), ("tone", "pooled")])
def test_a_world_takes_the_settings_of_the_experiment_that_is_named(project, name, policy):
    found = json.loads(simulate("--world", 2, *SMALL, "--json", "--config", project, "--experiment", name))
    assert [found["settings"][key] for key in ("name", "policy", "arms")] == [name, policy, ["A", "B"]]


def test_a_forecast_takes_the_settings_of_the_experiment_that_is_named(project, log):
    options = ("--individual", "learner", "--seeds", 1, "--config", project, "--experiment", "hints")
    assert "rita with caliper 0.25" in simulate("--log", log, *options)


def test_it_says_how_to_choose_an_experiment(project):
    with pytest.raises(RitaError, match="Name one with --experiment"):
        invoke("--world", 2, "--config", project)
    with pytest.raises(RitaError, match="Give --experiment one of hints, tone"):
        invoke("--world", 2, "--config", project, "--experiment", "hint")
    project.write_text('project = {name = "app"}')
    with pytest.raises(RitaError, match="has no experiments"):
        invoke("--world", 2, "--config", project)


def test_arm_names_from_a_file_stay_text(tmp_path):
    world = tmp_path / "world.toml"
    world.write_text('[arms]\n"[red]a" = {mean = 1}\n"\\u001b[2J" = {mean = 2}')
    text = simulate("--world", world, *SMALL)
    assert "On [red]a" in text
    assert "\x1b" not in text


def test_an_arm_is_not_held_to_the_rule_for_the_names_of_experiments(tmp_path):
    world = tmp_path / "world.toml"
    world.write_text('[arms]\n"" = {mean = 1}\nB = {mean = 2}')
    with pytest.raises(RitaError, match="the name '' in arms: String should have at least 1 character"):
        invoke("--world", world)


def test_the_paper_draws_four_figures_and_judges_nothing_on_few_seeds(tmp_path):
    text = simulate("--paper", "--seeds", 1, "--out", tmp_path / "new")
    assert "too few to judge" in text
    assert "REPRODUCE" not in text
    figures = sorted((tmp_path / "new").iterdir())
    assert [path.name[:8] for path in figures] == [f"figure-{number}" for number in (2, 3, 4, 5)]
    assert len({path.read_bytes() for path in figures}) == 4


def test_a_forecast_reads_the_log_and_covers_every_spread(log):
    arguments = ("--log", log, "--individual", "learner", "--measure", "mean", "--seeds", 2, "--caliper", 0.1)
    result, text = json.loads(simulate(*arguments, "--json")), simulate(*arguments)
    assert [result[key] for key in ("individuals", "periods", "responses")] == [40, 4, 160]
    assert {"rita", "rita with caliper 0.1"} <= set(result["break_even"])
    gaps = [scenario["gap"] for scenario in result["scenarios"]]
    assert gaps[-1] > 5 * gaps[0] > 0
    assert text.splitlines()[0] == result["verdicts"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give one of --world, --paper and --log"),
        ("--world 1 --paper", "give one of"),
        ("--paper --caliper 0.1", "--caliper does not apply to --paper"),
        ("--paper --experiment hints", "--experiment does not apply to --paper"),
        ("--world 1 --experiment hints", "--experiment goes with --config"),
        ("--world 1 --against trial", "--against takes some of rct,"),
        ("--log x --measure mean --advantage nan", "from 0 to 10"),
        ("--log x --measure mean --explained 2", "from 0 to 1"),
        ("--world 1 --policy pooled --attributes age", "--attributes takes some of G"),
    ],
)
def test_options_that_do_not_fit_are_refused(arguments, message):
    result = invoke(*arguments.split())
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--world 1 --bounds 0.9 0.1", "the lower first"),
        ("--world 1 --policy best", "choose from"),
        ("--world 1 --individuals 0", "individuals"),
        ("--log x", "needs --measure"),
        ("--paper --out pyproject.toml/figures", "Give --out a directory"),
    ],
)
def test_bad_values_get_their_cause_named(arguments, message, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    with pytest.raises(RitaError, match=message):
        invoke(*arguments.split())


@pytest.mark.parametrize(
    ("arguments", "opening"),
    [
        ("switch-loses-weak", "rita drives individuals away"),
        ("switch-doubles-dropout --measure sum --goal minimize", "rita drives individuals away"),
        ("switch-adds-practice", "On mean response, rita is behind the best single arm, A"),
        ("more-but-worse", "On mean response, rita is behind the best single arm, A"),
        ("more-but-worse --measure sum", "On total per individual, rita is behind the best single arm, B"),
        ("short-lives", "On mean response, rita is ahead of the best single arm"),
        ("courses-differ --policy pooled --attributes course", "pooled is ahead of the best single arm"),
        ("harder-teaches-more --policy pooled", "It teaches less than B"),
    ],
)
def test_a_world_that_behaves_is_judged_by_what_individuals_did(arguments, opening):
    text = simulate("--world", *arguments.split(), "--individuals", 2000, "--seeds", 3, "--against", "rct")
    assert opening in text.splitlines()[0]
    assert "\nonly B " in text


def test_a_file_can_make_a_world_behave(tmp_path):
    world = tmp_path / "world.toml"
    world.write_text(
        'dropout = 1\npractice = 5\n[arms]\nA = {mean = 1}\n"\\u001b[2J" = {mean = 2, teaches = 3}\n'
        "[switch]\npractice_factor = 2\n[rating]\nadapts = 0.5"
    )
    assert "\x1b" not in simulate("--world", world, *SMALL)
    found = json.loads(simulate("--world", world, *SMALL, "--json"))["systems"]["only \x1b[2J"]["behaviour"]
    assert [found[key]["mean"] for key in ("responses", "stayed", "skill")] == [1, 0, 3]
    assert found["outcomes"]["mean"] == pytest.approx(5, abs=0.3)
