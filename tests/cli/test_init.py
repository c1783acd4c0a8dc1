"""`init` in the long form, and how it adds an experiment to a file."""

import pytest

from stream_rita.config import load_config
from tests.support.commands import printed

BY_HAND = '''# Our hints.
[kafka]
"bootstrap.servers" = "k:9092"

[ experiment ]  # Since May.
# Never change this.
salt = "pepper"
arms = [
    "plain",  # As before.
    # [not] a = table
    """vis
[ual]""",
]
"name" = "hints"
# Seconds, so fewer are better.
goal = "minimize"
measure = "sum"  # Agreed with Ada.
shards = 2

[experiment.eligible]
course = "fr"
# The end, with no line break.'''


def comments(text):
    return sorted(line[line.index("#") :] for line in text.splitlines() if "#" in line)


def test_it_writes_the_long_form_and_adds_to_it(tmp_path):
    path = tmp_path / "rita.toml"
    printed(
        path, "init", "--project", "app", "--metric", "correct", "--measure", "mean", "--policy", "pooled"
    )
    assert "Added tone" in printed(path, "init", "tone", "--add", "--arms", "a,b,c", "--traffic", 0.1)
    printed(path, "init", "length", "--add", "--metric", "lessons", "--measure", "sum")
    project = load_config(path).settings.project
    assert project.name == "app"
    assert [
        (e.name, e.metric, e.measure, e.policy, e.traffic, e.enroll) for e in project.experiments.values()
    ] == [
        ("hints", "correct", "mean", "pooled", 1, "exposure"),
        ("tone", "correct", "mean", "pooled", 0.1, "exposure"),
        ("length", "lessons", "sum", "rita", 1, "exposure"),
    ]


@pytest.mark.parametrize("written", ["by init", "by hand", "on Windows"])
def test_a_short_form_grows_with_the_same_settings_and_every_comment(tmp_path, written):
    path = tmp_path / "rita.toml"
    if written == "by init":
        printed(path, "init", "--measure", "level")
    else:
        path.write_text(BY_HAND, newline="\r\n" if written == "on Windows" else "\n")
    path.chmod(0o600)
    before, text = load_config(path).settings, path.read_text()

    assert "now in the long form" in printed(path, "init", "tone", "--add")
    after = load_config(path).settings
    assert [change.setting for change in after.changes_from(before)] == ["experiments.tone"]
    assert after.project.fixed_changes(before.project) == ""
    assert set(comments(text)) <= set(comments(path.read_text()))
    assert path.stat().st_mode & 0o777 == 0o600
    assert path.read_bytes().count(b"\r\n") == path.read_bytes().count(b"\n") * (written == "on Windows")


def test_settings_that_were_commented_out_move_to_the_table_that_takes_them(tmp_path):
    path = tmp_path / "rita.toml"
    printed(path, "init", "--measure", "mean")
    printed(path, "init", "tone", "--add")
    text = path.read_text()
    for key in ("shards", "goal", "range", "caliper"):
        text = text.replace(f"# {key} =", f"{key} =")
    path.write_text(text)
    hints = load_config(path).settings.project.experiments["hints"]
    assert (hints.range, hints.caliper) == ((0, 1), 0.05)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["hints"], "already has an experiment called hints"),
        (["a]\nb"], "cannot be a name"),
        (["_tone"], "starts with a letter or digit"),
        (["tone", "--metric", "lessons"], "To add it, pass --measure"),
        (["tone", "--measure", "sum"], "has the measure mean"),
        (["tone", "--arms", "a,b,c", "--policy", "rita"], "experiments.tone"),
        (["tone", "--policy", "best"], "choose from pooled, rita"),
        (["tone", "--kafka", "k:1"], "--kafka does not apply"),
    ],
)
def test_an_addition_that_is_refused_leaves_the_file(tmp_path, arguments, words):
    path = tmp_path / "rita.toml"
    printed(path, "init", "--measure", "mean")
    text = path.read_text()
    assert words in printed(path, "init", "--add", *arguments)
    assert path.read_text() == text


def test_it_says_what_the_relay_still_needs(tmp_path):
    path = tmp_path / "rita.toml"
    printed(path, "init", "--measure", "mean")
    path.write_text(path.read_text() + '[source]\ntopic = "t"\nfields = { individual = "u", value = "v" }\n')
    mapping = load_config(path).settings.source
    said = printed(path, "init", "length", "--add", "--metric", "lessons", "--measure", "sum")
    assert "give `value` under [metrics.lessons]" in said and "give `arms` in source.fields" in said
    assert load_config(path).settings.source == mapping


@pytest.mark.parametrize(("policy", "context"), [("pooled", ()), ("rita", None)])
def test_pooled_starts_with_informed_first_arms(tmp_path, policy, context):
    path = tmp_path / "rita.toml"
    printed(path, "init", "--measure", "mean", "--policy", policy)
    assert load_config(path).settings.project.only_experiment().context == context
